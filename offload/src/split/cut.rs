//! Where the card hands over: before each operation that is the host's or, where the state cannot be carried
//! from there, at the latest points before it where it can.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cranelift_entity::SecondaryMap;
use xdpfit_bpf::Slot;

use super::prefix::{XDP_ABORTED, XDP_PASS};
use super::state::{Obstacle, State};
use super::whole::{Point, Whole};
use crate::ir::{Block, End, Inst, Op, Space, Value};

/// About how many instructions the host's half spends on taking a hand-over, besides one or two for each field.
const RESUMING: usize = 24;
/// About how many instructions a helper takes the host.
const CALL: usize = 10;

/// Why the card cannot go on past some point.
#[derive(Clone, Debug)]
pub(super) struct Reason {
    pub(super) message: String,
    pub(super) slot: Slot,
    /// What kept the hand-over from coming just before that.
    pub(super) obstacle: Option<Obstacle>,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        f.write_str(match self.obstacle {
            None => "",
            Some(Obstacle::Loop) => "; that is in a loop",
            Some(Obstacle::Pointer) => "; a pointer that is live there cannot be rebuilt",
            Some(Obstacle::Headroom) => "; the state there does not fit the headroom",
        })
    }
}

/// The points that the card must not pass.
pub(super) type Barriers = BTreeMap<Point, Reason>;

/// Bars what runs at `point`. If the host can compute that again, only its uses are barred.
pub(super) fn bar(barriers: &mut Barriers, whole: &Whole, point: Point, reason: &Reason) {
    match whole.inst(point).and_then(|inst| inst.dst).filter(|&dst| whole.is_recomputable(dst)) {
        Some(dst) => {
            let users =
                Vec::from_iter(whole.points().filter(|&user| whole.reads(user).any(|var| var == dst)));
            users.into_iter().for_each(|user| bar(barriers, whole, user, reason));
        }
        None => _ = barriers.entry(point).or_insert_with(|| reason.clone()),
    }
}

pub(super) struct Place {
    pub(super) point: Point,
    /// The instruction of the input that the host starts with.
    pub(super) origin: Slot,
    pub(super) state: State,
    pub(super) reason: Reason,
}

pub(super) struct Cut {
    pub(super) places: Vec<Place>,
    /// For each block that the card enters, how many of its instructions it runs, and whether it runs the end.
    pub(super) on_card: BTreeMap<Block, (usize, bool)>,
}

/// What a cut does for the host, on the path where it does the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Gain {
    Nothing,
    /// The card does the greater part of the path, but that is less than it costs the host to resume.
    GreaterPart,
    /// The card does more than that, or gives some packets their verdict by what is in them.
    LessWork,
}

/// The start of the function's own work.
pub(super) fn start(whole: &Whole) -> Point {
    let is_parameter = |inst: &&Inst| matches!(inst.op, Op::Parameter(_));
    Point {
        block: Block::ENTRY,
        index: whole.body[Block::ENTRY].insts.iter().take_while(is_parameter).count(),
    }
}

impl Cut {
    /// None if not even the start will do. `shunned` are the points from which the host could not be verified.
    pub(super) fn new(
        whole: &Whole,
        barriers: &Barriers,
        shunned: &BTreeSet<Point>,
        headroom: u32,
    ) -> Option<Self> {
        let (mut pending, mut seen) = (Vec::from_iter(barriers.clone()), BTreeSet::new());
        let mut places = BTreeMap::new();
        while let Some((point, mut reason)) = pending.pop() {
            if !seen.insert(point) {
                continue;
            }
            let state = if shunned.contains(&point) {
                Err(Obstacle::Pointer)
            } else {
                State::at(whole, point, headroom)
            };
            match state {
                Ok(state) => {
                    _ = places.insert(point, Place { point, origin: whole.origin(point), state, reason })
                }
                Err(_) if point <= start(whole) => return None,
                Err(obstacle) => {
                    reason.obstacle.get_or_insert(obstacle);
                    pending.extend(before(whole, point).into_iter().map(|earlier| (earlier, reason.clone())));
                }
            }
        }

        let mut cut = Self { places: Vec::new(), on_card: BTreeMap::new() };
        for &block in whole.graph.order() {
            let goes_on = |from: &Block| cut.on_card.get(from).is_some_and(|&(_, runs_end)| runs_end);
            if block != Block::ENTRY
                && !whole.graph.predecessors(block).iter().any(goes_on)
                && !whole.graph.is_in_cycle(block)
            {
                continue;
            }
            if whole.graph.is_in_cycle(block) && !cut.enters_cycle(whole, block) {
                continue;
            }
            let first = places
                .range(Point { block, index: 0 }..=Point { block, index: usize::MAX })
                .next()
                .map(|(&point, _)| point);
            cut.on_card.insert(
                block,
                first.map_or((whole.body[block].insts.len(), true), |point| (point.index, false)),
            );
            cut.places.extend(first.and_then(|point| places.remove(&point)));
        }
        Some(cut)
    }

