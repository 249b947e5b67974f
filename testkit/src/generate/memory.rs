//! Statements that load, store, and make pointers for the statements inside them.

use xdpfit_bpf::{AtomicOp, Insn, ProgramKind, Reg, Size, Width};

use super::Generator;
use super::frame::{CONTEXT_SLOT, Region, SPILL_SLOT, Span};
use super::inputs::GLOBAL_BYTES;

impl Generator {
    fn is_writable(&self, span: Span) -> bool {
        match span.region {
            Region::Packet | Region::Stack | Region::CallerStack => true,
            Region::Value => self.features.host_only,
            Region::Constants | Region::Counters => false,
        }
    }

    /// One of the spans that pass `test`; the innermost are the likeliest.
    pub(super) fn span(&mut self, test: impl Fn(&Self, Span) -> bool) -> Option<Span> {
        let spans: Vec<_> = self.frame.spans.iter().copied().filter(|&span| test(self, span)).collect();
        let last = spans.len().checked_sub(1)?;
        Some(spans[self.rng.usize(..=last).max(self.rng.usize(..=last))])
    }

    fn readable_span(&mut self) -> Option<Span> {
        self.span(|_, span| span.region != Region::Counters)
    }

    /// The sizes that `span` can be accessed with.
    fn sizes(&self, span: Span) -> Vec<Size> {
        let is_wide_only = span.region == Region::CallerStack && !self.features.narrow_caller_access;
        let fits = |size: &Size| size.bytes() as i32 <= span.length && (*size >= Size::Word || !is_wide_only);
        Size::ALL.into_iter().filter(fits).collect()
    }

    /// An offset from the span's base at which `bytes` can be accessed, in pieces of `size`.
    fn offset(&mut self, span: Span, size: Size, bytes: i32) -> i32 {
        // Only the stack demands alignment.
        let is_aligned = matches!(span.region, Region::Stack | Region::CallerStack) || self.rng.bool();
        let step = if is_aligned { size.bytes() as i32 } else { 1 };
        span.start + step * self.rng.i32(0..=(span.length - bytes) / step)
    }

    /// A memory operand within `span`.
    pub(super) fn place(&mut self, span: Span, size: Size) -> String {
        format!("*(u{} *)({} + {})", size.bits(), span.base, self.offset(span, size, size.bytes() as i32))
    }

    /// Some access to `span`.
    pub(super) fn access(&mut self, span: Span) {
        if span.region == Region::Counters {
            self.count(span);
        } else if self.is_writable(span) && self.one_in(3) {
            self.store_to(span);
        } else {
            self.load_from(span);
        }
    }

    pub(super) fn load(&mut self) -> Option<()> {
        self.readable_span().map(|span| self.load_from(span))
    }

    fn load_from(&mut self, span: Span) {
        let size = self.pick(&self.sizes(span));
        let signed = self.features.cpu_v4 && size != Size::Double && self.one_in(4);
        let offset = self.offset(span, size, size.bytes() as i32) as i16;
        emit!(self, "{}", Insn::Load { size, signed, dst: self.scalar(), base: span.base, offset });
    }

    pub(super) fn store(&mut self) -> Option<()> {
        self.span(Self::is_writable).map(|span| self.store_to(span))
    }

    fn store_to(&mut self, span: Span) {
        let size = self.pick(&self.sizes(span));
        if self.features.store_immediate && self.one_in(4) {
            emit!(self, "{} = {}", self.place(span, size), self.immediate());
        } else {
            emit!(self, "{} = {}", self.place(span, size), self.scalar());
        }
    }

    /// The offsets of up to `most` adjacent pieces of `size`.
    fn run_of(&mut self, span: Span, size: Size, most: i32) -> Vec<i32> {
        let bytes = size.bytes() as i32;
        let count = most.min(span.length / bytes);
        let first = self.offset(span, size, count * bytes);
        (0..count).map(|index| first + index * bytes).collect()
    }

    /// The pieces of one number in `span`, in either byte order.
    fn pieces(&mut self, span: Span) -> Option<(u32, Vec<i32>)> {
        let size = Some(self.pick(&[Size::Byte, Size::Byte, Size::Half]))
            .filter(|size| self.sizes(span).contains(size))?;
        let most = self.pick(&[2, 2, 3, 4, 4, 8 / size.bytes() as i32]);
        let mut offsets = self.run_of(span, size, most);
        if self.rng.bool() {
            offsets.reverse();
        }
        Some((size.bits(), offsets))
    }

    /// Assembles a number from narrow loads.
    pub(super) fn gather(&mut self) -> Option<()> {
        let span = self.readable_span()?;
        let ((bits, offsets), [sum, piece]) = (self.pieces(span)?, self.distinct_scalars());
        emit!(self, "{sum} = *(u{bits} *)({} + {})", span.base, offsets[0]);
        for (index, offset) in (1..).zip(&offsets[1..]) {
            emit!(
                self,
                "{piece} = *(u{bits} *)({} + {offset})\n{piece} <<= {}\n{sum} |= {piece}",
                span.base,
                index * bits
            );
        }
        Some(())
    }

