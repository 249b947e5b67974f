//! The walk over every path of a program.
//!
//! It is depth first, and takes the side of a jump that falls through first, as Linux does. Each instruction
//! is checked against the current [`State`] and then applied to it:
//!
//! - [`alu`], [`branch`], [`memory`], [`calls`] and [`helper_calls`] hold the rules for each kind;
//! - [`callbacks`] and [`iterators`] follow the loops that helpers run;
//! - [`prune`] ends paths that add nothing, using [`covers`] and the marks that [`history`] collects;
//! - [`induction`] is a shortcut through counted loops;
//! - [`loops`] explains a walk that does not end.

mod alu;
mod branch;
mod callbacks;
mod calls;
mod covers;
mod helper_calls;
mod history;
mod induction;
mod iterators;
mod loops;
mod memory;
mod progress;
mod prune;
mod stack;
mod stack_access;
mod state;
mod ties;

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use xdpfit_bpf::{Insn, Operand, Program, Reg, Slot, Width};

use crate::location::Location;
use crate::paths::{Recorder, Step};
use crate::refusal::Limit;
use crate::structure::{LATEST_CHAIN_LIMIT, STACK_LIMIT, check_call_chains, may_goto_target};
use crate::{Context, Facts, Kernel, Options, Pointer, Reason, Refusal, Region, Scalar, SlotFacts};
use crate::{StackByte, Value};
pub(crate) use calls::GlobalCalls;
use calls::GlobalFunctions;
use history::{History, Provenance};
use induction::Runs;
use loops::Trails;
use prune::{KeptStates, Point};
pub(crate) use stack::{slot_of, slots_of};
use state::{Cell, State};

/// The most paths that may wait for their turn.
const PENDING_LIMIT: usize = 8192;

/// A walk that summarizes loops gives up when it has visited each instruction this often, on average.
const SUMMARY_VISITS: u32 = 32;

/// The state of one path, just before an instruction.
pub struct Visit<'a>(&'a State);

impl Visit<'_> {
    /// The instruction.
    pub fn slot(&self) -> Slot {
        self.0.slot
    }

    /// How many calls deep the path is: 0 in the entry function, and in a global function.
    pub fn depth(&self) -> u8 {
        self.0.depth()
    }

    /// How many instructions the path has come through before this one.
    pub(crate) fn position(&self) -> usize {
        self.0.length as usize - 1
    }

    /// What `reg` holds.
    pub fn reg(&self, reg: Reg) -> &Value {
        self.0.value(reg)
    }

    /// What is known of the byte at `offset` from the frame pointer of the frame at `depth`.
    pub fn stack_byte(&self, depth: u8, offset: i64) -> StackByte {
        let exists = depth <= self.depth() && (-i64::from(STACK_LIMIT)..0).contains(&offset);
        if exists { self.0.stack(depth).byte(offset) } else { StackByte::Unwritten }
    }
}

/// What an instruction did to its path.
enum Next {
    /// It goes on with the following instruction.
    Following,
    /// It goes on where the instruction has put it.
    Elsewhere,
    /// It has ended.
    End,
}

struct Walk<'a> {
    program: &'a Program,
    kernel: Kernel,
    exact_verdict: bool,
    keep_null_tests: bool,
    always_precise: &'a BTreeSet<(Slot, Reg)>,
    observer: &'a mut dyn FnMut(&Visit<'_>),
    points: Vec<Point>,
    state: Box<State>,
    #[expect(clippy::vec_box, reason = "a state is large, and would be copied in and out")]
    pending: Vec<Box<State>>,
    kept: KeptStates,
    history: History,
    trails: Trails,
    runs: Runs,
    step_limit: u32,
    globals: GlobalFunctions,
    /// A region that each load or store has accessed.
    accessed: FxHashMap<Slot, Region>,
    facts: Facts,
    /// How many jumps, calls and exits were visited.
    jumps: u32,
    last_id: u32,
    /// Whether Linux would have to remember the current instruction, to retrace the path later.
    is_remembered: bool,
    recorder: Option<Recorder>,
    /// With a recorder, the step before the current one.
    step_before: Option<Step>,
}

