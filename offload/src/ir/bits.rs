//! Where each bit of a variable comes from: a constant, or a bit of the variable that first computed it.
//!
//! Masks, shifts, byte swaps and unions only move bits about. Seeing through them shows which of them
//! do nothing, and which values are just bytes of memory in another order.

use cranelift_entity::SecondaryMap;
use xdpfit_bpf::{AluOp, Size, Width};

use super::graph::Graph;
use super::uses::Uses;
use super::{Body, LOW, Op, Space, Value, Var, mask};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bit {
    Known(bool),
    Of { var: Var, index: u8, inverted: bool },
}

impl Bit {
    pub(crate) const ZERO: Self = Self::Known(false);
    const ONE: Self = Self::Known(true);

    pub(crate) fn inverse(self) -> Self {
        match self {
            Self::Known(bit) => Self::Known(!bit),
            Self::Of { var, index, inverted } => Self::Of { var, index, inverted: !inverted },
        }
    }

    fn and(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::ZERO, _) | (_, Self::ZERO) => Some(Self::ZERO),
            (Self::ONE, bit) | (bit, Self::ONE) => Some(bit),
            _ => (self == other).then_some(self),
        }
    }

    fn or(self, other: Self) -> Option<Self> {
        self.inverse().and(other.inverse()).map(Self::inverse)
    }

    fn xor(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::ZERO, bit) | (bit, Self::ZERO) => Some(bit),
            (Self::ONE, bit) | (bit, Self::ONE) => Some(bit.inverse()),
            _ => (self == other).then_some(Self::ZERO),
        }
    }
}

/// The bits of a value, lowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits(pub(crate) [Bit; 64]);

/// Every bit up to the highest of `bits`.
pub(crate) fn up_to(bits: u64) -> u64 {
    u64::MAX.checked_shr(bits.leading_zeros()).unwrap_or(0)
}

impl Bits {
    pub(crate) fn from_fn(bit: impl FnMut(usize) -> Bit) -> Self {
        Self(std::array::from_fn(bit))
    }

    fn constant(value: u64) -> Self {
        Self::from_fn(|index| Bit::Known(value >> index & 1 != 0))
    }

    /// Bits that are new with `var`, and zero outside `possible`.
    fn own(var: Var, possible: u64) -> Self {
        let own = |index| Bit::Of { var, index: index as u8, inverted: false };
        Self::from_fn(|index| if possible >> index & 1 != 0 { own(index) } else { Bit::ZERO })
    }

    /// The positions at which `holds`.
    pub(crate) fn positions(&self, holds: impl Fn(usize, Bit) -> bool) -> u64 {
        self.0.iter().enumerate().fold(0, |set, (index, &bit)| set | u64::from(holds(index, bit)) << index)
    }

    /// The bits that may be 1.
    pub(crate) fn possible(&self) -> u64 {
        self.positions(|_, bit| bit != Bit::ZERO)
    }

    pub(crate) fn ones(&self) -> u64 {
        self.positions(|_, bit| bit == Bit::ONE)
    }

    pub(crate) fn unknown(&self) -> u64 {
        self.positions(|_, bit| !matches!(bit, Bit::Known(_)))
    }

    pub(crate) fn agree(&self, other: &Self, on: u64) -> bool {
        (0..64).all(|index| on >> index & 1 == 0 || self.0[index] == other.0[index])
    }

    /// The variable that the lowest unknown bit `among` these comes from.
    pub(crate) fn first_source(&self, among: u64) -> Option<Var> {
        match self.0.get((self.unknown() & among).trailing_zeros() as usize)? {
            Bit::Of { var, .. } => Some(*var),
            Bit::Known(_) => None,
        }
    }

    pub(crate) fn truncated(&self, size: Size) -> Self {
        Self::from_fn(|index| if index < size.bits() as usize { self.0[index] } else { Bit::ZERO })
    }

    pub(crate) fn shifted_right(&self, amount: usize) -> Self {
        Self::from_fn(|index| self.0.get(index + amount).copied().unwrap_or(Bit::ZERO))
    }

    pub(crate) fn swapped(&self, size: Size) -> Self {
        Self::from_fn(|index| self.0[index ^ (size.bits() as usize - 8)]).truncated(size)
    }
}

/// The [`Bits`] of the variables of a function in single assignment.
#[derive(Default)]
pub(crate) struct Provenance {
    known: SecondaryMap<Var, Option<Box<Bits>>>,
    /// The bits that each phi may have set in any iteration of a loop.
    phis: SecondaryMap<Var, u64>,
}

