//! An LPM trie becomes two hash tables, and a lookup a binary search on the length of the prefix.
//!
//! The first table has the trie's entries, each under its key with no bits set beyond the prefix. The second
//! is the [`index`], which tells the length of the longest prefix that matches:
//!
//! ```text
//!                                      low = best = 0
//!                                      for step in 32, 16, 8, 4, 2, 1:
//! v1 = call lookup(trie, key)    =>        if node = lookup(index, cut(key, low + step)):
//!                                              low, best = node.length, node.best
//!                                      v1 = call lookup(prefixes, cut(key, best))
//! ```
//!
//! The method is from Waldvogel, Varghese, Turner and Plattner, "Scalable High Speed IP Routing Lookups".

pub(crate) mod index;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xdpfit_bpf::{AluOp, Cond, Helper, MapDef, MapId, MapKind, Size, Width};
use xdpfit_nfp::Profile;

use self::index::{BEST_OFFSET, LENGTH_BYTES, LENGTH_OFFSET, NODE_BYTES};
use super::change::Changes;
use super::new_maps::MapList;
use super::usage::Usage;
use crate::ir::{Argument, Body, Builder, End, LOW, Location, Op, Test, Var, pieces, ssa};

/// The names of the two tables. The values of the first may in turn be laid out anew.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TrieLayout {
    pub(crate) prefixes: String,
    pub(crate) index: String,
}

/// Whether it is a trie that programs only look up, and whose keys the card can hold.
pub(super) fn applies(def: &MapDef, usage: &Usage, profile: &Profile) -> bool {
    let limits = profile.maps;
    def.kind == MapKind::LPM_TRIE
        && usage.helpers.iter().all(|&helper| helper == Helper::MAP_LOOKUP_ELEM)
        && (LENGTH_BYTES + 1..=limits.max_key_size).contains(&def.key_size)
        && def.key_size.next_multiple_of(8) + NODE_BYTES.next_multiple_of(8) <= limits.max_entry_size
}

/// Turns the trie into the table of its entries, and adds the index.
pub(super) fn port(
    trie: MapId,
    usage: &Usage,
    maps: &mut MapList,
    changes: &mut Changes,
) -> (MapId, TrieLayout) {
    let MapDef { name, key_size, max_entries, .. } = maps[trie].clone();
    let bits = bits_in(key_size);
    let nodes = max_entries.saturating_mul(index::most_nodes_of_prefix(bits));
    let index = maps.add(MapDef::new(&format!("{name}_index"), MapKind::HASH, key_size, NODE_BYTES, nodes));
    // User space that knows nothing of the index must not find the entries under the old name.
    let mut prefixes = format!("{name}_prefixes");
    while maps.0.iter().any(|other| other.name == prefixes) {
        prefixes.push('_');
    }
    let def = &mut maps[trie];
    (def.name, def.kind) = (prefixes.clone(), MapKind::HASH);
    def.flags &= !MapDef::NO_PREALLOC;

    let layout = TrieLayout { prefixes, index: maps[index].name.clone() };
    let meaning = format!(
        "LPM trie `{name}` is now the hash tables `{}` and `{}`, searched in up to {} lookups: change it through xdpfit",
        layout.prefixes,
        layout.index,
        bits.ilog2() + 2
    );
    changes.exact(meaning, usage.line.as_ref());
    (index, layout)
}

fn bits_in(key_size: u32) -> u32 {
    8 * (key_size - LENGTH_BYTES)
}

/// Replaces the lookups in each trie of `indices`, which gives its index.
pub(super) fn rewrite(body: &mut Body, indices: &BTreeMap<MapId, MapId>) {
    ssa::leave(body);
    body.replace_each(|builder, inst| {
        if let Some((Helper::MAP_LOOKUP_ELEM, trie, arguments)) = inst.map_call()
            && let (Some(&index), &[Argument::Buffer(key)]) = (indices.get(&trie), &arguments[..])
        {
            let found = look_up(builder, trie, index, key);
            builder.give(inst.dst, found);
        } else {
            builder.push(inst);
        }
    });
    ssa::enter(body);
}

