//! Wide accesses in place of narrow ones.
//!
//! ```text
//! store packet[v1 + 0; 1], v2
//! v3 = rsh32 v2, 8               =>    store packet[v1 + 0; 2], v2
//! store packet[v1 + 1; 1], v3
//! ```
//!
//! A compiler that cannot assume alignment moves headers a byte at a time. The origins of a value's bits
//! show when it is just neighbouring bytes of memory, and when neighbouring stores write one value. An
//! access only moves within its block, where the verifier knows the same length of packet throughout.

use xdpfit_bpf::{AluOp, Size, Width};

use super::store_runs::{self, Runs, Store, meeting_point};
use crate::ir::bits::{Bit, Bits, Provenance};
use crate::ir::uses::Uses;
use crate::ir::{Block, Body, Inst, Location, Op, Space, Var, mask, ssa};

pub(crate) fn merge_accesses(body: &mut Body) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let provenance = Provenance::of(body, &graph, &uses);
    let mut merger = Merger { body, uses, provenance };
    for &block in graph.order() {
        for size in [Size::Double, Size::Word, Size::Half] {
            let runs = Runs::of(&merger.body[block].insts);
            for &start in &runs.starts {
                merger.merge_stores(block, &runs, start, size);
            }
        }
        let is_union = |inst: &&Inst| matches!(inst.op, Op::Alu { op: AluOp::Or | AluOp::Add, .. });
        let unions =
            Vec::from_iter(merger.body[block].insts.iter().filter(is_union).filter_map(|inst| inst.dst));
        for union in unions {
            merger.merge_loads(block, union);
        }
    }
    ssa::clean(body);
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
    /// Whether the bytes are wanted in the opposite order.
    is_swapped: bool,
}

/// A load that gives some of the bits of a value.
#[derive(Clone, Copy, PartialEq, Eq)]
struct NarrowLoad {
    result: Var,
    place: Location,
}