impl Provenance {
    /// Starts from phis that are zero, and widens each until nothing contradicts it.
    pub(crate) fn of(body: &Body, graph: &Graph, uses: &Uses) -> Self {
        let mut provenance = Self::default();
        let insts = || graph.order().iter().flat_map(|&block| &body[block].insts);
        loop {
            provenance.known.clear();
            let mut in_loops = Vec::new();
            for inst in insts() {
                let Some(dst) = inst.dst else { continue };
                if !provenance.knows_operands(&inst.op) {
                    in_loops.push((dst, &inst.op));
                }
                provenance.define(dst, provenance.result(dst, &inst.op, uses));
            }
            let mut is_stable = true;
            for (dst, op) in in_loops {
                let possible = provenance.merged(op);
                let widened = Size::ALL.into_iter().map(mask).find(|wide| possible & !wide == 0);
                is_stable &= possible & !provenance.phis[dst] == 0;
                provenance.phis[dst] |= widened.unwrap_or(u64::MAX);
            }
            if is_stable {
                return provenance;
            }
        }
    }

    /// Forgets all but what still holds once bits outside `demanded` may change.
    pub(crate) fn restart(&mut self, demanded: &SecondaryMap<Var, u64>) {
        self.known.clear();
        self.phis.iter_mut().for_each(|(var, possible)| *possible |= !demanded[var]);
    }

    pub(crate) fn define(&mut self, var: Var, bits: Bits) {
        self.known[var] = Some(Box::new(bits));
    }

    pub(crate) fn bits(&self, value: impl Into<Value>) -> Bits {
        match value.into() {
            Value::Const(value) => Bits::constant(value),
            Value::Var(var) => {
                self.known[var].as_deref().copied().unwrap_or_else(|| Bits::own(var, u64::MAX))
            }
        }
    }

    pub(crate) fn possible(&self, value: impl Into<Value>) -> u64 {
        let value = value.into();
        value.constant().unwrap_or_else(|| self.bits(value).possible())
    }

    fn knows_operands(&self, op: &Op) -> bool {
        !matches!(op, Op::Phi(_)) || op.reads().iter().all(|&var| self.known[var].is_some())
    }

    fn merged(&self, phi: &Op) -> u64 {
        phi.clone().operands_mut().into_iter().fold(0, |possible, value| possible | self.possible(*value))
    }

    /// The bits that `dst` would have if `op` defined it.
    pub(crate) fn result(&self, dst: Var, op: &Op, uses: &Uses) -> Bits {
        let own = |possible| Bits::own(dst, possible);
        match *op {
            // Linux 6.12 knows nothing of these results, so a mask after one is there for the verifier.
            Op::Swap(..)
            | Op::Pointer { .. }
            | Op::Alu { op: AluOp::Div, .. }
            | Op::Alu { op: AluOp::Sub, left: Value::Const(0), .. }
                if uses.is_guarded(dst) =>
            {
                own(u64::MAX)
            }
            Op::Copy(_, value) => self.bits(value),
            Op::Phi(_) if self.knows_operands(op) => own(self.merged(op)),
            Op::Phi(_) => own(self.phis.get(dst).copied().unwrap_or(0)),
            Op::Swap(size, value) => self.bits(value).swapped(size),
            Op::Alu { width, op, left, right } => {
                self.arithmetic(dst, width, op, left, right).truncated(width.size())
            }
            Op::Conceal(_) | Op::Pointer { width: Width::W32, .. } => own(LOW),
            // A field of the context may be a pointer.
            Op::Load(place) if !matches!(place.space, Space::Context | Space::Unknown) => {
                own(mask(place.size()))
            }
            _ => own(u64::MAX),
        }
    }

    fn arithmetic(&self, dst: Var, width: Width, op: AluOp, left: Value, right: Value) -> Bits {
        let own = |possible| Bits::own(dst, possible);
        let amount = right.constant().map(|amount| amount as usize & (width.bits() as usize - 1));
        let [left, right] = [left, right].map(|value| self.bits(value).truncated(width.size()));
        let (most_left, most_right) = (left.possible(), right.possible());
        let bitwise = |combine: fn(Bit, Bit) -> Option<Bit>| {
            let new = own(u64::MAX);
            Bits::from_fn(|index| combine(left.0[index], right.0[index]).unwrap_or(new.0[index]))
        };
        match (op, amount) {
            (AluOp::And, _) => bitwise(Bit::and),
            (AluOp::Or, _) => bitwise(Bit::or),
            (AluOp::Xor, _) => bitwise(Bit::xor),
            (AluOp::Add, _) if most_left & most_right == 0 => bitwise(Bit::or),
            (AluOp::Add, _) => own(up_to(most_left.saturating_add(most_right))),
            (AluOp::Sub, _) if (most_left, most_right) == (0, 1) => Bits([right.0[0]; 64]),
            (AluOp::Mul, _) => own(up_to(most_left.saturating_mul(most_right))),
            (AluOp::Lsh, Some(amount)) => {
                Bits::from_fn(|index| index.checked_sub(amount).map_or(Bit::ZERO, |from| left.0[from]))
            }
            (AluOp::Rsh, Some(amount)) => left.shifted_right(amount),
            (AluOp::Arsh, Some(amount)) => {
                Bits::from_fn(|index| left.0[(index + amount).min(width.bits() as usize - 1)])
            }
            (AluOp::Rsh | AluOp::Div | AluOp::Mod, _) => own(up_to(most_left)),
            _ => own(u64::MAX),
        }
    }
}
