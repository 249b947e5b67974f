//! The variables of global data, for those who set them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use super::ObjectEditor;
use crate::object::Result;
use crate::object::btf::{Btf, Member, TypeId};
use crate::{MapId, Origin};

/// Types that contain one another could describe any number of members.
const MAX_MEMBERS: usize = 4096;
const MAX_NESTING: u32 = 4;

/// A variable in a section of global data, or a member of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// Its symbol, followed by `.member` for a member.
    pub name: String,
    /// Its section.
    pub map: MapId,
    /// Its bytes within the section.
    pub bytes: Range<usize>,
}

impl ObjectEditor<'_> {
    /// The variables of global data, each followed by its members if it is a struct.
    pub fn variables(&self) -> Result<Vec<Variable>> {
        let (mut variables, mut types) = (Vec::new(), HashMap::new());
        for (symbol, home) in self.elf.defined_symbols() {
            let Origin { section, offset } = symbol.place();
            let Some(&map) = self.maps.data_in_section.get(&section) else { continue };
            let bytes = offset as usize..offset.saturating_add(symbol.size()) as usize;
            let variable = Variable { name: self.elf.symbol_name(symbol)?.into_owned(), map, bytes };
            variables.push(variable.clone());
            let Some(btf) = &self.btf else { continue };
            let in_section = match types.entry(section) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(btf.variables_in(&home.name)?),
            };
            if let Some(&id) = in_section.get(&*variable.name) {
                add_members(btf, &variable, id, MAX_NESTING, &mut variables)?;
            }
        }
        Ok(variables)
    }
}

fn add_members(
    btf: &Btf<'_>,
    whole: &Variable,
    id: TypeId,
    depth: u32,
    found: &mut Vec<Variable>,
) -> Result<()> {
    for member in btf.members(id)? {
        let Member { name, id, bit_offset, bit_field } = member?;
        let offset = bit_offset / 8;
        if depth == 0 || found.len() >= MAX_MEMBERS {
            break;
        }
        let Some(size) = btf.size_of(id)?.filter(|_| bit_field.is_none() && !name.is_empty()) else {
            continue;
        };
        let start = whole.bytes.start.saturating_add(offset as usize);
        let bytes = start..start.saturating_add(size as usize);
        let part = Variable { name: format!("{}.{name}", whole.name), map: whole.map, bytes };
        found.push(part.clone());
        add_members(btf, &part, id, depth - 1, found)?;
    }
    Ok(())
}
