//! Keeping variables in the frame where more are live than there are registers.
//!
//! A spilled variable is stored wherever it is assigned, and split into pieces that are loaded on demand.
//! One that was in the way of a call gets a piece for each stretch between calls; a piece that is still in
//! the way is spilled as well, and then loaded for each use.
//!
//! ```text
//! v1 = load packet[v0; 4]          v8 = load packet[v0; 4]; store stack[r10 - 8; 4], v8
//! call ...                   =>    call ...
//! return v1                        v9 = load stack[r10 - 8; 4]; return v9
//! ```

use cranelift_entity::{EntityRef, EntitySet, SecondaryMap};
use rustc_hash::FxHashMap;
use xdpfit_bpf::{Reg, Slot};

use crate::ir::liveness::{Live, Liveness, variables};
use crate::ir::{Body, Inst, Location, Op, Value, Var, is_commutative};
use crate::legalize::operands::Traits;

const REGISTERS: usize = 10;

/// The operands that an instruction still needs after it has first written its destination.
pub(super) fn late_operands(op: &Op) -> impl Iterator<Item = Var> {
    let operands = match *op {
        Op::Alu { op, left, right, .. } | Op::Pointer { op, left, right, .. }
            if !is_commutative(op) && left != right =>
        {
            [right.var(), None]
        }
        Op::Transfer { from, to } => [from.base.var(), to.base.var()],
        _ => [None; 2],
    };
    operands.into_iter().flatten()
}

/// A point where too many variables are live.
struct Crowd {
    excess: usize,
    /// Those that could be in the frame there.
    idle: Vec<Var>,
    is_call: bool,
}

fn crowds(body: &Body, traits: &Traits) -> Vec<Crowd> {
    let graph = body.graph();
    let liveness = Liveness::of_variables(body, &graph);
    let mut crowds = Vec::new();
    let mut note = |live: &Live, busy: &[Var], is_call| {
        let room = if is_call { Reg::CALLEE_SAVED.len() } else { REGISTERS };
        if let excess @ 1.. = live.len().saturating_sub(room) {
            let is_idle =
                |var: &Var| var.reg().is_none() && !busy.contains(var) && !traits.fleeting.contains(*var);
            crowds.push(Crowd { excess, idle: variables(live).filter(is_idle).collect(), is_call });
        }
    };
    for &block in graph.order() {
        let mut live = liveness.after_insts(body, block);
        note(&live, &body[block].end.reads(), false);
        for inst in body[block].insts.iter().rev() {
            let mut during = live.clone();
            if matches!(inst.op, Op::Call(..)) {
                during.remove(&Var::of(Reg::R0).index());
                note(&during, &[], true);
            } else {
                let busy = Vec::from_iter(inst.dst.into_iter().chain(late_operands(&inst.op)));
                during.extend(busy.iter().map(|var| var.index()));
                note(&during, &busy, false);
            }
            liveness.step_back(inst, &mut live);
            note(&live, &inst.op.reads(), false);
        }
    }
    crowds
}

/// Spills the variables that relieve the most crowds for the fewest words. Returns whether there were any.
pub(super) fn relieve(body: &mut Body, traits: &mut Traits) -> bool {
    let mut crowds = crowds(body, traits);
    let at_calls = crowds.iter().any(|crowd| crowd.is_call);
    crowds.retain(|crowd| crowd.is_call == at_calls);

    let mut words = SecondaryMap::<Var, u64>::new();
    let in_ends = body.blocks.values().flat_map(|block| block.end.reads());
    for var in body.insts().flat_map(|inst| inst.op.reads().into_iter().chain(inst.dst)).chain(in_ends) {
        words[var] += if traits.narrow.contains(var) { 1 } else { 2 };
    }
    let mut relief = FxHashMap::<Var, u64>::default();
    crowds.iter().flat_map(|crowd| &crowd.idle).for_each(|&var| *relief.entry(var).or_default() += 1);

    let mut chosen = EntitySet::new();
    while let Some((&var, _)) = relief
        .iter()
        .filter(|(_, count)| **count > 0)
        .max_by_key(|&(&var, count)| (count * 1024 / words[var], var))
    {
        relief.remove(&var);
        chosen.insert(var);
        for crowd in crowds.iter_mut().filter(|crowd| crowd.excess > 0 && crowd.idle.contains(&var)) {
            crowd.excess -= 1;
            for other in crowd.idle.iter().filter(|_| crowd.excess == 0) {
                relief.entry(*other).and_modify(|count| *count -= 1);
            }
        }
    }
    spill(body, traits, &chosen, at_calls);
    !chosen.is_empty()
}

