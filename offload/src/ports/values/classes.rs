//! Which accesses go through the same entry of a relaid map.
//!
//! Lookups whose results may reach one access form a *class*. A class has one entry open at a time: its key,
//! and a pointer to each part that is needed or a copy of it. A section of global data is one class.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use xdpfit_bpf::{AluOp, Helper, MapId, Slot};

use super::Relaid;
use super::layout::Word;
use super::roles::{Role, starts};
use crate::ir::origins::Origins;
use crate::ir::{Area, Block, Body, End, Inst, Location, Offsets, Op, Reach, Value, Var};
use crate::stuck::Stuck;

/// A class's position among those of a function.
pub(super) type ClassId = usize;

/// How a class reaches a part of its open entry.
#[derive(Clone, Copy)]
pub(super) enum Opened {
    Pointer(Var),
    /// The class stores to it, so it works on a copy in the frame, and writes that back.
    Copy(Location),
}

pub(super) struct Class<'a> {
    pub(super) map: MapId,
    pub(super) relaid: &'a Relaid,
    /// The open entry's key, if that is needed after the lookup.
    pub(super) key: Option<Location>,
    pub(super) parts: BTreeMap<usize, Opened>,
}

/// What a class does with a part.
#[derive(Default)]
struct PartUse {
    is_stored: bool,
    blocks: Vec<Block>,
}

pub(super) struct Classes<'a> {
    pub(super) all: Vec<Class<'a>>,
    pub(super) origins: Origins,
    of_maker: BTreeMap<Var, ClassId>,
    /// The classes whose pointers are held across each instruction that may write to a relaid map.
    held: FxHashMap<(Block, usize), BTreeSet<ClassId>>,
    /// Where each part of global data is opened: in the last block that comes before all its accesses.
    pub(super) openings: BTreeMap<Block, BTreeSet<(ClassId, usize)>>,
}

/// The map, and the location with its offsets, if `inst` is an access to one of these maps.
pub(super) fn access_to(inst: &Inst, maps: &BTreeMap<MapId, Relaid>) -> Option<(MapId, Location, Reach)> {
    let [reach @ Reach { area: Area::Value(map), .. }] = inst.reach[..] else { return None };
    Some((map, inst.op.accessed().filter(|_| maps.contains_key(&map))?, reach))
}

impl<'a> Classes<'a> {
    /// The function has just left SSA form.
    pub(super) fn of(body: &mut Body, maps: &'a BTreeMap<MapId, Relaid>) -> Result<Self, Stuck> {
        let (of_maker, held, openings) = Default::default();
        let mut classes = Self { all: Vec::new(), origins: Origins::of(body), of_maker, held, openings };
        classes.group(body, maps)?;
        classes.refuse_leaks(body)?;
        classes.allot_parts(body, maps)?;
        classes.find_held(body, maps)?;
        Ok(classes)
    }

    fn group(&mut self, body: &Body, maps: &'a BTreeMap<MapId, Relaid>) -> Result<(), Stuck> {
        for maker in body.insts().filter_map(|inst| inst.dst) {
            let Some(Area::Value(map)) = self.origins.area(maker) else { continue };
            let Some(relaid) = maps.get(&map) else { continue };
            let shared = self.all.iter().position(|class| class.map == map && relaid.is_global);
            self.of_maker.insert(maker, shared.unwrap_or(self.all.len()));
            self.all.extend(shared.is_none().then(|| Class {
                map,
                relaid,
                key: None,
                parts: BTreeMap::new(),
            }));
        }
        for inst in body.insts() {
            let Some((map, place, _)) = access_to(inst, maps) else { continue };
            let makers = self.origins.makers_in(place.base, Area::Value(map), inst.origin)?;
            let meeting = BTreeSet::from_iter(makers.iter().map(|maker| self.of_maker[maker]));
            let joined = self.of_maker.values_mut().filter(|class| meeting.contains(class));
            joined.for_each(|class| *class = meeting.first().copied().unwrap_or(*class));
        }
        Ok(())
    }

    pub(super) fn made_by(&self, maker: Option<Var>) -> Option<ClassId> {
        self.of_maker.get(&maker?).copied()
    }

    /// The class of an access to `map` through `pointer`.
    pub(super) fn reached_by(&self, pointer: Value, map: MapId) -> ClassId {
        let mut classes = self.behind(pointer).into_iter().flatten();
        classes.find(|&class| self.all[class].map == map).expect("every access was grouped")
    }

    /// The class of each pointer that `value` may be; none for a pointer to other memory.
    pub(super) fn behind(&self, value: Value) -> BTreeSet<Option<ClassId>> {
        self.origins.makers(value).into_iter().flatten().map(|&maker| self.made_by(Some(maker))).collect()
    }

    /// A pointer to a relaid value is only an offset, which means nothing to a helper or beside another pointer.
    fn refuse_leaks(&self, body: &Body) -> Result<(), Stuck> {
        let refuse_pair = |left: Value, right: Value, slot: Slot| {
            let (left, right) = (self.behind(left), self.behind(right));
            let both = &left | &right;
            match !left.is_empty() && !right.is_empty() && both.len() > 1 {
                true => Err(Stuck::Unsupported(slot, "compares pointers to different entries")),
                false => Ok(()),
            }
        };
        for block in body.blocks.values() {
            for inst in &block.insts {
                let is_relaid = |&var: &Var| self.behind(var.into()).iter().any(Option::is_some);
                match inst.op {
                    Op::Pointer { op: AluOp::Sub, left, right, .. } => refuse_pair(left, right, inst.origin)?,
                    Op::Call(..) if inst.op.reads().iter().any(is_relaid) => {
                        return Err(Stuck::Unsupported(
                            inst.origin,
                            "passes a helper a pointer into a ported map",
                        ));
                    }
                    _ => {}
                }
            }
            if let End::Branch { test, .. } = block.end {
                refuse_pair(test.left, test.right, block.origin)?;
            }
        }
        Ok(())
    }

