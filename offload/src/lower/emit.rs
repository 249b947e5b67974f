//! Laying out blocks and functions, and spelling each operation as instructions.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cranelift_entity::{EntitySet, SecondaryMap};
use xdpfit_bpf::{AluOp, AtomicOp, ByteOrder, Code, Insn, Operand, Program, Reg, Size, Slot, Width};

use crate::Rule;
use crate::faults::Faults;
use crate::ir::{
    Argument, Block, Body, Callee, End, Inst, LOW, Location, Op, Space, Test, Value, Var, is_commutative,
};
use crate::lift::Verified;
use crate::plan::{Pass, Plan};
use crate::stuck::Stuck;
use xdpfit_driver_model::internals::SAVE_CONTEXT;

/// The faults of a merged copy, all of which end once its load and store are no longer neighbours.
const COPY_FAULTS: [Rule; 5] = [
    Rule::CopyRegisterReused,
    Rule::CopyTailOffset,
    Rule::CopyChangesDirection,
    Rule::CopyOverlaps,
    Rule::FinalCopy,
];

#[derive(Clone)]
pub(crate) struct Emitted {
    pub(crate) program: Program,
    /// The instruction of the input that each slot stands for.
    pub(crate) origins: Vec<Slot>,
}

impl Emitted {
    pub(crate) fn unchanged(input: &Program) -> Self {
        Self { program: input.clone(), origins: (0..input.code.end().0).map(Slot).collect() }
    }
}

/// Links the functions as a loader will: each after the first that a depth-first walk finds to call it.
pub(crate) fn emit(
    view: &Verified<'_>,
    bodies: &[Body],
    plan: Plan,
    faults: &Faults,
) -> Result<Emitted, Stuck> {
    let input = view.program;
    let mut emitter = Emitter { code: Code::default(), origins: Vec::new(), origin: Slot(0), faults };
    let (mut functions, mut starts, mut pending) = (Vec::new(), BTreeMap::new(), vec![Slot(0)]);
    while let Some(old_start) = pending.pop() {
        if starts.contains_key(&old_start) {
            continue;
        }
        let start = emitter.code.end();
        starts.insert(old_start, start);
        let body = bodies.iter().find(|body| body.start == old_start).expect("each callee was lifted");
        emitter.function(body, &layout(body, plan, &view.speed.executions))?;
        let mut function = input.function_at(old_start).clone();
        function.slots = start..emitter.code.end();
        let calls = emitter.code.range(function.slots.clone()).rev();
        pending.extend(
            calls.filter_map(|(_, insn)| if let Insn::Call { target } = insn { Some(target) } else { None }),
        );
        functions.push(function);
    }

    let mut program = input.clone();
    program.code = Code::from_iter(emitter.code.iter().map(|(_, insn)| match insn {
        Insn::Call { target } => Insn::Call { target: starts[&target] },
        _ => insn,
    }));
    program.code.encode().map_err(|_| Stuck::Limit("a jump of more than 32,767 instructions"))?;
    program.lines.clear();
    for function in &functions {
        // The kernel wants a line at the start of each function.
        let old_start = starts.iter().find(|(_, new)| **new == function.slots.start).map(|(old, _)| old);
        let mut current = old_start.and_then(|old| input.lines.get(old));
        program.lines.extend(current.map(|line| (function.slots.start, line.clone())));
        for (slot, _) in program.code.range(function.slots.clone()) {
            if let Some(line) =
                input.line_at(emitter.origins[slot.index()]).filter(|&line| Some(line) != current)
            {
                current = Some(line);
                program.lines.insert(slot, line.clone());
            }
        }
    }
    program.functions = functions;
    Ok(Emitted { program, origins: emitter.origins })
}

