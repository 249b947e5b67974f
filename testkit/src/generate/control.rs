//! Branches, loops and calls.

use xdpfit_bpf::{Cond, Operand, Reg, Width};

use super::Generator;
use super::frame::{CONTEXT_SLOT, Frame, Region, Span, low};

/// The verifier walks every iteration of a loop, and every call.
const MAX_LOOPS: usize = 2;
const MAX_CALL_DEPTH: usize = 2;
const MAX_CALLEES: usize = 4;

/// A finished function. It takes scalars in R1 to R5, except for its pointers.
#[derive(Clone)]
pub(super) struct Callee {
    pub(super) lines: Vec<String>,
    name: String,
    /// What it expects, each in its `base`.
    pointers: Vec<Span>,
    context: Option<Reg>,
    /// The circumstances that it was written for, which another caller must match.
    depth: usize,
    loops: usize,
    maps_are_pinned: bool,
}

impl Generator {
    pub(super) fn jump_if(&mut self, label: &str) {
        let (width, cond, left) = (self.width(), self.pick(&Cond::ALL), self.scalar());
        let name = |reg| if width == Width::W32 { low(reg) } else { reg.to_string() };
        let right = match self.operand() {
            Operand::Reg(reg) => name(reg),
            Operand::Imm(imm) => imm.to_string(),
        };
        if self.one_in(5) {
            emit!(self, "{} &= {}", name(left), self.pick(&[1, 3, 0x80, 0xff, 0xff00, 0xffff]));
        }
        emit!(self, "if {} {} {right} goto {label}", name(left), cond.symbol());
    }

    /// Writes a body that jumps may leave for `label`.
    fn body_before(&mut self, label: &str) {
        self.frame.exits.push((label.to_owned(), self.frame.reserved.len()));
        self.body();
        self.frame.exits.pop();
    }

    pub(super) fn branch(&mut self) -> Option<()> {
        let (otherwise, done) = (self.label(), self.label());
        self.jump_if(&otherwise);
        self.body_before(&otherwise);
        if self.rng.bool() {
            let goto = if self.features.cpu_v4 && self.one_in(4) { "gotol" } else { "goto" };
            emit!(self, "{goto} {done}\n{otherwise}:");
            self.body_before(&done);
            emit!(self, "{done}:");
        } else {
            emit!(self, "{otherwise}:");
        }
        Some(())
    }

    /// Leaves one or more enclosing statements, as `break`, `continue` and `goto` do.
    pub(super) fn escape(&mut self) -> Option<()> {
        let exits = self.frame.exits.iter().filter(|(_, reserved)| *reserved == self.frame.reserved.len());
        let (label, _) = self.rng.choice(exits.cloned().collect::<Vec<_>>())?;
        self.jump_if(&label);
        Some(())
    }

    pub(super) fn counted_loop(&mut self) -> Option<()> {
        let counter = self.spare().filter(|_| self.frame.loops < MAX_LOOPS)?;
        let [top, next, done] = [self.label(), self.label(), self.label()];
        let (iterations, name) =
            (self.rng.u8(1..=4), if self.rng.bool() { low(counter) } else { counter.to_string() });
        let (start, step) = match self.rng.u8(..3) {
            0 => (format!("{name} = 0"), format!("{name} += 1\nif {name} < {iterations}")),
            1 => (format!("{name} = {iterations}"), format!("{name} += -1\nif {name} != 0")),
            _ => (format!("{name} &= 3"), format!("{name} += -1\nif {name} s>= 0")),
        };
        emit!(self, "{start}\n{top}:");
        self.frame.loops += 1;
        self.reserving(counter, |this| {
            if this.rng.bool() {
                emit!(this, "{} += {counter}", this.scalar());
            }
            this.frame.exits.push((done.clone(), this.frame.reserved.len()));
            this.body_before(&next);
            this.frame.exits.pop();
        });
        self.frame.loops -= 1;
        emit!(self, "{next}:\n{step} goto {top}\n{done}:");
        Some(())
    }

    /// Walks a pointer over the packet, to its end or for a number of iterations.
    pub(super) fn packet_loop(&mut self) -> Option<()> {
        let data = self
            .spare()
            .filter(|_| self.frame.loops == 0 && self.frame.has_context && self.scalars().len() > 6)?;
        let (top, done) = (self.label(), self.label());
        let (length, iterations) = (self.pick(&[1, 2, 4, 7, 16]), self.rng.u8(2..=6));
        self.frame.reserved.push(data);
        let counter = self.spare().expect("more than six registers were free");
        self.frame.reserved.push(counter);
        let [end, limit] = self.distinct_scalars();
        self.load_bounds(Some(data), end);
        emit!(self, "{data} += {}\n{counter} = 0\n{top}:", self.pick(&[0, 14, 54]));
        self.load_bounds(None, end);
        self.check_bounds([data, end, limit], length, &done);
        self.refill(&[end, limit]);
        self.frame.loops = MAX_LOOPS;
        self.body_with(Span { region: Region::Packet, base: data, start: 0, length });
        self.frame.loops = 0;
        emit!(self, "{data} += {length}\n{counter} += 1\nif {counter} < {iterations} goto {top}\n{done}:");
        self.frame.reserved.truncate(self.frame.reserved.len() - 2);
        self.refill(&[data, end, limit]);
        Some(())
    }

