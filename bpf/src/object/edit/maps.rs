//! Laying out an object's maps anew.
//!
//! Loaders allow no gap between definitions, so each section of them is written from its start. A map stays
//! in the style that it was declared in, and a new one takes the object's.

use std::collections::{BTreeMap, HashMap};

use object::build::elf::{SectionData, SectionId, SymbolId};
use object::elf;

use super::file::{File, relocation};
use super::{ObjectEditor, unwritable};
use crate::object::Result;
use crate::object::btf::{Builder, Member, TypeId};
use crate::{Holds, MapDef, Origin, ProgramKind};

const DATA: u32 = elf::SHF_ALLOC | elf::SHF_WRITE;
/// The relocation of a pointer in data.
const R_BPF_64_ABS64: u32 = 2;
/// A `struct bpf_map_def` up to its flags.
const LEGACY_BYTES: usize = 20;
const POINTER_BYTES: usize = 8;

/// The symbol of each map, by its name. That of global data is its section's.
pub(super) type Symbols = HashMap<String, SymbolId>;

/// A map as the input has it.
struct Old<'a> {
    def: &'a MapDef,
    section: SectionId,
    /// Its definition.
    bytes: &'a [u8],
    /// The type of that.
    id: Option<TypeId>,
}

/// A map's definition, ready to be written.
struct Definition<'a> {
    def: &'a MapDef,
    bytes: Vec<u8>,
    id: Option<TypeId>,
    /// Where its `.values` start.
    values_at: usize,
}

pub(super) fn write(
    editor: &ObjectEditor<'_>,
    maps: &[&MapDef],
    file: &mut File<'_>,
    types: &mut Builder,
) -> Result<Symbols> {
    let (data, declared): (Vec<&MapDef>, Vec<_>) = maps.iter().partition(|def| def.is_global_data());
    let mut symbols = write_global_data(editor, &data, file, types)?;

    let old = declared_maps(editor, file)?;
    let legacy = old.iter().find(|old| file.name_of(old.section) != ".maps");
    let mut sections: Vec<(SectionId, Vec<Definition<'_>>)> = Vec::new();
    for def in declared {
        let before = old.iter().find(|old| old.def.name == def.name);
        let section = match (before, legacy) {
            (Some(before), _) => before.section,
            (None, Some(_)) if file.section_named(".maps").is_none() => file.section_for("maps", DATA),
            (None, _) => file.section_for(".maps", DATA),
        };
        let definition = if file.name_of(section) == ".maps" {
            btf_definition(editor, def, before, types)?
        } else {
            let model = old.iter().find(|old| old.section == section).or(legacy);
            legacy_definition(def, before, model.map_or(0, |model| model.bytes.len()))
        };
        match sections.iter_mut().find(|(known, _)| *known == section) {
            Some((_, definitions)) => definitions.push(definition),
            None => sections.push((section, vec![definition])),
        }
    }

    for Old { section, .. } in &old {
        types.erase_in(&file.name_of(*section), |_| true);
        let members = file.builder.symbols.iter_mut().filter(|symbol| symbol.section == Some(*section));
        members.for_each(|symbol| symbol.delete = true);
        if sections.iter().all(|(kept, _)| kept != section) {
            file.remove(*section);
        }
    }
    for (section, definitions) in &sections {
        for Definition { def, .. } in definitions {
            symbols.insert(
                def.name.clone(),
                file.add_symbol(&def.name, *section, elf::STB_GLOBAL, elf::STT_OBJECT),
            );
        }
    }
    for (section, definitions) in sections {
        lay_out(section, definitions, &symbols, file, types)?;
    }
    Ok(symbols)
}

fn declared_maps<'a>(editor: &'a ObjectEditor<'_>, file: &File<'_>) -> Result<Vec<Old<'a>>> {
    let mut variables = BTreeMap::new();
    let mut maps = Vec::new();
    for (&Origin { section, offset }, map) in &editor.maps.declared_at {
        let (def, home) = (&editor.maps.defs[map.index()], &editor.elf.sections[section]);
        let later = Origin { section, offset: offset.saturating_add(1) }..;
        let next = editor.maps.declared_at.range(later).next().filter(|(next, _)| next.section == section);
        let end = next.map_or(home.data.len(), |(next, _)| next.offset as usize);
        if let Some(btf) = editor.btf.as_ref().filter(|_| !variables.contains_key(&section)) {
            variables.insert(section, btf.variables_in(&home.name)?);
        }
        let id = variables.get(&section).and_then(|variables| variables.get(&*def.name)).copied();
        let bytes = home.data.get(offset as usize..end).unwrap_or_default();
        maps.push(Old { def, section: file.section(section)?, bytes, id });
    }
    Ok(maps)
}

