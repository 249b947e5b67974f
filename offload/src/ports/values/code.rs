//! The code that reaches relaid values.
//!
//! A pointer to such a value becomes a number, [`BASE`] plus its offset, and each lookup opens the parts that
//! its [class](super::classes) needs. A store changes a copy, which is written back at the end of the block.
//!
//! ```text
//! v1 = call lookup(map, key)          v2 = call lookup(map_1, key)
//! if v1 == 0: ...                     if v2 == 0: ...
//! store map[v1 + 72; 4], v9     =>    copy = *v2
//!                                     copy[16] = v9
//!                                     call update(map_1, key, copy, BPF_EXIST)
//! ```

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;
use xdpfit_bpf::{AluOp, Helper, MapId, ProgramKind, Width};

use super::Relaid;
use super::classes::{Class, ClassId, Classes, Opened, access_to};
use super::layout::{Word, number_at};
use super::roles::{Role, starts};
use super::updates::{self, EXIST, update_entry};
use crate::ir::{Argument, Block, Body, Builder, End, Inst, Location, Offsets, Op, Value, Var, mask, ssa};
use crate::ports::usage::insertions;
use crate::stuck::Stuck;

/// The number that stands for the start of a value. No displacement that the verifier allows makes it null.
const BASE: u64 = 1 << 30;

pub(crate) fn rewrite(body: &mut Body, maps: &BTreeMap<MapId, Relaid>) -> Result<(), Stuck> {
    let insertions = insertions(body, &body.graph());
    ssa::leave(body);
    let classes = Classes::of(body, maps)?;
    let blocks = body.graph().order().to_vec();
    // `XDP_ABORTED`, or `TC_ACT_SHOT`.
    let failure = Value::Const(if body.kind == ProgramKind::Xdp { 0 } else { 2 });
    let abort = body.add_block(End::Return(Some(failure)), body.start);
    for block in blocks {
        let unopened = classes.openings.get(&block).cloned().unwrap_or_default();
        let mut rewriter = Rewriter {
            maps,
            classes: &classes,
            insertions: &insertions,
            abort,
            block,
            unopened,
            dirty: None,
        };
        body.rebuild(block, |builder, insts| {
            for (index, inst) in insts.into_iter().enumerate() {
                builder.origin = inst.origin;
                rewriter.instruction(builder, index, inst)?;
            }
            rewriter.open_globals(builder, |_| true);
            rewriter.write_back(builder);
            Ok(())
        })?;
    }
    ssa::enter(body);
    Ok(())
}

/// Copies that have been stored to, and not yet written back.
struct Dirty {
    class: ClassId,
    parts: BTreeSet<usize>,
    /// The position of the latest store.
    index: usize,
}

/// Rewrites one block.
struct Rewriter<'a> {
    maps: &'a BTreeMap<MapId, Relaid>,
    classes: &'a Classes<'a>,
    insertions: &'a FxHashSet<Var>,
    /// Where to go if an entry that must be there is not.
    abort: Block,
    block: Block,
    /// The parts of global data that this block has yet to open.
    unopened: BTreeSet<(ClassId, usize)>,
    dirty: Option<Dirty>,
}

