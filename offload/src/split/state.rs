//! What a hand-over at some point has to carry, and what the host can make again by itself.

use std::collections::BTreeSet;

use xdpfit_bpf::{Cond, Size};

use super::frame::Byte;
use super::prefix::HEADER_BYTES;
use super::whole::{Point, Whole};
use crate::ir::origins::spill;
use crate::ir::{End, Location, Op, Test, Value, Var};

/// The verifier must still be able to add to a rebuilt pointer.
const MAX_PACKET_OFFSET: i64 = 0x3fff;
/// How many definitions back a pointer's offset is sought.
const MAX_DEPTH: u32 = 10;

/// One field of the prefix.
#[derive(Clone, Copy)]
pub(super) enum Carried {
    /// A number, of which these bits may be set and are needed.
    Number {
        var: Var,
        bits: u64,
    },
    /// A pointer into the packet, as 1 plus how far it is past its least offset. Null is 0.
    Offset {
        var: Var,
        least: i64,
        most: i64,
        is_nullable: bool,
    },
    Frame(Location),
}

impl Carried {
    pub(super) fn bytes(self) -> u32 {
        match self {
            Self::Number { bits, .. } => {
                Size::ALL.into_iter().find(|size| size.truncate(bits) == bits).map_or(8, Size::bytes)
            }
            Self::Offset { .. } => 2,
            Self::Frame(place) => place.bytes,
        }
    }
}

/// Why a point will not do for a hand-over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Loop,
    Pointer,
    Headroom,
}

#[derive(Clone, Default)]
pub(super) struct State {
    pub(super) carried: Vec<Carried>,
    /// The frame's constants.
    pub(super) constants: Vec<(Location, u64)>,
    /// The lookups to make again.
    pub(super) lookups: BTreeSet<Var>,
    /// The variables to compute again, from nothing or from those lookups.
    pub(super) recomputed: Vec<Var>,
    /// The tests on the way here that told the verifier of carried numbers and of lookups, with their outcomes.
    pub(super) known: Vec<(Test, bool)>,
}

impl State {
    /// `headroom` is how much the card lets a packet grow by.
    pub(super) fn at(whole: &Whole, point: Point, headroom: u32) -> Result<Self, Obstacle> {
        if whole.graph.is_in_cycle(point.block) {
            return Err(Obstacle::Loop);
        }
        let mut state = Self::default();
        whole.live_variables(point).into_iter().try_for_each(|var| state.add_variable(whole, var, point))?;
        state.add_frame(whole, point)?;
        state.carried.sort_by_key(|field| std::cmp::Reverse(field.bytes()));
        if state.prefix_bytes() + whole.growth(point) > headroom {
            return Err(Obstacle::Headroom);
        }
        state.add_known(whole, point);
        Ok(state)
    }

    /// Each field with its offset in the prefix.
    pub(super) fn fields(&self) -> impl Iterator<Item = (i32, Carried)> {
        let place = |next: &mut u32, &field: &Carried| {
            Some((std::mem::replace(next, *next + field.bytes()) as i32, field))
        };
        self.carried.iter().scan(HEADER_BYTES, place)
    }

    /// Whole words, so that the packet keeps its alignment.
    pub(super) fn prefix_bytes(&self) -> u32 {
        (HEADER_BYTES + self.carried.iter().map(|field| field.bytes()).sum::<u32>()).next_multiple_of(4)
    }