/// Loaders find the maps of a legacy section by dividing its size by their number, so all have one `size`.
fn legacy_definition<'a>(def: &'a MapDef, before: Option<&Old<'_>>, size: usize) -> Definition<'a> {
    let mut bytes = before.map_or_else(Vec::new, |old| old.bytes.to_vec());
    bytes.resize(if size == 0 { LEGACY_BYTES } else { size }, 0);
    let fields = [def.kind.0, def.key_size, def.value_size, def.max_entries, def.flags];
    bytes
        .iter_mut()
        .zip(fields.into_iter().flat_map(u32::to_le_bytes))
        .for_each(|(place, byte)| *place = byte);
    if before.is_some_and(|old| old.def.pinned) && !def.pinned {
        bytes.iter_mut().skip(LEGACY_BYTES).for_each(|byte| *byte = 0);
    }
    Definition { def, bytes, id: before.and_then(|old| old.id), values_at: 0 }
}

fn btf_definition<'a>(
    editor: &ObjectEditor<'_>,
    def: &'a MapDef,
    before: Option<&Old<'_>>,
    types: &mut Builder,
) -> Result<Definition<'a>> {
    let old = editor.btf.as_ref().zip(before.and_then(|old| Some((old.def, old.id?))));
    let old_members = old.map(|(btf, (_, id))| btf.members(id)?.take(64).collect()).transpose()?;
    let old_members: Vec<Member<'_>> = old_members.unwrap_or_default();
    let member = |name: &str| old_members.iter().find(|member| member.name == name);

    let is_typed = |def: &MapDef| (def.key_type().is_some(), def.value_type().is_some());
    let (id, size, values_at) = match old {
        Some((btf, (old, id))) if old == def && is_typed(old) == is_typed(def) => {
            let values_at = member("values").map_or(0, |values| values.bit_offset / 8);
            (id, btf.size_of(id)?.unwrap_or(0).min(1 << 16), values_at)
        }
        _ => {
            // The kernel wants an integer as an array's key, and no types at all for most other kinds.
            let old = old
                .map(|(_, (old, _))| old)
                .filter(|old| def.kind.holds() == Holds::Data && old.kind.holds() == Holds::Data);
            let keeps_key = old.is_some_and(|old| {
                old.key_size == def.key_size
                    && def.key_type().is_some()
                    && old.kind.is_array() >= def.kind.is_array()
            });
            let specials = |def: &MapDef| (def.value_size, def.spin_lock, def.timer);
            let keeps_value =
                old.is_some_and(|old| specials(old) == specials(def) && def.value_type().is_some());
            let kept = |name, keeps| member(name).filter(|_| keeps).map(|member| member.id);
            let (id, size) = define(def, kept("key", keeps_key), kept("value", keeps_value), types);
            (id, size, size)
        }
    };
    let values = def.values.last_key_value().map_or(0, |(&last, _)| (last as usize + 1) * POINTER_BYTES);
    crate::object::check_limit(values, 1 << 20, "bytes of `.values` in a map")?;
    let bytes = vec![0; (size as usize).max(values_at as usize + values)];
    Ok(Definition { def, bytes, id: Some(id), values_at: values_at as usize })
}

