//! Calls: which to inline, and how a helper's arguments are passed.

use xdpfit_bpf::helper::{Arg, Effect};
use xdpfit_bpf::{AluOp, Cond, Helper, Insn, Linkage, MapId, Program, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::{Context, Kinds, Region, SlotFacts};

use super::Step;
use crate::Rule;
use crate::ir::{Area, Argument, Callee, End, Inst, Op, Test, Value};
use crate::plan::Pass;
use crate::stuck::Stuck;

/// The registers that `helper` takes, without the optional ones that hold nothing.
fn arguments(helper: Helper, facts: &SlotFacts) -> impl Iterator<Item = Reg> {
    helper.arguments().iter().copied().take_while(|&reg| !facts.kinds(reg).may_be(Kinds::UNINIT))
}

/// Whether `insn` is a call that may read `reg`.
pub(super) fn may_pass(program: &Program, insn: Insn, facts: &SlotFacts, reg: Reg) -> bool {
    match insn {
        Insn::CallHelper { helper } => arguments(helper, facts).any(|passed| passed == reg),
        Insn::Call { target } if Reg::ARGUMENTS.contains(&reg) => {
            let mut callee = program.code.range(program.function_at(target).slots.clone());
            callee.any(|(_, insn)| insn.clobbers_arguments() || insn.uses().any(|used| used == reg))
        }
        _ => false,
    }
}

impl Step<'_, '_, '_> {
    pub(super) fn call_function(&mut self, target: Slot) -> Result<(), Stuck> {
        let (input, result) = (self.lifter.input, self.variable(Reg::R0));
        let values = Reg::ARGUMENTS.map(|reg| self.read(reg));
        if self.is_inlined(target) {
            let context = self.callee_context();
            let next = self.builder.new_block();
            self.lifter.instance(self.builder, target, context, values, Some((result, next)))?;
            self.builder.block = next;
            return Ok(());
        }
        self.lifter.function(target)?;
        let is_passed = |reg: Reg| match &input.program.function_at(target).linkage {
            Linkage::Global { params, .. } => reg.index() <= params.len(),
            Linkage::Static => self.lifter.lifted[&target].insts().any(|inst| inst.op == Op::Parameter(reg)),
        };
        let passed =
            Reg::ARGUMENTS.into_iter().zip(values.map(Argument::Value)).filter(|&(reg, _)| is_passed(reg));
        self.builder.assign(result, Op::Call(Callee::Function(target), passed.collect()));
        Ok(())
    }

    /// The chain of calls that this instruction enters, if there is only one.
    pub(super) fn callee_context(&self) -> Option<Context> {
        self.lifter.input.facts.callee(self.lifter.current().context?, self.slot)
    }

    fn is_inlined(&self, target: Slot) -> bool {
        let program = self.lifter.input.program;
        let is_single =
            || program.code.iter().filter(|&(_, insn)| insn == Insn::Call { target }).count() == 1;
        let is_wanted = self.lifter.has_relaid_maps
            || self.lifter.plan.has(Pass::InlineAll)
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
        if self.lifter.liberties.drops_logging && helper.effect() == Effect::Logs {
            return Ok(Op::copy(0));
        }
        if let Some(result) = self.inline_helper(helper)? {
            return Ok(result);
        }
        let takes_map = |&(_, demand): &(Reg, Arg)| matches!(demand, Arg::Map(_));
        let map_reg = helper.signature().and_then(|signature| signature.registers().find(takes_map));
        match map_reg.map(|(reg, _)| (reg, self.maps_in(reg))) {
            Some((reg, Some(maps))) if maps.len() == 1 => self.call_with(helper, Some((reg, maps[0]))),
            Some((reg, Some(maps))) if self.lifter.has_relaid_maps => self.call_with_each(helper, reg, &maps),
            _ => self.call_with(helper, None),
        }
    }

    /// Makes a call for each of the maps whose number `reg` may hold.
    fn call_with_each(&mut self, helper: Helper, reg: Reg, maps: &[MapId]) -> Result<Op, Stuck> {
        let (number, result, done) = (self.read(reg), self.builder.body.new_var(), self.builder.new_block());
        for (position, &map) in maps.iter().enumerate() {
            let next = self.builder.new_block();
            if position + 1 < maps.len() {
                self.builder.branch(Test::new(Width::W32, Cond::Ne, number, u64::from(map.0) + 1), next);
            }
            let call = self.call_with(helper, Some((reg, map)))?;
            self.builder.assign(result, call);
            self.builder.end(End::Goto(done));
            self.builder.block = next;
        }
        self.builder.block = done;
        Ok(Op::copy(result))
    }

    /// `map` is the register with the helper's map, and which that is.
    fn call_with(&mut self, helper: Helper, map: Option<(Reg, MapId)>) -> Result<Op, Stuck> {
        let (mut passed, mut lent) = (Vec::new(), Some(Vec::new()));
        for reg in arguments(helper, self.facts) {
            let argument = match map {
                Some((holder, map)) if holder == reg => Argument::Map(map),
                _ => self.argument(helper, map.map(|(_, map)| map), reg)?,
            };
            if matches!(argument, Argument::Value(_)) && self.facts.targets(reg).next().is_some() {
                let address = self.address(reg);
                let is_outside_frame =
                    address.reach.iter().all(|reach| !matches!(reach.area, Area::Frame | Area::Other));
                let bytes =
                    self.bytes_lent(helper, map.map(|(_, map)| map), reg).or(is_outside_frame.then_some(1));
                lent = lent.zip(bytes).map(|(lent, bytes)| [lent, address.bytes(bytes)].concat());
            }
            passed.push((reg, argument));
        }
        let (result, call) = (self.builder.body.new_var(), Op::Call(Callee::Helper(helper), passed));
        let reach = lent.unwrap_or_default();
        self.builder.push(Inst { reach, ..Inst::assign(result, call, self.slot) });
        Ok(Op::copy(result))
    }

    /// Whether an earlier attempt broke one of these rules here.
    fn is_at_fault(&self, rules: &[Rule]) -> bool {
        self.lifter.faults.any_at(self.slot, rules)
    }

    /// The maps that `reg` may hold, if it holds nothing else.
    fn maps_in(&self, reg: Reg) -> Option<Vec<MapId>> {
        let map = |region| if let Region::Map(map) = region { Some(map) } else { None };
        let maps: Vec<MapId> =
            self.facts.targets(reg).map(|target| map(target.region)).collect::<Option<_>>()?;
        (!maps.is_empty() && !self.facts.kinds(reg).may_be(Kinds::SCALAR)).then_some(maps)
    }

    /// How many bytes a helper may access through `reg`.
    fn bytes_lent(&self, helper: Helper, map: Option<MapId>, reg: Reg) -> Option<u32> {
        let def = || map.map(|map| &self.lifter.input.program.maps[map.index()]);
        let bytes = match helper.signature()?.args[reg.index() - 1] {
            Arg::Fixed(_, bytes) => bytes,
            Arg::Key => def()?.key_size,
            Arg::Value(_) => def()?.value_size,
            Arg::Buffer(_) | Arg::BufferOrNull(_) => *self.facts.size(Reg::ARGUMENTS[reg.index()])?.end(),
            _ => return None,
        };
        (bytes > 0 && !self.facts.kinds(reg).may_be(Kinds::SCALAR)).then_some(bytes)
    }

    fn argument(&mut self, helper: Helper, map: Option<MapId>, reg: Reg) -> Result<Argument, Stuck> {
        let address = self.address(reg);
        let only_reads = helper.card_feature().is_some() || helper == Helper::RINGBUF_OUTPUT;
        if let Some(bytes) = self.bytes_lent(helper, map, reg).filter(|_| only_reads) {
            let relaid = &self.lifter.liberties.relaid;
            let is_for_port = map.is_some_and(|map| relaid.contains(&map))
                || address
                    .reach
                    .iter()
                    .any(|reach| matches!(reach.area, Area::Value(map) if relaid.contains(&map)));
            let is_refused =
                self.is_at_fault(&[Rule::ArgumentNotOnStack, Rule::ArgumentMisplaced, Rule::MixedPointers]);
            match address.in_frame(0, bytes) {
                Some(place) if place.offset % 4 == 0 && !self.is_at_fault(&[Rule::KeyPadding]) => {
                    return Ok(Argument::Buffer(place));
                }
                None if !is_for_port && !is_refused && !self.points_to_frozen(reg) => {}
                _ => return self.copy_to_frame(&address, bytes).map(Argument::Buffer),
            }
        }
        self.refuse_frozen(&address)?;
        // The driver checks for room only if it cannot tell the distance.
        if reg == Reg::R2 && self.is_at_fault(&[Rule::RepeatedAdjustHead]) {
            return Ok(Argument::Value(self.builder.value(Op::Conceal(address.base)).into()));
        }
        Ok(Argument::Value(address.base))
    }
}
