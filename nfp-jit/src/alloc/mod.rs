//! Gives each value one place for its whole life.
//!
//! Almost any instruction can read a transfer register or a word of local memory, and write one. So
//! the way to few moves is not to split live ranges, as a general allocator does, but to leave a value
//! where it arrives or make it where it is wanted: a header word in its transfer register, a key word in
//! local memory. For the same reason a spilled value usually costs nothing. Registers are written in
//! both banks, so banks never constrain the choice.
//!
//! Values joined by edges are coalesced into webs. Webs that some instruction wants in a certain place
//! choose first, and then the others, the most densely used first. [`check`] verifies the outcome.
//!
//! ```text
//! v1 = read at 26                 mem[read32_swap, $xfer_0, ...]
//! v2 = v1 & 0xff            =>    alu[*l$index0, $xfer_0, AND, 0xff]
//! lookup with key v2              br[lookup#]
//! ```

pub(crate) mod check;
mod live;

use std::cmp::Reverse;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xdpfit_nfp::abi;

use crate::analysis::Flow;
use crate::ir::{Value, table};
use crate::mir::{Cell, End, Input, Kind, Program, RESTRICTED_WINDOW, WINDOW};
pub(crate) use live::{Life, Liveness, Moment};

/// The register numbers that hold values. The others belong to [`crate::emit`] or to the firmware.
const GPRS: [u8; 19] = [0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19];

pub(crate) struct Allocation {
    /// None for a result that arrives in a fixed place and is never used.
    pub(crate) places: SecondaryMap<Value, Option<Cell>>,
    pub(crate) liveness: Liveness,
    /// How many words of local memory are in use.
    pub(crate) local_words: u16,
}

/// Without `in_place`, values live in registers only, as long as there are enough.
pub(crate) fn run(program: &mut Program, flow: &Flow, in_place: bool) -> Allocation {
    let liveness = Liveness::new(program, flow);
    choose_transfer_registers(program, flow, &liveness);
    let mut allocator = Allocator {
        webs: table(liveness.value_count()),
        leaders: table(liveness.value_count()),
        lanes: FxHashMap::default(),
        places: table(liveness.value_count()),
    };
    let copies = allocator.survey(program, flow, &liveness);
    allocator.coalesce(copies);
    let local_words = allocator.assign(program, in_place);
    let mut places = table(liveness.value_count());
    for value in allocator.webs.keys() {
        places[value] = allocator.places[allocator.leader(value)];
    }
    Allocation { places, liveness, local_words }
}

/// Puts each read where it overwrites the fewest words that earlier reads still hold.
fn choose_transfer_registers(program: &mut Program, flow: &Flow, liveness: &Liveness) {
    let mut held: Vec<(Value, u8)> = Vec::new();
    for &block in flow.order() {
        for (index, inst) in program.blocks[block].body.iter_mut().enumerate() {
            let Kind::Read { first, .. } = &mut inst.kind else { continue };
            let (now, count) = (liveness.moment(block, index).result(), inst.results.len() as u8);
            held.retain(|&(value, _)| liveness.life(value).end() > now);
            let busy = held.iter().filter(|&&(value, _)| liveness.life(value).contains(now));
            let busy = busy.fold(0u64, |busy, &(_, number)| busy | 1 << number);
            let overwritten = |&first: &u8| (busy >> first & !(u64::MAX << count)).count_ones();
            *first = (0..=abi::PROGRAM_XFERS.end - count).min_by_key(overwritten).unwrap_or(0);
            held.extend(inst.results.iter().copied().zip(*first..));
        }
    }
}

/// Values that share a place.
#[derive(Clone, Default)]
struct Web {
    life: Life,
    /// Cells that would save a move, once for each move.
    wishes: SmallVec<[Cell; 1]>,
    /// Values that it is copied to or from.
    partners: Vec<Value>,
    /// Its uses and definitions, with those in loops counting more.
    weight: u32,
    uses: u32,
    /// The copies that it would need in a read transfer register, and in the upper half of index 0's window.
    transfer_clashes: usize,
    restricted_fields: usize,
    /// Whether arithmetic in a loop uses it, where a copy out of local memory would be dear.
    is_hot: bool,
    is_merged: bool,
    /// Whether `ld_field` makes it. That names its result among its sources, where a transfer register is
    /// the read register of that number.
    is_field_result: bool,
}

impl Web {
    /// A result that arrives in a fixed place and is never used can stay there.
    fn needs_place(&self) -> bool {
        self.uses > 0 || self.wishes.is_empty()
    }

