//! A program's own updates and deletions of relaid entries.
//!
//! ```text
//! call update(map, key, {count: 1}, flags)   =>   call update(map_0, key, {0, count: 0}, flags)
//!                                                 v1 = call lookup(map_0, key)
//!                                                 atomic_add map_0[v1 + 4; 4], 1
//! ```

use xdpfit_bpf::{Cond, Helper, MapId, Width};

use super::Relaid;
use super::layout::Word;
use crate::ir::{Argument, Builder, Location, Op, Test, Value, Var};

const ANY: u64 = 0;
const NOEXIST: u64 = 1;
pub(super) const EXIST: u64 = 2;

pub(super) fn update_entry(
    builder: &mut Builder<'_>,
    map: MapId,
    key: Location,
    value: Location,
    flags: Value,
) -> Var {
    let arguments =
        [Argument::Map(map), Argument::Buffer(key), Argument::Buffer(value), Argument::Value(flags)];
    builder.call(Helper::MAP_UPDATE_ELEM, arguments)
}

/// Gives the helper's result.
pub(super) fn delete(builder: &mut Builder<'_>, relaid: &Relaid, key: Location) -> Var {
    let delete = |&map| builder.call(Helper::MAP_DELETE_ELEM, [Argument::Map(map), Argument::Buffer(key)]);
    Vec::from_iter(relaid.parts.iter().map(delete))[0]
}

/// Gives the helper's result. If the update `follows_a_miss`, an entry that is there by now is another
/// engine's first count, and is added to.
pub(super) fn update(
    builder: &mut Builder<'_>,
    relaid: &Relaid,
    key: Location,
    value: Location,
    flags: Value,
    follows_a_miss: bool,
) -> Var {
    if relaid.is_identity && relaid.layout.counters.is_empty() {
        return update_entry(builder, relaid.parts[0], key, value, flags);
    }
    let is_plain_insertion = follows_a_miss && matches!(flags, Value::Const(ANY | NOEXIST));
    let joins_in =
        is_plain_insertion && relaid.parts.len() == 1 && short_counters(relaid, 0).next().is_some();
    let (result, done) = (builder.body.new_var(), builder.new_block());
    for (part, &map) in relaid.parts.iter().enumerate() {
        let bytes = part_of(builder, relaid, part, value);
        let flags = match part {
            _ if joins_in => NOEXIST.into(),
            0 => flags,
            _ => ANY.into(),
        };
        let outcome = update_entry(builder, map, key, bytes, flags);
        builder.assign(result, Op::copy(outcome));
        if !joins_in {
            builder.branch(Test::new(Width::W64, Cond::Ne, outcome, 0), done);
        }
        if short_counters(relaid, part).next().is_some() {
            let pointer = builder.look_up(map, key, done);
            builder.assign(result, Op::copy(0));
            for (offset, start) in short_counters(relaid, part) {
                let first = builder.load(value.part(offset as i32, 4));
                builder.effect(Op::AtomicAdd(Location::in_value(map, pointer, start, 4), first.into()));
            }
        }
    }
    builder.enter(done);
    result
}

/// The offset of each 32-bit counter of a part, in the original and in the part.
fn short_counters(relaid: &Relaid, part: usize) -> impl Iterator<Item = (u32, u32)> {
    let words = relaid.layout.parts[part].words.iter().zip((0..).step_by(4));
    words.filter_map(|(&word, start)| match word {
        Word::Bytes(offset) if relaid.layout.counters.contains(&(offset..offset + 4)) => {
            Some((offset, start))
        }
        _ => None,
    })
}

/// Builds a part in the frame from a whole value, with zeros in its counters.
fn part_of(builder: &mut Builder<'_>, relaid: &Relaid, part: usize, value: Location) -> Location {
    let words = &relaid.layout.parts[part].words;
    let bytes = builder.body.reserve(4 * words.len() as u32);
    for (&word, start) in words.iter().zip((0..).step_by(4)) {
        let to = bytes.part(start, 4);
        builder.store(to, 0);
        if let Word::Bytes(offset) = word
            && !relaid.layout.counters.contains(&(offset..offset + 4))
        {
            builder.copy_bytes(value.part(offset as i32, (value.bytes - offset).min(4)), to);
        }
    }
    bytes
}
