//! Maps as bytes. Many entries go in one call where the map has batch operations, and one by one where it
//! has not, as on a card.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya_obj::generated::{BPF_F_LOCK, bpf_attr, bpf_cmd};
use xdpfit_bpf::MapDef;

use super::{ENOTSUPP, address, address_mut, bpf, bpf_open, object_name, raw};

/// About how many bytes one batch reads.
const READ_BATCH_BYTES: usize = 1 << 20;

/// A batch takes whole buckets of a hash table, so it must have room for the longest.
const MIN_READ_BATCH: usize = 64;

/// A map in the kernel or on a card.
#[derive(Debug)]
pub(crate) struct Map {
    fd: OwnedFd,
    key_size: usize,
    /// What a lookup returns: for a per-CPU map, every CPU's value.
    value_size: usize,
    capacity: usize,
    pub(crate) is_on_card: bool,
}

/// What creating a map can take besides its definition.
#[derive(Clone, Copy, Default)]
pub(crate) struct MapExtras<'fd> {
    /// The index of the card's interface, or 0 for the host.
    pub(crate) ifindex: u32,
    /// The template of a map of maps.
    pub(crate) inner: Option<BorrowedFd<'fd>>,
    /// Loaded BTF, and the types of the key and the value in it.
    pub(crate) btf: Option<(BorrowedFd<'fd>, u32, u32)>,
}

/// Keys and their values, each packed end to end.
#[derive(Debug, Default)]
pub(crate) struct Entries {
    pub(crate) keys: Vec<u8>,
    pub(crate) values: Vec<u8>,
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Map {
    pub(crate) fn create(def: &MapDef, extras: MapExtras) -> io::Result<Self> {
        // SAFETY: the command takes no pointer, and returns a descriptor.
        let fd = unsafe {
            bpf_open(bpf_cmd::BPF_MAP_CREATE, |attr| {
                let attr = &mut attr.__bindgen_anon_1;
                attr.map_name = object_name(&def.name);
                attr.map_type = def.kind.0;
                attr.key_size = def.key_size;
                attr.value_size = def.value_size;
                attr.max_entries = def.max_entries;
                attr.map_flags = def.flags;
                attr.map_ifindex = extras.ifindex;
                attr.inner_map_fd = extras.inner.map_or(0, raw);
                if let Some((btf, key, value)) = extras.btf {
                    (attr.btf_fd, attr.btf_key_type_id, attr.btf_value_type_id) = (raw(btf), key, value);
                }
            })
        }?;
        Self::new(fd, def, extras.ifindex)
    }

    /// `def` must be the kernel's own view of `fd`: the sizes of all buffers follow from it.
    pub(super) fn new(fd: OwnedFd, def: &MapDef, ifindex: u32) -> io::Result<Self> {
        let mut value_size = def.value_size as usize;
        if def.kind.is_per_cpu() {
            value_size = value_size.next_multiple_of(8) * aya::util::nr_cpus().map_err(|(_, error)| error)?;
        }
        Ok(Self {
            fd,
            key_size: def.key_size as usize,
            value_size,
            capacity: def.max_entries as usize,
            is_on_card: ifindex != 0,
        })
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { fd: self.fd.try_clone()?, ..*self })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn value_size(&self) -> usize {
        self.value_size
    }

    /// Makes the map read-only for user space, so that the verifier can take its contents as constants.
    pub(crate) fn freeze(&self) -> io::Result<()> {
        // SAFETY: the command takes no pointer.
        unsafe { self.on_entry(bpf_cmd::BPF_MAP_FREEZE, 0, 0) }
    }

    pub(crate) fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        assert_eq!(key.len(), self.key_size);
        let mut value = vec![0; self.value_size];
        // SAFETY: both buffers have the map's sizes.
        let result =
            unsafe { self.on_entry(bpf_cmd::BPF_MAP_LOOKUP_ELEM, address(key), address_mut(&mut value)) };
        Ok(exists(result)?.then_some(value))
    }

    pub(crate) fn set(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!((key.len(), value.len()), (self.key_size, self.value_size));
        // SAFETY: both buffers have the map's sizes.
        unsafe { self.on_entry(bpf_cmd::BPF_MAP_UPDATE_ELEM, address(key), address(value)) }
    }

    /// Stores every entry, in order.
    pub(crate) fn set_all(&self, entries: &Entries) -> io::Result<()> {
        self.store(entries, 0)
    }

    /// As [`Self::set_all`] for a map on the host whose values have a lock. An entry that exists stays where it is.
    pub(crate) fn set_all_in_place(&self, entries: &Entries) -> io::Result<()> {
        self.store(entries, BPF_F_LOCK.into())
    }

    fn store(&self, Entries { keys, values }: &Entries, flags: u64) -> io::Result<()> {
        let count = keys.len() / self.key_size;
        assert_eq!(values.len(), count * self.value_size);
        // SAFETY: both buffers hold `count` items.
        match unsafe {
            self.batch(bpf_cmd::BPF_MAP_UPDATE_BATCH, count, address(keys), address(values), [0; 2], flags)
        }
        .0
        {
            Err(error) if lacks_batches(&error) => {
                let mut entries = keys.chunks(self.key_size).zip(values.chunks(self.value_size));
                entries.try_for_each(|(key, value)| self.set(key, value))
            }
            result => result,
        }
    }