    fn density(&self) -> u64 {
        (u64::from(self.weight) << 16) / u64::from(self.life.length())
    }

    fn can_live_in(&self, place: Cell, in_place: bool) -> bool {
        match place {
            Cell::Both(number) => GPRS.contains(&number),
            Cell::Single(_) => true,
            _ if !in_place => false,
            Cell::Local(_) if self.is_hot => false,
            Cell::Local(..RESTRICTED_WINDOW) => true,
            Cell::Local(word) => word < WINDOW && self.restricted_fields < self.wishes.len(),
            Cell::Read(_) | Cell::Vector(_) => !self.is_merged && self.transfer_clashes < 2,
            Cell::Write(_) => !self.is_merged && self.uses == 1 && !self.is_field_result,
        }
    }

    /// The places that it wishes for and can live in. Those that save the most moves come first.
    fn possible_wishes(&self, in_place: bool) -> Vec<Cell> {
        let mut counts: Vec<(Cell, usize)> = Vec::new();
        for &place in self.wishes.iter().filter(|&&place| self.can_live_in(place, in_place)) {
            match counts.iter_mut().find(|(known, _)| *known == place) {
                Some((_, count)) => *count += 1,
                None => counts.push((place, 1)),
            }
        }
        counts.sort_by_key(|&(_, count)| Reverse(count));
        counts.into_iter().map(|(place, _)| place).collect()
    }
}

/// What one place is used for over time.
#[derive(Default)]
struct Lane {
    /// The moments at which an instruction needs the place, for the value named or for itself. Sorted.
    claims: Vec<(u32, Option<Value>)>,
    taken: Life,
}

struct Allocator {
    webs: SecondaryMap<Value, Web>,
    leaders: SecondaryMap<Value, Option<Value>>,
    lanes: FxHashMap<Cell, Lane>,
    places: SecondaryMap<Value, Option<Cell>>,
}

impl Allocator {
    fn leader(&self, mut value: Value) -> Value {
        while let Some(next) = self.leaders[value] {
            value = next;
        }
        value
    }

    /// Records what each instruction demands. Returns the copies, each with its weight.
    fn survey(&mut self, program: &Program, flow: &Flow, liveness: &Liveness) -> Vec<(u32, Value, Value)> {
        let mut copies = Vec::new();
        for &block in flow.order() {
            let data = &program.blocks[block];
            let weight = 1 << (2 * flow.loop_depth(block).min(4));
            let inputs = data.body.iter().flat_map(|inst| inst.values()).chain(data.end.values());
            for value in inputs {
                self.webs[value].uses += 1;
                self.webs[value].weight += weight;
            }
            for &value in data.params.iter().chain(data.body.iter().flat_map(|inst| &inst.results)) {
                self.webs[value].life = liveness.life(value).clone();
                self.webs[value].weight += weight;
            }
            if let End::Branch { test, inputs, .. } = &data.end {
                self.count_copies(inputs, &[], test.is_restricted());
            }
            for (index, inst) in data.body.iter().enumerate() {
                if inst.kind.is_pure() {
                    self.count_copies(&inst.inputs, &inst.results, inst.kind.is_restricted());
                    inst.values().for_each(|value| self.webs[value].is_hot |= weight > 1);
                }
                if let Kind::Insert { .. } | Kind::Extract { .. } = inst.kind {
                    self.webs[inst.results[0]].is_field_result = true;
                }
                let moment = liveness.moment(block, index);
                for (at, input) in inst.inputs.iter().enumerate() {
                    inst.input_place(at)
                        .into_iter()
                        .for_each(|place| self.claim(place, moment.input(), input.value()));
                }
                inst.clobbers().into_iter().for_each(|place| self.claim(place, moment.late_input(), None));
                for (at, &result) in inst.results.iter().enumerate() {
                    inst.result_place(at)
                        .into_iter()
                        .for_each(|place| self.claim(place, moment.result(), Some(result)));
                }
                if let (Kind::Insert { .. } | Kind::Move, Some(source)) =
                    (inst.kind, inst.inputs.first().and_then(|input| input.value()))
                {
                    copies.push((weight, inst.results[0], source));
                }
            }
            if let End::Jump { moves, .. } = &data.end {
                copies
                    .extend(moves.iter().filter_map(|&(param, input)| Some((weight, param, input.value()?))));
            }
        }
        copies
    }

