//! Calls: which to inline, and how a helper's arguments are passed.

use xdpfit_bpf::{AluOp, Helper, Insn, Linkage, Program, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::{Kinds, Region, SlotFacts};

use super::Step;
use crate::Rule;
use crate::ir::{Argument, Callee, Op, Value};
use crate::plan::Pass;
use crate::ports::is_printk;
use crate::stuck::Stuck;
use xdpfit_driver_model::internals;

/// The registers that `helper` takes. For one that cannot be offloaded, any that hold something will do.
fn arguments(helper: Helper, facts: &SlotFacts) -> &'static [Reg] {
    let filled = || Reg::ARGUMENTS.iter().take_while(|&&reg| !facts.kinds(reg).may_be(Kinds::UNINIT)).count();
    internals::arguments(helper).unwrap_or_else(|| &Reg::ARGUMENTS[..filled()])
}

/// Whether `insn` is a call that may read `reg`.
pub(super) fn may_pass(program: &Program, insn: Insn, facts: &SlotFacts, reg: Reg) -> bool {
    match insn {
        Insn::CallHelper { helper } => arguments(helper, facts).contains(&reg),
        Insn::Call { target } if Reg::ARGUMENTS.contains(&reg) => {
            let mut callee = program.code.range(program.function_at(target).slots.clone());
            callee.any(|(_, insn)| insn.clobbers_arguments() || insn.uses().any(|used| used == reg))
        }
        _ => false,
    }
}

impl Step<'_, '_, '_> {
    pub(super) fn call_function(&mut self, target: Slot) -> Result<(), Stuck> {
        let (source, result) = (self.lifter.source, self.variable(Reg::R0));
        let values = Reg::ARGUMENTS.map(|reg| self.read(reg));
        if self.is_inlined(target) {
            let context =
                self.lifter.current().context.and_then(|caller| source.facts.callee(caller, self.slot));
            let next = self.builder.new_block();
            self.lifter.instance(self.builder, target, context, values, Some((result, next)))?;
            self.builder.block = next;
            return Ok(());
        }
        self.lifter.function(target)?;
        let is_passed = |reg: Reg| match &source.program.function_at(target).linkage {
            Linkage::Global { params, .. } => reg.index() <= params.len(),
            Linkage::Static => self.lifter.lifted[&target].insts().any(|inst| inst.op == Op::Parameter(reg)),
        };
        let passed =
            Reg::ARGUMENTS.into_iter().zip(values.map(Argument::Value)).filter(|&(reg, _)| is_passed(reg));
        self.builder.assign(result, Op::Call(Callee::Function(target), passed.collect()));
        Ok(())
    }

    fn is_inlined(&self, target: Slot) -> bool {
        let program = self.lifter.source.program;
        let is_single =
            || program.code.iter().filter(|&(_, insn)| insn == Insn::Call { target }).count() == 1;
        let is_wanted = self.lifter.plan.has(Pass::InlineAll)
            || (self.lifter.plan.has(Pass::InlineSingle) && is_single())
            || self.lifter.faults.needs_inlining(program, target);
        // A legacy load that fails returns from the function that it is in.
        let mut code = program.code.range(program.function_at(target).slots.clone());
        is_wanted && !code.any(|(_, insn)| matches!(insn, Insn::LoadPacket { .. }))
    }

    pub(super) fn legacy_load(&mut self, size: Size, index: Option<Reg>, mut offset: i32) -> Op {
        let mut index = index.map(|reg| self.read(reg));
        // The driver keeps 16 bits of the offset. A negative one with no index names a header, not a byte.
        if u16::try_from(offset).is_err() && (index.is_some() || offset > 0) {
            let sum =
                self.builder.alu(Width::W32, AluOp::Add, index.unwrap_or(Value::Const(0)), offset as u64);
            (index, offset) = (Some(sum.into()), 0);
        }
        let arguments =
            [(Reg::R6, self.read(Reg::R6))].into_iter().chain(index.map(|index| (Reg::R2, index)));
        Op::Call(
            Callee::LegacyLoad { size, offset },
            arguments.map(|(reg, value)| (reg, Argument::Value(value))).collect(),
        )
    }

    pub(super) fn call_helper(&mut self, helper: Helper) -> Result<Op, Stuck> {
        if self.lifter.source.is_ported && is_printk(Insn::CallHelper { helper }) {
            return Ok(Op::copy(0));
        }
        let mut passed = Vec::new();
        for &reg in arguments(helper, self.facts) {
            passed.push((reg, self.argument(helper, reg)?));
        }
        Ok(Op::Call(Callee::Helper(helper), passed))
    }

    fn argument(&mut self, helper: Helper, reg: Reg) -> Result<Argument, Stuck> {
        let map_in = |reg| match self.facts.target(reg)?.region {
            Region::Map(map) if !self.facts.kinds(reg).may_be(Kinds::SCALAR) => Some(map),
            _ => None,
        };
        if let Some(map) = map_in(reg) {
            return Ok(Argument::Map(map));
        }
        let def = map_in(Reg::R1).map(|map| &self.lifter.source.program.maps[map.index()]);
        let bytes_read = match (helper, reg) {
            (Helper::MAP_LOOKUP_ELEM | Helper::MAP_UPDATE_ELEM | Helper::MAP_DELETE_ELEM, Reg::R2) => {
                def.map(|def| def.key_size)
            }
            (Helper::MAP_UPDATE_ELEM, Reg::R3) => def.map(|def| def.value_size),
            (Helper::PERF_EVENT_OUTPUT, Reg::R4) => self.facts.size(Reg::R5).map(|size| *size.end()),
            _ => None,
        };
        if let Some(bytes) =
            bytes_read.filter(|&bytes| bytes > 0 && !self.facts.kinds(reg).may_be(Kinds::SCALAR))
        {
            let is_frozen = self.frozen_targets(reg).is_some();
            let is_refused = self.is_at_fault(&[Rule::ArgumentNotOnStack, Rule::ArgumentMisplaced]);
            match self.frame_place(reg, 0, bytes) {
                Some(place) if place.offset % 4 == 0 => return Ok(Argument::Buffer(place)),
                None if !is_frozen && !is_refused => {}
                _ => return self.copy_to_frame(reg, bytes).map(Argument::Buffer),
            }
        }
        if self.facts.targets(reg).any(|target| self.frozen_data(target.region).is_some()) {
            return Err(Stuck);
        }
        let mut value = self.read(reg);
        // The driver checks for room only if it cannot tell the distance.
        if reg == Reg::R2 && self.is_at_fault(&[Rule::RepeatedAdjustHead]) {
            value = self.builder.value(Op::Conceal(value)).into();
        }
        Ok(Argument::Value(value))
    }
}