    /// Removes every key that is present.
    pub(crate) fn remove_all(&self, keys: &[u8]) -> io::Result<()> {
        let count = keys.len() / self.key_size;
        // SAFETY: `keys` holds `count` keys.
        let (result, done) =
            unsafe { self.batch(bpf_cmd::BPF_MAP_DELETE_BATCH, count, address(keys), 0, [0; 2], 0) };
        let rest = match result {
            Err(error) if lacks_batches(&error) => keys,
            // A batch stops at a key that is absent.
            Err(error) if error.kind() == io::ErrorKind::NotFound => &keys[done * self.key_size..],
            result => return result,
        };
        for key in rest.chunks_exact(self.key_size) {
            // SAFETY: `key` has the map's size.
            exists(unsafe { self.on_entry(bpf_cmd::BPF_MAP_DELETE_ELEM, address(key), 0) })?;
        }
        Ok(())
    }

    /// Every key, without the values, which would cost a card a message each.
    pub(crate) fn keys(&self) -> io::Result<Vec<u8>> {
        match self.entries_in_batches() {
            Err(error) if lacks_batches(&error) => self.keys_one_by_one(),
            result => result.map(|entries| entries.keys),
        }
    }

    pub(crate) fn entries(&self) -> io::Result<Entries> {
        match self.entries_in_batches() {
            Err(error) if lacks_batches(&error) => {}
            result => return result,
        }
        let mut entries = Entries::default();
        for key in self.keys_one_by_one()?.chunks(self.key_size) {
            if let Some(value) = self.get(key)? {
                entries.keys.extend(key);
                entries.values.extend(value);
            }
        }
        Ok(entries)
    }

    fn entries_in_batches(&self) -> io::Result<Entries> {
        let room =
            (READ_BATCH_BYTES / (self.key_size + self.value_size)).max(MIN_READ_BATCH).min(self.capacity);
        let (mut keys, mut values) = (vec![0; room * self.key_size], vec![0; room * self.value_size]);
        // A position is a key or the number of a bucket.
        let mut position = vec![0u8; self.key_size.max(4)];
        let mut resume_at = 0;
        let mut entries = Entries::default();
        loop {
            let positions = [resume_at, address_mut(&mut position)];
            let (keys_at, values_at) = (address_mut(&mut keys), address_mut(&mut values));
            // SAFETY: both buffers have room for `room` items, and `position` for either kind of position.
            let (result, count) =
                unsafe { self.batch(bpf_cmd::BPF_MAP_LOOKUP_BATCH, room, keys_at, values_at, positions, 0) };
            let has_more = exists(result)?;
            entries.keys.extend(&keys[..count * self.key_size]);
            entries.values.extend(&values[..count * self.value_size]);
            if !has_more {
                return Ok(entries);
            }
            resume_at = positions[1];
        }
    }

    fn keys_one_by_one(&self) -> io::Result<Vec<u8>> {
        let mut keys = Vec::new();
        let mut next = vec![0; self.key_size];
        loop {
            let last = keys.rchunks(self.key_size).next().map_or(0, address);
            // SAFETY: `next` has a key's size, and so has `last` unless it is null, which asks for the first.
            if !exists(unsafe { self.on_entry(bpf_cmd::BPF_MAP_GET_NEXT_KEY, last, address_mut(&mut next)) })?
            {
                return Ok(keys);
            }
            keys.extend_from_slice(&next);
        }
    }

    /// # Safety
    /// `key` and `value` must point to what `command` reads or writes.
    unsafe fn on_entry(&self, command: bpf_cmd, key: u64, value: u64) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        let (result, _) = unsafe {
            bpf(command, |attr| {
                let attr = &mut attr.__bindgen_anon_2;
                (attr.map_fd, attr.key, attr.__bindgen_anon_1.value) = (raw(self.as_fd()), key, value);
            })
        };
        result.map(drop)
    }

    /// Also returns how many entries were done, which holds after an error too.
    ///
    /// # Safety
    /// `keys` and `values` must point to `count` items each, and `positions` to what `command` reads and writes.
    unsafe fn batch(
        &self,
        command: bpf_cmd,
        count: usize,
        keys: u64,
        values: u64,
        [in_batch, out_batch]: [u64; 2],
        flags: u64,
    ) -> (io::Result<()>, usize) {
        let fill = |attr: &mut bpf_attr| {
            attr.batch.map_fd = raw(self.as_fd());
            (attr.batch.count, attr.batch.elem_flags) = (count as u32, flags);
            (attr.batch.keys, attr.batch.values) = (keys, values);
            (attr.batch.in_batch, attr.batch.out_batch) = (in_batch, out_batch);
        };
        // SAFETY: passed on to the caller; the union holds only integers.
        unsafe {
            let (result, attr) = bpf(command, fill);
            (result.map(drop), attr.batch.count as usize)
        }
    }
}

/// Turns `ENOENT` into `false`.
fn exists(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}

fn lacks_batches(error: &io::Error) -> bool {
    error.raw_os_error() == Some(ENOTSUPP)
}
