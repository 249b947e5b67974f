//! The form in which an image reaches a card: as dead code at the start of the program that it was made from.
//!
//! ```text
//! r0 = MAGIC
//! if r0 == MAGIC goto body
//! r0 = header ll          three of these
//! r0 = map ll             for each map, with four words that say how the image uses it
//! r0 = word ll            for each word of the image, with its tag
//! body:
//! ```
//!
//! The host and the stock driver run the body. The driver with the addition in `driver/` takes the image
//! instead. `docs/precompiled.md` gives every field.

use std::iter;

use xdpfit_bpf::{AluOp, Code, Cond, Insn, MapDef, MapId, Operand, Program, Reg, Slot, Width};
use xdpfit_nfp::profile::HeadLimits;
use xdpfit_nfp::{Image, Profile, Relocatable, RelocationError, abi};

/// "NFPI", as the bytes lie in the file.
const MAGIC: i32 = 0x4950_464e;
const VERSION: u16 = 1;
const GUARD_SLOTS: u32 = 2;
const HEADER_ITEMS: usize = 3;
const ITEMS_PER_MAP: usize = 5;
/// Where the checksum is: in the high half of this item.
const CHECKSUM_ITEM: usize = 1;

/// An image, with all that the driver must know to load it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Carrier {
    pub(crate) image: Relocatable,
    /// The maps that the image names by their position here.
    pub(crate) maps: Vec<MapUse>,
    pub(crate) stack_bytes: u16,
    pub(crate) needs: Needs,
    /// What the image takes the firmware's room for `bpf_xdp_adjust_head` to be, if it needs any.
    pub(crate) head_limits: [u16; 4],
}

/// How an image uses a map. Each set has a bit for each 32-bit word of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MapUse {
    pub(crate) map: MapId,
    pub(crate) loaded: u64,
    pub(crate) counters: u64,
    /// The words that an update may set to something other than zero.
    pub(crate) set: u64,
}

/// A set of the things that an image does in line, and that the firmware must allow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs(u32);

impl Needs {
    pub(crate) const ADJUST_HEAD: Self = Self(1);
    pub(crate) const ADJUST_TAIL: Self = Self(1 << 1);
    pub(crate) const RANDOM: Self = Self(1 << 2);
    pub(crate) const QUEUE_SELECT: Self = Self(1 << 3);
    const ALL: Self = Self(0xf);

    pub(crate) fn add(&mut self, more: Self) {
        self.0 |= more.0;
    }

    pub(crate) fn head_limits(self, limits: HeadLimits) -> [u16; 4] {
        let all = [limits.min_offset, limits.max_offset, limits.guaranteed_grow, limits.guaranteed_shrink];
        all.map(|bytes| if self.0 & Self::ADJUST_HEAD.0 == 0 { 0 } else { bytes as u16 })
    }
}