/// The struct that libbpf's `__uint`, `__type` and `__array` would make, and its size. `key` and `value` are
/// pointers to the types to use.
fn define(def: &MapDef, key: Option<TypeId>, value: Option<TypeId>, types: &mut Builder) -> (TypeId, u32) {
    let is_typed = (key.or(value).is_some() || def.spin_lock.or(def.timer).is_some()) && def.key_size != 0;
    let element = match (&def.inner, def.kind.holds()) {
        (Some(inner), _) => Some(define(inner, None, None, types).0),
        (None, Holds::Programs) if !def.values.is_empty() => Some(types.entry_prototype(ProgramKind::Xdp)),
        _ => None,
    };
    let numbers = [
        ("type", def.kind.0),
        ("max_entries", def.max_entries),
        ("map_flags", def.flags),
        ("pinning", def.pinned.into()),
        ("key_size", if is_typed { 0 } else { def.key_size }),
        ("value_size", if is_typed || element.is_some() { 0 } else { def.value_size }),
    ];
    let mut members = Vec::new();
    for (name, number) in numbers.into_iter().filter(|&(_, number)| number != 0) {
        let integer = types.integer(4);
        let array = types.array(integer, number);
        members.push((name, types.pointer(array)));
    }
    if is_typed {
        let (plain_key, plain_value) = (types.bytes(def.key_size), types.value(def));
        members.push(("key", key.unwrap_or_else(|| types.pointer(plain_key))));
        members.push(("value", value.unwrap_or_else(|| types.pointer(plain_value))));
    }
    let size = (members.len() * POINTER_BYTES) as u32;
    if let Some(element) = element {
        let pointer = types.pointer(element);
        members.push(("values", types.array(pointer, 0)));
    }
    let offsets = (0..).step_by(POINTER_BYTES);
    let members =
        Vec::from_iter(members.into_iter().zip(offsets).map(|((name, id), offset)| (name, id, offset)));
    (types.structure("", size, &members), size)
}

fn lay_out(
    section: SectionId,
    definitions: Vec<Definition<'_>>,
    symbols: &Symbols,
    file: &mut File<'_>,
    types: &mut Builder,
) -> Result<()> {
    let (mut contents, mut relocations, mut variables) = (Vec::new(), Vec::new(), Vec::new());
    for Definition { def, bytes, id, values_at } in definitions {
        let start = contents.len();
        contents.extend(&bytes);
        let symbol = file.builder.symbols.get_mut(symbols[&def.name]);
        (symbol.st_value, symbol.st_size) = (start as u64, bytes.len() as u64);
        variables.extend(id.map(|id| (&*def.name, id, start..contents.len())));
        for (&key, name) in &def.values {
            let target = if def.kind.holds() == Holds::Maps {
                symbols.get(name).copied()
            } else {
                file.symbol_named(name)
            };
            let target = target
                .ok_or_else(|| unwritable(format!("the map `{}` holds `{name}`, which is gone", def.name)))?;
            relocations.push(relocation(
                start + values_at + key as usize * POINTER_BYTES,
                target,
                R_BPF_64_ABS64,
            ));
        }
    }
    types.data_section(&file.name_of(section), contents.len(), &variables);
    file.fill(section, contents, relocations);
    Ok(())
}

fn write_global_data(
    editor: &ObjectEditor<'_>,
    maps: &[&MapDef],
    file: &mut File<'_>,
    types: &mut Builder,
) -> Result<Symbols> {
    let mut kept = HashMap::new();
    for (&index, map) in &editor.maps.data_in_section {
        let (old, section) = (&editor.maps.defs[map.index()], file.section(index)?);
        // Its variables would no longer fit a section of another size.
        if maps.iter().any(|new| (&new.name, new.value_size) == (&old.name, old.value_size)) {
            kept.insert(&old.name, (section, old));
        } else {
            types.erase_in(&old.name, |_| true);
            file.remove(section);
        }
    }
    let mut symbols = Symbols::new();
    for &def in maps {
        let before = kept.get(&def.name);
        let flags = if def.is_read_only() { elf::SHF_ALLOC } else { DATA };
        let id = before.map_or_else(|| file.section_for(&def.name, flags), |&(section, _)| section);
        if before.is_none_or(|(_, old)| old.data != def.data) {
            let section = file.builder.sections.get_mut(id);
            if def.name.starts_with(".bss") {
                (section.sh_type, section.data) =
                    (elf::SHT_NOBITS, SectionData::UninitializedData(def.value_size.into()));
            } else {
                let mut bytes = def.data.as_deref().unwrap_or_default().to_vec();
                bytes.resize(def.value_size as usize, 0);
                section.data = SectionData::Data(bytes.into());
            }
        }
        symbols.insert(def.name.clone(), file.section_symbol(id));
    }
    Ok(symbols)
}
