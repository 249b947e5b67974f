//! Statements that use pointers as numbers, in the ways whose results do not depend on any address.

use xdpfit_bpf::Reg;

use super::Generator;
use super::frame::{CONTEXT_SLOT, Region, SPILL_SLOT, low};

/// What a pointer points into.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Object {
    Packet,
    Stack,
    Context,
    Constants,
    /// A map or one of its values. The low half of such a pointer may be anything.
    Firmwares,
}

impl Generator {
    /// Puts some pointer in `reg`.
    fn any_pointer(&mut self, reg: Reg) -> Object {
        match self.rng.u8(..6) {
            0 | 1 if self.frame.has_context => {
                self.packet_end_or_start(reg);
                Object::Packet
            }
            2 if self.frame.has_context => {
                emit!(self, "{reg} = {CONTEXT_SLOT}");
                Object::Context
            }
            3 => {
                emit!(self, "{reg} = map[{}]", self.pick(&["table", "events", "settings"]));
                Object::Firmwares
            }
            _ => {
                let span = self.span(|_, _| true).expect("every function has a window of stack");
                emit!(self, "{reg} = {}\n{reg} += {}", span.base, span.start);
                match span.region {
                    Region::Packet => Object::Packet,
                    Region::Stack | Region::CallerStack => Object::Stack,
                    Region::Constants => Object::Constants,
                    Region::Value | Region::Counters => Object::Firmwares,
                }
            }
        }
    }

    fn packet_end_or_start(&mut self, reg: Reg) {
        let start = if self.kind == xdpfit_bpf::ProgramKind::Xdp { 0 } else { 76 };
        let is_end = self.rng.bool();
        emit!(
            self,
            "{reg} = {CONTEXT_SLOT}\n{reg} = *(u32 *)({reg} + {})",
            start + if is_end { 4 } else { 0 }
        );
        if !is_end && self.rng.bool() {
            emit!(self, "{reg} += {}", self.pick(&[-8, 1, 14, 60, 100]));
        }
    }

    /// Leaves only the low half of the pointer in `reg`, which the verifier then takes for a number.
    fn truncate(&mut self, reg: Reg) {
        emit!(self, "{0} = {0}", low(reg));
        match self.rng.u8(..4) {
            0 => emit!(self, "{reg} <<= 32\n{reg} >>= 32"),
            1 => emit!(self, "{SPILL_SLOT} = {reg}\n{reg} = {SPILL_SLOT}"),
            _ => {}
        }
    }

    /// Changes `result` if the condition holds.
    fn record(&mut self, result: Reg, condition: &str) {
        let skip = self.label();
        emit!(self, "if {condition} goto {skip}\n{result} ^= {}\n{skip}:", self.rng.u16(1..));
    }

    /// Tests a pointer for null, or for equality with one that may be into another object.
    pub(super) fn compare_objects(&mut self) -> Option<()> {
        let [one, other, result] = self.distinct_scalars();
        let first = self.any_pointer(one);
        let second = self.rng.bool().then(|| self.any_pointer(other));
        let low_halves_tell =
            ![Some(first), second].contains(&Some(Object::Firmwares)) && second != Some(first);
        let name = if low_halves_tell && self.rng.bool() { low } else { |reg: Reg| reg.to_string() };
        let right = second.map_or("0".to_owned(), |_| name(other));
        let relation = self.pick(&["==", "!="]);
        self.record(result, &format!("{} {relation} {right}", name(one)));
        self.refill(&[one, other]);
        Some(())
    }

    /// Subtracts or orders two pointers into one object.
    pub(super) fn measure_object(&mut self) -> Option<()> {
        let [one, other, result] = self.distinct_scalars();
        let mut has_order = true;
        if self.frame.has_context && self.rng.bool() {
            [one, other].into_iter().for_each(|reg| self.packet_end_or_start(reg));
        } else {
            let span = self.span(|_, _| true)?;
            has_order = !matches!(span.region, Region::Value | Region::Counters);
            for reg in [one, other] {
                emit!(self, "{reg} = {}\n{reg} += {}", span.base, span.start + self.rng.i32(0..span.length));
            }
        }
        self.measure([one, other], result, has_order);
        Some(())
    }

    /// The same for pointers to the packet from before and after one of its ends has moved.
    pub(super) fn measure_across_adjustment(&mut self) -> Option<()> {
        self.arguments_are_free()?;
        let old = self.spare().filter(|&reg| reg >= Reg::R6 && self.frame.has_context)?;
        self.packet_end_or_start(old);
        self.reserving(old, |this| {
            if this.adjust_packet().is_some() {
                this.refill(&Reg::ARGUMENTS);
            }
        });
        self.packet_end_or_start(Reg::R1);
        let pointers = self.pick(&[[old, Reg::R1], [Reg::R1, old]]);
        // The verifier subtracts no pointer from a number, nor an unbounded number from a pointer.
        pointers.into_iter().for_each(|reg| self.truncate(reg));
        self.measure(pointers, Reg::R2, true);
        Some(())
    }

    /// `has_order` tells whether the low halves of the pointers are in the order of their offsets.
    fn measure(&mut self, [one, other]: [Reg; 2], result: Reg, has_order: bool) {
        let is_truncated = self.one_in(3);
        if is_truncated {
            [one, other].into_iter().for_each(|reg| self.truncate(reg));
        }
        let [left, right] =
            if self.rng.bool() { [one, other].map(low) } else { [one, other].map(|reg| reg.to_string()) };
        match self.rng.u8(..4) {
            0 if is_truncated => emit!(self, "{right} = -{right}\n{left} += {right}\n{result} ^= {one}"),
            0 | 1 => emit!(self, "{left} -= {right}\n{result} ^= {one}"),
            _ => {
                let relation = self
                    .pick(&["==", "!=", ">", ">=", "<", "<=", "s>", "s<="][..if has_order { 8 } else { 2 }]);
                self.record(result, &format!("{left} {relation} {right}"));
            }
        }
        self.refill(&[one, other]);
    }
}
