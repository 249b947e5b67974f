//! Why a check that is in the source did not count, and the edit that makes it count.
//!
//! The commonest refusals are of an access that its author has checked. The path to the refusal is
//! [traced](trace), and searched for that check: one of the [`numbers`] that make up the offset, or of a pointer
//! against the packet's end. Every edit puts an optimization barrier before a new check, so that the compiler can
//! neither remove it nor make it on a copy.

mod numbers;
mod trace;

use xdpfit_bpf::helper::Arg;
use xdpfit_bpf::{AluOp, Cond, Insn, Operand, Program, Reg, Slot};

use self::numbers::Finding;
use self::trace::{Held, Test, Trace};
use crate::{Cause, Kernel, Options, Pointer, Reason, Refusal, Region};

/// A limit on offsets into a packet that no frame reaches, and of which a few still add up to under 65,536.
const PACKET_LIMIT: u64 = 0x3fff;
const RUST_RETURN: &str = "{ return Ok(xdp_action::XDP_PASS); }";

/// What to do about one refusal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Advice {
    /// The check that did not count, and other instructions that matter, each with a remark.
    pub labels: Vec<(Slot, String)>,
    /// Why it did not.
    pub why: &'static str,
    /// Where the edit goes, and what the names in it stand for.
    pub fix: &'static str,
    /// The statements to add, in C.
    pub c: String,
    /// The same in Rust, for aya.
    pub rust: String,
}

/// Advice on a `refusal` of `program`, if it is of an offset, a size or a packet access.
pub fn advise(program: &Program, refusal: &Refusal) -> Option<Advice> {
    use Reason::*;
    let is_about_bounds = matches!(
        refusal.reason,
        PacketBounds { .. }
            | OutOfBounds { .. }
            | NegativeOffset { .. }
            | UnboundedOffset { .. }
            | PointerArithmetic { .. }
            | BadArgument { .. }
    );
    if !is_about_bounds || matches!(refusal.cause, Some((_, Cause::NarrowCopy | Cause::PacketMoved))) {
        return None;
    }
    let attempts =
        [Options::for_kernel(Kernel::Linux6_12), Options::for_kernel(Kernel::Latest), Options::default()];
    let trace = attempts.iter().find_map(|options| Trace::new(program, options, refusal))?;
    let insn = program.code[refusal.slot];
    match refusal.reason {
        PointerArithmetic { .. } => trace.arithmetic_on_length(insn),
        UnboundedOffset { region, .. } => trace.unbounded_offset(program, refusal.slot, region),
        BadArgument { reg, .. } => trace.bad_size(insn, reg),
        PacketBounds { .. } => trace.packet_access(&trace.access(insn, None)?),
        NegativeOffset { region } => trace.outside(program, &trace.access(insn, Some(region))?),
        OutOfBounds { region, .. } => trace.outside(program, &trace.access(insn, Some(region))?),
        _ => None,
    }
}

/// The access that was refused.
struct Access {
    base: Held,
    pointer: Pointer,
    offset: i64,
    /// Its bytes, at most.
    length: u64,
    /// A helper's size argument, if that varies.
    variable_size: Option<Held>,
}

