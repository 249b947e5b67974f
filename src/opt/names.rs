//! Options that name maps and programs of the object.

use std::collections::BTreeMap;
use std::str::FromStr;

use xdpfit_bpf::{MapDef, MapId, MapKind, Program};

use super::settings::parse_number;

/// A new size for a map, written `MAP=ENTRIES`.
#[derive(Clone, Debug)]
pub struct MaxEntries {
    map: String,
    entries: u32,
}

impl FromStr for MaxEntries {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (map, entries) = text.split_once('=').ok_or("expected MAP=ENTRIES")?;
        let entries = number(entries)
            .filter(|&entries| entries > 0)
            .ok_or("the size must be a number from 1 to 4294967295")?;
        Ok(Self { map: map.trim().to_owned(), entries })
    }
}

/// An entry of a program array, written `MAP[INDEX]=PROGRAM`, or an empty array, written `MAP=`.
#[derive(Clone, Debug)]
pub struct TailCall {
    map: String,
    entry: Option<(u32, String)>,
}

impl FromStr for TailCall {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected MAP[INDEX]=PROGRAM, or MAP= for an array that stays empty";
        let (place, program) =
            text.split_once('=').map(|(place, program)| (place.trim(), program.trim())).ok_or(expected)?;
        if program.is_empty() && !place.contains('[') {
            return Ok(Self { map: place.to_owned(), entry: None });
        }
        let (map, index) = place.strip_suffix(']').and_then(|place| place.split_once('[')).ok_or(expected)?;
        Ok(Self {
            map: map.trim().to_owned(),
            entry: Some((number(index).ok_or(expected)?, program.to_owned())),
        })
    }
}

fn number(text: &str) -> Option<u32> {
    parse_number(&text.trim().to_ascii_lowercase())?.try_into().ok()
}

pub(super) fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names.into_iter().map(|name| format!("`{name}`"))).join(", ")
}

/// The map of this name among those that `suit`, which are called `what`.
fn find(name: &str, maps: &[MapDef], what: &str, suits: impl Fn(&MapDef) -> bool) -> Result<MapId, String> {
    let suitable = Vec::from_iter((0..).map(MapId).zip(maps).filter(|(_, def)| suits(def)));
    suitable.iter().find(|(_, def)| def.name == name).map(|&(id, _)| id).ok_or_else(|| match suitable[..] {
        [] => format!("there is no {what} `{name}`, nor any other"),
        _ => format!(
            "there is no {what} `{name}`, only {}",
            quoted(suitable.iter().map(|(_, def)| &*def.name))
        ),
    })
}

/// The sizes that the user gives and, for a map that leaves its size to the loader, one that suits a map with an
/// entry for each CPU, queue or interface.
pub(super) fn max_entries(sizes: &[MaxEntries], maps: &[MapDef]) -> Result<BTreeMap<MapId, u32>, String> {
    const UNSIZED: u32 = 1024;
    let unsized_maps =
        (0..).map(MapId).zip(maps).filter(|(_, def)| def.max_entries == 0 && def.kind.has_entries());
    let given = sizes
        .iter()
        .map(|size| Ok((find(&size.map, maps, "map", |def| !def.is_global_data())?, size.entries)));
    unsized_maps.map(|(id, _)| Ok((id, UNSIZED))).chain(given).collect()
}

/// What each program array holds: what the object says, and then what the user does. An array of which neither
/// speaks is unknown.
pub(super) fn tail_calls(
    named: &[TailCall],
    programs: &[Program],
) -> Result<BTreeMap<MapId, BTreeMap<u32, Program>>, String> {
    let (maps, is_array) = (&programs[0].maps, |def: &MapDef| def.kind == MapKind::PROG_ARRAY);
    let program = |name: &str| programs.iter().find(|program| program.name == name).cloned();
    let mut arrays = BTreeMap::new();
    for (id, def) in (0..).map(MapId).zip(maps).filter(|(_, def)| is_array(def) && !def.values.is_empty()) {
        let entries = def.values.iter().map(|(&index, name)| Some((index, program(name)?)));
        arrays.extend(entries.collect::<Option<BTreeMap<_, _>>>().map(|entries| (id, entries)));
    }
    for TailCall { map, entry } in named {
        let id = find(map, maps, "program array", is_array)?;
        let entries = arrays.entry(id).or_default();
        let Some((index, name)) = entry else { continue };
        if *index >= maps[id.index()].max_entries {
            return Err(format!(
                "`{map}` has {} entries, so {index} is no index of it",
                maps[id.index()].max_entries
            ));
        }
        let known = || {
            format!(
                "there is no program `{name}`, only {}",
                quoted(programs.iter().map(|program| &*program.name))
            )
        };
        entries.insert(*index, program(name).ok_or_else(known)?);
    }
    Ok(arrays)
}
