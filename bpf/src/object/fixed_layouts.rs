//! The CO-RE relocations that no kernel changes.
//!
//! `vmlinux.h` makes a relocation of every access to a field, even of a packet header. A loader looks the field up by
//! its name in the running kernel. Where every kernel has it just where the object does, the instruction stays as it is.

use super::Result;
use super::btf::{Btf, TypeId};

const TABLE: &str = include_str!("fixed_layouts.txt");

/// No field of the table is reached by a longer list of indices.
const MAX_ACCESS_BYTES: usize = 24;

#[derive(Debug, PartialEq, Eq)]
struct Field {
    /// In bits, from the start of the named type that it belongs to.
    offset: u32,
    /// Its bits, or those of an element if it is an array.
    width: u32,
}

/// The fields that the table has for the type `owner`.
fn fixed_fields(owner: &str) -> Vec<(&'static str, Field)> {
    let number = |text: &str| text.parse::<u32>().expect("the table has a number here");
    let (mut fields, mut offset) = (Vec::new(), 0);
    let rows = TABLE.lines().filter_map(|line| line.strip_prefix(owner)?.strip_prefix(' '));
    for word in rows.flat_map(str::split_whitespace) {
        let Some((name, shape)) = word.split_once(':') else {
            offset = number(word.trim_start_matches('@'));
            continue;
        };
        let (width, length) = shape.split_once('*').unwrap_or((shape, "1"));
        fields.push((name, Field { offset, width: number(width) }));
        offset += number(width) * number(length);
    }
    fields
}

/// Whether every kernel agrees with the object on the offset of the field of `root` that `access` leads to. That is
/// a list such as `0:9:1`: an index from the pointer, and then that of each member or element.
pub(super) fn is_fixed(btf: &Btf<'_>, root: TypeId, access: &str) -> Result<bool> {
    let Some(indices) = access.strip_prefix("0:").filter(|indices| indices.len() <= MAX_ACCESS_BYTES) else {
        return Ok(false);
    };
    let (mut id, mut fields, mut path, mut offset) = (root, Vec::new(), String::new(), 0u32);
    for index in indices.split(':') {
        let Ok(index) = index.parse() else { return Ok(false) };
        if let Some(element) = btf.element(id)? {
            id = element;
            continue;
        }
        let owner = btf.tag_of(id)?;
        if !owner.is_empty() {
            (fields, path, offset) = (fixed_fields(&owner), String::new(), 0);
        }
        let Some(member) = btf.member(id, index)? else { return Ok(false) };
        (id, offset) = (member.id, offset.saturating_add(member.bit_offset));
        if !member.name.is_empty() {
            path = if path.is_empty() { member.name.into_owned() } else { format!("{path}.{}", member.name) };
            let bytes = btf.size_of(btf.element(id)?.unwrap_or(id))?.unwrap_or(0);
            let field = Field { offset, width: member.bit_field.unwrap_or(bytes.saturating_mul(8)) };
            if !fields.iter().any(|(name, fixed)| *name == path && *fixed == field) {
                return Ok(false);
            }
        }
    }
    Ok(!path.is_empty())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

    /// Collects the name of each member of `id`, and of its nameless inner types, that counts as fixed.
    fn collect(
        btf: &Btf<'_>,
        root: TypeId,
        (id, access, path): (TypeId, &str, &str),
        names: &mut BTreeSet<String>,
    ) {
        for (index, member) in (0..).map_while(|index| Some((index, btf.member(id, index).unwrap()?))) {
            let (access, name) = (format!("{access}:{index}"), format!("{path}.{}", member.name));
            let name = name.trim_matches('.');
            names.extend(is_fixed(btf, root, &access).unwrap().then(|| name.to_owned()));
            if btf.tag_of(member.id).unwrap().is_empty() {
                collect(btf, root, (member.id, &access, name), names);
            }
        }
    }

    #[test]
    fn the_running_kernel_has_every_field_where_the_table_says() {
        if xdpfit_testkit::skip::without_file(KERNEL_TYPES) {
            return;
        }
        let bytes = std::fs::read(KERNEL_TYPES).unwrap();
        let btf = Btf::parse(&bytes).unwrap();
        let owners: BTreeSet<_> = TABLE.lines().filter_map(|line| Some(line.split_once(' ')?.0)).collect();
        let mut checked = 0;
        for (id, owner) in (1..).map(TypeId).map_while(|id| Some((id, btf.name_of(id).ok()?))) {
            if owners.contains(&*owner) && btf.member(id, 0).unwrap().is_some() {
                let mut names = BTreeSet::new();
                collect(&btf, id, (id, "0", ""), &mut names);
                assert_eq!(
                    names,
                    fixed_fields(&owner).iter().map(|(name, _)| name.to_string()).collect(),
                    "{owner}"
                );
                checked += 1;
            }
        }
        assert!(checked > 10, "the kernel has only {checked} of the types");
    }
}
