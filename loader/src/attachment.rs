//! The programs on an interface, and how xdpfit knows its own.
//!
//! A program that xdpfit loads gets one extra map, named `xdpfit`, that holds a [`Record`]. The record so lives
//! exactly as long as the program, in no file, and is seen from every mount namespace.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use xdpfit_bpf::{MapDef, MapKind};
use xdpfit_world::Declaration;

use crate::sys::{self, Map, MapExtras, OpenProgram};
use crate::{Error, Interface, LiveMap, Mode, OtherHalf};

const RECORD_MAP: &str = "xdpfit";
const RECORD_VERSION: u32 = 1;

/// How often the programs of an interface may be replaced while they are being opened.
const OPEN_ATTEMPTS: usize = 3;

/// What xdpfit notes about a program that it loads. It is stored as JSON, and later versions only add fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    version: u32,
    /// The program's full name.
    pub program: String,
    /// The object's path, or the name of a built-in program with its build.
    pub source: String,
    /// When its maps were created. A filter that takes over another's counters takes over this too.
    pub since: SystemTime,
    /// What the caller of [`load`](crate::load) wanted kept with it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, String>,
    /// For half of a split program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) other_half: Option<OtherHalf>,
    /// The full name of each map, by the kernel's id for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) map_names: BTreeMap<u32, String>,
    /// The types of each map's keys and values, by its name. A map on a card can have no BTF.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) map_types: BTreeMap<String, Declaration>,
}

impl Record {
    pub(crate) fn new(program: &str, source: &str, since: SystemTime) -> Self {
        let (program, source) = (program.to_owned(), source.to_owned());
        Self {
            version: RECORD_VERSION,
            program,
            source,
            since,
            notes: BTreeMap::new(),
            other_half: None,
            map_names: BTreeMap::new(),
            map_types: BTreeMap::new(),
        }
    }

    pub(crate) fn bind_to(&self, program: BorrowedFd) -> io::Result<()> {
        let json = serde_json::to_vec(self)?;
        let def = MapDef::new(RECORD_MAP, MapKind::ARRAY, 4, json.len() as u32, 1);
        let map = Map::create(&def, MapExtras::default())?;
        map.set(&[0; 4], &json)?;
        map.freeze()?;
        sys::bind_map(program, &map)
    }

    fn of(program: &OpenProgram) -> Option<Self> {
        let (_, map) = program.maps.iter().find(|(def, _)| def.name == RECORD_MAP && def.key_size == 4)?;
        serde_json::from_slice(&map.get(&[0; 4]).ok()??).ok()
    }
}

/// An XDP program on an interface.
#[derive(Debug)]
pub struct Attachment {
    pub(crate) mode: Mode,
    pub(crate) id: u32,
    pub(crate) program: OpenProgram,
    pub(crate) record: Option<Record>,
}

impl Attachment {
    pub(crate) fn open(mode: Mode, id: u32) -> io::Result<Self> {
        let mut program = sys::open_program(id)?;
        let record = Record::of(&program);
        for (def, map) in &mut program.maps {
            if let Some(name) =
                record.as_ref().and_then(|record| record.map_names.get(&sys::map_id(map.as_fd()).ok()?))
            {
                def.name.clone_from(name);
            }
            def.declaration = match record.as_ref().and_then(|record| record.map_types.get(&def.name)) {
                Some(recorded) => recorded.clone(),
                // Types only serve to show entries, so they may be missing.
                None => sys::map_types(map.as_fd()).unwrap_or_default(),
            };
        }
        Ok(Self { mode, id, record, program })
    }

    /// Where it runs.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The kernel's id for the program.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The program's name. The kernel keeps only 15 bytes of another loader's.
    pub fn name(&self) -> &str {
        self.record.as_ref().map_or(&self.program.name, |record| &record.program)
    }

    /// What xdpfit noted when it loaded the program, or `None` if something else did.
    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref()
    }

    /// The program's maps.
    pub fn maps(&self) -> impl Iterator<Item = LiveMap<'_>> {
        let own = self.program.maps.iter().filter(|(def, _)| def.name != RECORD_MAP);
        own.map(|(def, map)| LiveMap { def, map })
    }

    /// The program's map with this name.
    pub fn map(&self, name: &str) -> Option<LiveMap<'_>> {
        self.maps().find(|map| map.def.name == name)
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.program.fd.as_fd()
    }
}

impl Interface {
    /// The mode of the program that xdpfit has loaded on it, if any.
    pub fn current_mode(&self) -> Result<Option<Mode>, Error> {
        let mode = |own: &Attachment| if own.other_half().is_some() { Mode::Offload } else { own.mode };
        Ok(self.attachments()?.iter().find(|attachment| attachment.record.is_some()).map(mode))
    }

    /// Its programs: none, one, or one on the host and one on the card.
    pub fn attachments(&self) -> Result<Vec<Attachment>, Error> {
        let mut program_ids = self.program_ids.clone();
        for _ in 0..OPEN_ATTEMPTS {
            match program_ids.iter().map(|&(mode, id)| Attachment::open(mode, id)).collect::<io::Result<_>>()
            {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                    program_ids = Self::find(&self.name)?.program_ids;
                }
                result => {
                    let action = format_args!("inspect the program on {}", self.name);
                    return result.map_err(|cause| Error::system(action, cause));
                }
            }
        }
        Err(Error::Raced { interface: self.name.clone() })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_stored_record_keeps_its_form() {
        let stored = include_str!("../tests/fixtures/record-v1.json").trim_end();
        let record =
            Record::new("filter", "filter.v3", SystemTime::UNIX_EPOCH + Duration::new(1_700_000_000, 5));
        assert_eq!(serde_json::from_str::<Record>(stored).unwrap(), record);
        assert_eq!(serde_json::to_string(&record).unwrap(), stored);
    }
}