    /// Stores a number in narrow pieces.
    pub(super) fn scatter(&mut self) -> Option<()> {
        let span = self.span(Self::is_writable)?;
        let ((bits, offsets), value) = (self.pieces(span)?, self.scalar());
        for offset in offsets {
            emit!(self, "*(u{bits} *)({} + {offset}) = {value}\n{value} >>= {bits}", span.base);
        }
        Some(())
    }

    /// Copies a run of bytes, which may overlap its destination.
    pub(super) fn copy(&mut self) -> Option<()> {
        let (from, to) = (self.readable_span()?, self.span(Self::is_writable)?);
        let size = Some(self.pick(&self.sizes(from))).filter(|size| self.sizes(to).contains(size))?;
        let (count, carrier, bits) = (self.rng.i32(2..=8), self.scalar(), size.bits());
        let mut pairs: Vec<_> =
            self.run_of(from, size, count).into_iter().zip(self.run_of(to, size, count)).collect();
        if self.rng.bool() {
            pairs.reverse();
        }
        for (source, target) in pairs {
            emit!(self, "{carrier} = *(u{bits} *)({} + {source})", from.base);
            emit!(self, "*(u{bits} *)({} + {target}) = {carrier}", to.base);
        }
        Some(())
    }

    pub(super) fn spill_pointer(&mut self) -> Option<()> {
        let base = self.span(|_, span| span.base != Reg::R10)?.base;
        let other = self.scalar();
        emit!(
            self,
            "{SPILL_SLOT} = {base}\n{base} = {other}\n{base} <<= 1\n{other} ^= {base}\n{base} = {SPILL_SLOT}"
        );
        Some(())
    }

    pub(super) fn atomic(&mut self) -> Option<()> {
        if !self.features.stack_atomics || self.one_in(3) {
            return self.span(|_, span| span.region == Region::Counters).map(|span| self.count(span));
        }
        // The kernel refuses an atomic at a variable offset in the stack, which only R10 is sure not to have.
        let span = self.span(|this, span| {
            span.base == Reg::R10 || span.region == Region::Value && this.is_writable(span)
        })?;
        let (width, op, src) = (self.width(), self.pick(&AtomicOp::ALL), self.scalar());
        let bytes = width.size().bytes() as i32;
        let offset = (span.start + bytes * self.rng.i32(0..span.length / bytes)) as i16;
        if op == AtomicOp::CompareExchange {
            self.scalars().contains(&Reg::R0).then_some(())?;
            if self.rng.bool() {
                emit!(self, "r0 = *(u{} *)({} + {offset})", width.bits(), span.base);
            }
        }
        emit!(self, "{}", Insn::Atomic { width, op, base: span.base, offset, src });
        Some(())
    }

    fn count(&mut self, span: Span) {
        let (width, offset) =
            self.pick(&[(Width::W64, 0), (Width::W64, 0), (Width::W32, 8), (Width::W32, 12)]);
        let (src, fetch) = (self.scalar(), self.features.unused_fetch && self.one_in(4));
        match self.rng.u8(..4) {
            0 => emit!(self, "{src} = {}", self.immediate()),
            1 => emit!(self, "{src} &= {}", self.pick(&[0xff, 0xffff, 0x1_ffff])),
            _ => {}
        }
        let offset = (span.start + offset) as i16;
        emit!(self, "{}", Insn::Atomic { width, op: AtomicOp::Add { fetch }, base: span.base, offset, src });
        if fetch {
            self.refill(&[src]);
        }
    }

    /// Goes to `short` unless `length` bytes lie at `data`, in one of the ways that the verifier knows.
    pub(super) fn check_bounds(&mut self, [data, end, limit]: [Reg; 3], length: i32, short: &str) {
        emit!(self, "{limit} = {data}\n{limit} += {length}");
        let enough = self.label();
        match self.rng.u8(..8) {
            0 => emit!(self, "if {end} < {limit} goto {short}"),
            1 => emit!(self, "if {limit} >= {end} goto {short}"),
            2 => emit!(self, "if {limit} <= {end} goto {enough}\ngoto {short}\n{enough}:"),
            3 => emit!(self, "if {end} >= {limit} goto {enough}\ngoto {short}\n{enough}:"),
            _ => emit!(self, "if {limit} > {end} goto {short}"),
        }
    }