/// With `is_lasting`, a piece serves until the next call or the end of its block.
pub(super) fn spill(body: &mut Body, traits: &mut Traits, chosen: &EntitySet<Var>, is_lasting: bool) {
    // A variable that only ever holds one constant is cheaper to set again than to keep.
    let mut constants = FxHashMap::<Var, Option<Op>>::default();
    for inst in body.insts() {
        let Some(dst) = inst.dst.filter(|&dst| chosen.contains(dst)) else { continue };
        let is_constant = matches!(inst.op, Op::Copy(_, Value::Const(_)) | Op::Map(_) | Op::FrameAddress(_));
        constants.entry(dst).and_modify(|op| *op = None).or_insert(is_constant.then(|| inst.op.clone()));
    }
    let mut spiller = Spiller {
        body,
        traits,
        chosen,
        is_lasting,
        constants,
        pieces: FxHashMap::default(),
        insts: Vec::new(),
    };
    for block in spiller.body.blocks.keys() {
        for inst in std::mem::take(&mut spiller.body[block].insts) {
            spiller.instruction(inst);
        }
        let (mut end, origin) = (spiller.body[block].end, spiller.body[block].origin);
        end.operands_mut().into_iter().for_each(|value| spiller.reload(value, origin));
        (spiller.body[block].insts, spiller.body[block].end) = (std::mem::take(&mut spiller.insts), end);
        spiller.pieces.clear();
    }
}

struct Spiller<'a> {
    body: &'a mut Body,
    traits: &'a mut Traits,
    chosen: &'a EntitySet<Var>,
    is_lasting: bool,
    constants: FxHashMap<Var, Option<Op>>,
    /// The piece that holds each spilled variable at this point.
    pieces: FxHashMap<Var, Var>,
    insts: Vec<Inst>,
}

impl Spiller<'_> {
    fn instruction(&mut self, mut inst: Inst) {
        let spilled = inst.dst.filter(|&dst| self.chosen.contains(dst));
        let is_home = |var: Var, place| self.chosen.contains(var) && self.traits.homes[var] == Some(place);
        let is_needless = match (&inst.op, spilled) {
            (Op::Load(place), Some(var)) if is_home(var, *place) => true,
            (Op::Store(place, Value::Var(var)), _) => is_home(*var, *place),
            (_, Some(var)) => self.constants[&var].is_some(),
            _ => false,
        };
        if is_needless {
            return;
        }
        let (reads, origin) = (inst.op.reads(), inst.origin);
        self.pieces.retain(|var, _| self.is_lasting || reads.contains(var));
        inst.op.operands_mut().into_iter().for_each(|value| self.reload(value, origin));
        if !self.is_lasting || matches!(inst.op, Op::Call(..)) {
            self.pieces.clear();
        }
        inst.dst = spilled.map(|var| self.new_piece(var)).or(inst.dst);
        let store = spilled.zip(inst.dst).map(|(var, piece)| Op::Store(self.home(var), piece.into()));
        self.insts.push(inst);
        self.insts.extend(store.map(|store| Inst::effect(store, origin)));
    }

    fn home(&mut self, var: Var) -> Location {
        let bytes = if self.traits.narrow.contains(var) { 4 } else { 8 };
        *self.traits.homes[var].get_or_insert_with(|| self.body.reserve(bytes))
    }

    fn new_piece(&mut self, var: Var) -> Var {
        let piece = self.body.new_var();
        self.traits.inherit(piece, var);
        if self.constants.get(&var).is_none_or(Option::is_none) {
            self.traits.homes[piece] = Some(self.home(var));
        }
        self.traits.fleeting.extend((!self.is_lasting).then_some(piece));
        self.pieces.insert(var, piece);
        piece
    }

    fn reload(&mut self, value: &mut Value, origin: Slot) {
        let Some(var) = value.var().filter(|&var| self.chosen.contains(var)) else { return };
        if !self.pieces.contains_key(&var) {
            let op = self.constants.get(&var).cloned().flatten().unwrap_or_else(|| Op::Load(self.home(var)));
            let piece = self.new_piece(var);
            self.insts.push(Inst::assign(piece, op, origin));
        }
        *value = self.pieces[&var].into();
    }
}
