//! Gathers loads and stores that copy neighbouring bytes to the packet into the runs that the driver makes
//! with one read and one write.
//!
//! ```text
//! v1 = load map0[v0 + 0; 4]
//! store packet[v9 + 0; 4], v1    =>    transfer packet[v9 + 0; 6], map0[v0 + 0; 6]
//! v2 = load map0[v0 + 4; 2]
//! store packet[v9 + 4; 2], v2
//! ```

use super::store_runs::{self, Runs, Store, meeting_point};
use crate::ir::uses::Uses;
use crate::ir::{Body, Inst, Location, Op, Space, ssa};

/// The driver mistranslates some longer copies.
const LONGEST_TRANSFER: u32 = 40;

/// A store, and the load whose result it alone uses.
struct Move {
    store: Store,
    load_index: usize,
    from: Location,
}

impl Move {
    fn ending_in(store: Store, insts: &[Inst], uses: &Uses) -> Option<Self> {
        let &Op::Load(from @ Location { space: Space::Packet | Space::Map(_), .. }) =
            uses.sole_definition(store.value)?
        else {
            return None;
        };
        let load_index = insts[..store.index].iter().rposition(|inst| inst.dst == store.value.var())?;
        Some(Self { store, load_index, from })
    }
}

pub(crate) fn form_transfers(body: &mut Body) {
    let uses = Uses::of(body);
    for block in body.blocks.keys() {
        let runs = Runs::of(&body[block].insts);
        for &start in runs.starts.iter().filter(|start| start.space == Space::Packet) {
            let insts = &body[block].insts;
            let moves = neighbouring_moves(
                runs.from(start, insts).map_while(|store| Move::ending_in(store, insts, &uses)),
            );
            if let Some((transfer, last)) = as_transfer(&moves, insts) {
                let origin = insts[last].origin;
                let transfer = Inst::assign(body.new_var(), transfer, origin);
                let stores = Vec::from_iter(moves.iter().map(|each| each.store));
                store_runs::replace(&mut body[block].insts, &stores, [transfer]);
            }
        }
    }
    ssa::clean(body);
}

/// The leading moves whose loads are neighbours, as their stores are.
fn neighbouring_moves(candidates: impl Iterator<Item = Move>) -> Vec<Move> {
    let (mut moves, mut done) = (Vec::<Move>::new(), 0);
    for candidate in candidates {
        let bytes = candidate.store.to.bytes;
        let expected = moves.first().unwrap_or(&candidate).from.part(done as i32, bytes);
        if candidate.from != expected || done + bytes > LONGEST_TRANSFER {
            break;
        }
        done += bytes;
        moves.push(candidate);
    }
    moves
}

/// One operation that makes all the moves, and the position where it can.
fn as_transfer(moves: &[Move], insts: &[Inst]) -> Option<(Op, usize)> {
    let [first, _, ..] = moves else { return None };
    let last = meeting_point(insts, &Vec::from_iter(moves.iter().map(|each| each.store)))?;
    let bytes = moves.iter().map(|each| each.store.to.bytes).sum();
    let (from, to) = (first.from.part(0, bytes), first.store.to.part(0, bytes));
    let load_can_wait =
        |each: &Move| insts[each.load_index..last].iter().all(|inst| inst.op.preserves(each.from));
    let is_possible = from.offset >= 0 && !from.may_overlap(to) && moves.iter().all(load_can_wait);
    is_possible.then_some((Op::Transfer { from, to }, last))
}
