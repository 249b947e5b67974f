//! From verified bytecode to the IR.
//!
//! This is the only stage that has the verifier's facts, so it records what later ones need of them: the
//! memory that each access reaches, and which arithmetic is on pointers. It also does what takes no more
//! than those facts. It leaves out code that cannot run, inlines calls and helpers, freezes read-only data,
//! narrows what the sound ranges allow, and spells the instructions of cpu v4 in older ones.

mod calls;
mod frozen;
mod helpers;
mod indices;
mod loops;
mod memory;

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{AluOp, ByteOrder, Cond, Insn, Linkage, MapId, Operand, Program, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::{Context, Facts, Kernel, Kinds, Options, Ranges, SlotFacts, verify_observed};

pub(crate) use self::frozen::FROZEN_SPAN;
use self::indices::Indices;
use crate::faults::Faults;
use crate::ir::{Block, Body, Builder, End, LOW, Op, Test, Value, Var, mask, ssa};
use crate::passes::unroll;
use crate::plan::Plan;
use crate::stuck::Stuck;

/// A longer program is left alone: no card's code store would hold it, even with its loops rolled up.
const MAX_SLOTS: usize = 32_768;
/// Inlining stops making sense long before a function has this many variables.
const MAX_VARIABLES: usize = 200_000;

/// A program that the verifier accepts, and what it has shown.
pub(crate) struct Verified<'a> {
    pub(crate) program: &'a Program,
    facts: Facts,
    ranges: Ranges,
    indices: Indices,
    pub(crate) speed: Speed,
}

/// How words are spent on cycles: see the fields of [`crate::options::Options`].
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Speed {
    pub(crate) unroll: usize,
    pub(crate) executions: Vec<u64>,
}

impl<'a> Verified<'a> {
    /// The program as the kernel sees it. Then, if it has global functions, with what their callers pass them,
    /// which holds once they are inlined. There are none if it does not verify, or is too long.
    pub(crate) fn views(program: &'a Program) -> Vec<Self> {
        if program.code.len() > MAX_SLOTS {
            return Vec::new();
        }
        let has_global = program.functions.iter().any(|function| function.linkage != Linkage::Static);
        let view = |follow_global_calls| {
            let with = |kernel| Self::new(program, kernel, follow_global_calls);
            // A rewrite may well convince the older verifier where the input does not.
            with(Kernel::Linux6_12).or_else(|| with(Kernel::Latest))
        };
        [view(false), has_global.then(|| view(true)).flatten()].into_iter().flatten().collect()
    }

    fn new(program: &'a Program, kernel: Kernel, follow_global_calls: bool) -> Option<Self> {
        let (mut options, mut indices) = (Options::for_kernel(kernel), Indices::default());
        options.follow_global_calls = follow_global_calls;
        // A card looks an array up like a hash table, and may miss.
        options.keep_null_tests = true;
        let facts = verify_observed(program, &options, &mut |visit| indices.visit(program, visit)).ok()?;
        // The newest kernel's verdict may come from a second walk, which is not observed.
        let indices = if kernel == Kernel::Linux6_12 { indices } else { Indices::default() };
        Some(Self { program, ranges: Ranges::new(program, &facts), facts, indices, speed: Speed::default() })
    }
}

/// What lifting may do, and must leave to the ports that follow.
#[derive(Clone, Debug, Default)]
pub(crate) struct Liberties {
    /// The sections of read-only data that become constants in the code.
    pub(crate) frozen: BTreeSet<MapId>,
    /// The maps whose every use a port replaces. It needs them all in one function, with keys in the frame.
    pub(crate) relaid: BTreeSet<MapId>,
    /// Whether `bpf_printk` is left out.
    pub(crate) drops_logging: bool,
    /// Whether an atomic operation other than an add may become a load and a store.
    pub(crate) splits_atomics: bool,
}

/// The entry function, and each other that is still called, by their starts.
pub(crate) fn lift(
    input: &Verified<'_>,
    liberties: &Liberties,
    plan: Plan,
    faults: &Faults,
) -> Result<Vec<Body>, Stuck> {
    let has_relaid_maps = !liberties.relaid.is_disjoint(&input.program.used_maps());
    let (lifted, instances, iterators) = Default::default();
    let mut lifter = Lifter { input, liberties, plan, faults, has_relaid_maps, lifted, instances, iterators };
    lifter.function(Slot(0))?;
    Ok(lifter.lifted.into_values().collect())
}