    fn count_copies(&mut self, inputs: &[Input], results: &[Value], is_restricted: bool) {
        for value in inputs.iter().filter_map(|input| input.value()).chain(results.iter().copied()) {
            self.webs[value].restricted_fields += usize::from(is_restricted);
        }
        let (lefts, rights) = inputs.split_at(inputs.len() / 2);
        for (left, right) in
            lefts.iter().zip(rights).filter_map(|(left, right)| left.value().zip(right.value()))
        {
            // One that has clashed twice already will be copied, and then clashes no more.
            let may_stay =
                |web: &Web| matches!(web.wishes.first(), Some(Cell::Read(_))) && web.transfer_clashes < 2;
            if may_stay(&self.webs[left]) && may_stay(&self.webs[right]) {
                // A copy of the one that has clashed before settles both clashes.
                let earlier = [left, right].into_iter().find(|&value| self.webs[value].transfer_clashes > 0);
                for value in
                    [left, right].into_iter().filter(|&value| earlier.is_none_or(|earlier| earlier == value))
                {
                    self.webs[value].transfer_clashes += 1;
                }
            }
        }
    }

    fn claim(&mut self, place: Cell, moment: u32, value: Option<Value>) {
        self.lanes.entry(place).or_default().claims.push((moment, value));
        if let Some(value) = value {
            self.webs[value].wishes.push(place);
        }
    }

    fn coalesce(&mut self, mut copies: Vec<(u32, Value, Value)>) {
        copies.sort_by_key(|&(weight, ..)| Reverse(weight));
        for (_, a, b) in copies {
            let (a, b) = (self.leader(a), self.leader(b));
            if a == b {
                continue;
            }
            let (large, small) = if self.webs[a].weight < self.webs[b].weight { (b, a) } else { (a, b) };
            if self.webs[large].life.overlaps(&self.webs[small].life) {
                self.webs[a].partners.push(b);
                self.webs[b].partners.push(a);
                continue;
            }
            let joined = std::mem::take(&mut self.webs[small]);
            self.leaders[small] = Some(large);
            let web = &mut self.webs[large];
            web.life.add_all(&joined.life);
            web.wishes.extend(joined.wishes);
            web.partners.extend(joined.partners);
            web.restricted_fields += joined.restricted_fields;
            web.is_hot |= joined.is_hot;
            (web.weight, web.uses, web.is_merged) =
                (web.weight + joined.weight, web.uses + joined.uses, true);
        }
    }

    /// Returns how many words of local memory are in use.
    fn assign(&mut self, program: &Program, in_place: bool) -> u16 {
        let live_webs = self.webs.iter().filter(|(_, web)| !web.life.is_empty());
        let mut waiting: Vec<Value> = live_webs.map(|(value, _)| value).collect();
        waiting
            .sort_by_key(|&value| (Reverse(self.webs[value].wishes.len()), self.webs[value].life.length()));
        waiting.retain(|&value| {
            let wishes = self.webs[value].possible_wishes(in_place);
            self.webs[value].needs_place() && !wishes.into_iter().any(|place| self.try_place(value, place))
        });

        waiting.sort_by_key(|&value| Reverse(self.webs[value].density()));
        let mut local_words = program.stack_words.end;
        for value in waiting {
            let of_partners =
                self.webs[value].partners.iter().filter_map(|&partner| self.places[self.leader(partner)]);
            let shared: Vec<Cell> = of_partners.filter(|place| matches!(place, Cell::Both(_))).collect();
            let locals = (0..=u16::MAX).filter(|word| !program.stack_words.contains(word)).map(Cell::Local);
            let mut candidates = shared.into_iter().chain(GPRS.map(Cell::Both)).chain(locals);
            if let Some(Cell::Local(word)) = candidates.find(|&place| self.try_place(value, place)) {
                local_words = local_words.max(word.saturating_add(1));
            }
        }
        local_words
    }

    fn try_place(&mut self, leader: Value, place: Cell) -> bool {
        let life = &self.webs[leader].life;
        if let Some(lane) = self.lanes.get(&place) {
            let is_claimed = |span: &std::ops::Range<u32>| {
                let claims = &lane.claims[lane.claims.partition_point(|&(moment, _)| moment < span.start)..];
                let mut during = claims.iter().take_while(|&&(moment, _)| moment < span.end);
                during.any(|&(_, value)| value.is_none_or(|value| self.leader(value) != leader))
            };
            if lane.taken.overlaps(life) || life.spans().iter().any(is_claimed) {
                return false;
            }
        }
        self.lanes.entry(place).or_default().taken.add_all(life);
        self.places[leader] = Some(place);
        true
    }
}