/// Gives the pointer to the value of the longest prefix that matches `key`, or null.
fn look_up(builder: &mut Builder<'_>, prefixes: MapId, index: MapId, key: Location) -> Var {
    let (found, may_repeat) = (builder.value(Op::copy(0)), builder.value(Op::copy(1)));
    let [start, done] = [(); 2].map(|()| builder.new_block());
    let limit = builder.load(key.part(0, LENGTH_BYTES));
    builder.branch(Test::new(Width::W32, Cond::Gt, limit, u64::from(bits_in(key.bytes))), done);

    builder.enter(start);
    let best_key = search(builder, index, key);
    let pointer =
        builder.call(Helper::MAP_LOOKUP_ELEM, [Argument::Map(prefixes), Argument::Buffer(best_key)]);
    builder.assign(found, Op::copy(pointer));
    builder.branch(Test::new(Width::W64, Cond::Ne, pointer, 0), done);

    // If the index named a prefix that is not there, the host has just removed it. A shorter one may match.
    builder.assign(found, Op::copy(0));
    let best = builder.load(best_key.part(0, LENGTH_BYTES));
    builder.branch(Test::new(Width::W32, Cond::Eq, best, 0), done);
    builder.branch(Test::new(Width::W32, Cond::Eq, may_repeat, 0), done);
    builder.assign(may_repeat, Op::copy(0));
    builder.end(End::Goto(start));
    builder.block = done;
    found
}

/// Gives `key` cut to the length of the longest prefix that matches it, or to 0.
fn search(builder: &mut Builder<'_>, index: MapId, key: Location) -> Location {
    let cut = builder.body.reserve(key.bytes.next_multiple_of(4));
    let step = builder.value(Op::copy(1 << bits_in(key.bytes).ilog2()));
    let (length, low, best) =
        (builder.value(Op::copy(step)), builder.value(Op::copy(0)), builder.value(Op::copy(0)));
    let [again, next, done] = [(); 3].map(|()| builder.new_block());

    builder.enter(again);
    write_cut_key(builder, key, length, cut);
    builder.branch(Test::new(Width::W32, Cond::Eq, step, 0), done);
    let limit = builder.load(key.part(0, LENGTH_BYTES));
    builder.branch(Test::new(Width::W32, Cond::Gt, length, limit), next);
    let node = builder.look_up(index, cut.part(0, key.bytes), next);
    // This is `length` again, but unknown to the verifier, which would else follow each length apart.
    builder.assign(low, Op::Load(Location::in_value(index, node, LENGTH_OFFSET, 4)));
    builder.assign(best, Op::Load(Location::in_value(index, node, BEST_OFFSET, 4)));

    builder.enter(next);
    builder.assign(step, Op::alu(Width::W32, AluOp::Rsh, step, 1));
    builder.assign(length, Op::alu(Width::W32, AluOp::Add, low, step));
    builder.branch(Test::new(Width::W32, Cond::Ne, step, 0), again);
    // One more iteration only cuts the key.
    builder.assign(length, Op::copy(best));
    builder.end(End::Goto(again));

    builder.block = done;
    cut.part(0, key.bytes)
}

/// Writes `length` and the first so many bits of the key's data to `cut`, and zeros after them.
fn write_cut_key(builder: &mut Builder<'_>, key: Location, length: Var, cut: Location) {
    let offsets = Vec::from_iter((LENGTH_BYTES..key.bytes).step_by(4));
    builder.store(cut.part(0, LENGTH_BYTES), length);
    offsets[1..].iter().for_each(|&offset| builder.store(cut.part(offset as i32, 4), 0));

    let (whole_words, mask) =
        (builder.alu(Width::W32, AluOp::Rsh, length, 5), mask_of_last_word(builder, length));
    let done = builder.new_block();
    for (position, &offset) in (0..).zip(&offsets) {
        let (word, to) = (load_word(builder, key, offset), cut.part(offset as i32, 4));
        let whole = builder.new_block();
        builder.branch(Test::new(Width::W32, Cond::Ne, whole_words, position), whole);
        let masked = builder.alu(Width::W32, AluOp::And, word, mask);
        builder.store(to, masked);
        builder.end(End::Goto(done));
        builder.block = whole;
        builder.store(to, word);
    }
    builder.enter(done);
}

/// The bits of a loaded word that come first in network order, as many as `length` has beyond whole words.
fn mask_of_last_word(builder: &mut Builder<'_>, length: Var) -> Var {
    let kept = builder.alu(Width::W32, AluOp::And, length, 31);
    let dropped_bits = builder.alu(Width::W32, AluOp::Rsh, LOW, kept);
    let kept_bits = builder.alu(Width::W32, AluOp::Xor, dropped_bits, LOW);
    builder.value(Op::Swap(Size::Word, kept_bits.into()))
}

/// The word at `offset`, with zeros for what lies past the end of the key.
fn load_word(builder: &mut Builder<'_>, key: Location, offset: u32) -> Var {
    let mut word = None;
    for (distance, size) in pieces((key.bytes - offset).min(4), 4) {
        let piece = builder.load(key.part(offset as i32 + distance, size.bytes()));
        word = Some(word.map_or(piece, |lower| {
            let raised = builder.alu(Width::W32, AluOp::Lsh, piece, 8 * distance as u64);
            builder.alu(Width::W32, AluOp::Or, lower, raised)
        }));
    }
    word.expect("the offset lies in the key")
}
