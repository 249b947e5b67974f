//! The maps of an object: BTF definitions in `.maps`, legacy ones in `maps`, and global data.

use std::collections::{BTreeMap, HashMap};

use xdpfit_world::{DataType, Field, Shape};

use super::btf::{self, Btf, DataTypes, Member, TypeId};
use super::elf::{Elf, Section, Symbol, word};
use super::{ObjectError, Result, check_limit, damaged};
use crate::{Holds, MapDef, MapId, MapKind, Object, Origin};

/// Where iproute2's `struct bpf_elf_map` has its `pinning`, and the sizes that the struct has had, in words.
const LEGACY_PINNING: usize = 6;
const LEGACY_WORDS_WITH_PINNING: [usize; 2] = [7, 9];

/// How `BPF_ANNOTATE_KV_PAIR` names the struct that has a legacy map's key and value.
const ANNOTATION_PREFIX: &str = "____btf_map_";

/// The most entries in the `.values` of all maps together.
const MAX_VALUES: usize = 4096;

/// The most variables of one section that are known by name.
const MAX_VARIABLES: usize = 1024;

/// A definition has a dozen possible attributes, and a damaged one must not cost more than a few times that.
const MAX_ATTRIBUTES: usize = 64;

/// The maps, and where in the file each is.
#[derive(Default)]
pub(super) struct MapTable {
    pub(super) defs: Vec<MapDef>,
    pub(super) declared_at: BTreeMap<Origin, MapId>,
    pub(super) data_in_section: BTreeMap<usize, MapId>,
}

impl MapTable {
    pub(super) fn read(elf: &Elf<'_>, btf: Option<&Btf<'_>>) -> Result<Self> {
        let mut table = Self::default();
        let is_legacy = |section: &Section<'_>| section.name == "maps" || section.name.starts_with("maps/");
        let symbols =
            elf.defined_symbols().filter(|(_, section)| section.name == ".maps" || is_legacy(section));
        // Sorting by place gives the order of declaration.
        let symbols: BTreeMap<_, _> =
            symbols.map(|(symbol, section)| (symbol.place(), (symbol, section))).collect();
        let variables = btf.map(|btf| btf.variables_in(".maps")).transpose()?.unwrap_or_default();
        let types = btf.map(|btf| (btf, DataTypes::new(btf)));
        let structs = btf.into_iter().flat_map(|btf| btf.named(btf::STRUCT));
        let annotations =
            HashMap::<_, _>::from_iter(structs.filter(|(name, _)| name.starts_with(ANNOTATION_PREFIX)));
        let mut values_at = BTreeMap::new();
        for (&place, &(symbol, section)) in &symbols {
            let name = elf.symbol_name(symbol)?;
            let def = if is_legacy(section) {
                let mut def = legacy_def(&name, section, place.offset, symbol.size())?;
                if let Some(((btf, types), &id)) =
                    types.as_ref().zip(annotations.get(&*format!("{ANNOTATION_PREFIX}{name}")))
                {
                    let type_of = |index| Some(types.get(btf.member(id, index).ok()??.id)?.into());
                    (def.declaration.key, def.declaration.value) = (type_of(0), type_of(1));
                }
                def
            } else if let Some(((btf, types), &id)) = types.as_ref().zip(variables.get(&name)) {
                let (def, values) = btf_def(&name, btf, types, id, true)?;
                values_at.extend(values.map(|offset| (place, place.offset.saturating_add(offset))));
                def
            } else {
                return Err(ObjectError::Unlinkable(format!("map `{name}` has no BTF; compile with `-g`")));
            };
            let id = table.add(def)?;
            table.declared_at.insert(place, id);
        }
        table.read_values(elf, &values_at)?;

        let mut symbols_in = BTreeMap::<_, Vec<_>>::new();
        elf.defined_symbols()
            .for_each(|(symbol, _)| symbols_in.entry(symbol.place().section).or_default().push(symbol));
        for (index, section) in elf.sections.iter().enumerate() {
            if let Some(mut def) = global_data(section)? {
                declare_variables(
                    &mut def,
                    elf,
                    symbols_in.get(&index).map_or(&[], |it| it),
                    types.as_ref(),
                )?;
                let id = table.add(def)?;
                table.data_in_section.insert(index, id);
            }
        }
        Ok(table)
    }