impl Rewriter<'_> {
    fn instruction(&mut self, builder: &mut Builder<'_>, index: usize, mut inst: Inst) -> Result<(), Stuck> {
        if let Some((map, place, reach)) = access_to(&inst, self.maps) {
            self.access(
                builder,
                index,
                &inst,
                self.classes.reached_by(place.base, map),
                place,
                reach.offsets,
            );
            return Ok(());
        }
        if let Some((helper, map, arguments)) =
            inst.map_call().filter(|(_, map, _)| self.maps.contains_key(map))
        {
            self.write_back(builder);
            return self.call(builder, index, &inst, helper, map, &arguments);
        }
        let is_number = |value| {
            self.classes.behind(value).into_iter().map(|class| class.is_some()).reduce(|all, is| all && is)
        };
        match inst.op {
            Op::Data(map, offset) if self.maps.contains_key(&map) => {
                inst.op = Op::copy(BASE + u64::from(offset))
            }
            Op::Pointer { width, op, left, right } if op != AluOp::Mov && is_number(left) == Some(true) => {
                inst.op = Op::alu(width, op, left, right);
            }
            _ => {}
        }
        builder.push(inst);
        Ok(())
    }

    fn call(
        &mut self,
        builder: &mut Builder<'_>,
        index: usize,
        inst: &Inst,
        helper: Helper,
        map: MapId,
        arguments: &[Argument],
    ) -> Result<(), Stuck> {
        let relaid = &self.maps[&map];
        let result = match (helper, arguments, self.classes.made_by(inst.dst)) {
            (Helper::MAP_LOOKUP_ELEM, &[Argument::Buffer(key)], Some(class)) => {
                look_up(builder, &self.classes.all[class], key)
            }
            (Helper::MAP_DELETE_ELEM, &[Argument::Buffer(key)], _) => updates::delete(builder, relaid, key),
            (
                Helper::MAP_UPDATE_ELEM,
                &[Argument::Buffer(key), Argument::Buffer(value), Argument::Value(flags)],
                _,
            ) => {
                let follows_a_miss = inst.dst.is_some_and(|dst| self.insertions.contains(&dst));
                let result = updates::update(builder, relaid, key, value, flags, follows_a_miss);
                // A pointer into a hash table keeps the old value, but an array is updated in place.
                if relaid.layout.is_array {
                    self.classes
                        .held_across(self.block, index, map)
                        .for_each(|class| self.reopen(builder, class));
                }
                result
            }
            _ => return Err(Stuck::Unsupported(inst.origin, "uses a ported map in a way that has no port")),
        };
        builder.give(inst.dst, result);
        Ok(())
    }

    fn open_globals(&mut self, builder: &mut Builder<'_>, is_due: impl Fn(ClassId) -> bool) {
        for (class, part) in self.unopened.extract_if(.., |&(class, _)| is_due(class)) {
            let class = &self.classes.all[class];
            let key = class.key(builder);
            class.open(builder, part, key, self.abort);
        }
    }

    /// Opens a class's entry again, since it may be the one that was just written.
    fn reopen(&self, builder: &mut Builder<'_>, class: ClassId) {
        let (class, gone) = (&self.classes.all[class], builder.new_block());
        let key = class.key(builder);
        class.parts.keys().for_each(|&part| class.open(builder, part, key, gone));
        builder.enter(gone);
    }

    fn write_back(&mut self, builder: &mut Builder<'_>) {
        let Some(dirty) = self.dirty.take() else { return };
        let class = &self.classes.all[dirty.class];
        for &part in &dirty.parts {
            if let Opened::Copy(copy) = class.parts[&part] {
                let key = class.key(builder);
                update_entry(builder, class.relaid.parts[part], key, copy, EXIST.into());
            }
        }
        let others = self
            .classes
            .held_across(self.block, dirty.index, class.map)
            .filter(|&other| other != dirty.class);
        others.for_each(|other| self.reopen(builder, other));
    }

    fn access(
        &mut self,
        builder: &mut Builder<'_>,
        index: usize,
        inst: &Inst,
        id: ClassId,
        place: Location,
        offsets: Offsets,
    ) {
        let class = &self.classes.all[id];
        let disturbs = |dirty: &Dirty| {
            dirty.class != id && (inst.op.has_effect() || self.classes.all[dirty.class].map == class.map)
        };
        if self.dirty.as_ref().is_some_and(disturbs) {
            self.write_back(builder);
        }
        self.open_globals(builder, |class| class == id);

        let offset = match offsets.exact() {
            Some(offset) => Value::Const(offset as u64),
            None => builder
                .alu(Width::W32, AluOp::Add, place.base, (place.offset as u64).wrapping_sub(BASE))
                .into(),
        };
        if let Some(table) = class.relaid.table_at(offsets, place.bytes) {
            return Cells { class, table, offset, abort: self.abort }.access(builder, inst, place.bytes);
        }
        let cases =
            Vec::from_iter(starts(offsets, place.bytes, class.relaid.layout.value_size).map(u64::from));
        let mut stored = BTreeSet::new();
        builder.switch(offset, &cases, |builder, case| {
            Fields { class, offset: cases[case] as u32, stored: &mut stored }.access(
                builder,
                inst,
                place.bytes,
            );
        });
        if !stored.is_empty() {
            stored.extend(self.dirty.take().into_iter().flat_map(|dirty| dirty.parts));
            self.dirty = Some(Dirty { class: id, parts: stored, index });
        }
    }
}