struct Lifter<'a> {
    input: &'a Verified<'a>,
    liberties: &'a Liberties,
    plan: Plan,
    faults: &'a Faults,
    /// Whether a port replaces the uses of one of the program's maps.
    has_relaid_maps: bool,
    lifted: BTreeMap<Slot, Body>,
    /// The function being lifted, then those being inlined into it.
    instances: Vec<Instance>,
    /// The next number and the end of each iterator, by its function and its offset in the frame.
    iterators: BTreeMap<(Slot, i32), [Var; 2]>,
}

/// One copy of a function's code.
#[derive(Clone, Copy)]
struct Instance {
    start: Slot,
    /// The one chain of calls that leads here, if there is only one.
    context: Option<Context>,
    /// The variables that stand for R0 to R9.
    registers: [Var; 10],
    /// Where its frame pointer is, from that of the function that it is part of.
    frame: i32,
    /// If it is inlined: the caller's R0, and where the caller goes on.
    returns: Option<(Var, Block)>,
}

impl<'a> Lifter<'a> {
    fn function(&mut self, start: Slot) -> Result<(), Stuck> {
        if self.lifted.contains_key(&start) {
            return Ok(());
        }
        let mut body = Body::new(start, self.input.program.kind);
        let mut builder = Builder { body: &mut body, block: Block::ENTRY, origin: start };
        let parameters = Reg::ARGUMENTS.map(|reg| builder.value(Op::Parameter(reg)).into());
        let callers = std::mem::take(&mut self.instances);
        self.instance(&mut builder, start, (start == Slot(0)).then_some(Context::ENTRY), parameters, None)?;
        self.instances = callers;
        let more = self.input.speed.unroll;
        if more > 0 {
            unroll::unroll(&mut body, more);
        }
        ssa::enter(&mut body);
        if more > 0 {
            unroll::share_pointers(&mut body);
        }
        self.lifted.insert(start, body);
        Ok(())
    }

    fn instance(
        &mut self,
        builder: &mut Builder<'_>,
        start: Slot,
        context: Option<Context>,
        arguments: [Value; 5],
        returns: Option<(Var, Block)>,
    ) -> Result<(), Stuck> {
        let registers = std::array::from_fn(|_| builder.body.new_var());
        for (&var, argument) in registers[1..].iter().zip(arguments) {
            builder.assign(var, Op::copy(argument));
        }
        let frame = builder.body.reserve(self.input.facts.stack_depth(start).next_multiple_of(8)).range().end;
        self.instances.push(Instance { start, context, registers, frame, returns });

        let code = self.input.program.code.range(self.input.program.function_at(start).slots.clone());
        let jumps = code.clone().filter(|(_, insn)| matches!(insn, Insn::Jump { .. } | Insn::Branch { .. }));
        let targets = BTreeSet::from_iter(jumps.filter_map(|(_, insn)| insn.target()));
        let labels = BTreeMap::from_iter(targets.into_iter().map(|slot| (slot, builder.new_block())));
        for (slot, insn) in code {
            builder.origin = slot;
            if let Some(&label) = labels.get(&slot) {
                builder.enter(label);
            }
            match self.facts_at(slot) {
                _ if builder.body.var_count() > MAX_VARIABLES => {
                    return Err(Stuck::Limit("more than 200,000 variables"));
                }
                Some(facts) => Step { lifter: self, builder, slot, facts }.lift(insn, &labels)?,
                None => {}
            }
        }
        self.instances.pop();
        Ok(())
    }

    fn current(&self) -> &Instance {
        self.instances.last().expect("a function is being lifted")
    }

    fn facts_at(&self, slot: Slot) -> Option<&'a SlotFacts> {
        match self.current().context {
            Some(context) => self.input.facts.at(context, slot),
            None => self.input.facts.joined(slot),
        }
    }
}

/// The lifting of one instruction.
struct Step<'s, 'a, 'b> {
    lifter: &'s mut Lifter<'a>,
    builder: &'s mut Builder<'b>,
    slot: Slot,
    facts: &'a SlotFacts,
}

