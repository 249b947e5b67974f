//! What 64 bits may mean, and what arithmetic and comparisons make of that.
//!
//! No object is taken to lie at a small address, or across a multiple of 4 GiB.

use xdpfit_bpf::{AluOp, Cond, MapId, Operand, Width};

use super::Layout;

/// The numbers that are no address: null, error codes, and the first pages of memory.
const SMALL_NUMBERS: std::ops::RangeInclusive<i64> = -4095..=0xffff;

/// The object that an address is counted from. Equal bases stand for the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    Context,
    /// The packet, as it starts now.
    Packet,
    /// The stack frame at this depth of calls.
    Frame(u8),
    Map(MapId),
    Data(MapId),
    /// A map value, the packet as it once started, or different objects on different paths.
    Anonymous(u32),
}

/// A set of kinds of object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Regions(u8);

impl Regions {
    pub(super) const CONTEXT: Self = Self(1);
    pub(super) const PACKET: Self = Self(1 << 1);
    pub(super) const STACK: Self = Self(1 << 2);
    pub(super) const DATA: Self = Self(1 << 3);
    pub(super) const MAP: Self = Self(1 << 4);
    pub(super) const VALUE: Self = Self(1 << 5);
    /// Those whose low word the firmware chooses, so that it may be anything.
    const FIRMWARES: Self = Self(Self::MAP.0 | Self::VALUE.0);

    pub(super) fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// Which bits of an address are left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Whole,
    LowHalf,
    /// The low half, shifted left by 32: the first step of a conversion without alu32.
    Raised,
}

/// A number, plus `weight` times the address of `base`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub(super) base: Base,
    pub(super) regions: Regions,
    weight: i8,
    part: Part,
    /// Whether the verifier may by now take it for a number.
    pub(super) is_lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Number {
    Small,
    Any,
}

/// Which bits may depend on an address in some other way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Unknowable {
    Nothing,
    HighHalf,
    All,
}

/// What a register or a stack slot may hold. On different paths it may be a number and an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Meaning {
    number: Option<Number>,
    pub(super) address: Option<Address>,
    unknowable: Unknowable,
}

impl Meaning {
    /// What has not been written, or cannot be reached.
    pub(super) const NOTHING: Self = Self { number: None, address: None, unknowable: Unknowable::Nothing };
    pub(super) const NUMBER: Self = Self { number: Some(Number::Any), ..Self::NOTHING };
    pub(super) const UNKNOWABLE: Self = Self { unknowable: Unknowable::All, ..Self::NUMBER };
    pub(super) const CONTEXT: Self = Self::pointer(Base::Context, Regions::CONTEXT);
    pub(super) const PACKET: Self = Self::pointer(Base::Packet, Regions::PACKET);

    pub(super) const fn pointer(base: Base, regions: Regions) -> Self {
        let address = Address { base, regions, weight: 1, part: Part::Whole, is_lost: false };
        Self { address: Some(address), ..Self::NOTHING }
    }

    pub(super) fn constant(number: i64) -> Self {
        if SMALL_NUMBERS.contains(&number) { Self::NOTHING.or_null() } else { Self::NUMBER }
    }

    pub(super) fn or_null(self) -> Self {
        Self { number: self.number.max(Some(Number::Small)), ..self }
    }

    /// Whether it is the same wherever the objects lie.
    pub(super) fn is_number(self) -> bool {
        self.address.is_none() && self.unknowable == Unknowable::Nothing
    }

    /// What is left if the verifier sees only a number.
    pub(super) fn without_pointer(self) -> Self {
        Self { address: self.address.filter(|address| address.is_lost), ..self }
    }

    /// What is left if the verifier sees only a pointer.
    pub(super) fn only_pointer(self) -> Self {
        self.address.map_or(Self::NOTHING, |address| Self::pointer(address.base, address.regions))
    }

    /// The same bits, which the verifier now takes for a number.
    pub(super) fn lost(self) -> Self {
        self.with_address(|address| address.is_lost = true)
    }

    fn with_address(mut self, change: impl FnOnce(&mut Address)) -> Self {
        if let Some(address) = &mut self.address {
            change(address);
        }
        self
    }