/// Walks a program that has passed the structural checks, an iteration of a loop at a time.
pub(crate) fn walk(
    program: &Program,
    options: &Options,
    global_calls: GlobalCalls,
    observer: &mut dyn FnMut(&Visit<'_>),
) -> Result<Facts, Refusal> {
    Walk::new(program, options, global_calls, &[], observer).finish().map(|walk| walk.facts)
}

/// The graph of the same walk, through global functions too.
pub(crate) fn record_paths(program: &Program, options: &Options) -> Option<Recorder> {
    let ignore = &mut |_: &Visit<'_>| {};
    let walk = Walk::new(program, options, GlobalCalls::Followed, &[], ignore);
    Walk { recorder: Some(Recorder::default()), ..walk }.finish().ok()?.recorder
}

/// The facts of a program with loops, if `options` allow summarizing those and that is enough to verify it.
pub(crate) fn summarize(program: &Program, options: &Options, global_calls: GlobalCalls) -> Option<Facts> {
    let heads =
        options.summarize_loops.then(|| induction::loop_heads(program)).filter(|heads| !heads.is_empty())?;
    Walk::new(program, options, global_calls, &heads, &mut |_| {}).finish().ok().map(|walk| walk.facts)
}

impl<'a> Walk<'a> {
    fn new(
        program: &'a Program,
        options: &'a Options,
        global_calls: GlobalCalls,
        loop_heads: &[Slot],
        observer: &'a mut dyn FnMut(&Visit<'_>),
    ) -> Self {
        let (mut facts, mut history) = (Facts::default(), History::default());
        facts.narrow_definitions = vec![false; program.code.len()];
        let mut state = Box::new(State::new(facts.add_root(Slot(0)), Slot(0), history.start_segment(None)));
        state.write(Reg::R1, state.fresh(Value::Pointer(Pointer::to(Region::Context))));
        Self {
            program,
            kernel: options.kernel,
            exact_verdict: options.exact_verdict,
            keep_null_tests: options.keep_null_tests,
            always_precise: &options.always_precise,
            observer,
            points: Point::find_all(program, loop_heads),
            state,
            pending: Vec::new(),
            kept: KeptStates::default(),
            history,
            trails: Trails::default(),
            runs: Runs::new(options.step_limit / 2),
            step_limit: match loop_heads {
                [] => options.step_limit,
                _ => (SUMMARY_VISITS * program.code.end().0.max(SUMMARY_VISITS)).min(options.step_limit / 4),
            },
            globals: GlobalFunctions::new(global_calls),
            accessed: FxHashMap::default(),
            facts,
            jumps: 0,
            last_id: 0,
            is_remembered: false,
            recorder: None,
            step_before: None,
        }
    }

    /// Follows every path to its end.
    fn finish(mut self) -> Result<Self, Refusal> {
        loop {
            self.follow_path()?;
            match self.pending.pop().or_else(|| self.start_separate_function().map(Box::new)) {
                Some(state) => self.state = state,
                None => break,
            }
        }
        let limit = if self.is_exactly_latest() { LATEST_CHAIN_LIMIT } else { STACK_LIMIT };
        check_call_chains(self.program, &self.facts, limit)?;
        self.facts.kernel_marks = std::mem::take(&mut self.history.read_wide);
        Ok(self)
    }

    fn follow_path(&mut self) -> Result<(), Refusal> {
        loop {
            let slot = self.state.slot;
            let (insn, point) = (self.program.code[slot], self.points[slot.index()]);
            self.facts.steps += 1;
            self.state.length += 1;
            if self.facts.steps > self.step_limit {
                return Err(self.too_complex(Limit::Steps));
            }
            if point.is_head {
                self.summarize_iterations();
            }
            if point.compares && self.try_prune()? {
                return Ok(());
            }
            if point.is_head && self.state.run.is_none() {
                self.begin_run();
            }
            self.is_remembered = false;
            if point.is_landing {
                self.remember();
            }
            (self.observer)(&Visit(&self.state));
            self.record_operands(insn);
            self.record_step(insn);
            match self.execute(insn)? {
                Next::Following => self.state.slot = slot.after(insn),
                Next::Elsewhere => {}
                Next::End => {
                    self.history.end_path(&self.state.segment);
                    return Ok(());
                }
            }
        }
    }

    fn record_operands(&mut self, insn: Insn) {
        let facts = self.facts.at_mut(self.state.frame().context, self.state.slot);
        facts.note_kinds(self.state.regs.iter().map(|cell| &cell.value));
        for reg in insn.uses() {
            if let Value::Pointer(pointer) = self.state.value(reg) {
                facts.note_pointer(reg, pointer);
            }
        }
        if !self.always_precise.is_empty() {
            let slot = self.state.slot;
            for &(_, reg) in self.always_precise.range((slot, Reg::R0)..=(slot, Reg::R10)) {
                self.require_precise(reg);
            }
        }
    }

    fn record_step(&mut self, insn: Insn) {
        let Some(recorder) = &mut self.recorder else { return };
        let packet_length = match insn {
            Insn::Load { size, base, offset, .. } | Insn::Store { size, base, offset, .. } => {
                let pointer =
                    self.state.value(base).pointer().filter(|pointer| pointer.region == Region::Packet);
                pointer.map_or(0, |pointer| {
                    pointer.min_offset().saturating_add(i64::from(offset) + i64::from(size.bytes()))
                })
            }
            _ => 0,
        };
        self.step_before = self.state.last_step;
        let step = recorder.add(self.step_before, self.state.slot, packet_length.try_into().unwrap_or(0));
        self.state.last_step = Some(step);
    }

    fn execute(&mut self, insn: Insn) -> Result<Next, Refusal> {
        if insn.defines() == Some(Reg::R10) {
            return Err(self.refuse(Reason::FramePointerWritten));
        }
        match insn {
            Insn::Alu { width, op, dst, src } => self.alu(width, op, dst, src)?,
            Insn::Neg { width, dst } => self.negate(width, dst)?,
            Insn::MovSx { width, from, dst, src } => self.sign_extend(width, from, dst, src)?,
            Insn::Swap { order, size, dst } => self.swap(order, size, dst)?,
            Insn::LoadImm64 { dst, value } => self.define_value(dst, Value::Scalar(Scalar::constant(value))),
            Insn::LoadMap { dst, map } => {
                self.define_value(dst, Value::Pointer(Pointer::to(Region::Map(map))))
            }
            Insn::LoadMapValue { dst, map, offset } => {
                let pointer = Pointer { offset: offset as i32, ..Pointer::to(Region::MapValue(map)) };
                self.define_value(dst, Value::Pointer(pointer));
            }
            Insn::LoadFunction { dst, target } => self.load_function(dst, target)?,
            Insn::Load { size, signed, dst, base, offset } => self.load(size, signed, dst, base, offset)?,
            Insn::Store { size, base, offset, src } => self.store(size, base, offset, src)?,
            Insn::Atomic { width, op, base, offset, src } => self.atomic(width, op, base, offset, src)?,
            Insn::LoadPacket { index, .. } => self.load_packet(index)?,
            _ => return self.transfer_control(insn),
        }
        Ok(Next::Following)
    }

    fn transfer_control(&mut self, insn: Insn) -> Result<Next, Refusal> {
        self.jumps += 1;
        match insn {
            Insn::Jump { target, .. } => {
                self.trails.jump(&mut self.state, target);
                Ok(Next::Elsewhere)
            }
            Insn::Branch { width, cond, left, right, target } => {
                self.branch(width, cond, left, right, target)
            }
            Insn::Call { target } => self.call(target),
            Insn::CallHelper { helper } => self.call_helper(helper).map(|()| Next::Following),
            Insn::Exit => self.exit(),
            _ => match may_goto_target(self.state.slot, insn) {
                Some(target) => self.may_goto(target),
                None => Err(self.refuse(Reason::InvalidInstruction)),
            },
        }
    }

    /// Leaves `other` to be walked once the current path is done.
    fn postpone(&mut self, other: Box<State>) -> Result<(), Refusal> {
        if self.pending.len() == PENDING_LIMIT {
            return Err(self.too_complex(Limit::PendingJumps));
        }
        self.history.fork(&other.segment);
        self.pending.push(other);
        Ok(())
    }

    /// Whether the rules are those of Linux 7.3 even where they do not suit a compiler.
    fn is_exactly_latest(&self) -> bool {
        self.exact_verdict && self.kernel == Kernel::Latest
    }

    fn too_complex(&self, limit: Limit) -> Refusal {
        self.trails.too_complex(self.program, &self.state, limit, self.facts.steps)
    }

    fn refuse(&self, reason: Reason) -> Refusal {
        Refusal::new(self.state.slot, reason)
    }

    /// A refusal for which the value in `reg` is to blame.
    fn refuse_value(&self, reg: Reg, reason: Reason) -> Refusal {
        self.refuse(reason).because(self.state.regs[reg.index()].cause)
    }

    fn context(&self) -> Context {
        self.state.frame().context
    }

    fn slot_facts(&mut self) -> &mut SlotFacts {
        self.facts.at_mut(self.context(), self.state.slot)
    }

    fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn remember(&mut self) {
        self.state.segment.remembered += u32::from(!std::mem::replace(&mut self.is_remembered, true));
    }

    /// Reads the low `width` of `reg`. The copy's source is in terms of the current segment.
    fn read(&mut self, reg: Reg, width: Width) -> Result<Cell, Refusal> {
        let (location, cell) = (self.state.location(reg), &self.state.regs[reg.index()]);
        if cell.value == Value::Uninit {
            return Err(self.refuse_value(reg, Reason::Uninitialized(reg)));
        }
        if reg != Reg::R10 {
            self.history.note_read(&self.state.segment, location, width);
        }
        let cell = &mut self.state.regs[reg.index()];
        cell.source = self.history.source(&self.state.segment, location, cell);
        if let Some(definition) = cell.narrow_definition.take_if(|_| width == Width::W64) {
            self.history.read_wide.insert(definition);
        }
        Ok(*cell)
    }

    fn read_operand(&mut self, operand: Operand, width: Width) -> Result<Cell, Refusal> {
        match operand {
            Operand::Reg(reg) => self.read(reg, width),
            Operand::Imm(imm) => Ok(self.state.fresh_scalar(Scalar::immediate(imm))),
        }
    }

    /// Reads `reg` as an argument of a helper or a global function.
    fn read_argument(&mut self, reg: Reg) -> Result<Value, Refusal> {
        let value = self.read(reg, Width::W64)?.value;
        if let Value::Pointer(pointer) = &value {
            self.slot_facts().note_pointer(reg, pointer);
        }
        Ok(value)
    }

    /// Writes the result of an instruction that defines the low `width` of `reg`.
    fn define(&mut self, reg: Reg, width: Width, mut cell: Cell) {
        cell.narrow_definition = (width == Width::W32).then_some(self.state.slot);
        self.facts.narrow_definitions[self.state.slot.index()] |= width == Width::W32;
        self.state.write(reg, cell);
    }

    fn define_value(&mut self, reg: Reg, value: Value) {
        self.state.write(reg, self.state.fresh(value));
    }

    /// The source of the value at `location`, in terms of the current segment.
    fn source_at(&mut self, location: Location) -> Provenance {
        let segment = &self.state.segment;
        self.state.cell(location).map_or(segment.start, |cell| self.history.source(segment, location, cell))
    }

    /// Notes that the path relies on the bounds of the number in `reg`, if it holds one.
    fn require_precise(&mut self, reg: Reg) {
        let source = self.source_at(self.state.location(reg));
        self.history.note_precise(&self.state.segment, source);
    }
}
