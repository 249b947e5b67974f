//! What a compiled filter remembers that its program has no use for: the rules as text, and their names and counts.
//!
//! Each side of the tables has a *volume*: a map on the host that holds both as text. The two volumes are the entries
//! of a map of maps that is bound to the program. A volume is never changed, only replaced, so a reader sees a whole one.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use xdpfit_bpf::{MapDef, MapKind};
use xdpfit_rules::{Counters, Side};

use super::counters::Counts;
use crate::sys::{self, Entries, Map, MapExtras};

const VERSION: u32 = 1;
const PAGE_BYTES: usize = 4096;

/// It is stored as JSON, and later versions only add fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Ledger {
    version: u32,
    /// What the program was loaded with.
    pub(super) settings: Vec<u32>,
    pub(super) counters: Counters,
    /// What to add, wrapping around, to the counters in the map. It makes up for what earlier maps counted, and for
    /// what an earlier rule left in a counter.
    pub(super) offsets: Counts,
    /// The address files that were blank, and so have no rules to lose.
    pub(super) blank_lists: Vec<String>,
}

impl Ledger {
    pub(super) fn new(
        settings: Vec<u32>,
        counters: Counters,
        offsets: Counts,
        blank_lists: Vec<String>,
    ) -> Self {
        Self { version: VERSION, settings, counters, offsets, blank_lists }
    }
}

/// How an address file is known, from whichever folder `apply` is run.
pub(super) fn list_name(path: &std::path::Path) -> String {
    std::path::absolute(path).unwrap_or_else(|_| PathBuf::from(path)).to_string_lossy().into_owned()
}

#[derive(Clone, Copy)]
enum Document {
    Ledger,
    Rules,
}

/// The key of a page. A document ends at the first zero byte, or before the first page that is missing.
fn key(document: Document, page: u32) -> [u8; 4] {
    ((document as u32) << 24 | page).to_ne_bytes()
}

#[derive(Debug)]
pub(super) struct Volume(Map);

impl Volume {
    pub(super) fn new(ledger: &Ledger, rules: &str) -> io::Result<Self> {
        let mut entries = Entries::default();
        for (document, text) in
            [(Document::Ledger, &*serde_json::to_string(ledger)?), (Document::Rules, rules)]
        {
            for (page, bytes) in (0..).zip(text.as_bytes().chunks(PAGE_BYTES)) {
                entries.keys.extend(key(document, page));
                entries.values.extend(bytes);
                entries.values.resize(entries.values.len().next_multiple_of(PAGE_BYTES), 0);
            }
        }
        let volume = Self::with_pages(entries.values.len() / PAGE_BYTES)?;
        volume.0.set_all(&entries)?;
        Ok(volume)
    }

    fn with_pages(pages: usize) -> io::Result<Self> {
        let def = MapDef::new("rules_volume", MapKind::HASH, 4, PAGE_BYTES as u32, pages as u32);
        Map::create(&def, MapExtras::default()).map(Self)
    }

    pub(super) fn ledger(&self) -> io::Result<Ledger> {
        Ok(serde_json::from_str(&self.read(Document::Ledger)?)?)
    }

    /// A file of rules that names no other file.
    pub(super) fn rules(&self) -> io::Result<String> {
        self.read(Document::Rules)
    }

    fn read(&self, document: Document) -> io::Result<String> {
        let mut bytes = Vec::new();
        while let Some(page) = self.0.get(&key(document, (bytes.len() / PAGE_BYTES) as u32))? {
            bytes.extend(page);
        }
        while bytes.pop_if(|byte| *byte == 0).is_some() {}
        String::from_utf8(bytes).map_err(io::Error::other)
    }
}

/// The map that holds the two volumes.
#[derive(Debug)]
pub(super) struct Shelf(pub(super) Map);

impl Shelf {
    pub(super) const NAME: &str = "rules_ledgers";

    pub(super) fn new() -> io::Result<Self> {
        let template = Volume::with_pages(1)?;
        let extras = MapExtras { inner: Some(template.0.as_fd()), ..MapExtras::default() };
        Map::create(&MapDef::new(Self::NAME, MapKind::ARRAY_OF_MAPS, 4, 4, 2), extras).map(Self)
    }

    /// Fails with `NotFound` if the volume was replaced just as it was being opened.
    pub(super) fn get(&self, side: Side) -> io::Result<Volume> {
        let id = self.0.get(&(side as u32).to_ne_bytes())?.and_then(|id| id.first_chunk().copied());
        Ok(Volume(sys::open_map(u32::from_ne_bytes(id.ok_or(io::ErrorKind::NotFound)?))?.1))
    }

    /// The kernel returns from this only once every program that was running on the host has ended.
    pub(super) fn put(&self, side: Side, volume: &Volume) -> io::Result<()> {
        self.0.set(&(side as u32).to_ne_bytes(), &volume.0.as_fd().as_raw_fd().to_ne_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::{Counter, Traffic};

    #[test]
    fn the_stored_ledger_keeps_its_form() {
        let stored = include_str!("../../tests/fixtures/ledger-v1.json").trim_end();
        let ledger: Ledger = serde_json::from_str(stored).unwrap();
        assert_eq!(ledger.offsets.total(Counter::Drop), Traffic { packets: 5, bytes: 300 });
        assert_eq!((&*ledger.offsets.rules()[0].name, ledger.counters.numbers()), ("office", &[10, 8][..]));
        assert_eq!(serde_json::to_string(&ledger).unwrap(), stored);
    }
}