    /// Each pointer in `.values` is a relocation. `values_at` has, for each map's place, where they start.
    fn read_values(&mut self, elf: &Elf<'_>, values_at: &BTreeMap<Origin, u64>) -> Result<()> {
        let Some((&Origin { section, .. }, _)) = values_at.first_key_value() else { return Ok(()) };
        let data = elf.sections[section].data;
        let named = BTreeMap::from_iter(elf.defined_symbols().map(|(symbol, _)| (symbol.place(), symbol)));
        let pointers =
            elf.relocations.range(Origin { section, offset: 0 }..Origin { section: section + 1, offset: 0 });
        for (count, (&place, &symbol)) in (1..).zip(pointers) {
            check_limit(count, MAX_VALUES, "entries in `.values`")?;
            let Some((home, map)) = self.declared_at.range(..=place).next_back() else { continue };
            let Some(offset) = values_at.get(home).and_then(|&start| place.offset.checked_sub(start)) else {
                continue;
            };
            // A pointer to something static is an offset from the symbol of its section.
            let addend = data.get(place.offset as usize..).and_then(|rest| word(rest, 0)).unwrap_or(0);
            let target =
                Origin { offset: symbol.place().offset.wrapping_add(addend.into()), ..symbol.place() };
            let target = if symbol.is_section() { named.get(&target).copied() } else { Some(symbol) };
            let def = &mut self.defs[map.index()];
            let is_right = |target: &Symbol<'_>| match def.kind.holds() {
                Holds::Maps => self.declared_at.contains_key(&target.place()),
                _ => !target.is_undefined() && target.is_function(),
            };
            let key = u32::try_from(offset / 8)
                .ok()
                .filter(|&key| key < def.max_entries || def.kind == MapKind::HASH_OF_MAPS);
            let Some((key, target)) = key.zip(target.filter(is_right)) else {
                let message =
                    format!("entry {} of the `.values` of map `{}` cannot be in it", offset / 8, def.name);
                return Err(ObjectError::Unlinkable(message));
            };
            def.values.insert(key, elf.symbol_name(target)?.into_owned());
        }
        Ok(())
    }

    fn add(&mut self, mut def: MapDef) -> Result<MapId> {
        // All that follows knows maps by their names, and two sections may have the same one.
        if self.defs.iter().any(|earlier| earlier.name == def.name) {
            def.name = format!("{}.{}", def.name, self.defs.len());
        }
        self.defs.push(def);
        check_limit(self.defs.len(), Object::MAX_MAPS, "maps")?;
        Ok(MapId(self.defs.len() as u32 - 1))
    }
}

/// A `struct bpf_map_def`: type, key size, value size, entries and, in all but the oldest, flags.
fn legacy_def(name: &str, section: &Section<'_>, offset: u64, size: u64) -> Result<MapDef> {
    let rest = section.data.get(offset as usize..).unwrap_or_default();
    let fields = rest.get(..size as usize).filter(|fields| !fields.is_empty()).unwrap_or(rest);
    let field = |index| word(fields, index).ok_or_else(|| damaged(format!("map `{name}` is cut short")));
    let mut def = MapDef::new(name, MapKind(field(0)?), field(1)?, field(2)?, field(3)?);
    def.flags = field(4).unwrap_or(0);
    def.pinned = LEGACY_WORDS_WITH_PINNING.contains(&(size as usize / 4)) && field(LEGACY_PINNING)? != 0;
    Ok(def)
}