/// Opens an entry, and gives the number that stands for a pointer to it, or 0.
fn look_up(builder: &mut Builder<'_>, class: &Class<'_>, key: Location) -> Var {
    let (result, done) = (builder.value(Op::copy(0)), builder.new_block());
    let is_written_back = class.parts.values().any(|opened| matches!(opened, Opened::Copy(_)));
    class.key.into_iter().for_each(|saved| builder.copy_bytes(key, saved));
    let key = class.key.filter(|_| is_written_back).unwrap_or(key);
    if class.parts.is_empty() {
        builder.look_up(class.relaid.parts[0], key, done);
    }
    class.parts.keys().for_each(|&part| class.open(builder, part, key, done));
    builder.assign(result, Op::copy(BASE));
    builder.enter(done);
    result
}

impl Class<'_> {
    /// The key of the open entry. That of global data is 0.
    fn key(&self, builder: &mut Builder<'_>) -> Location {
        self.key.unwrap_or_else(|| builder.key(0))
    }

    fn open(&self, builder: &mut Builder<'_>, part: usize, key: Location, missing: Block) {
        let map = self.relaid.parts[part];
        let pointer = builder.look_up(map, key, missing);
        match self.parts[&part] {
            Opened::Pointer(var) => builder.assign(var, Op::copy(pointer)),
            Opened::Copy(copy) => builder.copy_bytes(Location::in_value(map, pointer, 0, copy.bytes), copy),
        }
    }
}

/// Memory that an access of the input is made in, piece by piece. Distances count from the access's start.
trait Memory {
    /// None if these bytes must be loaded in smaller pieces.
    fn load(&mut self, builder: &mut Builder<'_>, distance: u32, bytes: u32) -> Option<Var>;

    fn store(&mut self, builder: &mut Builder<'_>, distance: u32, bytes: u32, value: Value) -> Option<()>;

    /// Where to add atomically, unless the sum must be stored.
    fn counter(&mut self, builder: &mut Builder<'_>, bytes: u32) -> Option<Location>;

    fn access(&mut self, builder: &mut Builder<'_>, inst: &Inst, bytes: u32) {
        let load = |builder: &mut Builder<'_>, memory: &mut Self| {
            builder.load_in_pieces(0, bytes, &mut |builder, distance, bytes| {
                memory.load(builder, distance, bytes)
            })
        };
        let stored = match inst.op {
            Op::Store(_, value) => value,
            Op::AtomicAdd(_, addend) if let Some(counter) = self.counter(builder, bytes) => {
                return builder.effect(Op::AtomicAdd(counter, addend));
            }
            Op::AtomicAdd(_, addend) => {
                let old = load(builder, self);
                builder.alu(Width::W64, AluOp::Add, old, addend).into()
            }
            _ => {
                let value = load(builder, self);
                return builder.give(inst.dst, value);
            }
        };
        builder.store_in_pieces(0, bytes, stored, &mut |builder, distance, bytes, value| {
            self.store(builder, distance, bytes, value)
        });
    }
}

/// The bytes at a fixed offset of an open entry.
struct Fields<'a> {
    class: &'a Class<'a>,
    offset: u32,
    /// Gains the parts that are stored to.
    stored: &'a mut BTreeSet<usize>,
}

impl Fields<'_> {
    fn in_part(&self, (part, start): (usize, u32), bytes: u32) -> Option<Location> {
        match self.class.parts[&part] {
            Opened::Pointer(pointer) => {
                Some(Location::in_value(self.class.relaid.parts[part], pointer, start, bytes))
            }
            Opened::Copy(copy) => start.is_multiple_of(bytes).then(|| copy.part(start as i32, bytes)),
        }
    }

    /// The part and the location of some bytes, if one access reaches them all.
    fn locate(&self, distance: u32, bytes: u32) -> Option<(usize, Location)> {
        let (layout, offset) = (&self.class.relaid.layout, self.offset + distance);
        let (part, start) = layout.locate(offset)?;
        let is_together = (0..bytes).all(|byte| layout.locate(offset + byte) == Some((part, start + byte)));
        Some((part, self.in_part((part, start), bytes).filter(|_| is_together)?))
    }

    /// Global data is kept as its difference from its initial value.
    fn rebase(&self, builder: &mut Builder<'_>, distance: u32, bytes: u32, value: Value) -> Var {
        let start = self.offset + distance;
        builder.alu(
            Width::W64,
            AluOp::Xor,
            value,
            number_at(&self.class.relaid.layout.initial, start..start + bytes),
        )
    }
}