    /// Whether a pointer to a map value is live. A card updates values in place and the kernel does not.
    pub(super) fn maps_are_pinned(&self) -> bool {
        self.frame.maps_are_pinned || self.frame.spans.iter().any(|span| span.region == Region::Value)
    }

    pub(super) fn call(&mut self) -> Option<()> {
        self.arguments_are_free().filter(|()| self.frame.may_call && self.frame.depth < MAX_CALL_DEPTH)?;
        let reused = self.rng.choice(self.callees.clone()).filter(|callee| self.can_call(callee));
        let callee = match reused {
            Some(callee) => callee,
            None if self.callees.len() < MAX_CALLEES => self.new_callee(),
            None => return None,
        };
        for wanted in &callee.pointers {
            let span = self.span(|_, span| serves(span, *wanted)).expect("the callee suits this caller");
            emit!(self, "{0} = {1}\n{0} += {2}", wanted.base, span.base, span.start);
        }
        if let Some(context) = callee.context {
            emit!(self, "{context} = {CONTEXT_SLOT}");
        }
        emit!(self, "call {}", callee.name);
        self.refill(&Reg::ARGUMENTS);
        Some(())
    }

    fn can_call(&self, callee: &Callee) -> bool {
        callee.depth > self.frame.depth
            && callee.loops >= self.frame.loops
            && (callee.maps_are_pinned || !self.maps_are_pinned())
            && (self.frame.has_context || callee.context.is_none())
            && callee.pointers.iter().all(|&wanted| self.frame.spans.iter().any(|&span| serves(span, wanted)))
    }

    fn new_callee(&mut self) -> Callee {
        let mut arguments = Reg::ARGUMENTS;
        self.rng.shuffle(&mut arguments);
        let mut pointers = Vec::new();
        for &base in &arguments[..self.rng.usize(..=2)] {
            let span = self.span(|_, _| true).expect("every function has a window");
            pointers.push(Span { region: as_argument(span.region), base, start: 0, length: span.length });
        }
        let context = Some(arguments[2]).filter(|_| self.frame.has_context && self.rng.bool());
        let (depth, loops, maps_are_pinned) =
            (self.frame.depth + 1, self.frame.loops, self.maps_are_pinned());
        let (budget, has_context) = (self.rng.usize(1..10), context.is_some());
        let frame =
            Frame { budget, depth, loops, has_context, maps_are_pinned, may_call: true, ..Frame::default() };
        let caller = std::mem::replace(&mut self.frame, frame);
        let name = format!("function_{}", self.label());
        emit!(self, "{name}:");
        self.callee_body(&pointers, context, arguments[3]);
        let lines = std::mem::replace(&mut self.frame, caller).lines;
        let callee = Callee { lines, name, pointers, context, depth, loops, maps_are_pinned };
        self.callees.push(callee.clone());
        callee
    }

    fn callee_body(&mut self, pointers: &[Span], context: Option<Reg>, scalar: Reg) {
        let mut undefined = vec![Reg::R0, Reg::R6, Reg::R7, Reg::R8, Reg::R9];
        if let Some(context) = context {
            emit!(self, "{CONTEXT_SLOT} = {context}");
            undefined.push(context);
        }
        let mut spans = pointers.to_vec();
        if self.rng.bool() {
            for (span, saved) in spans.iter_mut().zip(Reg::CALLEE_SAVED) {
                emit!(self, "{saved} = {}", span.base);
                undefined.push(std::mem::replace(&mut span.base, saved));
            }
        }
        self.frame.reserved.extend(spans.iter().map(|span| span.base));
        for reg in self.scalars().into_iter().filter(|reg| undefined.contains(reg)) {
            emit!(self, "{reg} = {scalar}\n{reg} ^= {}", self.immediate());
        }
        self.open_windows(64);
        self.frame.spans.extend(&spans);
        for span in spans {
            self.access(span);
        }
        let done = self.label();
        self.frame.exits.push((done.clone(), self.frame.reserved.len()));
        self.statements(self.frame.budget);
        emit!(self, "{done}:\nr0 ^= {}", self.scalar());
        emit!(self, "{} += {}\nexit", self.pick(&["w0", "r0"]), self.immediate());
    }
}

fn as_argument(region: Region) -> Region {
    if region == Region::Stack { Region::CallerStack } else { region }
}

/// Whether a caller's `span` can be passed for a parameter.
fn serves(span: Span, parameter: Span) -> bool {
    as_argument(span.region) == parameter.region && span.length >= parameter.length
}
