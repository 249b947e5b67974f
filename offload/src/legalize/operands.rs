//! What the instruction set and the driver demand of operands.
//!
//! A constant goes into a variable unless it can be an immediate that the driver gets right, and calls and
//! returns get copies to and from their registers. Every copy is made as narrow as it can be: the driver
//! spends the same on both, but a 64-bit read makes it clear the high half of the source too.
//!
//! ```text
//! store packet[v1 + 0; 1], 64    =>    v2 = copy32 64
//!                                      store packet[v1 + 0; 1], v2
//! ```

use cranelift_entity::{EntitySet, SecondaryMap};
use xdpfit_bpf::{AluOp, Helper, Reg, Size, Width};

use crate::ir::bits::Provenance;
use crate::ir::uses::{Uses, demanded_bits};
use crate::ir::{Argument, Body, Builder, Callee, End, Inst, LOW, Location, Op, Space, Value, Var, ssa};

/// Among how many of the latest constants one is looked for.
const MAX_SHARED_CONSTANTS: usize = 64;

/// What the analyses of SSA form found out about variables, for use once that form is gone.
#[derive(Default)]
pub(crate) struct Traits {
    /// Those whose high half is zero, or never read.
    pub(crate) narrow: EntitySet<Var>,
    /// Those whose bounds the verifier may need.
    pub(crate) guarded: EntitySet<Var>,
    /// Where each is spilled to, if it is part of one that was.
    pub(crate) homes: SecondaryMap<Var, Option<Location>>,
    /// Those that last from one instruction to the next, so that spilling them gains nothing.
    pub(crate) fleeting: EntitySet<Var>,
}

impl Traits {
    pub(crate) fn inherit(&mut self, heir: Var, var: Var) {
        for set in [&mut self.narrow, &mut self.guarded] {
            if set.contains(var) {
                set.insert(heir);
            }
        }
    }
}

pub(crate) fn legalize(body: &mut Body) -> Traits {
    let (graph, mut uses) = (body.graph(), Uses::of(body));
    let (provenance, demanded) = (Provenance::of(body, &graph, &uses), demanded_bits(body, &graph));
    // The verifier must see a loop end, and which pointers go with a flag, even if those are kept in the frame.
    let is_flag = |var: &Var| matches!(&uses.definitions[*var], Some(Op::Phi(incoming)) if incoming.iter().any(|(_, value)| value.var().is_none()));
    let tested = graph
        .order()
        .iter()
        .flat_map(|&block| body[block].end.reads().into_iter().map(move |var| (block, var)));
    let decisive =
        tested.filter(|(block, var)| graph.is_in_cycle(*block) || is_flag(var)).map(|(_, var)| var).collect();
    uses.guard(body, decisive);
    let mut traits = Traits::default();
    for var in body.insts().filter_map(|inst| inst.dst) {
        if provenance.possible(var) & demanded[var] <= LOW {
            traits.narrow.insert(var);
        }
        if uses.is_guarded(var) {
            traits.guarded.insert(var);
        }
    }
    ssa::leave(body).into_iter().for_each(|(carrier, var)| traits.inherit(carrier, var));

    for block in body.blocks.keys() {
        let (mut end, origin) = (body[block].end, body[block].origin);
        let last = body.rebuild(block, |builder, insts| {
            let mut legalizer = Legalizer {
                builder,
                traits: &mut traits,
                provenance: &provenance,
                uses: &uses,
                constants: Vec::new(),
            };
            insts.into_iter().for_each(|inst| legalizer.instruction(inst));
            legalizer.builder.origin = origin;
            legalizer.end(&mut end);
            legalizer.builder.block
        });
        body[last].end = end;
    }
    for inst in body.insts_mut() {
        match (inst.dst, &mut inst.op) {
            (Some(dst), Op::Copy(width, Value::Var(from)))
                if traits.narrow.contains(dst) || traits.narrow.contains(*from) =>
            {
                *width = Width::W32;
            }
            (Some(dst), Op::Copy(_, Value::Const(value))) if traits.narrow.contains(dst) => *value &= LOW,
            _ => {}
        }
    }
    traits
}

struct Legalizer<'a, 'b> {
    builder: &'a mut Builder<'b>,
    traits: &'a mut Traits,
    provenance: &'a Provenance,
    uses: &'a Uses,
    /// The constants that are in variables, since the last call in this block.
    constants: Vec<(u64, Var)>,
}

