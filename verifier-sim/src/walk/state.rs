//! Everything that is known at one point of one path.
//!
//! States are copied at every fork and checkpoint, so stacks and the registers of suspended callers are
//! shared between the copies until one of them changes.

use std::rc::Rc;

use smallvec::SmallVec;
use xdpfit_bpf::{Reg, Slot, Width};

use super::history::{CheckpointId, Provenance};
use super::induction::RunId;
use super::loops::Trail;
use super::stack::Stack;
use super::ties::Tie;
use crate::location::{InFrame, Location, Locations};
use crate::{Cause, Context, Pointer, Region, Scalar, Step, Value};

/// A value, with what the walk knows of its past.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cell {
    pub(super) value: Value,
    /// For a number, the other cells that a comparison of it says something about.
    pub(super) link: Option<Link>,
    /// How it relates to the start of this iteration of a loop.
    pub(super) tie: Option<Tie>,
    /// For a number, what it was computed from.
    pub(super) source: Provenance,
    /// The 32-bit instruction that wrote this register.
    pub(super) narrow_definition: Option<Slot>,
    /// What to point at if a use of the value is refused.
    pub(super) cause: Option<(Slot, Cause)>,
}

impl Cell {
    pub(super) fn new(value: Value, source: Provenance) -> Self {
        Self { value, link: None, tie: None, source, narrow_definition: None, cause: None }
    }
}

/// Says that a number equals the unknown `id`, plus a constant if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub(super) id: u32,
    pub(super) addend: Option<(i32, Width)>,
}

/// One call in progress.
#[derive(Clone, Debug)]
pub(super) struct Frame {
    pub(super) context: Context,
    pub(super) function: Slot,
    /// The call that made this frame, unless it is the outermost.
    pub(super) call_site: Option<Slot>,
    pub(super) stack: Rc<Stack>,
    /// R6 to R9, while a callee runs.
    saved: Option<Rc<[Cell; 4]>>,
    /// For a callback, R1 to R4 of the helper that called it.
    pub(super) held: Option<Rc<[Cell; 4]>>,
    /// How often the helper that this frame is calling has called back so far.
    pub(super) callbacks: u32,
}

impl Frame {
    fn new(context: Context, function: Slot, call_site: Option<Slot>) -> Self {
        Self { context, function, call_site, stack: Rc::default(), saved: None, held: None, callbacks: 0 }
    }
}

#[derive(Clone, Debug)]
pub(super) struct State {
    /// The instruction that comes next.
    pub(super) slot: Slot,
    pub(super) regs: [Cell; 11],
    /// Outermost first, and never empty.
    pub(super) frames: SmallVec<[Frame; 2]>,
    /// The objects that must be released, with the calls that acquired them.
    pub(super) references: SmallVec<[(u32, Slot); 2]>,
    /// The region and id of the map value whose spin lock is held.
    pub(super) lock: Option<(Region, u32)>,
    /// How often the path has gone round a loop that is known to end: one that the kernel bounds, or a run.
    pub(super) iterations: u32,
    /// The loop that the path entered last, if loops are summarized.
    pub(super) run: Option<RunId>,
    pub(super) trail: Trail,
    /// The steps of this path alone.
    pub(super) length: u32,
    /// The latest of them, if they are recorded.
    pub(super) last_step: Option<Step>,
    /// The latest comparison with the packet that proved nothing because a pointer had been lost.
    pub(super) spoiled_check: Option<(Slot, Cause)>,
    pub(super) segment: Segment,
}

/// The part of a path since its last checkpoint.
#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub(super) parent: Option<CheckpointId>,
    /// The source of a number that depends on nothing. Any older source belongs to an earlier segment.
    pub(super) start: Provenance,
    pub(super) written: Locations,
    /// How many instructions Linux would have had to remember. It starts a new segment when they are many.
    pub(super) remembered: u32,
}