/// Chains blocks so that most edges need no jump: first those that were taken most, if `executions` tells how often
/// each slot of the input ran, and then where a block has only one way to do without.
fn layout(body: &Body, plan: Plan, executions: &[u64]) -> Vec<Block> {
    let graph = body.graph();
    let mut edges = Vec::new();
    for &block in graph.order() {
        match body[block].end {
            End::Goto(next) => edges.push((0, block, next)),
            End::Branch { test, taken, otherwise } => {
                // With no label between them, packet loads on both sides of a branch can share a read.
                let rank = |next: Block| {
                    let loads_packet = body[next]
                        .insts
                        .iter()
                        .any(|inst| matches!(inst.op, Op::Load(place) if place.space == Space::Packet));
                    let goes_on = !matches!(body[next].end, End::Return(_));
                    if graph.only_predecessor(next).is_some() {
                        3 - u8::from(loads_packet) - u8::from(goes_on)
                    } else {
                        4
                    }
                };
                match test.cond.negated() {
                    None => edges.push((0, block, otherwise)),
                    Some(_) if plan.has(Pass::Reorder) => {
                        edges.extend([otherwise, taken].map(|next| (rank(next), block, next)))
                    }
                    Some(_) => edges.extend([(1, block, otherwise), (2, block, taken)]),
                }
            }
            End::Return(_) => {}
        }
    }
    let runs = |block: Block| {
        let count = |slot: Slot| executions.get(slot.index()).copied();
        match body[block].end {
            End::Branch { .. } => count(body[block].origin),
            _ => body[block].insts.iter().filter_map(|inst| count(inst.origin)).min(),
        }
    };
    edges.sort_by_cached_key(|&(rank, block, next)| (Reverse(graph.edge_count(block, next, runs)), rank));
    let (mut follower, mut is_led) = (SecondaryMap::<Block, Option<Block>>::new(), EntitySet::new());
    for (_, block, next) in edges {
        let closes_cycle =
            || std::iter::successors(Some(next), |&later| follower[later]).any(|later| later == block);
        if follower[block].is_none() && !is_led.contains(next) && !closes_cycle() {
            follower[block] = Some(next);
            is_led.insert(next);
        }
    }
    let heads = graph.order().iter().copied().filter(|&block| !is_led.contains(block));
    heads.flat_map(|head| std::iter::successors(Some(head), |&block| follower[block])).collect()
}

fn register(value: impl Into<Value>) -> Result<Reg, Stuck> {
    value.into().var().and_then(|var| var.reg()).ok_or_else(|| Stuck::bug("an operand has no register"))
}

/// A constant has been made to fit.
fn operand(value: Value) -> Result<Operand, Stuck> {
    value
        .constant()
        .map_or_else(|| register(value).map(Operand::Reg), |constant| Ok(Operand::Imm(constant as i32)))
}

fn address(place: Location) -> Result<(Reg, i16), Stuck> {
    Ok((
        register(place.base)?,
        place.offset.try_into().map_err(|_| Stuck::Limit("a frame of more than 32 KiB"))?,
    ))
}

struct Emitter<'a> {
    /// Calls have the starts of the input's functions as their targets.
    code: Code,
    origins: Vec<Slot>,
    origin: Slot,
    faults: &'a Faults,
}

