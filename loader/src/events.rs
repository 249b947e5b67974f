//! Reads the perf events of a running program, and turns those of a ported aya-log back into text.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use aya::maps::perf::{PerfEvent, PerfEventArrayBuffer};
use aya::maps::{Map, MapData, PerfEventArray};
use xdpfit_bpf::{MapId, Program};

use crate::instance::{Home, Instance};
use crate::{Error, LiveMap, Messages, sys};

const BUFFER_PAGES: usize = 64;

/// What a program sends to one perf event array, on any CPU. An array has one reader at a time.
pub struct Events {
    buffers: Vec<PerfEventArrayBuffer<MapData>>,
    lost: u64,
}

impl Events {
    /// Starts listening. Earlier events are gone.
    pub fn open(map: LiveMap<'_>) -> Result<Self, Error> {
        let open = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let data = MapData::from_fd(map.as_fd().try_clone_to_owned()?)?;
            let mut array = PerfEventArray::try_from(Map::PerfEventArray(data))?;
            let cpus = aya::util::online_cpus().map_err(|(_, cause)| cause)?;
            Ok(cpus.into_iter().map(|cpu| array.open(cpu, Some(BUFFER_PAGES))).collect::<Result<_, _>>()?)
        };
        let failed =
            |cause| Error::system(format_args!("listen to `{}`", map.def().name), io::Error::other(cause));
        Ok(Self { buffers: open().map_err(failed)?, lost: 0 })
    }

    /// The records that have come since the last call. Each may end in up to 7 bytes of padding.
    pub fn take(&mut self) -> Vec<Vec<u8>> {
        let mut records = Vec::new();
        for buffer in &mut self.buffers {
            buffer.for_each(|event| match event {
                PerfEvent::Sample { head, tail } => records.push([head, tail].concat()),
                PerfEvent::Lost { count } => self.lost += count,
            });
        }
        records
    }

    /// How many records have found a buffer full since the last call.
    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }
}

/// A record of aya-log starts with its length in 16 bits.
const LONGEST_RECORD: usize = 8192;

/// Puts the record that user space has written to `record` in aya-log's ring buffer.
const RELAY: &str = "
    .map record array key=4 value=8192 entries=1
    .map AYA_LOGS ringbuf key=0 value=0 entries=65536
        *(u32 *)(r10 - 4) = 0
        r1 = map[record]
        r2 = r10
        r2 += -4
        call bpf_map_lookup_elem
        if r0 == 0 goto done
        r3 = *(u16 *)(r0 + 0)
        if r3 > 8192 goto done
        r1 = map[AYA_LOGS]
        r2 = r0
        r4 = 0
        call bpf_ringbuf_output
    done:
        w0 = 2
        exit";

/// Formats records of aya-log that have come as perf events.
///
/// aya-log formats only what it reads from a ring buffer, and only a program can write to one. So each record is
/// handed to a small program that is attached to nothing.
pub struct LogDecoder {
    relay: Instance,
    messages: Messages,
}

impl LogDecoder {
    /// Loads that program, which takes root.
    pub fn new() -> Result<Self, Error> {
        let program: Program = RELAY.parse().expect("the relay is valid text");
        let relay = Instance::load(&program, Home::Host, BTreeMap::new())?;
        let id = sys::program_id(relay.fd.as_fd()).map_err(failed)?;
        Ok(Self { messages: Messages::open(id)?, relay })
    }

    /// The message with its level, unless the record is not aya-log's.
    pub fn decode(&mut self, record: &[u8]) -> Result<Option<String>, Error> {
        // aya-log panics at a record that is cut short.
        let length = record.first_chunk().map(|&length| usize::from(u16::from_ne_bytes(length)));
        if !length.is_some_and(|length| (1..=record.len()).contains(&length)) {
            return Ok(None);
        }
        let mut padded = record.to_vec();
        padded.resize(LONGEST_RECORD, 0);
        self.relay.maps[&MapId(0)].set(&[0; 4], &padded).map_err(failed)?;
        sys::test_run(self.relay.fd.as_fd(), &[0; 64], &mut [0; 64]).map_err(failed)?;
        Ok(self.messages.wait(Duration::ZERO).next())
    }
}

fn failed(cause: io::Error) -> Error {
    Error::system("decode the program's log", cause)
}
