//! The maps of a running program, as bytes. They work alike on the host and on a card.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use xdpfit_bpf::{Holds, MapDef};
use xdpfit_world::Entry;

use crate::Error;
use crate::sys::{Entries, Map};

/// A map of an [`Attachment`](crate::Attachment).
///
/// A value of a per-CPU map is every CPU's, each padded to 8 bytes. One CPU's value may be written in its place, and
/// then goes to them all.
#[derive(Clone, Copy, Debug)]
pub struct LiveMap<'a> {
    pub(crate) def: &'a MapDef,
    pub(crate) map: &'a Map,
}

impl AsFd for LiveMap<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

impl<'a> LiveMap<'a> {
    /// Its name, kind, sizes and flags. The kernel keeps only 15 bytes of the name of another loader's map.
    pub fn def(&self) -> &'a MapDef {
        self.def
    }

    /// The value of `key`, if it has one.
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.check_size("key", key, self.def.key_size)?;
        self.map.get(key).map_err(|cause| self.failed("read", cause))
    }

    /// Adds an entry, or replaces its value.
    pub fn set(&self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        self.set_all([(key, value)])
    }

    /// As [`Self::set`] for many entries, in batches where the map has them.
    pub fn set_all<'e>(&self, entries: impl IntoIterator<Item = (&'e [u8], &'e [u8])>) -> Result<(), Error> {
        let mut packed = Entries::default();
        for (key, value) in entries {
            self.check_size("key", key, self.def.key_size)?;
            packed.keys.extend(key);
            if value.len() == self.map.value_size() {
                packed.values.extend(value);
                continue;
            }
            self.check_size("value", value, self.def.value_size)?;
            let mut padded = value.to_vec();
            padded.resize(value.len().next_multiple_of(8), 0);
            packed.values.extend(padded.iter().cycle().take(self.map.value_size()));
        }
        self.map.set_all(&packed).map_err(|cause| self.failed("write to", cause))
    }

    /// Removes the entry of `key`, if there is one.
    pub fn remove(&self, key: &[u8]) -> Result<(), Error> {
        self.check_size("key", key, self.def.key_size)?;
        self.map.remove_all(key).map_err(|cause| self.failed("delete from", cause))
    }

    /// Every entry, in no particular order.
    pub fn entries(&self) -> Result<Vec<Entry>, Error> {
        self.check_keyed()?;
        let Entries { keys, values } = self.map.entries().map_err(|cause| self.failed("read", cause))?;
        let pairs = keys.chunks(self.def.key_size as usize).zip(values.chunks(self.map.value_size()));
        Ok(pairs.map(|(key, value)| Entry { key: key.to_vec(), value: value.to_vec() }).collect())
    }

    /// Whether it holds the program's own bytes under keys, other than global data.
    pub(crate) fn holds_state(&self) -> bool {
        self.def.kind.holds() == Holds::Data && self.def.key_size > 0 && !self.def.name.starts_with('.')
    }

    /// How many entries would be missed. An array has all of its own from the start, so zeros do not count.
    pub(crate) fn entries_in_use(&self) -> io::Result<usize> {
        if !self.def.kind.is_array() {
            return Ok(self.map.keys()?.len() / self.def.key_size as usize);
        }
        let values = self.map.entries()?.values;
        Ok(values.chunks(self.map.value_size()).filter(|value| value.iter().any(|&byte| byte != 0)).count())
    }

    fn check_keyed(&self) -> Result<(), Error> {
        match self.def.key_size {
            0 => Err(Error::Unsupported(format!(
                "the map `{}` is a {}, which has no keys",
                self.def.name, self.def.kind
            ))),
            _ => Ok(()),
        }
    }

    fn check_size(&self, part: &str, bytes: &[u8], size: u32) -> Result<(), Error> {
        self.check_keyed()?;
        if bytes.len() == size as usize {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "a {part} of the map `{}` has {size} bytes, not {}",
            self.def.name,
            bytes.len()
        )))
    }

    fn failed(&self, verb: &str, cause: io::Error) -> Error {
        let cause = match cause.raw_os_error() {
            Some(libc::E2BIG) if self.def.kind.is_array() => io::Error::other("the index is past its end"),
            Some(libc::E2BIG | libc::ENOSPC) => {
                io::Error::other(format!("it is full, with {} entries", self.def.max_entries))
            }
            Some(libc::EPERM) if self.def.is_read_only() => io::Error::other("it is frozen"),
            _ => cause,
        };
        Error::system(format_args!("{verb} the map `{}`", self.def.name), cause)
    }
}
