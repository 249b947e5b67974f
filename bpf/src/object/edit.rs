//! Writing an object in which programs and maps have been replaced, added or removed.
//!
//! Each code section is cut into functions, which carry their records of `.BTF.ext` with them and refer to
//! maps by name. Functions are then added and dropped, the maps are laid out anew, and all is linked again.
//! What is written is read back, and compared with what was asked for.

mod file;
mod functions;
mod maps;
mod read_back;
mod variables;

use std::collections::BTreeSet;

pub use self::variables::Variable;

use self::file::{File, readable_copy};
use self::functions::Functions;
use super::btf::{Btf, Builder};
use super::elf::Elf;
use super::maps::MapTable;
use super::{Object, ObjectError, Result};
use crate::{Holds, MapDef, MapId, Program};

/// An object that is about to be written again.
pub struct ObjectEditor<'a> {
    bytes: &'a [u8],
    elf: Elf<'a>,
    btf: Option<Btf<'a>>,
    maps: MapTable,
}

fn unwritable(why: String) -> ObjectError {
    ObjectError::Unwritable(why)
}

impl<'a> ObjectEditor<'a> {
    /// Takes an object that [`Object::parse`] accepts.
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        super::check_limit(bytes.len(), Object::MAX_BYTES, "bytes")?;
        let elf = Elf::parse(bytes)?;
        let btf = elf.section_named(".BTF").map(|section| Btf::parse(section.data)).transpose()?;
        let maps = MapTable::read(&elf, btf.as_ref())?;
        Ok(Self { bytes, elf, btf, maps })
    }

    /// The maps that code other than these programs of the object refers to.
    pub fn maps_used_outside(&self, programs: &[Program]) -> Result<BTreeSet<MapId>> {
        let bytes = readable_copy(self.bytes)?;
        let mut file = File::read(&bytes)?;
        let mut functions = Functions::read(self, &file)?;
        functions.remove(programs.iter().map(|program| &*program.name), &mut file, &mut Builder::new());
        let used = functions.used_maps();
        let ids = (0..).map(MapId).zip(&self.maps.defs);
        Ok(ids.filter(|(_, def)| used.contains(&*def.name)).map(|(id, _)| id).collect())
    }

    /// The object with each of `programs` in place of the one of its name, and with these `maps`, which the
    /// programs refer to.
    pub fn write(&self, programs: &[Program], maps: &[MapDef]) -> Result<Vec<u8>> {
        let with_maps = |program: &Program| Program { maps: maps.to_vec(), ..program.clone() };
        self.build(&Vec::from_iter(programs.iter().map(with_maps)), maps.iter(), &[], &[])
    }

    /// The object with `programs`, without the programs named in `removed`, and with `sections`.
    ///
    /// - A program takes the place of the one of its name, or else is added to its section.
    /// - The maps become those of `programs`, with any others that the rest of the object still uses. With no
    ///   programs, all stay. Maps are matched by name, so each program may have a list of its own. One keeps
    ///   its BTF types as long as it keeps its sizes and its [`declaration`](MapDef::declaration).
    /// - Each section is a name and bytes that no loader reads, and [`Object::section`] does. With no bytes, it
    ///   is removed.
    pub fn rewrite(
        &self,
        programs: &[Program],
        removed: &[&str],
        sections: &[(&str, &[u8])],
    ) -> Result<Vec<u8>> {
        let untouched = self.maps.defs.iter().filter(|_| programs.is_empty());
        self.build(
            programs,
            programs.iter().flat_map(|program| &program.maps).chain(untouched),
            removed,
            sections,
        )
    }

    fn build<'m>(
        &'m self,
        programs: &[Program],
        maps: impl Iterator<Item = &'m MapDef>,
        removed: &[&str],
        sections: &[(&str, &[u8])],
    ) -> Result<Vec<u8>> {
        let bytes = readable_copy(self.bytes)?;
        let mut file = File::read(&bytes)?;
        let mut types = self.btf.as_ref().map_or_else(Builder::new, Builder::extending);
        let mut functions = Functions::read(self, &file)?;

        let replaced = programs.iter().map(|program| &*program.name);
        functions.remove(replaced.chain(removed.iter().copied()), &mut file, &mut types);
        let maps = self.complete(maps, &functions.used_maps())?;
        for program in programs {
            functions.add(program, &mut file, &mut types)?;
        }
        let places = maps::write(self, &maps, &mut file, &mut types)?;
        functions.write(&places, &mut file, &mut types)?;

        if !types.is_empty() {
            let section = file.section_for(".BTF", 0);
            file.fill(section, types.to_bytes(), Vec::new());
        }
        for &(name, bytes) in sections {
            match file.section_for(name, 0) {
                section if bytes.is_empty() => file.remove(section),
                section => file.fill(section, bytes.to_vec(), Vec::new()),
            }
        }
        let written = file.finish()?;
        read_back::check(&written, programs, &maps)?;
        Ok(written)
    }

    /// Each of the `wanted` maps once, and then those of the input that are `still_used` or are in another.
    fn complete<'m>(
        &'m self,
        wanted: impl Iterator<Item = &'m MapDef>,
        still_used: &BTreeSet<&str>,
    ) -> Result<Vec<&'m MapDef>> {
        let mut maps = Vec::<&MapDef>::new();
        for def in wanted {
            match maps.iter().find(|known| known.name == def.name) {
                Some(&known) if known == def => {}
                Some(_) => {
                    return Err(unwritable(format!("its programs disagree on the map `{}`", def.name)));
                }
                None => maps.push(def),
            }
        }
        let layout = |def: &MapDef| (def.key_size, def.value_size, def.is_global_data());
        for old in self.maps.defs.iter().filter(|old| still_used.contains(&*old.name)) {
            match maps.iter().find(|new| new.name == old.name) {
                Some(new) if layout(new) == layout(old) => {}
                Some(_) => {
                    let name = &old.name;
                    return Err(unwritable(format!(
                        "the map `{name}` changes, and other code still uses it"
                    )));
                }
                None => maps.push(old),
            }
        }
        // libbpf creates maps in their order, so one that is in another must come before it.
        let mut ordered = Vec::<&MapDef>::new();
        for &def in &maps {
            let names = def.values.values().filter(|_| def.kind.holds() == Holds::Maps);
            let find =
                |name: &String| maps.iter().copied().chain(&self.maps.defs).find(|def| def.name == *name);
            for def in names.filter_map(find).chain([def]) {
                if ordered.iter().all(|earlier| earlier.name != def.name) {
                    ordered.push(def);
                }
            }
        }
        Ok(ordered)
    }
}