impl State {
    /// The start of a function that has no caller, with no register set but the frame pointer.
    pub(super) fn new(context: Context, function: Slot, segment: Segment) -> Self {
        let mut state = Self {
            slot: function,
            regs: [Cell::new(Value::Uninit, segment.start); 11],
            frames: SmallVec::new(),
            references: SmallVec::new(),
            lock: None,
            iterations: 0,
            run: None,
            trail: Trail::default(),
            length: 0,
            last_step: None,
            spoiled_check: None,
            segment,
        };
        state.frames.push(Frame::new(context, function, None));
        state.set_frame_pointer();
        state
    }

    pub(super) fn depth(&self) -> u8 {
        self.frames.len() as u8 - 1
    }

    pub(super) fn frame(&self) -> &Frame {
        &self.frames[usize::from(self.depth())]
    }

    pub(super) fn frame_mut(&mut self) -> &mut Frame {
        let depth = usize::from(self.depth());
        &mut self.frames[depth]
    }

    pub(super) fn location(&self, reg: Reg) -> Location {
        Location::reg(self.depth(), reg)
    }

    pub(super) fn value(&self, reg: Reg) -> &Value {
        &self.regs[reg.index()].value
    }

    /// A cell for a value that depends on no other.
    pub(super) fn fresh(&self, value: Value) -> Cell {
        Cell::new(value, self.segment.start)
    }

    /// A cell for a number that depends on no other.
    pub(super) fn fresh_scalar(&self, scalar: Scalar) -> Cell {
        self.fresh(Value::Scalar(scalar))
    }

    /// Overwrites `reg`, which hides its old value from later reads.
    pub(super) fn write(&mut self, reg: Reg, cell: Cell) {
        self.regs[reg.index()] = cell;
        self.segment.written.insert(self.location(reg));
    }

    pub(super) fn stack(&self, depth: u8) -> &Stack {
        &self.frames[usize::from(depth)].stack
    }

    pub(super) fn stack_mut(&mut self, depth: u8) -> &mut Stack {
        Rc::make_mut(&mut self.frames[usize::from(depth)].stack)
    }

    /// The value at `location`. A stack slot has one only while it holds a spilled register.
    pub(super) fn cell(&self, location: Location) -> Option<&Cell> {
        let frame = self.frames.get(usize::from(location.depth()))?;
        match (location.in_frame(), &frame.saved) {
            (InFrame::Reg(reg), Some(saved)) if reg >= Reg::R6 => saved.get(reg.index() - Reg::R6.index()),
            (InFrame::Reg(reg), _) => Some(&self.regs[reg.index()]),
            (InFrame::Spill(slot), _) => frame.stack.slot(slot).spill(),
            (InFrame::Held(argument), _) => frame.held.as_ref()?.get(argument),
        }
    }

    pub(super) fn cell_mut(&mut self, location: Location) -> Option<&mut Cell> {
        let frame = self.frames.get_mut(usize::from(location.depth()))?;
        match (location.in_frame(), &mut frame.saved) {
            (InFrame::Reg(reg), Some(saved)) if reg >= Reg::R6 => {
                Rc::make_mut(saved).get_mut(reg.index() - Reg::R6.index())
            }
            (InFrame::Reg(reg), _) => Some(&mut self.regs[reg.index()]),
            (InFrame::Spill(slot), _) => Rc::make_mut(&mut frame.stack).spill_mut(slot),
            (InFrame::Held(argument), _) => Rc::make_mut(frame.held.as_mut()?).get_mut(argument),
        }
    }

