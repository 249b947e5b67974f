//! What the driver learns while the kernel's verifier walks a program.
//!
//! The kernel shows the driver each instruction that it visits, with the registers of that one path. The
//! driver keeps little of it: the span of an operand over all visits, and the pointer of the last. It picks
//! its code by those, so they are recorded here just as loosely.

use std::ops::Index;

use xdpfit_bpf::helper::CardFeature;
use xdpfit_bpf::{Helper, Insn, Operand, Program, Reg, Slot};
use xdpfit_nfp::Profile;
use xdpfit_nfp::abi::{MIN_FRAME_LENGTH, MIN_PACKET_LENGTH};
use xdpfit_verifier_sim::{Pointer, Region, Scalar, Value, Visit};

/// The values of a register over all visits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The least, unsigned.
    pub min: u64,
    /// The greatest, unsigned.
    pub max: u64,
    /// The bits that are set in every value.
    pub ones: u64,
    /// The bits that may be set in some value.
    pub possible: u64,
    /// Whether, on some visit, no bit above the low 16 was known to be set.
    pub(crate) may_be_short: bool,
}

impl Span {
    /// Before any visit.
    pub const EMPTY: Self = Self { min: u64::MAX, max: 0, ones: u64::MAX, possible: 0, may_be_short: false };

    /// Widens the span to hold a value.
    pub fn add(&mut self, value: &Value) {
        let scalar = value.scalar().unwrap_or(&Scalar::UNKNOWN);
        self.min = self.min.min(scalar.umin());
        self.max = self.max.max(scalar.umax());
        self.ones &= scalar.bits().ones();
        self.possible |= scalar.bits().possible();
        self.may_be_short |= scalar.bits().ones() <= 0xffff;
    }

    pub(crate) fn constant(self) -> Option<u64> {
        (self.min == self.max).then_some(self.min)
    }

    pub(crate) fn fits_32_bits(self) -> bool {
        self.max <= u32::MAX.into()
    }

    pub(crate) fn may_have_bit(self, bit: u32) -> bool {
        self.max >> bit != 0 && self.possible >> bit & 1 != 0
    }
}

/// The pointer that an instruction accesses memory through, or passes to a map helper as the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    /// The pointer on the last visit.
    pub(crate) pointer: Pointer,
    /// Whether its offset differed between visits.
    pub(crate) moves: bool,
    /// Whether, on some visit, it pointed into the stack of a caller.
    pub(crate) in_caller: bool,
}

impl Access {
    pub(crate) fn is_packet(&self) -> bool {
        self.pointer.region == Region::Packet
    }

    pub(crate) fn is_map_value(&self) -> bool {
        matches!(self.pointer.region, Region::MapValue(_))
    }

    pub(crate) fn is_stack(&self) -> bool {
        matches!(self.pointer.region, Region::Stack { .. })
    }
}

/// One visit to a packet load.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PacketVisit {
    /// How many visits came before it.
    pub(crate) time: u32,
    /// The variable and the fixed part of its pointer.
    pub(crate) base: (u32, i32),
}

/// What is known of one visited instruction.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    /// The destination register, before the instruction.
    pub(crate) dst: Span,
    /// The source register of an arithmetic or atomic instruction.
    pub(crate) src: Span,
    /// Whether the high half of the destination register is zero on the card before the instruction.
    pub(crate) dst_is_narrow: bool,
    pub(crate) access: Option<Access>,
    pub(crate) packet_visits: Vec<PacketVisit>,
}

impl Seen {
    /// The values of an instruction's second operand.
    pub(crate) fn operand(&self, operand: Operand) -> Span {
        match operand {
            Operand::Reg(_) => self.src,
            Operand::Imm(imm) => {
                let value = u64::from(imm as u32);
                Span { min: value, max: value, ones: value, possible: value, may_be_short: value <= 0xffff }
            }
        }
    }
}

/// Whether the driver can leave out the checks of `bpf_xdp_adjust_head`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HeadMoves {
    Never,
    /// At one call site, by one constant that the firmware guarantees room for.
    Safely {
        slot: Slot,
        delta: i32,
    },
    Otherwise,
}

/// What is known of a program, by slot. Indexing by a slot that was not visited panics.
#[derive(Clone, Debug)]
pub(crate) struct Observations {
    slots: Vec<Option<Seen>>,
    time: u32,
    head: HeadMoves,
    /// The highest offset of a packet byte that may be accessed.
    pub(crate) packet_reach: u32,
}

impl Observations {
    pub(crate) fn new(program: &Program) -> Self {
        Self { slots: vec![None; program.code.len()], time: 0, head: HeadMoves::Never, packet_reach: 0 }
    }

    /// What is known of the instruction at `slot`, if it was visited.
    pub(crate) fn get(&self, slot: Slot) -> Option<&Seen> {
        self.slots.get(slot.index())?.as_ref()
    }