    /// The result of an operation that makes nothing useful of an address.
    pub(super) fn scrambled(self) -> Self {
        self.mixed_with(Self::NUMBER)
    }

    pub(super) fn mixed_with(self, other: Self) -> Self {
        if self.is_number() && other.is_number() { Self::NUMBER } else { Self::UNKNOWABLE }
    }

    pub(super) fn at_width(self, width: Width) -> Self {
        if width == Width::W32 { self.low_half() } else { self }
    }

    pub(super) fn low_half(self) -> Self {
        if self.unknowable == Unknowable::All || self.part() == Some(Part::Raised) {
            return Self::UNKNOWABLE;
        }
        Self {
            unknowable: Unknowable::Nothing,
            ..self.lost().with_address(|address| address.part = Part::LowHalf)
        }
    }

    pub(super) fn sign_extended(self) -> Self {
        let low = self.low_half();
        if low.address.is_some() { low.with_unknowable(Unknowable::HighHalf) } else { low.scrambled() }
    }

    pub(super) fn negated(self) -> Self {
        let negated = self.lost().with_address(|address| address.weight = -address.weight);
        Self { number: self.number.and(Some(Number::Any)), ..negated }
    }

    fn part(self) -> Option<Part> {
        self.address.map(|address| address.part)
    }

    fn with_unknowable(self, bits: Unknowable) -> Self {
        Self { unknowable: self.unknowable.max(bits), ..self }
    }

    /// What it may be on either of two paths. `rename` gives the base for a pair of bases.
    pub(super) fn join(self, other: Self, rename: impl FnOnce([Option<Base>; 2]) -> Base) -> Self {
        let (mut address, mut unknowable) =
            (self.address.or(other.address), self.unknowable.max(other.unknowable));
        if let (Some(joined), Some(other)) = (&mut address, other.address) {
            let (part, lost_bits) = common_part(joined.part, other.part);
            unknowable =
                unknowable.max(if joined.weight == other.weight { lost_bits } else { Unknowable::All });
            joined.part = part;
            joined.regions.0 |= other.regions.0;
            joined.is_lost |= other.is_lost;
        }
        let bases = [self, other].map(|meaning| meaning.address.map(|address| address.base));
        let address = address.map(|address| Address { base: rename(bases), ..address });
        Self { number: self.number.max(other.number), address, unknowable }
    }
}

/// The part that both have, and what is lost by keeping only that.
fn common_part(one: Part, other: Part) -> (Part, Unknowable) {
    match (one, other) {
        _ if one == other => (one, Unknowable::Nothing),
        (Part::Raised, _) | (_, Part::Raised) => (Part::Raised, Unknowable::All),
        _ => (Part::LowHalf, Unknowable::HighHalf),
    }
}

/// The layout in which the distance between two addresses is right, if there is one.
fn layout_for_distance(a: Address, b: Address) -> Option<Layout> {
    if a.base == b.base {
        return Some(Layout::Overlaid);
    }
    (a.regions == Regions::PACKET && b.regions == Regions::PACKET).then_some(Layout::Apart)
}

/// `a op b`, where `b` is the meaning of `operand`. Raises `layout` to what the result needs.
pub(super) fn apply(
    op: AluOp,
    width: Width,
    a: Meaning,
    b: Meaning,
    operand: Operand,
    layout: &mut Layout,
) -> Meaning {
    let (a, b) = (a.at_width(width), b.at_width(width));
    if a.is_number() && b.is_number() {
        return Meaning::NUMBER;
    }
    let is_wide = width == Width::W64;
    // An overlaid offset may be negative, and its low half then wraps around.
    if is_wide && [a, b].iter().any(|side| side.part().is_some_and(|part| part != Part::Whole)) {
        *layout = Layout::Apart;
    }
    let is_raised = a.part() == Some(Part::Raised);
    let as_low_half = a.with_address(|address| address.part = Part::LowHalf);
    let result = match (op, operand) {
        (AluOp::Rsh, Operand::Imm(32)) if is_raised => as_low_half,
        (AluOp::Arsh, Operand::Imm(32)) if is_raised => as_low_half.sign_extended(),
        _ if is_raised || b.part() == Some(Part::Raised) => Meaning::UNKNOWABLE,
        (AluOp::Add, _) => add(a, b, layout),
        (AluOp::Sub, _) => add(a, b.negated(), layout),
        (AluOp::Xor, Operand::Imm(-1)) => a.negated(),
        (AluOp::Lsh, Operand::Imm(32)) => {
            let raised = a.low_half().with_address(|address| address.part = Part::Raised);
            Meaning { number: a.number.and(Some(Number::Any)), ..raised }
        }
        (AluOp::And, Operand::Imm(0..)) => a.low_half().scrambled(),
        // The low half of these results comes from the operands' low halves alone.
        (AluOp::And | AluOp::Or | AluOp::Xor | AluOp::Mul | AluOp::Lsh, _) => {
            a.low_half().mixed_with(b.low_half()).with_unknowable(Unknowable::HighHalf)
        }
        _ => Meaning::UNKNOWABLE,
    };
    result.at_width(width)
}

