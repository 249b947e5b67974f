//! The check that a written object links as it was meant to. Maps and functions may have new numbers.

use std::collections::BTreeMap;

use super::unwritable;
use crate::object::{Object, Result};
use crate::{Insn, MapDef, MapId, Program, Slot};

pub(super) fn check(written: &[u8], programs: &[Program], maps: &[&MapDef]) -> Result<()> {
    let object = Object::parse(written).map_err(|error| unwritable(format!("read back, {error}")))?;
    if let Some(def) = maps.iter().find(|def| !object.maps.iter().any(|read| is_same_map(read, def))) {
        return Err(unwritable(format!("the map `{}` cannot be declared as it should be", def.name)));
    }
    for program in programs {
        let read =
            object.programs.iter().find(|read| (&read.name, read.kind) == (&program.name, program.kind));
        if read.and_then(|read| is_same_code(read, program)) != Some(true) {
            return Err(unwritable(format!("`{}` does not link as it was written", program.name)));
        }
    }
    Ok(())
}

fn is_same_map(read: &MapDef, wanted: &MapDef) -> bool {
    let plain = |def: &MapDef| {
        let mut def = def.clone();
        let length = |data: &[u8]| data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        def.data = def.data.map(|data| data[..length(&data)].into());
        def
    };
    read.name == wanted.name && plain(read) == plain(wanted)
}

/// Follows the calls of both programs from their entries, and compares the functions that they pair up.
fn is_same_code(read: &Program, wanted: &Program) -> Option<bool> {
    let (mut pending, mut paired) = (vec![(Slot(0), Slot(0))], BTreeMap::new());
    while let Some((read_start, wanted_start)) = pending.pop() {
        match paired.insert(wanted_start, read_start) {
            Some(earlier) if earlier == read_start => continue,
            Some(_) => return Some(false),
            None => {}
        }
        let mut read_insns = read.code.range(read.function_at(read_start).slots.clone());
        for (_, mut insn) in wanted.code.range(wanted.function_at(wanted_start).slots.clone()) {
            let (_, found) = read_insns.next()?;
            match &mut insn {
                Insn::Call { target } | Insn::LoadFunction { target, .. } => {
                    pending.push((found.target()?, *target));
                    *target = found.target()?;
                }
                Insn::Jump { target, .. } | Insn::Branch { target, .. } => {
                    target.0 = target.0.wrapping_sub(wanted_start.0).wrapping_add(read_start.0);
                }
                Insn::LoadMap { map, .. } | Insn::LoadMapValue { map, .. } => {
                    let name = &wanted.maps.get(map.index())?.name;
                    *map = MapId(read.maps.iter().position(|def| def.name == *name)? as u32);
                }
                _ => {}
            }
            if insn != found {
                return Some(false);
            }
        }
        if read_insns.next().is_some() {
            return Some(false);
        }
    }
    Some(true)
}