    /// Visits every value but the frame pointer, innermost frame first.
    pub(super) fn for_each_cell(&self, mut visit: impl FnMut(Location, &Cell)) {
        for (depth, frame) in (0..=self.depth()).zip(&self.frames).rev() {
            let (regs, cells) = match &frame.saved {
                Some(saved) => (&Reg::CALLEE_SAVED[..], &saved[..]),
                None => (&Reg::ALL[..Reg::R10.index()], &self.regs[..]),
            };
            for (&reg, cell) in regs.iter().zip(cells) {
                visit(Location::reg(depth, reg), cell);
            }
            for (slot, cell) in frame.stack.spills() {
                visit(Location::spill(depth, slot), cell);
            }
            for (argument, cell) in frame.held.iter().flat_map(|held| held.iter()).enumerate() {
                visit(Location::held(depth, argument), cell);
            }
        }
    }

    /// Where the values that `wanted` picks are.
    pub(super) fn find(&self, wanted: impl Fn(Location, &Cell) -> bool) -> SmallVec<[Location; 16]> {
        let mut found = SmallVec::new();
        self.for_each_cell(|location, cell| {
            if wanted(location, cell) {
                found.push(location);
            }
        });
        found
    }

    /// Applies `change` to every value that `wanted` picks.
    pub(super) fn update_cells(
        &mut self,
        wanted: impl Fn(Location, &Cell) -> bool,
        change: impl Fn(Location, &mut Cell),
    ) {
        for location in self.find(wanted) {
            if let Some(cell) = self.cell_mut(location) {
                change(location, cell);
            }
        }
    }

    /// Applies `change` to every pointer that `wanted` picks.
    pub(super) fn update_pointers(
        &mut self,
        wanted: impl Fn(&Pointer) -> bool,
        change: impl Fn(&mut Pointer),
    ) {
        self.update_cells(
            |_, cell| cell.value.pointer().is_some_and(&wanted),
            |_, cell| {
                if let Value::Pointer(pointer) = &mut cell.value {
                    change(pointer);
                }
            },
        );
    }

    /// Turns every pointer that `wanted` picks into `number`, blaming the current instruction.
    pub(super) fn lose_pointers(&mut self, wanted: impl Fn(&Pointer) -> bool, number: Scalar, cause: Cause) {
        let lost = Cell { cause: Some((self.slot, cause)), ..self.fresh_scalar(number) };
        self.update_cells(|_, cell| cell.value.pointer().is_some_and(&wanted), |_, cell| *cell = lost);
    }

    /// Leaves R1 to R5 uninitialized, blaming the call at `call`.
    pub(super) fn clobber_arguments(&mut self, call: Slot) {
        let clobbered = Cell { cause: Some((call, Cause::Clobbered)), ..self.fresh(Value::Uninit) };
        for reg in Reg::ARGUMENTS {
            self.write(reg, clobbered);
        }
    }

    /// Suspends the current frame at its call, and starts `function`.
    pub(super) fn push_frame(&mut self, context: Context, function: Slot) {
        let (caller, uninit) = (usize::from(self.depth()), self.fresh(Value::Uninit));
        let saved = Reg::CALLEE_SAVED.map(|reg| std::mem::replace(&mut self.regs[reg.index()], uninit));
        self.frames[caller].saved = Some(Rc::new(saved));
        let call_site = Some(std::mem::replace(&mut self.slot, function));
        self.frames.push(Frame::new(context, function, call_site));
        self.segment.written.insert_frame(self.depth());
        self.write(Reg::R0, uninit);
        self.set_frame_pointer();
    }

    /// Resumes the caller, whose call is at `call`.
    pub(super) fn pop_frame(&mut self, call: Slot) {
        self.frames.pop();
        let caller = usize::from(self.depth());
        if let Some(saved) = self.frames[caller].saved.take() {
            self.regs[Reg::R6.index()..Reg::R10.index()].copy_from_slice(&*saved);
        }
        self.clobber_arguments(call);
        self.set_frame_pointer();
        self.slot = Slot(call.0 + 1);
    }

    fn set_frame_pointer(&mut self) {
        let region = Region::Stack { depth: self.depth(), function: self.frame().function };
        self.regs[Reg::R10.index()] = self.fresh(Value::Pointer(Pointer::to(region)));
    }
}