impl Memory for Fields<'_> {
    fn load(&mut self, builder: &mut Builder<'_>, distance: u32, bytes: u32) -> Option<Var> {
        let difference = builder.load(self.locate(distance, bytes)?.1);
        Some(self.rebase(builder, distance, bytes, difference.into()))
    }

    fn store(&mut self, builder: &mut Builder<'_>, distance: u32, bytes: u32, value: Value) -> Option<()> {
        let (part, to) = self.locate(distance, bytes)?;
        let difference = self.rebase(builder, distance, bytes, value);
        builder.store(to, difference);
        self.stored.insert(part);
        Some(())
    }

    fn counter(&mut self, _: &mut Builder<'_>, bytes: u32) -> Option<Location> {
        let relaid = self.class.relaid;
        match relaid.layout.locate_word(Word::Added(self.offset)) {
            Some(added) => self.in_part(added, 4),
            None => {
                Some(self.locate(0, bytes).filter(|_| relaid.roles.at(self.offset) == Some(Role::Counter))?.1)
            }
        }
    }
}

/// The cells of a table, from the one at `offset` in the value on.
struct Cells<'a> {
    class: &'a Class<'a>,
    table: usize,
    offset: Value,
    abort: Block,
}

impl Cells<'_> {
    /// The offset of a piece in the table, if it lies within one cell.
    fn position(&self, builder: &mut Builder<'_>, distance: u32, bytes: u32) -> Option<Var> {
        let array = &self.class.relaid.roles.tables[self.table];
        let distance = u64::from(distance.wrapping_sub(array.bytes.start));
        (bytes == array.grain).then(|| builder.alu(Width::W32, AluOp::Add, self.offset, distance))
    }

    fn key(&self, builder: &mut Builder<'_>, position: Var) -> Location {
        let (relaid, table) = (self.class.relaid, &self.class.relaid.layout.tables[self.table]);
        let cell = builder.alu(Width::W32, AluOp::Rsh, position, u64::from(table.cell.ilog2()));
        let entry = self.class.key(builder);
        if relaid.layout.is_array {
            let index = builder.load(entry);
            let first = builder.alu(Width::W32, AluOp::Mul, index, u64::from(table.cells()));
            let sum = builder.alu(Width::W32, AluOp::Add, first, cell);
            return builder.key(sum);
        }
        let padded = relaid.key_size.next_multiple_of(4);
        let key = builder.body.reserve(padded + 4);
        builder.store(key.part(padded as i32 - 4, 4), 0);
        builder.copy_bytes(entry, key);
        builder.store(key.part(padded as i32, 4), cell);
        key
    }

    fn cell_at(&self, builder: &mut Builder<'_>, position: Var) -> Location {
        let (relaid, key) = (self.class.relaid, self.key(builder, position));
        let map = relaid.tables[self.table];
        Location::in_value(
            map,
            builder.look_up(map, key, self.abort),
            0,
            relaid.layout.tables[self.table].cell,
        )
    }
}

impl Memory for Cells<'_> {
    fn load(&mut self, builder: &mut Builder<'_>, distance: u32, bytes: u32) -> Option<Var> {
        let position = self.position(builder, distance, bytes)?;
        let cell = self.cell_at(builder, position);
        let whole = builder.load(cell);
        if bytes == cell.bytes {
            return Some(whole);
        }
        let lane = builder.alu(Width::W32, AluOp::And, position, 3);
        let amount = builder.alu(Width::W32, AluOp::Lsh, lane, 3);
        let shifted = builder.alu(Width::W32, AluOp::Rsh, whole, amount);
        Some(builder.alu(Width::W32, AluOp::And, shifted, mask(cell.part(0, bytes).size())))
    }

    fn store(&mut self, builder: &mut Builder<'_>, distance: u32, bytes: u32, value: Value) -> Option<()> {
        let position = self.position(builder, distance, bytes)?;
        let (key, cell) = (self.key(builder, position), builder.body.reserve(bytes));
        builder.store(cell, value);
        update_entry(builder, self.class.relaid.tables[self.table], key, cell, EXIST.into());
        Some(())
    }

    fn counter(&mut self, builder: &mut Builder<'_>, bytes: u32) -> Option<Location> {
        let is_counter = self.class.relaid.roles.tables[self.table].role == Role::Counter;
        let position = is_counter.then(|| self.position(builder, 0, bytes))??;
        Some(self.cell_at(builder, position))
    }
}