fn barrier(name: &str) -> String {
    format!(r#"asm volatile("" : "+r"({name}));"#)
}

/// An edit that checks a number with `test`, such as `i > 31`.
fn check_number(
    Finding { labels, why }: Finding,
    fix: &'static str,
    c_test: &str,
    rust_test: &str,
) -> Advice {
    let c = format!("__u64 i = n; {} if ({c_test}) return XDP_PASS;", barrier("i"));
    let rust = format!("let i = core::hint::black_box(n as usize); if {rust_test} {RUST_RETURN}");
    Advice { labels, why, fix, c, rust }
}

fn bound_offset(finding: Finding, limit: u64) -> Advice {
    let fix = "bound the finished index or offset `n` behind a barrier, just before it is added, and use `i` in its place";
    let test = format!("i > {limit}");
    check_number(finding, fix, &test, &test)
}

/// An edit that checks `bytes` at a pointer against `end`.
fn check_pointer(Finding { labels, why }: Finding, fix: &'static str, bytes: u64, end: &str) -> Advice {
    let c = format!(
        "void *p = address; {} if (p + {bytes} > (void *)(long)ctx->{end}) return XDP_PASS;",
        barrier("p")
    );
    let rust = format!(
        "let p = core::hint::black_box(address as usize); if p + {bytes} > ctx.{end}() {RUST_RETURN}"
    );
    Advice { labels, why, fix, c, rust }
}

/// The bytes that lie at or after a pointer to the start of `region`.
fn size_of(program: &Program, region: Region) -> Option<u64> {
    Some(match region {
        Region::MapValue(map) => program.maps[map.index()].value_size.into(),
        Region::InnerMapValue(map) => program.maps[map.index()].inner.as_ref()?.value_size.into(),
        Region::Memory(size) | Region::RingRecord(size) => size.into(),
        _ => return None,
    })
}

/// How far past the pointer that is made at `slot` the next access through it ends, if no jump comes between.
fn end_of_next_access(program: &Program, slot: Slot) -> Option<i64> {
    let (pointer, mut added) = (program.code[slot].defines()?, 0);
    for (_, insn) in program.code.range(slot..program.code.end()).skip(1) {
        match insn {
            Insn::Alu { op: AluOp::Add, dst, src: Operand::Imm(by), .. } if dst == pointer => {
                added += i64::from(by)
            }
            Insn::Load { size, base, offset, .. } | Insn::Store { size, base, offset, .. }
                if base == pointer =>
            {
                return Some(added + i64::from(offset) + i64::from(size.bytes()));
            }
            _ if insn.defines() == Some(pointer) || insn.target().is_some() || insn == Insn::Exit => break,
            _ => {}
        }
    }
    None
}

impl Trace {
    fn register(&self, reg: Reg) -> &Held {
        &self.at_end[reg.index()]
    }

    /// What `insn` accesses in `region`, or else in the packet.
    fn access(&self, insn: Insn, region: Option<Region>) -> Option<Access> {
        let through = |reg: Reg, offset: i16, length: u64, variable_size| {
            let base = *self.register(reg);
            let is_wanted = |pointer: &&Pointer| {
                region.map_or(pointer.region.is_packet_data(), |region| region == pointer.region)
            };
            Some(Access {
                base,
                pointer: *base.value.pointer().filter(is_wanted)?,
                offset: offset.into(),
                length,
                variable_size,
            })
        };
        match insn {
            Insn::Load { size, base, offset, .. } | Insn::Store { size, base, offset, .. } => {
                through(base, offset, size.bytes().into(), None)
            }
            Insn::Atomic { width, base, offset, .. } => {
                through(base, offset, width.size().bytes().into(), None)
            }
            Insn::CallHelper { helper } => {
                let sizes = helper
                    .signature()?
                    .registers()
                    .filter(|(_, arg)| matches!(arg, Arg::Size | Arg::SizeOrZero));
                let buffers = sizes.filter_map(|(reg, _)| {
                    let size = self.register(reg);
                    through(
                        Reg::ALL[reg.index() - 1],
                        0,
                        size.value.scalar()?.umax(),
                        size.variable().map(|_| *size),
                    )
                });
                buffers.max_by_key(|access| access.length)
            }
            _ => None,
        }
    }

    /// The variable part of an address that is most to blame.
    fn widest_offset(&self, pointer: &Held) -> Option<(Slot, Held)> {
        let offsets = self.offsets(pointer).into_iter().rev();
        offsets.max_by_key(|(_, offset)| offset.variable().map(|number| number.umax()))
    }

    /// Bounds `offset` so that an access stays inside `region`, if it is known where the access would `end` with an
    /// offset of zero.
    fn bound(&self, program: &Program, offset: &Held, region: Region, end: Option<i64>) -> Advice {
        let (scale, finding) = (self.scale(offset), self.explain_number(offset));
        let room = match region.is_packet_data() {
            true => Some(PACKET_LIMIT),
            false => size_of(program, region).zip(end).and_then(|(size, end)| size.checked_add_signed(-end)),
        };
        match room {
            Some(room) => bound_offset(finding, room / scale),
            // The stack's variables do not show in the code.
            None => {
                let fix =
                    "bound the finished index `n` into `array` behind a barrier, and use `i` in its place";
                check_number(finding, fix, "i >= sizeof array / sizeof array[0]", "i >= array.len()")
            }
        }
    }

    /// The sum at `slot` was refused, before the access that it is for.
    fn unbounded_offset(&self, program: &Program, slot: Slot, region: Region) -> Option<Advice> {
        let operands = || program.code[slot].uses().map(|reg| self.register(reg));
        let offset = operands().find(|operand| operand.variable().is_some())?;
        let pointer = operands().find_map(|operand| operand.value.pointer())?;
        let end = end_of_next_access(program, slot).map(|end| end.saturating_add(pointer.max_offset()));
        Some(self.bound(program, offset, region, end))
    }

    /// An access that may start before its object or end after it.
    fn outside(&self, program: &Program, access: &Access) -> Option<Advice> {
        let Access { pointer, offset, length, .. } = *access;
        let Some((added_at, widest)) = self.widest_offset(&access.base) else {
            return Some(self.bound_size(&access.variable_size?));
        };
        let number = widest.variable()?;
        if pointer.region.is_packet_data() && pointer.variable.smin() >= 0 {
            let label =
                "the compiler adds the offset here, and subtracts from it only in the access".to_owned();
            let why =
                "Linux 6.12 takes a negative constant for the offset being negative, whatever is added to it";
            return Some(bound_offset(Finding { labels: vec![(added_at, label)], why }, PACKET_LIMIT));
        }
        let others = pointer.variable.smax().saturating_sub(number.smax()).max(0);
        let end = (i64::from(pointer.offset) + offset).saturating_add(others).saturating_add_unsigned(length);
        Some(self.bound(program, &widest, pointer.region, Some(end)))
    }

    fn bound_size(&self, size: &Held) -> Advice {
        let fix = "bound the size `n` of `buffer` behind a barrier, just before the call, and pass `i`";
        let mut advice =
            check_number(self.explain_number(size), fix, "i > sizeof buffer", "i > buffer.len()");
        advice.c += &format!(" {} if (i == 0) return XDP_PASS;", barrier("i"));
        advice.rust += &format!(" let i = core::hint::black_box(i); if i == 0 {RUST_RETURN}");
        advice
    }

    fn bad_size(&self, insn: Insn, reg: Reg) -> Option<Advice> {
        let Insn::CallHelper { helper } = insn else { return None };
        helper
            .signature()?
            .registers()
            .find(|&(known, arg)| known == reg && matches!(arg, Arg::Size | Arg::SizeOrZero))?;
        let size = self.register(reg);
        if size.variable()?.umax() > PACKET_LIMIT {
            return Some(self.bound_size(size));
        }
        let mut labels = self.explain_number(size).labels;
        labels.truncate(1);
        labels.iter_mut().for_each(|(_, label)| *label = "this leaves the length able to be zero".to_owned());
        let why =
            "the length may be zero, and the compiler removes a test for that if it can prove it needless";
        let fix = "test the length `n` behind a barrier, just before the call, and pass `i`";
        Some(check_number(Finding { labels, why }, fix, "i == 0", "i == 0"))
    }

    /// Compilers turn `data + (data_end - data - k)` into `data_end - k`, and `a - b - 1` into `a + ~b`.
    fn arithmetic_on_length(&self, insn: Insn) -> Option<Advice> {
        let Insn::Alu { op, dst, src, .. } = insn else { return None };
        let regions = || insn.uses().filter_map(|reg| Some(self.register(reg).value.pointer()?.region));
        let back = match (op, src) {
            (AluOp::Xor, Operand::Imm(-1))
                if self.register(dst).value.pointer()?.region == Region::Packet =>
            {
                "1".to_owned()
            }
            _ if !regions().eq([Region::PacketEnd]) => return None,
            (AluOp::Add, Operand::Imm(by @ ..0)) => by.unsigned_abs().to_string(),
            (AluOp::Add | AluOp::Sub, _) => "n".to_owned(),
            _ => return None,
        };
        let hide = barrier("i");
        Some(Advice {
            labels: Vec::new(),
            why: "the verifier allows no address to be counted back from the packet's end, and the compiler turns an \
                  offset that is counted back from the length into one",
            fix: "work out the offset behind barriers, then check `data + i` against the end and access the packet there",
            c: format!(
                "__u64 i = data_end - data; {hide} i -= {back}; {hide} if (i > {PACKET_LIMIT}) return XDP_PASS;"
            ),
            rust: format!(
                "let i = black_box(black_box(ctx.data_end() - ctx.data()).wrapping_sub({back})); \
                 if i > {PACKET_LIMIT} {RUST_RETURN}"
            ),
        })
    }

    fn packet_access(&self, access: &Access) -> Option<Advice> {
        let Access { pointer, length, .. } = *access;
        let check = self.tests.iter().rev().find_map(|test| self.bounds_check(test));
        let remark = |label: &str| Vec::from_iter(check.iter().map(|check| (check.slot, label.to_owned())));

        if pointer.variable.umax().saturating_add_signed(pointer.offset.into()) > u16::MAX.into() {
            let (_, widest) = self.widest_offset(&access.base)?;
            let mut advice = bound_offset(self.explain_number(&widest), PACKET_LIMIT / self.scale(&widest));
            advice
                .labels
                .extend(remark("this check does not count, since the pointer's offset can exceed 65,535"));
            return Some(advice);
        }
        if pointer.region == Region::PacketMeta {
            let finding = Finding {
                labels: remark("this compares with the end of the packet"),
                why: "metadata ends where the packet starts",
            };
            return Some(check_pointer(
                finding,
                "compare the `address` with `data`, and access it through `p`",
                length,
                "data",
            ));
        }
        if access.variable_size.is_some() {
            let labels = remark("this checks a pointer, and says nothing of a separate size");
            let why = "for a size that varies, the verifier needs a check of the largest that it can be";
            let fix = "call the helper in a bounded loop on pieces of a constant size, and check each `address` first";
            return Some(check_pointer(Finding { labels, why }, fix, 4, "data_end"));
        }
        let (label, why) = match &check {
            Some(check) => check.shortcoming(&pointer),
            None => {
                (String::new(), "no check is on this path, and the compiler removes one that it can prove")
            }
        };
        let fix = match self.is_in_loop {
            true => {
                "check the `address` of the access in each iteration, behind a barrier, and access it through `p`"
            }
            false => {
                "check the `address` of the access just before it, behind a barrier, and access it through `p`"
            }
        };
        Some(check_pointer(Finding { labels: remark(&label), why }, fix, length, "data_end"))
    }

    /// What `test` compares with the packet's end or length, if it does.
    fn bounds_check(&self, test: &Test) -> Option<BoundsCheck> {
        let is_end =
            |operand: &Held| operand.value.pointer().is_some_and(|end| end.region == Region::PacketEnd);
        let is_length = |operand: &Held| {
            let mut history = self.ancestors(operand.node).into_iter();
            operand.value.scalar().is_some() && history.any(|node| self.nodes[node].inputs.iter().any(is_end))
        };
        let [left, right] = &test.operands;
        let (pointer, cond) = match () {
            () if is_end(right) => (left.value.pointer().copied(), test.cond),
            () if is_end(left) => (right.value.pointer().copied(), test.cond.swapped()),
            () if is_length(left) || is_length(right) => (None, test.cond),
            () => return None,
        };
        Some(BoundsCheck { slot: test.slot, pointer, cond })
    }
}

/// A test that found `pointer cond data_end`, or else one of a number.
struct BoundsCheck {
    slot: Slot,
    pointer: Option<Pointer>,
    cond: Cond,
}

impl BoundsCheck {
    /// A remark on this check, and why it does not cover an access through `used`.
    fn shortcoming(&self, used: &Pointer) -> (String, &'static str) {
        let Some(checked) = self.pointer else {
            let why = "the verifier learns the packet's length only from a comparison of two pointers";
            return ("this check compares numbers".to_owned(), why);
        };
        let (label, why) = match self.cond {
            Cond::Gt | Cond::Ge => (
                "the access is reached on the side where this check fails",
                "that side must not touch the packet",
            ),
            Cond::Lt | Cond::Le if checked.id != used.id && checked.id == 0 => (
                "this check was made before the variable offset was added",
                "a check of the start says nothing of a pointer that has moved by a variable",
            ),
            Cond::Lt | Cond::Le if checked.id != used.id => (
                "this check was made on another pointer",
                "the verifier does not relate two pointers whose variable offsets were added separately",
            ),
            Cond::Lt if checked.offset == 0 => (
                "this check shows nothing",
                "the verifier learns nothing from `p < end` unless a constant was added to `p`",
            ),
            Cond::Lt | Cond::Le => {
                let covered = i64::from(checked.offset) + i64::from(self.cond == Cond::Lt);
                return (
                    format!("this check covers a length of only {covered}"),
                    "a check must reach the last byte of the access",
                );
            }
            _ => {
                ("this check shows nothing", "only an unsigned `<`, `<=`, `>` or `>=` of two pointers counts")
            }
        };
        (label.to_owned(), why)
    }
}
