//! Wide accesses in place of narrow ones.
//!
//! A compiler that cannot assume alignment moves headers a byte at a time. The origins of a value's bits
//! show when it is just neighbouring bytes of memory, and when neighbouring stores write one value. An
//! access only moves within its block, where the verifier knows the same length of packet throughout.

use xdpfit_bpf::{AluOp, Size, Width};

use crate::ir::bits::{Bit, Bits, Provenance};
use crate::ir::graph::Graph;
use crate::ir::uses::Uses;
use crate::ir::{Block, Body, Inst, Location, Op, Space, Value, Var, mask, ssa};

/// How many instructions apart two stores may be to be merged.
const REACH: usize = 128;
/// The driver mistranslates some longer copies.
const LONGEST_TRANSFER: u32 = 40;

pub(crate) fn merge_accesses(body: &mut Body) {
    let (graph, uses) = (Graph::of(body), Uses::of(body));
    let provenance = Provenance::of(body, &graph, &uses);
    let mut merger = Merger { body, uses, provenance };
    for &block in &graph.order {
        for size in [Size::Double, Size::Word, Size::Half] {
            for first in stores_by_address(&merger.body[block].insts) {
                merger.merge_stores(block, first, size);
            }
        }
        let unions = merger.body[block]
            .insts
            .iter()
            .filter(|inst| matches!(inst.op, Op::Alu { op: AluOp::Or | AluOp::Add, .. }));
        for dst in Vec::from_iter(unions.filter_map(|inst| inst.dst)) {
            merger.merge_loads(block, dst);
        }
    }
    ssa::clean(body);
}

fn stores_by_address(insts: &[Inst]) -> Vec<Location> {
    let stores =
        insts.iter().filter_map(|inst| if let Op::Store(place, _) = inst.op { Some(place) } else { None });
    let mut places =
        Vec::from_iter(stores.filter(|place| place.space == Space::Packet || place.is_in_frame()));
    places.sort_by_key(|place| (place.base, place.offset));
    places
}

/// The stores that fill the bytes from the start of `first` without a gap, with their positions.
fn run_of_stores(insts: &[Inst], first: Location) -> impl Iterator<Item = (usize, Location, Value)> {
    let store = move |index: usize| {
        if let Op::Store(place, value) = insts[index].op { Some((index, place, value)) } else { None }
    };
    let start = (0..insts.len()).filter_map(store).find(|&(_, place, _)| place == first);
    std::iter::successors(start, move |&(index, last, _)| {
        let near = (index.saturating_sub(REACH)..insts.len().min(index + REACH)).filter_map(store);
        let next = near.filter(|(_, place, _)| last.part(last.bytes as i32, place.bytes) == *place);
        next.min_by_key(|&(other, ..)| other.abs_diff(index))
    })
}

/// The position of the last of these stores, if the others can be put off until then.
fn meeting_point(insts: &[Inst], stores: &[(usize, Location, Value)]) -> Option<usize> {
    let last = stores.iter().map(|&(index, ..)| index).max()?;
    let can_wait = |&(index, place, _): &(usize, Location, Value)| {
        insts[index..=last].iter().skip(1).all(|inst| inst.op.ignores(place))
    };
    stores.iter().all(can_wait).then_some(last)
}

/// Puts `replacement` where the last of these stores is, and turns the others into nothing.
fn replace_stores(
    body: &mut Body,
    block: Block,
    stores: &[(usize, Location, Value)],
    last: usize,
    replacement: Vec<Inst>,
) {
    for &(index, ..) in stores {
        body[block].insts[index].op = Op::copy(0);
    }
    body[block].insts.splice(last..=last, replacement);
}

struct Merger<'a> {
    body: &'a mut Body,
    uses: Uses,
    provenance: Provenance,
}

/// A load that can be made at `index` of `block`.
struct WideLoad {
    block: Block,
    index: usize,
    place: Location,
}