    fn add_variable(&mut self, whole: &Whole, var: Var, point: Point) -> Result<(), Obstacle> {
        // What stands for a phi between two blocks has no definition of its own.
        let definition = whole
            .uses
            .definition(var.into())
            .filter(|_| !whole.is_stale(var, point))
            .ok_or(Obstacle::Pointer)?;
        let displaced = definition.displacement().and_then(|(base, _)| base.var());
        if whole.is_recomputable(var) {
            self.recomputed.push(var);
        } else if let Some(lookup) =
            [Some(var), displaced].into_iter().flatten().find(|var| whole.lookups.contains_key(var))
        {
            self.lookups.insert(lookup);
            self.recomputed.extend((lookup != var).then_some(var));
        } else if whole.origins.makers(var.into()).is_none() {
            self.carried
                .push(Carried::Number { var, bits: whole.provenance.possible(var) & whole.demanded[var] });
        } else {
            let offsets = whole.packet_offsets(var.into(), MAX_DEPTH);
            let (least, most) = offsets
                .filter(|&(least, most)| least >= 0 && most <= MAX_PACKET_OFFSET)
                .ok_or(Obstacle::Pointer)?;
            self.carried.push(Carried::Offset {
                var,
                least,
                most,
                is_nullable: may_be_null(whole, var.into(), MAX_DEPTH),
            });
        }
        Ok(())
    }

    fn add_frame(&mut self, whole: &Whole, point: Point) -> Result<(), Obstacle> {
        let contents = whole.frame.before(&whole.body, point.block, point.index);
        let keys = self.lookups.iter().flat_map(|lookup| whole.lookups[lookup].1.range());
        let live = BTreeSet::from_iter(whole.live_frame(point).into_iter().chain(keys));

        let varying =
            BTreeSet::from_iter(live.iter().copied().filter(|&offset| contents.at(offset) == Byte::Varying));
        let mut pointers = whole
            .body
            .insts()
            .filter_map(spill)
            .filter(|&(_, var)| whole.origins.makers(var.into()).is_some());
        if pointers.any(|(offset, _)| varying.contains(&offset)) {
            return Err(Obstacle::Pointer);
        }
        self.carried.extend(aligned_pieces(&varying, 4).map(Carried::Frame));

        let constant =
            |offset| if let Byte::Constant(byte) = contents.at(offset) { Some(byte) } else { None };
        let constants = live.into_iter().filter(|&offset| constant(offset).is_some()).collect();
        let value = |place: Location| {
            place.range().filter_map(constant).rfold(0, |value, byte| value << 8 | u64::from(byte))
        };
        self.constants = aligned_pieces(&constants, 8).map(|place| (place, value(place))).collect();
        Ok(())
    }

    fn add_known(&mut self, whole: &Whole, point: Point) {
        let is_number = |var| {
            self.carried
                .iter()
                .any(|field| matches!(*field, Carried::Number { var: number, .. } if number == var))
        };
        for block in std::iter::successors(Some(point.block), |&block| whole.graph.dominator(block)) {
            let Some(End::Branch { test, taken, .. }) =
                whole.graph.only_predecessor(block).map(|above| whole.body[above].end)
            else {
                continue;
            };
            let (Value::Var(var), Value::Const(_)) = (test.left, test.right) else { continue };
            let is_bound = is_number(var) && whole.uses.is_guarded(var) && test.cond != Cond::Set;
            if is_bound || self.lookups.contains(&var) {
                self.known.push((test, taken == block));
            }
        }
    }
}

fn may_be_null(whole: &Whole, value: Value, depth: u32) -> bool {
    match whole.uses.definition(value) {
        Some(Op::Phi(incoming)) => {
            depth == 0 || incoming.iter().any(|&(_, value)| may_be_null(whole, value, depth - 1))
        }
        _ => value.var().is_none(),
    }
}

/// Aligned places of at most `longest` bytes that cover just these offsets of the frame.
fn aligned_pieces(offsets: &BTreeSet<i32>, longest: u32) -> impl Iterator<Item = Location> {
    let piece_from = move |least: i32| {
        let &start = offsets.range(least..).next()?;
        let fits = |&bytes: &u32| {
            bytes <= longest
                && start % bytes as i32 == 0
                && (start..start + bytes as i32).all(|offset| offsets.contains(&offset))
        };
        [8, 4, 2, 1].into_iter().find(fits).map(|bytes| Location::in_frame(start, bytes))
    };
    std::iter::successors(piece_from(i32::MIN), move |piece| piece_from(piece.range().end))
}