fn add(a: Meaning, b: Meaning, layout: &mut Layout) -> Meaning {
    let number = a.number.and(b.number).and(Some(Number::Any));
    let plain = Meaning { number, address: None, unknowable: a.unknowable.max(b.unknowable) };
    let (one, other) = match (a.address, b.address) {
        (Some(one), Some(other)) => (one, other),
        (one, other) => return Meaning { address: one.or(other), ..plain },
    };
    // Where either is only sometimes an address, the two do not always cancel.
    let always_cancel = one.weight == -other.weight && a.number.or(b.number).is_none();
    match layout_for_distance(one, other).filter(|_| always_cancel) {
        Some(needed) => {
            *layout = needed.max(*layout);
            let (_, lost_bits) = common_part(one.part, other.part);
            Meaning { number: Some(Number::Any), ..plain.with_unknowable(lost_bits) }
        }
        None => Meaning::UNKNOWABLE,
    }
}

/// The layout in which a branch goes as it does on the host, if there is one.
pub(super) fn compare(width: Width, cond: Cond, a: Meaning, b: Meaning) -> Option<Layout> {
    let (a, b) = (a.at_width(width), b.at_width(width));
    if a.is_number() && b.is_number() {
        return Some(Layout::Overlaid);
    }
    let is_plain = |address: Address| address.weight == 1 && address.part != Part::Raised;
    let is_comparable =
        |side: Meaning| side.unknowable == Unknowable::Nothing && side.address.is_none_or(is_plain);
    if cond == Cond::Set || !is_comparable(a) || !is_comparable(b) {
        return None;
    }
    let with_numbers = [a.address.zip(b.number), b.address.zip(a.number)].into_iter().flatten();
    let with_numbers = with_numbers.map(|(address, number)| compare_with_number(cond, address, number));
    let with_address = a.address.zip(b.address).map(|(a, b)| compare_addresses(cond, a, b));
    with_numbers.chain(with_address).try_fold(Layout::Overlaid, |most, needed| Some(most.max(needed?)))
}

fn is_equality(cond: Cond) -> bool {
    matches!(cond, Cond::Eq | Cond::Ne)
}

fn compare_with_number(cond: Cond, address: Address, number: Number) -> Option<Layout> {
    match address.part {
        _ if number == Number::Any => None,
        Part::Whole => (!cond.is_signed()).then_some(Layout::Overlaid),
        _ => (is_equality(cond) && !address.regions.meets(Regions::FIRMWARES)).then_some(Layout::Apart),
    }
}

fn compare_addresses(cond: Cond, a: Address, b: Address) -> Option<Layout> {
    let may_lie_anywhere = [a, b].iter().any(|side| side.regions.meets(Regions::FIRMWARES));
    let low_halves_differ = !a.regions.meets(b.regions) && !may_lie_anywhere;
    match (layout_for_distance(a, b), a.part) {
        _ if a.part != b.part => None,
        (Some(needed), Part::Whole) => Some(needed),
        (Some(_), _) => (is_equality(cond) || !may_lie_anywhere).then_some(Layout::Apart),
        (None, part) => {
            (is_equality(cond) && (part == Part::Whole || low_halves_differ)).then_some(Layout::Apart)
        }
    }
}