impl Merger<'_> {
    fn merge_loads(&mut self, block: Block, dst: Var) {
        let bits = self.provenance.bits(dst);
        let fills = |size: &Size| bits.possible() == mask(*size);
        let Some(size) = Size::ALL.into_iter().find(fills) else { return };
        let op = match self.as_load(&bits, size) {
            Some(load) => Op::copy(self.insert(load)),
            None if self.uses.is_guarded(dst) => return,
            None => match self.as_load(&bits.swapped(size), size) {
                Some(load) => Op::Swap(size, self.insert(load).into()),
                None => return,
            },
        };
        self.body[block]
            .insts
            .iter_mut()
            .filter(|inst| inst.dst == Some(dst))
            .for_each(|inst| inst.op = op.clone());
    }

    /// One load that gives the low `size` of `bits`, if they come from several in one block.
    fn as_load(&self, bits: &Bits, size: Size) -> Option<WideLoad> {
        let mut parts: Vec<(Var, Location)> = Vec::new();
        let mut whole = None;
        for (position, &bit) in bits.0[..size.bits() as usize].iter().enumerate() {
            let Bit::Of { var, index, inverted: false } = bit else { return None };
            let &Op::Load(place) = self.uses.definition(var.into())? else { return None };
            let distance = i32::from(index) - position as i32;
            let start = place.part(distance / 8, size.bytes());
            if distance % 8 != 0 || *whole.get_or_insert(start) != start {
                return None;
            }
            parts.push((var, place));
        }
        parts.dedup();
        let (place, block) = (whole?, self.uses.home[parts[0].0]?);
        let is_allowed = match place.space {
            Space::Packet => true,
            // User space may change a value between two reads of it, so none may be read twice.
            Space::Map(_) => parts.iter().all(|&(var, _)| self.uses.counts[var] == 1),
            _ => place.is_in_frame() && place.offset % place.bytes as i32 == 0,
        };
        let insts = &self.body[block].insts;
        let position = |var| insts.iter().position(|inst| inst.dst == Some(var));
        let positions: Vec<usize> = parts.iter().map(|&(var, _)| position(var)).collect::<Option<_>>()?;
        let index = *positions.iter().min()?;
        let is_unchanged = |(&(_, part), &at): (&(Var, Location), &usize)| {
            insts[index..at].iter().all(|inst| inst.op.preserves(part))
        };
        (is_allowed && parts.len() > 1 && parts.iter().zip(&positions).all(is_unchanged))
            .then_some(WideLoad { block, index, place })
    }

    fn insert(&mut self, WideLoad { block, index, place }: WideLoad) -> Var {
        let var = self.body.new_var();
        let insts = &mut self.body[block].insts;
        insts.insert(index, Inst::assign(var, Op::Load(place), insts[index].origin));
        var
    }

    fn merge_stores(&mut self, block: Block, first: Location, size: Size) -> Option<()> {
        let whole = first.part(0, size.bytes());
        let is_worthwhile =
            !first.is_in_frame() || (size < Size::Double && first.offset % size.bytes() as i32 == 0);
        let insts = &self.body[block].insts;
        let fits = |(_, place, _): &(usize, Location, Value)| place.range().end <= whole.range().end;
        let mut stores = Vec::from_iter(run_of_stores(insts, first).take_while(fits));
        if !is_worthwhile || stores.len() < 2 || stores.last()?.1.range().end != whole.range().end {
            return None;
        }
        let mut last = meeting_point(insts, &stores)?;
        let origin = insts[last].origin;
        let mut bits = Bits::from_fn(|_| Bit::ZERO);
        for &(_, place, value) in &stores {
            let (start, length) = (8 * (place.offset - first.offset) as usize, 8 * place.bytes as usize);
            bits.0[start..start + length].copy_from_slice(&self.provenance.bits(value).0[..length]);
        }

        let stored = stores.iter().filter_map(|(_, _, value)| value.var());
        let op = match self.as_existing(&bits, size, stored) {
            Some(op) => op,
            None => {
                let (load, is_swapped) = match self.as_load(&bits, size) {
                    Some(load) => (load, false),
                    None => (self.as_load(&bits.swapped(size), size).filter(|_| size > Size::Half)?, true),
                };
                let shift =
                    |index: &mut usize| *index += usize::from(load.block == block && load.index <= *index);
                stores.iter_mut().map(|(index, ..)| index).chain([&mut last]).for_each(shift);
                let loaded = self.insert(load).into();
                if is_swapped { Op::Swap(size, loaded) } else { Op::copy(loaded) }
            }
        };
        let value = self.body.new_var();
        self.provenance.define(value, self.provenance.result(value, &op, &self.uses));
        let replacement =
            vec![Inst::assign(value, op, origin), Inst::effect(Op::Store(whole, value.into()), origin)];
        replace_stores(self.body, block, &stores, last, replacement);
        Some(())
    }

    /// At most one operation that gives the low `size` of `bits`, from their source or one of `candidates`.
    fn as_existing(&self, bits: &Bits, size: Size, candidates: impl Iterator<Item = Var>) -> Option<Op> {
        let Some(source) = bits.first_source(u64::MAX) else { return Some(Op::copy(bits.ones())) };
        let candidates = Vec::from_iter(candidates.chain([source]));
        let copies = candidates.iter().map(|&var| Op::copy(var));
        let shifts = (1..8).flat_map(|bytes| {
            [Width::W32, Width::W64].map(|width| Op::alu(width, AluOp::Rsh, source, 8 * bytes))
        });
        let swaps = candidates.iter().map(|&var| Op::Swap(size, var.into()));
        let gives_bits =
            |op: &Op| self.provenance.result(Var::FRAME, op, &self.uses).truncated(size) == *bits;
        copies.chain(shifts).chain(swaps).find(gives_bits)
    }
}