    /// No hand-over lies in a cycle, so the card runs all of one that it enters anywhere.
    fn enters_cycle(&self, whole: &Whole, block: Block) -> bool {
        let members = whole
            .graph
            .order()
            .iter()
            .filter(|&&other| whole.graph.component(other) == whole.graph.component(block));
        let mut entries = members.flat_map(|&member| whole.graph.predecessors(member));
        entries.any(|from| self.on_card.get(from).is_some_and(|&(_, runs_end)| runs_end))
    }

    /// The point past which the card runs the fewest instructions, but at least this share of them.
    pub(super) fn point_that_saves(&self, whole: &Whole, share: f64) -> Option<Point> {
        let mut dominated = SecondaryMap::<Block, usize>::new();
        for &block in whole.graph.order().iter().rev() {
            dominated[block] += self.on_card.get(&block).map_or(0, |&(count, _)| count + 1);
            let within = dominated[block];
            whole.graph.dominator(block).into_iter().for_each(|parent| dominated[parent] += within);
        }
        let wanted = (dominated[Block::ENTRY] as f64 * share).ceil() as usize;
        let latest_in = |(&block, &(count, _)): (&Block, &(usize, bool))| {
            let index = dominated[block].checked_sub(wanted)?.min(count);
            Some((dominated[block] - index, Point { block, index }))
        };
        self.on_card.iter().filter_map(latest_in).min().map(|(_, point)| point.max(start(whole)))
    }

    pub(super) fn gain(&self, whole: &Whole) -> Gain {
        let cost = |insts: &[Inst]| {
            insts.iter().map(|inst| if matches!(inst.op, Op::Call(..)) { CALL } else { 1 }).sum::<usize>()
        };
        let looks = |inst: &Inst| {
            inst.op.accessed().is_some_and(|place| place.space == Space::Packet) || inst.map_call().is_some()
        };
        // The longest way to where the card leaves each block, and whether any way there has looked at anything.
        let mut done = SecondaryMap::<Block, (usize, bool)>::new();
        for (&block, &(count, _)) in
            whole.graph.order().iter().filter_map(|block| self.on_card.get_key_value(block))
        {
            let from_card = whole
                .graph
                .predecessors(block)
                .iter()
                .filter(|from| self.on_card.get(from).is_some_and(|on_card| on_card.1));
            let (work, has_looked) = from_card
                .map(|&from| done[from])
                .fold((0, false), |one, other| (one.0.max(other.0), one.1 || other.1));
            let insts = &whole.body[block].insts[..count];
            done[block] = (work + cost(insts) + 1, has_looked || insts.iter().any(looks));
        }
        // The shortest way from each block to the end.
        let mut left = SecondaryMap::<Block, usize>::new();
        let after = |left: &SecondaryMap<Block, usize>, block| {
            whole.graph.successors(block).iter().map(|&next| left[next]).min().unwrap_or(0)
        };
        for &block in whole.graph.order().iter().rev() {
            left[block] = cost(&whole.body[block].insts) + 1 + after(&left, block);
        }

        let decides = |(&block, &(_, runs_end)): (&Block, &(usize, bool))| {
            runs_end && done[block].1 && self.may_consume(whole, block)
        };
        let gain_at = |Place { point, state, .. }: &Place| {
            let rest = cost(&whole.body[point.block].insts[point.index..]) + after(&left, point.block);
            match done[point.block] {
                (work, true) if work > RESUMING + state.carried.len() => Gain::LessWork,
                (work, true) if work > rest => Gain::GreaterPart,
                _ => Gain::Nothing,
            }
        };
        let at_hand_overs = self.places.iter().map(gain_at).max();
        at_hand_overs.filter(|_| !self.on_card.iter().any(decides)).unwrap_or(Gain::LessWork)
    }

    /// Whether the block may end with a verdict that keeps the packet from the host.
    fn may_consume(&self, whole: &Whole, block: Block) -> bool {
        let End::Return(Some(verdict)) = whole.body[block].end else { return false };
        let consumes = |verdict: Value| !matches!(verdict, Value::Const(XDP_PASS | XDP_ABORTED));
        let Some(Op::Phi(incoming)) = whole.uses.definition(verdict) else { return consumes(verdict) };
        let is_from_card = |from: &Block| self.on_card.get(from).is_some_and(|&(_, runs_end)| runs_end);
        let after_looking =
            |from: &Block| whole.graph.dominator(*from).is_some_and(|above| above != Block::ENTRY);
        incoming.iter().any(|(from, verdict)| is_from_card(from) && after_looking(from) && consumes(*verdict))
    }
}

/// The points just before this one.
fn before(whole: &Whole, Point { block, index }: Point) -> Vec<Point> {
    match index.checked_sub(1) {
        Some(index) => vec![Point { block, index }],
        None => whole
            .graph
            .predecessors(block)
            .iter()
            .map(|&from| Point { block: from, index: whole.body[from].insts.len() })
            .collect(),
    }
}