    fn allot_parts(&mut self, body: &mut Body, maps: &BTreeMap<MapId, Relaid>) -> Result<(), Stuck> {
        let graph = body.graph();
        let (mut uses, mut need_keys) = (BTreeMap::<(ClassId, usize), PartUse>::new(), BTreeSet::new());
        for (block, inst) in
            graph.order().iter().flat_map(|&block| body[block].insts.iter().map(move |inst| (block, inst)))
        {
            let Some((map, place, reach)) = access_to(inst, maps) else { continue };
            let (class, relaid) = (self.reached_by(place.base, map), &maps[&map]);
            let misfit = Stuck::Unsupported(inst.origin, "does not suit the layout of its map");
            if let Some(table) = relaid.table_at(reach.offsets, place.bytes) {
                if !relaid.roles.tables[table].suits(
                    &inst.op,
                    place.bytes,
                    reach.offsets,
                    relaid.layout.value_size,
                ) {
                    return Err(misfit);
                }
                need_keys.insert(class);
                continue;
            }
            let bytes = starts(reach.offsets, place.bytes, relaid.layout.value_size)
                .flat_map(|start| start..start + place.bytes);
            for byte in bytes {
                let (part, is_stored) = relaid.part_for(&inst.op, byte).ok_or(misfit.clone())?;
                let part_use = uses.entry((class, part)).or_default();
                part_use.is_stored |= is_stored;
                part_use.blocks.push(block);
            }
        }

        let written = BTreeSet::from_iter(
            uses.iter()
                .filter(|(_, part_use)| part_use.is_stored)
                .map(|(&(class, _), _)| self.all[class].map),
        );
        for ((id, part), part_use) in uses {
            let class = &mut self.all[id];
            let bytes = 4 * class.relaid.layout.parts[part].words.len() as u32;
            let opened = if part_use.is_stored {
                Opened::Copy(body.reserve(bytes))
            } else {
                Opened::Pointer(body.new_var())
            };
            class.parts.insert(part, opened);
            if class.relaid.is_global {
                let home = part_use
                    .blocks
                    .into_iter()
                    .reduce(|one, other| graph.common_dominator(one, other).unwrap_or(Block::ENTRY));
                self.openings.entry(home.unwrap_or(Block::ENTRY)).or_default().insert((id, part));
            }
        }
        for (id, class) in self.all.iter_mut().enumerate().filter(|(_, class)| !class.relaid.is_global) {
            // Where nothing needs the key again, storing it is dead code.
            let may_need_key =
                need_keys.contains(&id) || written.contains(&class.map) || class.relaid.layout.is_array;
            class.key = may_need_key.then(|| body.reserve(class.relaid.key_size));
        }
        Ok(())
    }

    fn find_held(&mut self, body: &Body, maps: &BTreeMap<MapId, Relaid>) -> Result<(), Stuck> {
        let is_call = |inst: &Inst| inst.map_call().is_some_and(|(_, map, _)| maps.contains_key(&map));
        let matters =
            |inst: &Inst| is_call(inst) || (inst.op.has_effect() && access_to(inst, maps).is_some());
        for ((block, index), makers) in self.origins.held_across(body, matters) {
            let held = BTreeSet::from_iter(makers.into_iter().filter_map(|maker| self.made_by(Some(maker))));
            let inst = &body[block].insts[index];
            let opened = inst
                .map_call()
                .filter(|call| call.0 == Helper::MAP_LOOKUP_ELEM)
                .and_then(|_| self.made_by(inst.dst));
            if opened.is_some_and(|class| held.contains(&class) && self.all[class].has_state()) {
                return Err(Stuck::Unsupported(
                    inst.origin,
                    "looks an entry up while a pointer to another is kept for the same use",
                ));
            }
            self.held.insert((block, index), held);
        }
        Ok(())
    }

    /// The classes of `map` whose pointers are held across an instruction.
    pub(super) fn held_across(
        &self,
        block: Block,
        index: usize,
        map: MapId,
    ) -> impl Iterator<Item = ClassId> {
        self.held
            .get(&(block, index))
            .into_iter()
            .flatten()
            .copied()
            .filter(move |&class| self.all[class].map == map)
    }
}

impl Class<'_> {
    fn has_state(&self) -> bool {
        !self.parts.is_empty() || !self.relaid.tables.is_empty()
    }
}

impl Relaid {
    /// The position of the table that an access lies in.
    pub(super) fn table_at(&self, offsets: Offsets, bytes: u32) -> Option<usize> {
        let first = starts(offsets, bytes, self.layout.value_size).next()?;
        self.layout.tables.iter().position(|table| table.bytes.contains(&first))
    }

    /// The part that an access to this byte needs, and whether it must be written back. None if the layout was
    /// not made for such an access.
    fn part_for(&self, access: &Op, byte: u32) -> Option<(usize, bool)> {
        let (part, _) = self.layout.locate(byte)?;
        match (access, self.roles.at(byte)?) {
            (Op::Load(_), Role::Read | Role::Stored) => Some((part, false)),
            (Op::Store(..) | Op::AtomicAdd(..), Role::Stored) => Some((part, true)),
            (Op::AtomicAdd(place, _), Role::Counter) => {
                let field = self
                    .layout
                    .counters
                    .iter()
                    .find(|field| field.contains(&byte) && field.len() == place.bytes as usize)?;
                Some((
                    self.layout.locate_word(Word::Added(field.start)).map_or(part, |(part, _)| part),
                    false,
                ))
            }
            _ => None,
        }
    }
}