/// Gathers loads and stores that copy neighbouring bytes to the packet into the runs that the driver makes
/// with one read and one write.
pub(crate) fn form_transfers(body: &mut Body) {
    let uses = Uses::of(body);
    for block in body.blocks.keys() {
        for first in
            stores_by_address(&body[block].insts).into_iter().filter(|place| place.space == Space::Packet)
        {
            let insts = &body[block].insts;
            let source = |value: Value| match uses.sole_definition(value)? {
                &Op::Load(from) if matches!(from.space, Space::Packet | Space::Map(_)) => {
                    Some((insts.iter().position(|inst| inst.dst == value.var())?, from))
                }
                _ => None,
            };
            let (mut stores, mut loads) = (Vec::new(), Vec::<(usize, Location)>::new());
            for (index, to, value) in run_of_stores(insts, first) {
                let done = to.offset - first.offset;
                let continues = |(_, from): &(usize, Location)| {
                    loads.first().map_or(*from, |(_, start)| *start).part(done, to.bytes) == *from
                };
                let Some(load) =
                    source(value).filter(continues).filter(|_| done as u32 + to.bytes <= LONGEST_TRANSFER)
                else {
                    break;
                };
                stores.push((index, to, value));
                loads.push(load);
            }
            let Some(last) = meeting_point(insts, &stores).filter(|_| stores.len() > 1) else { continue };
            let bytes = stores.iter().map(|(_, to, _)| to.bytes).sum();
            let (from, to) = (loads[0].1.part(0, bytes), first.part(0, bytes));
            let can_wait = |&(index, place): &(usize, Location)| {
                insts[index..last].iter().all(|inst| inst.op.preserves(place))
            };
            if from.offset >= 0 && !from.may_overlap(to) && loads.iter().all(can_wait) {
                let origin = insts[last].origin;
                let transfer = Inst::assign(body.new_var(), Op::Transfer { from, to }, origin);
                replace_stores(body, block, &stores, last, vec![transfer]);
            }
        }
    }
    ssa::clean(body);
}
