//! Variable offsets into map values, which the driver refuses.
//!
//! Its code would be right for any offset: it only wants the verifier to know which, on each path. So an
//! index is rebuilt from constants by a branch on each of its bits, before it is added to the pointer.

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{AluOp, Insn, MapId, Operand, Program, Reg, Slot, Width};
use xdpfit_verifier_sim::{Region, Visit};

use super::Step;
use crate::ir::Value;
use crate::legalize::accesses::pinned;
use xdpfit_driver_model::internals::Span;

/// No card has values this long.
const MAX_INDEX: u64 = 255;

/// The operands of 64-bit additions and subtractions. The verifier prunes no path that brings a new number
/// to a pointer, so for indices these spans hold on every execution.
#[derive(Default)]
pub(crate) struct Indices {
    spans: BTreeMap<(Slot, Reg), Span>,
    /// Those that are added to a pointer into a value of these maps while they are not constant.
    variable: BTreeMap<(Slot, Reg), BTreeSet<MapId>>,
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
                self.variable.entry((slot, index)).or_default().insert(map);
            }
        }
    }

    /// The values of an index into a map that keeps its layout.
    fn span(&self, slot: Slot, reg: Reg, relaid: &BTreeSet<MapId>) -> Option<Span> {
        self.variable.get(&(slot, reg)).filter(|maps| !maps.is_subset(relaid))?;
        Some(self.spans[&(slot, reg)]).filter(|span| span.max <= MAX_INDEX)
    }
}

impl Step<'_, '_, '_> {
    /// An operand of arithmetic on a pointer.
    pub(super) fn pointer_operand(&mut self, operand: Operand) -> Value {
        let value = self.operand(operand);
        let (indices, relaid) = (&self.lifter.input.indices, &self.lifter.liberties.relaid);
        let span = operand.reg().and_then(|reg| indices.span(self.slot, reg, relaid));
        let is_possible =
            |span: Span, index: u64| index & span.ones == span.ones && index & !span.possible == 0;
        let cases =
            span.map(|span| Vec::from_iter((span.min..=span.max).filter(|&index| is_possible(span, index))));
        cases.map_or(value, |cases| pinned(self.builder, value, &cases))
    }
}