/// Also returns the offset of `.values` within the definition.
fn btf_def(
    name: &str,
    btf: &Btf<'_>,
    types: &DataTypes<'_>,
    id: TypeId,
    may_nest: bool,
) -> Result<(MapDef, Option<u64>)> {
    let mut def = MapDef::new(name, MapKind(0), 0, 0, 0);
    let (mut key_type, mut value_type, mut element_type, mut values_at, mut pinning) =
        (None, None, None, None, 0);
    for member in btf.members(id)?.take(MAX_ATTRIBUTES) {
        let Member { name: member, id, bit_offset, .. } = member?;
        let (field, value) = match &*member {
            "type" => (&mut def.kind.0, btf.encoded_number(id)?),
            "max_entries" => (&mut def.max_entries, btf.encoded_number(id)?),
            "map_flags" => (&mut def.flags, btf.encoded_number(id)?),
            "pinning" => (&mut pinning, btf.encoded_number(id)?),
            "key_size" => (&mut def.key_size, btf.encoded_number(id)?),
            "value_size" => (&mut def.value_size, btf.encoded_number(id)?),
            "key" => (&mut def.key_size, btf.encoded_size(*key_type.insert(id))?),
            "value" => (&mut def.value_size, btf.encoded_size(*value_type.insert(id))?),
            "values" => {
                (element_type, values_at) = (btf.encoded_element(id)?, Some(u64::from(bit_offset / 8)));
                // The values of a map of maps or of programs are descriptors.
                (&mut def.value_size, Some(4))
            }
            _ => continue,
        };
        // A size may be given both as a number and by a type, if they agree.
        let value = value.filter(|&value| *field == 0 || *field == value);
        let invalid =
            || format!("the `{member}` of map `{name}` is invalid, or contradicts another attribute");
        *field = value.ok_or_else(|| ObjectError::Unlinkable(invalid()))?;
    }
    def.pinned = pinning != 0;
    let declared = |pointer: Option<TypeId>| Some(types.get(btf.pointee(pointer?).ok()??)?.into());
    (def.declaration.key, def.declaration.value) = (declared(key_type), declared(value_type));
    if let Some(id) = value_type {
        def.spin_lock = btf.encoded_offset_of(id, "bpf_spin_lock")?;
        def.timer = btf.encoded_offset_of(id, "bpf_timer")?;
    }
    if let Some(id) = element_type.filter(|_| may_nest && def.kind != MapKind::PROG_ARRAY) {
        def.inner = Some(btf_def(&format!("{name}.inner"), btf, types, id, false)?.0.into());
    }
    Ok((def, values_at))
}

/// Gives a section of global data the type of a struct whose members are its `symbols`.
fn declare_variables<'a>(
    def: &mut MapDef,
    elf: &Elf<'a>,
    symbols: &[Symbol<'a>],
    types: Option<&(&Btf<'_>, DataTypes<'_>)>,
) -> Result<()> {
    let variables = types.map(|(btf, _)| btf.variables_in(&def.name)).transpose()?.unwrap_or_default();
    let (mut fields, mut is_fixed) = (Vec::new(), def.is_read_only());
    for &symbol in symbols {
        let name = elf.symbol_name(symbol)?;
        let is_setting = match types.zip(variables.get(&name)) {
            _ if !symbol.is_local() => true,
            Some(((btf, _), &id)) => btf.is_volatile(id),
            // The compiler's own names, and those of a function's statics, have a dot.
            None => !name.is_empty() && !name.contains('.'),
        };
        is_fixed &= !is_setting;
        let data_type = types.zip(variables.get(&name)).and_then(|((_, types), &id)| types.get(id));
        let bit_offset = u32::try_from(symbol.place().offset).ok().and_then(|offset| offset.checked_mul(8));
        if let Some((data_type, bit_offset)) =
            data_type.zip(bit_offset).filter(|_| fields.len() < MAX_VARIABLES)
        {
            if data_type.name == "bpf_spin_lock" {
                def.spin_lock = Some(bit_offset / 8);
            }
            fields.push(Field::new(&name, bit_offset, data_type));
        }
    }
    fields.sort_by_key(|field| field.bit_offset);
    def.declaration.is_fixed = is_fixed;
    def.declaration.value =
        (!fields.is_empty()).then(|| DataType::new("", def.value_size, Shape::Struct(fields)).into());
    Ok(())
}

fn global_data(section: &Section<'_>) -> Result<Option<MapDef>> {
    let family = section.name.strip_prefix('.').and_then(|name| name.split('.').next());
    if !matches!(family, Some("data" | "rodata" | "bss")) || section.size == 0 {
        return Ok(None);
    }
    let size =
        u32::try_from(section.size).map_err(|_| damaged(format!("`{}` is over 4 GiB", section.name)))?;
    Ok(Some(MapDef::global_data(&section.name, section.data, size, family == Some("rodata"))))
}