impl Emitter<'_> {
    fn push(&mut self, insn: Insn) -> Slot {
        let slot = self.code.push(insn);
        self.origins.resize(self.code.len(), self.origin);
        slot
    }

    fn function(&mut self, body: &Body, order: &[Block]) -> Result<(), Stuck> {
        let (mut labels, mut jumps) = (SecondaryMap::<Block, Slot>::new(), Vec::new());
        for (position, &block) in order.iter().enumerate() {
            labels[block] = self.code.end();
            body[block].insts.iter().try_for_each(|inst| self.instruction(inst))?;
            self.origin = body[block].origin;
            let following = order.get(position + 1).copied();
            let next = match body[block].end {
                End::Return(_) => {
                    self.push(Insn::Exit);
                    continue;
                }
                End::Goto(next) => next,
                End::Branch { test: Test { width, cond, left, right }, taken, otherwise } => {
                    let (cond, target, next) = match cond.negated() {
                        Some(negated) if following == Some(taken) => (negated, otherwise, taken),
                        _ => (cond, taken, otherwise),
                    };
                    let branch = Insn::Branch {
                        width,
                        cond,
                        left: register(left)?,
                        right: operand(right)?,
                        target: Slot(0),
                    };
                    jumps.push((self.push(branch), target));
                    next
                }
            };
            if following != Some(next) {
                jumps.push((self.push(Insn::Jump { target: Slot(0), long: false }), next));
            }
        }
        for (slot, block) in jumps {
            let mut insn = self.code[slot];
            *insn.target_mut().expect("it is a jump") = labels[block];
            self.code.replace(slot, insn);
        }
        Ok(())
    }

    /// Adds a jump to the next instruction if one of `rules` was broken here. The kernel removes it, but
    /// the driver merges nothing across it.
    fn separate_for(&mut self, rules: &[Rule]) {
        if self.faults.any_at(self.origin, rules) {
            self.push(Insn::Jump { target: Slot(self.code.end().0 + 1), long: false });
        }
    }

    /// The open firmware may still be setting up the stack during the first word of a program. Nothing but
    /// the context can be stored so early, so R0 is free.
    fn wait_for_stack(&mut self) {
        if self.code.iter().all(|(_, insn)| insn == SAVE_CONTEXT) {
            self.push(Insn::Alu { width: Width::W32, op: AluOp::Mov, dst: Reg::R0, src: Operand::Imm(0) });
        }
    }

    fn instruction(&mut self, inst: &Inst) -> Result<(), Stuck> {
        self.origin = inst.origin;
        let dst = register(inst.dst.unwrap_or(Var::FRAME))?;
        match inst.op {
            Op::Copy(width, value) => self.copy(width, dst, value)?,
            Op::Alu { width, op, left, right } | Op::Pointer { width, op, left, right } => {
                self.arithmetic(width, op, dst, left, right)?
            }
            Op::Swap(size, value) => {
                self.copy(if size == Size::Double { Width::W64 } else { Width::W32 }, dst, value)?;
                self.push(Insn::Swap { order: ByteOrder::Big, size, dst });
            }
            Op::FrameAddress(offset) => self.frame_address(dst, offset),
            Op::Map(map) => drop(self.push(Insn::LoadMap { dst, map })),
            Op::Data(map, offset) => drop(self.push(Insn::LoadMapValue { dst, map, offset })),
            Op::Load(place) => {
                self.separate_for(&[Rule::SharedPacketRead]);
                self.load(dst, place)?;
                self.separate_for(&COPY_FAULTS);
            }
            Op::Store(place, value) => {
                self.wait_for_stack();
                self.store(place, register(value)?)?;
            }
            Op::AtomicAdd(place, value) => {
                let ((base, offset), width) =
                    (address(place)?, if place.bytes == 8 { Width::W64 } else { Width::W32 });
                self.push(Insn::Atomic {
                    width,
                    op: AtomicOp::Add { fetch: false },
                    base,
                    offset,
                    src: register(value)?,
                });
            }
            Op::Transfer { from, to } => {
                let unit = [4, 2]
                    .into_iter()
                    .find(|unit| from.bytes.is_multiple_of(*unit) && from.bytes > *unit)
                    .unwrap_or(1);
                for done in (0..from.bytes as i32).step_by(unit as usize) {
                    self.load(dst, from.part(done, unit))?;
                    self.store(to.part(done, unit), dst)?;
                }
                self.separate_for(&COPY_FAULTS);
            }
            Op::Call(callee, ref arguments) => self.call(callee, arguments),
            Op::Parameter(_) | Op::Phi(_) | Op::Conceal(_) => {
                return Err(Stuck::bug(format_args!("`{inst}` was not lowered")));
            }
        }
        Ok(())
    }

    fn copy(&mut self, width: Width, dst: Reg, value: Value) -> Result<(), Stuck> {
        let width = match value {
            Value::Var(var) if var.reg() == Some(dst) => return Ok(()),
            Value::Var(_) => width,
            Value::Const(..=LOW) => Width::W32,
            Value::Const(value) if i32::try_from(value as i64).is_ok() => Width::W64,
            Value::Const(value) => {
                self.push(Insn::LoadImm64 { dst, value });
                return Ok(());
            }
        };
        self.push(Insn::Alu { width, op: AluOp::Mov, dst, src: operand(value)? });
        Ok(())
    }

    fn arithmetic(
        &mut self,
        width: Width,
        op: AluOp,
        dst: Reg,
        mut left: Value,
        mut right: Value,
    ) -> Result<(), Stuck> {
        let is_dst = |value| register(value).is_ok_and(|reg| reg == dst);
        if is_commutative(op) && is_dst(right) {
            (left, right) = (right, left);
        }
        let only_zero_extends = (width, op, right) == (Width::W32, AluOp::And, Value::Const(LOW));
        if op == AluOp::Mov || (only_zero_extends && !is_dst(left)) {
            self.push(Insn::Alu { width, op: AluOp::Mov, dst, src: operand(left)? });
            return Ok(());
        }
        self.copy(width, dst, left)?;
        self.push(Insn::Alu { width, op, dst, src: operand(right)? });
        if width == Width::W32 && self.faults.any_at(self.origin, &[Rule::StaleHighHalf]) {
            self.push(Insn::Alu { width, op: AluOp::And, dst, src: Operand::Imm(-1) });
        }
        Ok(())
    }

    /// The driver gets R10 right only as the source of a move.
    fn frame_address(&mut self, dst: Reg, offset: i32) {
        self.push(Insn::Alu { width: Width::W64, op: AluOp::Mov, dst, src: Operand::Reg(Reg::R10) });
        if offset != 0 {
            self.push(Insn::Alu { width: Width::W64, op: AluOp::Add, dst, src: Operand::Imm(offset) });
        }
    }

    fn load(&mut self, dst: Reg, place: Location) -> Result<(), Stuck> {
        let (base, offset) = address(place)?;
        self.push(Insn::Load { size: place.size(), signed: false, dst, base, offset });
        Ok(())
    }

    fn store(&mut self, place: Location, src: Reg) -> Result<(), Stuck> {
        let (base, offset) = address(place)?;
        self.push(Insn::Store { size: place.size(), base, offset, src: Operand::Reg(src) });
        Ok(())
    }

    fn call(&mut self, callee: Callee, arguments: &[(Reg, Argument)]) {
        for &(dst, argument) in arguments {
            match argument {
                Argument::Value(_) => {}
                Argument::Map(map) => drop(self.push(Insn::LoadMap { dst, map })),
                Argument::Buffer(place) => self.frame_address(dst, place.offset),
            }
        }
        let copy = |dst, src| Insn::Alu { width: Width::W64, op: AluOp::Mov, dst, src: Operand::Reg(src) };
        let call = match callee {
            Callee::Atomic { width, op } => {
                self.code.push(copy(Reg::R0, Reg::R3));
                self.code.push(Insn::Atomic { width, op, base: Reg::R1, offset: 0, src: Reg::R2 });
                copy(Reg::R0, if op == AtomicOp::CompareExchange { Reg::R0 } else { Reg::R2 })
            }
            Callee::Helper(helper) => Insn::CallHelper { helper },
            Callee::Function(target) => Insn::Call { target },
            Callee::LegacyLoad { size, offset } => {
                Insn::LoadPacket { size, index: arguments.get(1).map(|&(reg, _)| reg), offset }
            }
        };
        self.push(call);
    }
}
