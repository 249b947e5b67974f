//! Variable offsets into map values, which the driver refuses.
//!
//! Its code would be right for any offset: it only wants the verifier to know which, on each path. So an
//! index is rebuilt from constants by a branch on each of its bits, before it is added to the pointer.

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{AluOp, Cond, Insn, Operand, Program, Reg, Slot, Width};
use xdpfit_verifier_sim::{Region, Visit};

use super::Step;
use crate::ir::{Builder, Op, Test, Value};
use xdpfit_driver_model::internals::Span;

/// No card has values this long.
const MAX_INDEX: u64 = 255;

/// The operands of 64-bit additions and subtractions. The verifier prunes no path that brings a new number
/// to a pointer, so for indices these spans hold on every execution.
#[derive(Default)]
pub(crate) struct Indices {
    spans: BTreeMap<(Slot, Reg), Span>,
    /// Those that are added to a pointer into a map value while they are not constant.
    variable: BTreeSet<(Slot, Reg)>,
}

impl Indices {
    pub(crate) fn visit(&mut self, program: &Program, visit: &Visit<'_>) {
        let slot = visit.slot();
        let Some(Insn::Alu { width: Width::W64, op: AluOp::Add | AluOp::Sub, dst, src: Operand::Reg(src) }) =
            program.code.get(slot)
        else {
            return;
        };
        for (index, other) in [(src, dst), (dst, src)] {
            self.spans.entry((slot, index)).or_insert(Span::EMPTY).add(visit.reg(index));
            if let Some(Region::MapValue(map)) = visit.reg(other).pointer().map(|pointer| pointer.region)
                && !program.maps[map.index()].is_global_data()
                && visit.reg(index).scalar().is_some_and(|scalar| scalar.as_constant().is_none())
            {
                self.variable.insert((slot, index));
            }
        }
    }

    fn span(&self, slot: Slot, reg: Reg) -> Option<Span> {
        self.variable.get(&(slot, reg)).map(|key| self.spans[key]).filter(|span| span.max <= MAX_INDEX)
    }
}

impl Step<'_, '_, '_> {
    /// An operand of arithmetic on a pointer.
    pub(super) fn pointer_operand(&mut self, operand: Operand) -> Value {
        let value = self.operand(operand);
        let span = operand.reg().and_then(|reg| self.lifter.source.indices.span(self.slot, reg));
        let is_possible =
            |span: Span, index: u64| index & span.ones == span.ones && index & !span.possible == 0;
        let cases =
            span.map(|span| Vec::from_iter((span.min..=span.max).filter(|&index| is_possible(span, index))));
        cases.map_or(value, |cases| pinned(self.builder, value, &cases))
    }
}

/// `value`, which is one of the ascending `cases`, in a form that is constant on each of the verifier's paths.
pub(super) fn pinned(builder: &mut Builder<'_>, value: Value, cases: &[u64]) -> Value {
    let [least, rest @ ..] = cases else { return value };
    let varying = rest.iter().fold(0, |bits, index| bits | (index - least));
    let distance = builder.alu(Width::W32, AluOp::Sub, value, *least);
    let index = builder.value(Op::copy(least + varying));
    let mut unless = |test, op| {
        let next = builder.new_block();
        builder.branch(test, next);
        builder.assign(index, op);
        builder.enter(next);
    };
    for bit in (0..u64::BITS).map(|position| 1 << position).filter(|bit| varying & bit != 0) {
        unless(Test::new(Width::W32, Cond::Set, distance, bit), Op::alu(Width::W32, AluOp::Sub, index, bit));
    }
    // The verifier also tries combinations of bits that cannot occur, and those must stay in bounds.
    if let Some(&most) = rest.last().filter(|&&most| most < least + varying) {
        unless(Test::new(Width::W32, Cond::Le, index, most), Op::copy(most));
    }
    index.into()
}