impl Step<'_, '_, '_> {
    fn lift(&mut self, insn: Insn, labels: &BTreeMap<Slot, Block>) -> Result<(), Stuck> {
        let op = match insn {
            Insn::Alu { width, op, dst, src } => self.arithmetic(width, op, dst, src),
            Insn::Neg { width, dst } => Op::alu(width, AluOp::Sub, 0, self.read(dst)),
            Insn::MovSx { width, from, src, .. } => {
                let value = self.read(src);
                if self.most(Operand::Reg(src)) <= mask(from) >> 1 {
                    Op::copy(value)
                } else {
                    self.sign_extend(width, from, value)
                }
            }
            Insn::Swap { order: ByteOrder::Little, size, dst } => {
                Op::alu(Width::W64, AluOp::And, self.read(dst), mask(size))
            }
            Insn::Swap { size, dst, .. } => Op::Swap(size, self.read(dst)),
            Insn::LoadImm64 { value, .. } => Op::copy(value),
            // Each call then gets its map by name, which is how ports find it.
            Insn::LoadMap { map, .. } if self.lifter.has_relaid_maps => Op::copy(u64::from(map.0) + 1),
            Insn::LoadMap { map, .. } => Op::Map(map),
            // Its one use is inlined.
            Insn::LoadFunction { .. } => Op::copy(0),
            Insn::LoadMapValue { map, offset, .. } => self.data_address(map, offset),
            Insn::Load { size, signed, base, offset, .. } => {
                let address = self.address(base);
                let value = self.load(&address, offset.into(), size)?;
                if signed { self.sign_extend(Width::W64, size, value) } else { Op::copy(value) }
            }
            Insn::Store { size, base, offset, src } => {
                let (address, value) = (self.address(base), self.operand(src));
                return self.store(&address, offset.into(), size, value);
            }
            Insn::Atomic { width, op, base, offset, src } => {
                return self.atomic(op, base, offset.into(), width.size(), src);
            }
            Insn::LoadPacket { size, index, offset } => self.legacy_load(size, index, offset),
            Insn::CallHelper { helper } => self.call_helper(helper)?,
            Insn::Call { target } => return self.call_function(target),
            Insn::Jump { .. } | Insn::Branch { .. } | Insn::Exit => {
                self.jump(insn, insn.target().map(|target| labels[&target]));
                return Ok(());
            }
            Insn::Unknown { .. } => {
                return Err(Stuck::Unsupported(self.slot, "is none that the card has"));
            }
        };
        self.builder.assign(self.variable(insn.defines().expect("it has a result")), op);
        Ok(())
    }

    fn variable(&self, reg: Reg) -> Var {
        self.lifter.current().registers[reg.index()]
    }

    fn read(&mut self, reg: Reg) -> Value {
        match reg {
            Reg::R10 => self.builder.value(Op::FrameAddress(self.lifter.current().frame)).into(),
            _ => self.variable(reg).into(),
        }
    }

    fn operand(&mut self, operand: Operand) -> Value {
        match operand {
            Operand::Reg(reg) => self.read(reg),
            Operand::Imm(imm) => Value::Const(imm as u64),
        }
    }

    /// The greatest value that the operand has on any execution.
    fn most(&self, operand: Operand) -> u64 {
        match operand {
            Operand::Reg(reg) => self.lifter.input.ranges.before(self.slot, reg).umax(),
            Operand::Imm(imm) => imm as u64,
        }
    }

    fn may_be_pointer(&self, reg: Reg) -> bool {
        self.facts.kinds(reg).may_be_pointer() && !self.points_to_frozen(reg)
    }

    fn arithmetic(&mut self, width: Width, op: AluOp, dst: Reg, src: Operand) -> Op {
        let mut right = self.operand(src);
        let from_pointer = src.reg().is_some_and(|src| self.may_be_pointer(src));
        // In 64 bits a counter's steps can be moved into the addresses that are made of it.
        let keeps_counters_wide = self.lifter.input.speed.unroll > 0;
        match (op, width) {
            (AluOp::Mov, Width::W64) => return Op::copy(right),
            (AluOp::Mov, Width::W32) if keeps_counters_wide && !from_pointer && self.most(src) <= LOW => {
                return Op::copy(right);
            }
            (AluOp::Mov, Width::W32) if from_pointer => return Op::Pointer { width, op, left: right, right },
            (AluOp::Mov, Width::W32) => return Op::zero_extend(right),
            _ => {}
        }
        if from_pointer || self.may_be_pointer(dst) {
            let [left, right] = [Operand::Reg(dst), src].map(|operand| self.pointer_operand(operand));
            let (left, right) =
                if op == AluOp::Add && !self.may_be_pointer(dst) { (right, left) } else { (left, right) };
            return Op::Pointer { width, op, left, right };
        }
        let left = self.read(dst);
        if let Some(src) = src.reg().filter(|_| op.is_shift() || op.is_division()) {
            right = self.lifter.input.ranges.before(self.slot, src).as_constant().map_or(right, Value::Const);
        }
        let (most_left, most_right) = (self.most(Operand::Reg(dst)), self.most(src));
        let is_step = op == AluOp::Add && right.constant().is_some_and(|step| step <= unroll::MAX_STEP);
        if keeps_counters_wide && is_step && most_left <= LOW - unroll::MAX_STEP {
            return Op::alu(Width::W64, op, left, right);
        }
        let result_is_narrow = self.lifter.input.ranges.before(Slot(self.slot.0 + 1), dst).umax() <= LOW;
        let can_narrow = match op {
            AluOp::Add | AluOp::Sub | AluOp::And | AluOp::Or | AluOp::Xor => result_is_narrow,
            AluOp::Lsh => result_is_narrow && most_right < 32,
            AluOp::Rsh => most_left <= LOW && most_right < 32,
            AluOp::Div | AluOp::Mod => most_left.max(most_right) <= LOW,
            _ => false,
        };
        Op::alu(if can_narrow { Width::W32 } else { width }, op, left, right)
    }

    fn sign_extend(&mut self, width: Width, from: Size, value: Value) -> Op {
        if from == Size::Word {
            return Op::alu(width, AluOp::Arsh, self.builder.alu(width, AluOp::Lsh, value, 32), 32);
        }
        // Unlike a pair of shifts, this can be narrowed, and its mask is often not needed.
        let sign = 1 << (from.bits() - 1);
        let low = self.builder.alu(Width::W32, AluOp::And, value, mask(from));
        Op::alu(width, AluOp::Sub, self.builder.alu(Width::W32, AluOp::Xor, low, sign), sign)
    }

    fn jump(&mut self, insn: Insn, target: Option<Block>) {
        let end = match (insn, target) {
            (Insn::Branch { .. }, _) if !self.facts.may_jump() => return,
            // The context is never null, and the card has none to test.
            (Insn::Branch { cond: cond @ (Cond::Eq | Cond::Ne), left, right, .. }, Some(taken))
                if self.facts.kinds(left) == Kinds::CONTEXT && self.most(right) == 0 =>
            {
                if cond == Cond::Eq {
                    return;
                }
                End::Goto(taken)
            }
            (Insn::Branch { width, cond, left, right, .. }, Some(taken)) if self.facts.may_fall_through() => {
                let limit = if cond.is_signed() { LOW >> 1 } else { LOW };
                let is_narrow = self.most(Operand::Reg(left)).max(self.most(right)) <= limit;
                let width = if is_narrow { Width::W32 } else { width };
                let test = Test::new(width, cond, self.read(left), self.operand(right));
                return self.builder.branch(test, taken);
            }
            (_, Some(target)) => End::Goto(target),
            (_, None) => match self.lifter.current().returns {
                Some((result, next)) => {
                    self.builder.assign(result, Op::copy(self.variable(Reg::R0)));
                    End::Goto(next)
                }
                None => End::Return((self.facts.kinds(Reg::R0) != Kinds::UNINIT).then(|| self.read(Reg::R0))),
            },
        };
        self.builder.leave(end);
    }

    /// Whether some path from here may read `reg` before it is assigned again.
    fn is_read_later(&self, reg: Reg) -> bool {
        let program = self.lifter.input.program;
        let (mut pending, mut seen) = (vec![Slot(self.slot.0 + 1)], BTreeSet::new());
        while let Some(slot) = pending.pop() {
            let Some(facts) = self.lifter.facts_at(slot).filter(|_| seen.insert(slot)) else { continue };
            let insn = program.code[slot];
            if insn.uses().any(|used| used == reg) || calls::may_pass(program, insn, facts, reg) {
                return true;
            }
            if insn.defines() != Some(reg) && !(insn.clobbers_arguments() && Reg::ARGUMENTS.contains(&reg)) {
                pending.extend(insn.falls_through().then(|| slot.after(insn)));
                pending.extend(insn.target().filter(|_| !insn.clobbers_arguments()));
            }
        }
        false
    }
}