    pub(super) fn with_packet(&mut self) -> Option<()> {
        let data = self.spare().filter(|_| self.frame.has_context)?;
        let (short, done) = (self.label(), self.label());
        let mut temporaries = [data; 2];
        self.reserving(data, |this| {
            let [end, limit] = this.distinct_scalars();
            temporaries = [end, limit];
            match this.span(|_, span| span.region == Region::Packet).filter(|_| this.rng.bool()) {
                Some(outer) => {
                    this.load_bounds(None, end);
                    emit!(
                        this,
                        "{data} = {}\n{data} += {}",
                        outer.base,
                        outer.start + this.rng.i32(0..=outer.length)
                    );
                }
                None => this.load_bounds(Some(data), end),
            }
            if this.one_in(3) {
                emit!(this, "{limit} &= {}\n{data} += {limit}", this.pick(&[1, 7, 31, 60]));
            }
            let any = this.rng.i32(1..100);
            let length = this.pick(&[4, 14, 16, 34, 64, any]);
            this.check_bounds([data, end, limit], length, &short);
            let start = if this.one_in(6) { -length } else { 0 };
            if start != 0 {
                emit!(this, "{data} = {limit}");
            }
            this.refill(&temporaries);
            this.body_with(Span { region: Region::Packet, base: data, start, length });
        });
        self.refill(&[data]);
        emit!(self, "goto {done}\n{short}:");
        if self.frame.depth == 0 && self.one_in(3) {
            self.constant_verdict();
        } else {
            self.refill(&[data, temporaries[0], temporaries[1]]);
        }
        emit!(self, "{done}:");
        Some(())
    }

    /// Writes a body for the pointer in `span.base`, after moving it by a constant and perhaps a variable.
    pub(super) fn body_with_moved(&mut self, mut span: Span, may_vary: bool) {
        if may_vary && self.rng.bool() {
            // A mask of 8 keeps every access aligned; a finer one is for where nothing needs to be.
            let is_bytewise =
                span.region == Region::Constants || span.region == Region::Value && !self.features.host_only;
            let mask = if is_bytewise {
                7
            } else if span.length >= 32 {
                24
            } else {
                8
            };
            let index = self.scalar();
            emit!(self, "{index} &= {mask}\n{} += {index}", span.base);
            span.length -= mask;
        }
        if self.one_in(4) {
            let distance = 4 * self.rng.i32(0..span.length / 4);
            emit!(self, "{} += {distance}", span.base);
            span.start -= distance;
        }
        self.body_with(span);
    }

    pub(super) fn with_stack(&mut self) -> Option<()> {
        let base = self.spare()?;
        let [window, other] = [self.window(), self.window()];
        self.reserving(base, |this| {
            emit!(this, "{base} = r10\n{base} += {}", window.start);
            let mut length = window.length;
            if this.one_in(3) {
                // The pointer is then one of two.
                let join = this.label();
                this.jump_if(&join);
                emit!(this, "{base} += {}\n{join}:", other.start + 8 - window.start);
                length = length.min(other.length - 8);
            }
            let may_vary = this.features.variable_stack_offsets && length >= 16;
            this.body_with_moved(Span { region: Region::Stack, base, start: 0, length }, may_vary);
        });
        self.refill(&[base]);
        Some(())
    }

    pub(super) fn with_global_data(&mut self) -> Option<()> {
        let base = self.spare().filter(|_| self.features.rodata)?;
        let is_variable = self.features.host_only && self.rng.bool();
        let (name, region) =
            if is_variable { (".data", Region::Value) } else { (".rodata", Region::Constants) };
        let offset = self.pick(&[0, 8, 16]);
        emit!(self, "{base} = &map[{name}] + {offset}");
        let span = Span { region, base, start: 0, length: GLOBAL_BYTES - offset };
        self.reserving(base, |this| this.body_with_moved(span, this.features.variable_map_offsets));
        self.refill(&[base]);
        Some(())
    }

    /// Reads the packet's length or, in TC, a packet byte through the context.
    pub(super) fn read_context(&mut self) -> Option<()> {
        self.frame.has_context.then_some(())?;
        let [length, data] = self.distinct_scalars();
        if self.kind == ProgramKind::Xdp || self.one_in(4) {
            self.load_bounds(Some(data), length);
            emit!(self, "{length} -= {data}");
            self.refill(&[data]);
        } else if self.one_in(3) {
            emit!(self, "{length} = {CONTEXT_SLOT}\n{length} = *(u32 *)({length} + 0)");
        } else {
            self.arguments_are_free()
                .filter(|()| self.frame.depth == 0 && self.scalars().contains(&Reg::R6))?;
            let (bits, offset) = (self.pick(&[8, 16, 32]), self.rng.i32(0..80));
            let index = if self.rng.bool() { "r3 + " } else { "" };
            emit!(self, "r3 &= 63\nr6 = {CONTEXT_SLOT}\nr0 = *(u{bits} *)skb[{index}{offset}]");
            self.refill(&[&Reg::ARGUMENTS[..], &[Reg::R6]].concat());
        }
        Some(())
    }
}