    /// How many visits there were.
    pub(crate) fn steps(&self) -> u32 {
        self.time
    }

    pub(crate) fn access(&self, slot: Slot) -> Option<&Access> {
        self.get(slot)?.access.as_ref()
    }

    /// The call of `bpf_xdp_adjust_head` that gets no checks.
    pub(crate) fn unchecked_head_move(&self) -> Option<Slot> {
        match self.head {
            HeadMoves::Safely { slot, .. } => Some(slot),
            HeadMoves::Never | HeadMoves::Otherwise => None,
        }
    }

    pub(crate) fn record(&mut self, insn: Insn, visit: &Visit<'_>, profile: &Profile) {
        self.time += 1;
        if insn == (Insn::CallHelper { helper: Helper::XDP_ADJUST_HEAD }) {
            self.head = self.head.after(visit, profile).unwrap_or(HeadMoves::Otherwise);
        }
        let seen = self.slots[visit.slot().index()].get_or_insert_with(|| Seen {
            dst: Span::EMPTY,
            src: Span::EMPTY,
            dst_is_narrow: true,
            access: None,
            packet_visits: Vec::new(),
        });
        if let Some(dst) = insn.defines() {
            seen.dst.add(visit.reg(dst));
            seen.dst_is_narrow &= is_narrow_on_card(visit.reg(dst));
        }
        if let Insn::Alu { src: Operand::Reg(src), .. } | Insn::MovSx { src, .. } | Insn::Atomic { src, .. } =
            insn
        {
            seen.src.add(visit.reg(src));
        }

        let Some(&pointer) = address_register(insn).and_then(|reg| visit.reg(reg).pointer()) else { return };
        let before = seen.access.unwrap_or(Access { pointer, moves: false, in_caller: false });
        let in_caller = matches!(pointer.region, Region::Stack { depth, .. } if depth != visit.depth());
        seen.access = Some(Access {
            pointer,
            moves: before.moves || before.pointer.min_offset() != pointer.min_offset(),
            in_caller: before.in_caller || in_caller,
        });
        if let Insn::Load { size, offset, .. } | Insn::Store { size, offset, .. } = insn
            && pointer.region == Region::Packet
        {
            let last = pointer.max_offset().saturating_add(i64::from(offset) + i64::from(size.bytes() - 1));
            self.packet_reach = self.packet_reach.max(last.clamp(0, u32::MAX.into()) as u32);
            if matches!(insn, Insn::Load { .. }) {
                seen.packet_visits.push(PacketVisit { time: self.time, base: (pointer.id, pointer.offset) });
            }
        }
    }
}

impl Index<Slot> for Observations {
    type Output = Seen;

    fn index(&self, slot: Slot) -> &Seen {
        self.get(slot).expect("the instruction was visited")
    }
}

impl HeadMoves {
    /// The state after one more visit to a call, unless that needs the checks.
    fn after(self, visit: &Visit<'_>, profile: &Profile) -> Option<Self> {
        let register = visit.reg(Reg::R2).scalar()?.as_constant()?;
        let delta = register as i32;
        let room = profile.adjust_head;
        let most = room.guaranteed_shrink.min(MIN_FRAME_LENGTH - MIN_PACKET_LENGTH);
        let guaranteed = (-i64::from(room.guaranteed_grow)..=most.into()).contains(&delta.into());
        let now = Self::Safely { slot: visit.slot(), delta };
        // From the second visit on, all 64 bits are compared: a negative 32-bit move then looks different.
        let is_consistent = self == Self::Never || (self == now && register as i64 == i64::from(delta));
        (guaranteed && is_consistent).then_some(now)
    }
}

/// Whether `helper` is one of the three that take a map and a key.
pub(crate) fn is_map_helper(helper: Helper) -> bool {
    matches!(helper.card_feature(), Some(CardFeature::Lookup | CardFeature::Update | CardFeature::Delete))
}

/// The registers that `helper` takes, if it is one that the driver offloads.
pub fn arguments(helper: Helper) -> Option<&'static [Reg]> {
    helper.card_feature().map(|_| helper.arguments())
}

/// The register whose pointer decides what code an instruction gets.
fn address_register(insn: Insn) -> Option<Reg> {
    match insn {
        Insn::Load { base, .. } | Insn::Store { base, .. } | Insn::Atomic { base, .. } => Some(base),
        Insn::CallHelper { helper } if is_map_helper(helper) => Some(Reg::R2),
        _ => None,
    }
}

/// Packet and stack addresses have 32 bits on the card.
fn is_narrow_on_card(value: &Value) -> bool {
    match value {
        Value::Uninit => false,
        Value::Scalar(scalar) => scalar.umax() <= u32::MAX.into(),
        Value::Pointer(pointer) => {
            matches!(pointer.region, Region::Packet | Region::PacketEnd | Region::Stack { .. })
        }
    }
}