impl Legalizer<'_, '_> {
    fn instruction(&mut self, mut inst: Inst) {
        self.builder.origin = inst.origin;
        for place in inst.op.places_mut() {
            self.in_variable(&mut place.base, Size::Double);
            // The driver lets the carry of a negative offset into the high half of a map value's address.
            if matches!(place.space, Space::Map(_)) && place.offset < 0 {
                place.base = self
                    .builder
                    .value(Op::displace(place.base, std::mem::take(&mut place.offset).into()))
                    .into();
            }
        }
        match &mut inst.op {
            Op::Parameter(reg) => inst.op = Op::copy(Var::of(*reg)),
            Op::Alu { width, op, right, .. } | Op::Pointer { width, op, right, .. } => {
                let is_unsigned = *op == AluOp::Div || (*op == AluOp::Mul && *width == Width::W64);
                self.as_immediate(right, *width, if is_unsigned { 0 } else { -i32::MAX });
            }
            Op::Store(place, value) => self.in_variable(value, place.size()),
            // The driver picks one of two sequences by all 64 bits of a long addend. Both are right, but an
            // image can only be checked if nothing in it depends on a high half that was never set.
            Op::AtomicAdd(place, value @ Value::Var(_))
                if place.bytes == 4 && self.provenance.possible(*value) > 0xffff =>
            {
                let cleared = Op::Pointer { width: Width::W32, op: AluOp::Mov, left: *value, right: *value };
                *value = self.builder.value(cleared).into();
            }
            Op::AtomicAdd(_, value) => self.in_variable(value, Size::Double),
            Op::Conceal(value) => {
                // The verifier follows only what is stored at a multiple of 8.
                let place = self.builder.body.reserve(8).part(4, 4);
                self.in_variable(value, Size::Word);
                self.builder.effect(Op::Store(place, *value));
                self.traits.guarded.extend(inst.dst);
                inst.op = Op::Load(place);
            }
            Op::Call(callee, arguments) => {
                for (reg, argument) in arguments {
                    let Argument::Value(value) = argument else { continue };
                    let mut passed = std::mem::replace(value, Var::of(*reg).into());
                    // The helper takes 32 bits, but the driver leaves out its checks only for all 64 of a constant.
                    if let (Callee::Helper(Helper::XDP_ADJUST_HEAD), Value::Const(distance)) =
                        (*callee, &mut passed)
                    {
                        *distance = Size::Word.sign_extend(*distance) as u64;
                    }
                    self.builder.assign(Var::of(*reg), Op::copy(passed));
                }
                self.constants.clear();
                self.builder.assign(Var::of(Reg::R0), inst.op);
                // Some helpers leave nothing in R0 that may be read.
                if inst.dst.is_none_or(|dst| self.uses.counts[dst] == 0) {
                    return;
                }
                inst.op = Op::copy(Var::of(Reg::R0));
            }
            _ => {}
        }
        self.builder.push(inst);
    }

    fn end(&mut self, end: &mut End) {
        match end {
            End::Branch { test, .. } => {
                self.in_variable(&mut test.left, test.width.size());
                self.as_immediate(&mut test.right, test.width, -i32::MAX);
            }
            End::Return(Some(value)) => {
                self.builder.assign(Var::of(Reg::R0), Op::copy(*value));
                *value = Var::of(Reg::R0).into();
            }
            End::Goto(_) | End::Return(None) => {}
        }
    }

    /// `least` is never -2^31, which the driver would negate.
    fn as_immediate(&mut self, value: &mut Value, width: Width, least: i32) {
        let range = i64::from(least)..=i64::from(i32::MAX);
        if value.constant().is_some_and(|constant| !range.contains(&width.size().sign_extend(constant))) {
            *value = width.size().truncate(value.constant().unwrap_or(0)).into();
            self.in_variable(value, Size::Double);
        }
    }

    /// Only the low `size` of the variable need be right.
    fn in_variable(&mut self, value: &mut Value, size: Size) {
        let Some(wanted) = value.constant().map(|constant| size.truncate(constant)) else { return };
        let latest = &self.constants[self.constants.len().saturating_sub(MAX_SHARED_CONSTANTS)..];
        let known = latest.iter().find(|&&(constant, _)| size.truncate(constant) == wanted);
        let var = known.map(|&(_, var)| var).unwrap_or_else(|| {
            let var = self.builder.value(Op::copy(wanted));
            self.constants.push((wanted, var));
            self.traits.narrow.extend((wanted <= LOW).then_some(var));
            var
        });
        *value = var.into();
    }
}
