//! The maps of an object: BTF definitions in `.maps`, legacy ones in `maps`, and global data.

use std::collections::BTreeMap;

use super::btf::{Btf, Member, TypeId};
use super::elf::{Elf, Section, word};
use super::{ObjectError, Result, check_limit, damaged};
use crate::{MapDef, MapId, MapKind, Object, Origin};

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
        for (&place, &(symbol, section)) in &symbols {
            let name = elf.symbol_name(symbol)?;
            let def = if is_legacy(section) {
                legacy_def(&name, section, place.offset, symbol.size())?
            } else if let Some((btf, &id)) = btf.zip(variables.get(&name)) {
                btf_def(&name, btf, id, true)?
            } else {
                return Err(ObjectError::Unlinkable(format!("map `{name}` has no BTF; compile with `-g`")));
            };
            let id = table.add(def)?;
            table.declared_at.insert(place, id);
        }
        for (index, section) in elf.sections.iter().enumerate() {
            if let Some(def) = global_data(section)? {
                let id = table.add(def)?;
                table.data_in_section.insert(index, id);
            }
        }
        Ok(table)
    }

    fn add(&mut self, def: MapDef) -> Result<MapId> {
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
    Ok(def)
}

fn btf_def(name: &str, btf: &Btf<'_>, id: TypeId, may_nest: bool) -> Result<MapDef> {
    let mut def = MapDef::new(name, MapKind(0), 0, 0, 0);
    let (mut value_type, mut element_type) = (None, None);
    for member in btf.members(id)?.take(MAX_ATTRIBUTES) {
        let Member { name: member, id, .. } = member?;
        let (field, value) = match &*member {
            "type" => (&mut def.kind.0, btf.encoded_number(id)?),
            "max_entries" => (&mut def.max_entries, btf.encoded_number(id)?),
            "map_flags" => (&mut def.flags, btf.encoded_number(id)?),
            "key_size" => (&mut def.key_size, btf.encoded_number(id)?),
            "value_size" => (&mut def.value_size, btf.encoded_number(id)?),
            "key" => (&mut def.key_size, btf.encoded_size(id)?),
            "value" => (&mut def.value_size, btf.encoded_size(*value_type.insert(id))?),
            "values" => {
                element_type = btf.encoded_element(id)?;
                // The values of a map of maps or of programs are descriptors.
                (&mut def.value_size, Some(4))
            }
            _ => continue,
        };
        *field = value
            .ok_or_else(|| ObjectError::Unlinkable(format!("the `{member}` of map `{name}` is invalid")))?;
    }
    if let Some(id) = value_type {
        def.spin_lock = btf.encoded_spin_lock(id)?;
    }
    if let Some(id) = element_type.filter(|_| may_nest && def.kind != MapKind::PROG_ARRAY) {
        def.inner = Some(btf_def(&format!("{name}.inner"), btf, id, false)?.into());
    }
    Ok(def)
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
