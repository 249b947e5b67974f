//! What the registers and the stack of the function under construction hold, and its two ends.

use xdpfit_bpf::{ProgramKind, Reg, Size};

use super::Generator;

/// Where a function keeps the context pointer.
pub(super) const CONTEXT_SLOT: &str = "*(u64 *)(r10 - 8)";
/// Where a pointer is spilled for a moment.
pub(super) const SPILL_SLOT: &str = "*(u64 *)(r10 - 16)";
const FIXED_SLOT_BYTES: i32 = 16;

/// The packet bytes that the registers start from, and those that results are written to.
const SEED_BYTES: i32 = 56;
pub(super) const RESULTS: std::ops::Range<i32> = 128..256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Region {
    Packet,
    Stack,
    CallerStack,
    /// A map value or global data that programs read.
    Value,
    Constants,
    /// A map value that is only added to: 64 bits, then twice 32.
    Counters,
}

/// The bytes at `base + start` and after, which may be accessed. Outside the packet they start 8-aligned.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) region: Region,
    pub(super) base: Reg,
    pub(super) start: i32,
    pub(super) length: i32,
}

#[derive(Default)]
pub(super) struct Frame {
    pub(super) lines: Vec<String>,
    /// How many more statements the function may have.
    pub(super) budget: usize,
    /// How many callers the function has above it.
    pub(super) depth: usize,
    /// How many loops are open, those of callers included.
    pub(super) loops: usize,
    pub(super) has_context: bool,
    /// Whether a pointer to a map value may be live in a caller, so that maps must not change.
    pub(super) maps_are_pinned: bool,
    pub(super) may_call: bool,
    /// The registers that do not hold scalars which statements may use.
    pub(super) reserved: Vec<Reg>,
    /// The windows of the stack, then what each reserved pointer reaches.
    pub(super) spans: Vec<Span>,
    /// Labels that a jump may leave for, each with the number of registers that are reserved there.
    pub(super) exits: Vec<(String, usize)>,
}

/// The 32-bit name of a register.
pub(super) fn low(reg: Reg) -> String {
    format!("w{}", reg.index())
}

impl Generator {
    pub(super) fn scalars(&self) -> Vec<Reg> {
        Reg::ALL[..10].iter().copied().filter(|reg| !self.frame.reserved.contains(reg)).collect()
    }

    pub(super) fn scalar(&mut self) -> Reg {
        self.pick(&self.scalars())
    }

    pub(super) fn distinct_scalars<const N: usize>(&mut self) -> [Reg; N] {
        let mut scalars = self.scalars();
        self.rng.shuffle(&mut scalars);
        std::array::from_fn(|index| scalars[index])
    }

    /// A register to reserve, if enough others would remain. Mostly it is one that survives calls.
    pub(super) fn spare(&mut self) -> Option<Reg> {
        let scalars = Some(self.scalars()).filter(|scalars| scalars.len() > 5)?;
        let saved = self.rng.choice(scalars.iter().filter(|&&reg| reg >= Reg::R6).collect::<Vec<_>>());
        Some(saved.copied().filter(|_| !self.one_in(4)).unwrap_or_else(|| self.pick(&scalars)))
    }

    /// Runs `inside` with `reg` reserved.
    pub(super) fn reserving(&mut self, reg: Reg, inside: impl FnOnce(&mut Self)) {
        self.frame.reserved.push(reg);
        inside(self);
        self.frame.reserved.pop();
    }

    /// Writes a body that may use `span`, whose base is reserved. It begins with an access.
    pub(super) fn body_with(&mut self, span: Span) {
        self.frame.spans.push(span);
        self.access(span);
        self.body();
        self.frame.spans.pop();
    }

    /// Gives each of `regs` a scalar again, after it held a pointer or was clobbered by a call.
    pub(super) fn refill(&mut self, regs: &[Reg]) {
        let sources: Vec<_> = self.scalars().into_iter().filter(|reg| !regs.contains(reg)).collect();
        for &reg in regs {
            match (self.rng.u8(..8), self.rng.choice(&sources)) {
                (0, _) => emit!(self, "{reg} = {}", self.immediate()),
                (1..=3, Some(source)) => emit!(self, "{reg} = {source}"),
                (4, Some(&source)) => emit!(self, "{} = {}", low(reg), low(source)),
                _ => {
                    let (window, size) = (self.window(), self.pick(&Size::ALL));
                    emit!(self, "{reg} = {}", self.place(window, size));
                }
            }
        }
    }

    /// Whether a call may be made: it would clobber any reserved register below R6.
    pub(super) fn arguments_are_free(&self) -> Option<()> {
        self.frame.reserved.iter().all(|&reg| reg >= Reg::R6).then_some(())
    }

    /// One of the windows of this function's stack. Each has at least 16 bytes.
    pub(super) fn window(&mut self) -> Span {
        let windows: Vec<_> = self.frame.spans.iter().copied().filter(|span| span.base == Reg::R10).collect();
        self.pick(&windows)
    }