/// Why a carrier cannot be read, written or loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CarrierError {
    /// Another release wrote it.
    #[error("its embedded image is in version {0} of the format, and this release reads version {VERSION}")]
    Version(u16),
    /// It is not as it was written.
    #[error("its embedded image is damaged: {0}")]
    Damaged(&'static str),
    /// One of its words cannot be loaded.
    #[error(transparent)]
    Word(#[from] RelocationError),
    /// A jump over it would not fit its instruction.
    #[error("its image of {0} words is too long to be embedded")]
    TooLong(usize),
}

fn guard(body: Slot) -> [Insn; 2] {
    let magic = Operand::Imm(MAGIC);
    [
        Insn::Alu { width: Width::W64, op: AluOp::Mov, dst: Reg::R0, src: magic },
        Insn::Branch { width: Width::W64, cond: Cond::Eq, left: Reg::R0, right: magic, target: body },
    ]
}

fn pack(fields: [u16; 4]) -> u64 {
    fields.into_iter().rev().fold(0, |item, field| item << 16 | u64::from(field))
}

fn unpack(item: u64) -> [u16; 4] {
    std::array::from_fn(|index| (item >> (16 * index)) as u16)
}

/// What the image assumes of a map.
fn shape(def: &MapDef) -> u64 {
    pack([def.kind.0 as u16, def.key_size as u16, def.value_size as u16, 0])
}

/// The CRC-32 of the items. The checksum's own place counts as zero, and so do the maps, which loaders fill in.
fn checksum(items: &[u64]) -> u32 {
    let mut items = items.to_vec();
    items[CHECKSUM_ITEM] &= u64::from(u32::MAX);
    crc32fast::hash(&items.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<u8>>())
}

/// The index of the map that the item at `position` loads, if it is one of those that do.
fn map_at(position: usize, maps: usize) -> Option<usize> {
    let offset = position.checked_sub(HEADER_ITEMS).filter(|offset| offset.is_multiple_of(ITEMS_PER_MAP))?;
    Some(offset / ITEMS_PER_MAP).filter(|&index| index < maps)
}

impl Carrier {
    /// Where the program proper starts, if `program` has a carrier, be that sound or not.
    fn body_start(program: &Program) -> Option<Slot> {
        let body = program.code.get(Slot(1))?.target()?;
        let is_guarded = [Slot(0), Slot(1)].map(|slot| program.code.get(slot)) == guard(body).map(Some);
        let is_inside = (GUARD_SLOTS..program.functions[0].slots.end.0).contains(&body.0);
        (is_guarded && is_inside && program.code.get(body).is_some()).then_some(body)
    }

    /// The carrier in `program`, if it has one.
    pub fn find(program: &Program) -> Result<Option<Self>, CarrierError> {
        let read = |body| {
            Self::read(program.code.range(Slot(GUARD_SLOTS)..body).map(|(_, insn)| insn), &program.maps)
        };
        Self::body_start(program).map(read).transpose()
    }

    fn read(code: impl Iterator<Item = Insn>, defs: &[MapDef]) -> Result<Self, CarrierError> {
        use CarrierError::Damaged;
        let (mut items, mut maps) = (Vec::new(), Vec::new());
        for insn in code {
            match insn {
                Insn::LoadImm64 { dst: Reg::R0, value } => items.push(value),
                Insn::LoadMap { dst: Reg::R0, map }
                    if map_at(items.len(), usize::MAX) == Some(maps.len()) =>
                {
                    maps.push(map);
                    items.push(0);
                }
                _ => return Err(Damaged("it has an instruction out of place")),
            }
        }
        let Some((&[sizes, needs, head_limits], rest)) = items.split_first_chunk() else {
            return Err(Damaged("its header is cut short"));
        };
        let [version, word_count, map_count, stack_bytes] = unpack(sizes);
        if version != VERSION {
            return Err(CarrierError::Version(version));
        }
        if usize::from(map_count) != maps.len()
            || rest.len() != ITEMS_PER_MAP * maps.len() + usize::from(word_count)
        {
            return Err(Damaged("its length is not what its header says"));
        }
        if needs >> 32 != u64::from(checksum(&items)) || needs as u32 & !Needs::ALL.0 != 0 {
            return Err(Damaged("its checksum is wrong"));
        }
        let (table, words) = rest.split_at(ITEMS_PER_MAP * maps.len());
        let read_use = |(map, &[_, assumed, loaded, counters, set]): (MapId, &[u64; ITEMS_PER_MAP])| {
            let is_same = defs.get(map.index()).is_some_and(|def| shape(def) == assumed);
            is_same
                .then_some(MapUse { map, loaded, counters, set })
                .ok_or(Damaged("one of its maps has changed"))
        };
        let maps: Vec<MapUse> =
            maps.into_iter().zip(table.as_chunks().0).map(read_use).collect::<Result<_, _>>()?;
        let image = Relocatable::from_words(words, maps.len())?;
        Ok(Self { image, maps, stack_bytes, needs: Needs(needs as u32), head_limits: unpack(head_limits) })
    }

    /// `program`, which this was compiled from, with this carrier in place of any that it had.
    pub fn embed(&self, program: &Program) -> Result<Program, CarrierError> {
        let words = self.image.to_words();
        let sizes = pack([VERSION, words.len() as u16, self.maps.len() as u16, self.stack_bytes]);
        let mut items = vec![sizes, self.needs.0.into(), pack(self.head_limits)];
        for &MapUse { map, loaded, counters, set } in &self.maps {
            items.extend([0, shape(&program.maps[map.index()]), loaded, counters, set]);
        }
        items.extend(&words);
        items[CHECKSUM_ITEM] |= u64::from(checksum(&items)) << 32;

        let skipped = i16::try_from(2 * items.len()).map_err(|_| CarrierError::TooLong(words.len()))?;
        let load = |(position, value)| match map_at(position, self.maps.len()) {
            Some(index) => Insn::LoadMap { dst: Reg::R0, map: self.maps[index].map },
            None => Insn::LoadImm64 { dst: Reg::R0, value },
        };
        let guard = guard(Slot(GUARD_SLOTS + skipped as u32));
        Ok(with_prefix(program, guard.into_iter().chain(items.into_iter().enumerate().map(load))))
    }

    /// `program` without its carrier, if it has one.
    pub fn strip(program: &Program) -> Program {
        with_prefix(program, iter::empty())
    }

    /// The words, as the driver keeps them.
    pub fn image(&self) -> &Relocatable {
        &self.image
    }

    /// The image on the simulator, or on a card with this firmware that holds only the maps `defs`.
    pub fn link(&self, defs: &[MapDef], profile: &Profile) -> Result<Image, CarrierError> {
        let ids: Vec<u32> =
            self.maps.iter().map(|used| abi::map_number(defs, used.map).unwrap_or(0)).collect();
        Ok(self.image.link(profile, &ids)?)
    }

    /// A map in which this image counts in a word that `other`, from the same object, loads or sets. The card
    /// keeps counters byte-reversed, so the driver refuses the second of the two.
    pub fn conflict_with(&self, other: &Self) -> Option<MapId> {
        let clashes = |own: &&MapUse| {
            other.maps.iter().any(|used| used.map == own.map && own.counters & (used.loaded | used.set) != 0)
        };
        self.maps.iter().find(clashes).map(|used| used.map)
    }
}

/// `program` with `prefix` in place of its carrier.
fn with_prefix(program: &Program, prefix: impl Iterator<Item = Insn>) -> Program {
    let mut code = Code::default();
    prefix.for_each(|insn| _ = code.push(insn));
    let (old_start, new_start) = (Carrier::body_start(program).unwrap_or_default(), code.end());
    let moved = |slot: Slot| Slot(slot.0.saturating_sub(old_start.0) + new_start.0);
    for (_, mut insn) in program.code.range(old_start..program.code.end()) {
        insn.target_mut().into_iter().for_each(|target| *target = moved(*target));
        code.push(insn);
    }
    let mut result = program.clone();
    result.code = code;
    for function in &mut result.functions {
        function.slots = moved(function.slots.start)..moved(function.slots.end);
    }
    result.functions[0].slots.start = Slot(0);
    result.unresolved.iter_mut().for_each(|unresolved| unresolved.slot = moved(unresolved.slot));
    result.lines = program.lines.iter().map(|(&slot, line)| (moved(slot), line.clone())).collect();
    // The kernel wants a line for the first instruction of each function.
    result.lines.extend(
        program.lines.get(&Slot(0)).map(|line| (Slot(0), line.clone())).filter(|_| new_start != Slot(0)),
    );
    result
}
