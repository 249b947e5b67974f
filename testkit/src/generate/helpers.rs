//! Calls of the seven offloadable helpers.

use xdpfit_bpf::{ProgramKind, Reg};

use super::Generator;
use super::frame::{CONTEXT_SLOT, Region, Span};
use super::inputs::VALUE_BYTES;

/// Few enough that the packet's start stays within the room that both a card and the kernel give it.
const MAX_ADJUSTMENTS: u32 = 4;

const CLOBBERED: [Reg; 6] = [Reg::R0, Reg::R1, Reg::R2, Reg::R3, Reg::R4, Reg::R5];

impl Generator {
    /// Points `reg` at `bytes` bytes for a helper to read, and returns where they are.
    fn point_at_data(&mut self, reg: Reg, bytes: i32) -> (Span, i32) {
        let is_outside = self.features.keys_outside_stack && self.rng.bool();
        let outside =
            self.span(|_, span| is_outside && span.region != Region::Counters && span.length >= bytes);
        let span = outside.unwrap_or_else(|| self.window());
        let step = if outside.is_some() { 1 } else { 4 };
        let offset = span.start + step * self.rng.i32(0..=(span.length - bytes) / step);
        emit!(self, "{reg} = {}\n{reg} += {offset}", span.base);
        (span, offset)
    }

    /// Sets R1 to `map` and R2 to a key. One on the stack is made small, so that it is often found.
    fn map_and_key(&mut self, map: &str) {
        let bytes = if map == "table" { self.key_size } else { 4 };
        emit!(self, "r0 = {}\nr0 &= {}\nr1 = 0", self.scalar(), self.pick(&[1, 3, 3, 7]));
        let (span, offset) = self.point_at_data(Reg::R2, bytes);
        if span.base == Reg::R10 && offset % 4 == 0 {
            emit!(self, "*(u32 *)(r10 + {offset}) = r0");
            for at in (4..bytes).step_by(2) {
                emit!(self, "*(u16 *)(r10 + {}) = r1", offset + at);
            }
        }
        emit!(self, "r1 = map[{map}]");
    }

    pub(super) fn with_lookup(&mut self) -> Option<()> {
        self.arguments_are_free()?;
        let base = self.spare()?;
        let (map, region) = self.pick(&[
            ("table", Region::Value),
            ("settings", Region::Value),
            ("counters", Region::Counters),
        ]);
        let (missing, done) = (self.label(), self.label());
        self.map_and_key(map);
        emit!(self, "call bpf_map_lookup_elem\n{base} = r0");
        self.reserving(base, |this| {
            let others: Vec<_> = CLOBBERED.into_iter().filter(|&reg| reg != base).collect();
            this.refill(&others);
            emit!(this, "if {base} == 0 goto {missing}");
            let may_vary = this.features.variable_map_offsets && region == Region::Value;
            this.body_with_moved(Span { region, base, start: 0, length: VALUE_BYTES }, may_vary);
        });
        self.refill(&[base]);
        emit!(self, "goto {done}\n{missing}:\n{base} = {}\n{done}:", self.immediate());
        Some(())
    }

    /// An update or a deletion, which may well fail. Its result stays in R0.
    pub(super) fn change_map(&mut self) -> Option<()> {
        self.arguments_are_free().filter(|()| !self.maps_are_pinned())?;
        let map = self.pick(&["table", "table", "settings"]);
        self.map_and_key(map);
        if self.one_in(3) {
            emit!(self, "call bpf_map_delete_elem");
        } else {
            self.point_at_data(Reg::R3, VALUE_BYTES);
            emit!(self, "r4 = {}\ncall bpf_map_update_elem", self.rng.u8(..3));
        }
        self.refill(&Reg::ARGUMENTS);
        Some(())
    }

    pub(super) fn other_helper(&mut self) -> Option<()> {
        self.arguments_are_free()?;
        match self.rng.u8(..6) {
            0 => emit!(self, "call bpf_get_prandom_u32\nr0 = {}", self.immediate()),
            1 | 2 => self.output_event()?,
            _ => self.adjust_packet()?,
        }
        self.refill(&Reg::ARGUMENTS);
        Some(())
    }

    fn output_event(&mut self) -> Option<()> {
        self.frame.has_context.then_some(())?;
        let (window, packet_bytes) = (self.window(), self.pick(&[0u64, 0, 5, 14]));
        emit!(self, "r1 = {CONTEXT_SLOT}\nr2 = map[events]\nr3 = {} ll", packet_bytes << 32 | 0xffff_ffff);
        emit!(self, "r4 = r10\nr4 += {}\nr5 = {}", window.start, self.rng.i32(1..=16));
        emit!(self, "call bpf_perf_event_output\nr0 = {}", self.immediate());
        Some(())
    }

    pub(super) fn adjust_packet(&mut self) -> Option<()> {
        let Self { kind, ref frame, adjustments, .. } = *self;
        let holds_packet = frame.spans.iter().any(|span| span.region == Region::Packet);
        let runs_once = frame.depth == 0 && frame.loops == 0;
        (kind == ProgramKind::Xdp && runs_once && !holds_packet && adjustments < MAX_ADJUSTMENTS)
            .then_some(())?;
        self.adjustments += 1;
        emit!(self, "r1 = {CONTEXT_SLOT}");
        // A card can neither grow the tail nor move it by zero, as the kernel can.
        match self.rng.u8(..8) {
            0 => emit!(
                self,
                "r2 = {}\ncall bpf_xdp_adjust_head",
                self.pick(&[-4000, 4000, i32::MIN, i32::MAX])
            ),
            1 => emit!(self, "r2 = {}\ncall bpf_xdp_adjust_head", self.rng.i32(0..=20)),
            2 => emit!(self, "r2 &= 15\ncall bpf_xdp_adjust_head"),
            3 => emit!(self, "r2 = -{}\ncall bpf_xdp_adjust_tail", self.pick(&[1, 4, 9, 50, 4000])),
            4 => emit!(self, "r2 &= 63\nr2 += 1\nr2 = -r2\ncall bpf_xdp_adjust_tail"),
            5 => {
                emit!(self, "w2 |= -8\ncall bpf_xdp_adjust_head");
                self.write_headroom(8);
            }
            _ => {
                let bytes = self.rng.i32(1..=20);
                emit!(self, "r2 = -{bytes}\ncall bpf_xdp_adjust_head");
                self.write_headroom(bytes);
            }
        }
        Some(())
    }

    /// Overwrites the bytes that were just uncovered: they are zero in the kernel and junk on a card.
    fn write_headroom(&mut self, bytes: i32) {
        self.require_packet([Reg::R1, Reg::R2, Reg::R3], bytes, "short");
        emit!(self, "r4 = {}", self.immediate());
        let words = bytes / 4 * 4;
        for (bits, offset) in (0..words).step_by(4).map(|at| (32, at)).chain((words..bytes).map(|at| (8, at)))
        {
            emit!(self, "*(u{bits} *)(r1 + {offset}) = r4");
        }
    }
}