    /// Scatters windows over at most `limit` bytes of stack, and fills them.
    pub(super) fn open_windows(&mut self, limit: i32) {
        let mut top = -FIXED_SLOT_BYTES;
        for _ in 0..self.rng.u8(1..=3) {
            let room = limit + top;
            let length = self.pick(&[16, 16, 16, 24, 32, 32, 64, 128]).min(room);
            if length < 16 {
                break;
            }
            let gap = if self.one_in(3) { 8 * self.rng.i32(0..=(room - length) / 8) } else { 0 };
            top -= gap + length;
            self.frame.spans.push(Span { region: Region::Stack, base: Reg::R10, start: top, length });
            for offset in (top..top + length).step_by(8) {
                let reg = self.scalar();
                emit!(self, "*(u64 *)(r10 + {offset}) = {reg}");
                // Otherwise the slots would be mere copies of a few values.
                if length > 32 {
                    emit!(self, "{reg} += {}", self.scalar());
                }
            }
        }
    }

    /// Loads the packet's two ends.
    pub(super) fn load_bounds(&mut self, data: Option<Reg>, end: Reg) {
        let offset = if self.kind == ProgramKind::Xdp { 0 } else { 76 };
        emit!(self, "{end} = {CONTEXT_SLOT}");
        if let Some(data) = data {
            emit!(self, "{data} = *(u32 *)({end} + {offset})");
        }
        emit!(self, "{end} = *(u32 *)({end} + {})", offset + 4);
    }

    /// Points `data` at the packet, or leaves for `short` unless it has `length` bytes.
    pub(super) fn require_packet(&mut self, [data, end, limit]: [Reg; 3], length: i32, short: &str) {
        self.load_bounds(Some(data), end);
        self.check_bounds([data, end, limit], length, short);
    }

    pub(super) fn entry_function(&mut self) {
        // The driver holds a TC program's other functions to the entry function's verdicts.
        let may_call =
            self.rng.bool() && (self.kind == ProgramKind::Xdp || self.features.variable_tc_verdict);
        let budget = self.rng.usize(1..=2 * self.features.statements);
        self.frame = Frame { budget, has_context: true, may_call, ..Frame::default() };
        emit!(self, "{CONTEXT_SLOT} = r1");
        let [data, end, limit] = self.distinct_scalars();
        self.require_packet([data, end, limit], SEED_BYTES, "short");
        let seeds = Span { region: Region::Packet, base: data, start: 0, length: SEED_BYTES };
        for reg in self.scalars().into_iter().filter(|&reg| reg != data).chain([data]) {
            let size =
                self.pick(&[Size::Double, Size::Double, Size::Double, Size::Word, Size::Half, Size::Byte]);
            emit!(self, "{reg} = *(u{} *)({data} + {})", size.bits(), 8 * self.rng.i32(0..seeds.length / 8));
        }
        self.open_windows(if may_call { 192 } else { 448 });
        self.frame.exits.push(("results".to_owned(), 0));
        self.statements(budget);
        emit!(self, "results:");
        self.write_results();
        emit!(self, "short:");
        self.constant_verdict();
    }

    /// Writes some of the registers and of the stack to the packet, leaving the rest dead, and exits.
    fn write_results(&mut self) {
        let [data, end, limit, others @ ..] = self.distinct_scalars::<10>();
        for (kept, lost) in others.iter().zip([data, end, limit]) {
            emit!(self, "{kept} ^= {lost}");
        }
        self.require_packet([data, end, limit], RESULTS.end, "short");
        let mut offsets = RESULTS.step_by(8);
        for (reg, offset) in others.iter().zip(&mut offsets) {
            if let Some(bits) = self.pick(&[Some(64), Some(64), Some(64), Some(32), Some(32), Some(8), None])
            {
                emit!(self, "*(u{bits} *)({data} + {offset}) = {reg}");
            }
        }
        for offset in offsets.take(self.rng.usize(..10)) {
            let window = self.window();
            emit!(self, "{end} = {}", self.place(window, Size::Double));
            emit!(self, "{limit} = {}", self.place(window, Size::Double));
            emit!(self, "{end} += {limit}");
            emit!(self, "*(u64 *)({data} + {offset}) = {end}");
        }
        if self.rng.bool() || (self.kind == ProgramKind::Tc && !self.features.variable_tc_verdict) {
            return self.constant_verdict();
        }
        emit!(self, "r0 = {}", others[0]);
        emit!(self, "r0 &= {}", self.pick(&[3, 3, 7, -1]));
        emit!(self, "exit");
    }

    pub(super) fn constant_verdict(&mut self) {
        let verdicts = if self.kind == ProgramKind::Xdp { [0, 1, 2, 3] } else { [-1, 2, 4, 5] };
        emit!(self, "r0 = {}", self.pick(&verdicts));
        emit!(self, "exit");
    }
}