impl Merger<'_> {
    /// Defines `union` by one load, if it only puts the results of narrower ones together.
    fn merge_loads(&mut self, block: Block, union: Var) -> Option<()> {
        let bits = self.provenance.bits(union);
        let size = Size::ALL.into_iter().find(|&size| bits.possible() == mask(size))?;
        // The verifier knows nothing of the result of a swap.
        let load = self.as_load(&bits, size, !self.uses.is_guarded(union))?;
        let op = self.insert(load);
        self.body[block].insts.iter_mut().find(|inst| inst.dst == Some(union))?.op = op;
        Some(())
    }

    /// One load that gives the low `size` of `bits`.
    fn as_load(&self, bits: &Bits, size: Size, may_swap: bool) -> Option<WideLoad> {
        let swapped =
            || Some(WideLoad { is_swapped: true, ..self.as_plain_load(&bits.swapped(size), size)? });
        self.as_plain_load(bits, size).or_else(|| may_swap.then(swapped)?)
    }

    fn as_plain_load(&self, bits: &Bits, size: Size) -> Option<WideLoad> {
        let (place, parts) = self.bytes_of_memory(bits, size)?;
        if parts.len() < 2 || !self.may_load_whole(place, &parts) {
            return None;
        }
        let block = self.uses.home[parts[0].result]?;
        let insts = &self.body[block].insts;
        let position = |part: &NarrowLoad| insts.iter().position(|inst| inst.dst == Some(part.result));
        let positions: Vec<usize> = parts.iter().map(position).collect::<Option<_>>()?;
        let index = *positions.iter().min()?;
        let can_come_early = |(part, &position): (&NarrowLoad, &usize)| {
            insts[index..position].iter().all(|inst| inst.op.preserves(part.place))
        };
        parts.iter().zip(&positions).all(can_come_early).then_some(WideLoad {
            block,
            index,
            place,
            is_swapped: false,
        })
    }

    /// The place whose bytes the low `size` of `bits` are, in order, and the loads that they come from.
    fn bytes_of_memory(&self, bits: &Bits, size: Size) -> Option<(Location, Vec<NarrowLoad>)> {
        let (mut whole, mut parts) = (None, Vec::new());
        for (position, &bit) in bits.0[..size.bits() as usize].iter().enumerate() {
            let Bit::Of { var: result, index, inverted: false } = bit else { return None };
            let &Op::Load(place) = self.uses.definition(result.into())? else { return None };
            let bits_before = i32::from(index) - position as i32;
            let implied = place.part(bits_before / 8, size.bytes());
            if bits_before % 8 != 0 || *whole.get_or_insert(implied) != implied {
                return None;
            }
            parts.push(NarrowLoad { result, place });
        }
        parts.dedup();
        Some((whole?, parts))
    }

    fn may_load_whole(&self, place: Location, parts: &[NarrowLoad]) -> bool {
        match place.space {
            Space::Packet => true,
            // User space may change a value between two reads of it, so none may be read twice.
            Space::Map(_) => parts.iter().all(|part| self.uses.counts[part.result] == 1),
            _ => place.is_in_frame() && place.offset % place.bytes as i32 == 0,
        }
    }

    /// Makes the load, and returns the operation that gives the wanted bits from it.
    fn insert(&mut self, load: WideLoad) -> Op {
        let loaded = self.body.new_var();
        let insts = &mut self.body[load.block].insts;
        insts.insert(load.index, Inst::assign(loaded, Op::Load(load.place), insts[load.index].origin));
        if load.is_swapped { Op::Swap(load.place.size(), loaded.into()) } else { Op::copy(loaded) }
    }

    /// Replaces the stores that fill `size` bytes from `start` by one, if their value is easily had.
    fn merge_stores(&mut self, block: Block, runs: &Runs, start: Location, size: Size) -> Option<()> {
        let (whole, insts) = (start.part(0, size.bytes()), &self.body[block].insts);
        // On the stack, the driver stores each word by itself, and the verifier demands alignment.
        if start.is_in_frame() && (size == Size::Double || start.offset % size.bytes() as i32 != 0) {
            return None;
        }
        let end = whole.range().end;
        let mut stores =
            Vec::from_iter(runs.from(start, insts).take_while(|store| store.to.range().end <= end));
        if stores.len() < 2 || stores.last()?.to.range().end != end {
            return None;
        }
        let origin = insts[meeting_point(insts, &stores)?].origin;

        let bits = self.stored_bits(&stores);
        let op = match self.as_existing(&bits, size, &stores) {
            Some(op) => op,
            None => {
                let load = self.as_load(&bits, size, size > Size::Half)?;
                let displaced =
                    stores.iter_mut().filter(|store| load.block == block && load.index <= store.index);
                displaced.for_each(|store| store.index += 1);
                self.insert(load)
            }
        };
        let value = self.body.new_var();
        self.provenance.define(value, self.provenance.result(value, &op, &self.uses));
        let replacement =
            [Inst::assign(value, op, origin), Inst::effect(Op::Store(whole, value.into()), origin)];
        store_runs::replace(&mut self.body[block].insts, &stores, replacement);
        Some(())
    }

    /// What neighbouring stores write, as one number.
    fn stored_bits(&self, stores: &[Store]) -> Bits {
        let of_store =
            |store: &Store| self.provenance.bits(store.value).0.into_iter().take(8 * store.to.bytes as usize);
        let mut bits = stores.iter().flat_map(of_store);
        Bits::from_fn(|_| bits.next().unwrap_or(Bit::ZERO))
    }

    /// At most one operation that gives the low `size` of `bits`, from their source or a stored variable.
    fn as_existing(&self, bits: &Bits, size: Size, stores: &[Store]) -> Option<Op> {
        let Some(source) = bits.first_source(u64::MAX) else { return Some(Op::copy(bits.ones())) };
        let candidates = Vec::from_iter(stores.iter().filter_map(|store| store.value.var()).chain([source]));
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
