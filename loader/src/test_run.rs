//! Runs a program in the kernel on packets that come from no device, with `BPF_PROG_TEST_RUN`.
//!
//! This is the outside reference for the interpreter, the verifier and the compiler, so its inputs and results have the
//! forms of `xdpfit_world`. Like that model it has a single CPU: where it matters, every run is on the same one.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::Duration;

use aya::maps::perf::{PerfEvent, PerfEventArray, PerfEventArrayBuffer};
use aya::maps::{Map as AyaMap, MapData, RingBuf};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{Holds, Insn, MapDef, MapId, MapKind, MapOp, Program, ProgramKind, Storage};
use xdpfit_world::{Maps, Room, Verdict};

use crate::instance::{Home, Instance};
use crate::sys::{self, Entries, Map};
use crate::{Error, LiveMap};

const ETHERNET_HEADER: usize = 14;

/// More than any packet that the kernel hands back.
const OUTPUT_BYTES: usize = 1 << 17;

const EVENT_BUFFER_PAGES: usize = 64;

/// A program that the running kernel has accepted, with its maps. It is attached to nothing.
pub struct TestRun {
    instance: Instance,
    kind: ProgramKind,
    defs: Vec<MapDef>,
    longest_packet: usize,
    /// The CPU to run on, if the program or its maps tell CPUs apart.
    cpu: Option<usize>,
    event_buffers: Vec<(MapId, PerfEventArrayBuffer<MapData>)>,
    rings: Vec<(MapId, RingBuf<MapData>)>,
    output: Vec<u8>,
    duration: Duration,
}

/// What became of one packet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The low half of R0.
    pub result: u32,
    /// What that result means.
    pub verdict: Verdict,
    /// The packet as the program left it.
    pub packet: Vec<u8>,
    /// Each perf event: the program's data, then the packet bytes, then up to 7 bytes of padding. Then
    /// each record of the ring buffers.
    pub events: Vec<(MapId, Vec<u8>)>,
}

impl TestRun {
    /// Loads `program` with fresh maps. [`Error::Refused`] is the verifier's verdict, and carries its log.
    pub fn load(program: &Program) -> Result<Self, Error> {
        let instance = Instance::load(program, Home::Host, BTreeMap::new())?;
        let kind_of = |id: &MapId| program.maps[id.index()].kind;
        let is_for_events = |id: &MapId| kind_of(id) == MapKind::PERF_EVENT_ARRAY;
        let mut cpu = None;
        let mut event_buffers = Vec::new();
        let asks_cpu =
            |(_, insn)| matches!(insn, Insn::CallHelper { helper } if helper.effect() == Effect::ReadsCpu);
        let is_by_cpu = |id: &MapId| {
            kind_of(id).is_per_cpu() || is_for_events(id) || kind_of(id).storage() == Storage::LruHash
        };
        if instance.maps.keys().any(is_by_cpu) || program.code.iter().any(asks_cpu) {
            let allowed = sched_getaffinity(None).map_err(|cause| Error::system("choose a CPU", cause))?;
            let first = (0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap_or(0);
            for (&id, map) in instance.maps.iter().filter(|(id, _)| is_for_events(id)) {
                let buffer = open_event_buffer(map, first)
                    .map_err(|cause| Error::system("listen for perf events", std::io::Error::other(cause)))?;
                event_buffers.push((id, buffer));
            }
            cpu = Some(first);
        }
        let mut rings = Vec::new();
        for (&id, map) in instance.maps.iter().filter(|(id, _)| kind_of(id) == MapKind::RINGBUF) {
            let ring = open_ring(map)
                .map_err(|cause| Error::system("read a ring buffer", std::io::Error::other(cause)))?;
            rings.push((id, ring));
        }
        // The kernel would show an XDP program only the start of a longer packet.
        let longest_packet = match Room::KERNEL.max_end {
            Some(end) if !program.section_kind().takes_fragments && program.kind == ProgramKind::Xdp => {
                end - Room::KERNEL.arrival
            }
            _ => usize::from(u16::MAX),
        };
        let defs = program.maps.clone();
        Ok(Self {
            instance,
            kind: program.kind,
            defs,
            longest_packet,
            cpu,
            event_buffers,
            rings,
            output: Vec::new(),
            duration: Duration::ZERO,
        })
    }

    /// One of the maps that the program can reach.
    pub fn map(&self, name: &str) -> Option<LiveMap<'_>> {
        let (id, map) = self.instance.maps.iter().find(|(id, _)| self.defs[id.index()].name == name)?;
        Some(LiveMap { def: &self.defs[id.index()], map })
    }

    /// The CPU that the program runs on, as far as it can tell.
    pub fn cpu(&self) -> u32 {
        self.cpu.unwrap_or(0) as u32
    }

    /// Runs the program on one packet. The maps keep their state.
    pub fn run(&mut self, packet: &[u8]) -> Result<Outcome, Error> {
        if !(ETHERNET_HEADER..=self.longest_packet).contains(&packet.len()) {
            return Err(Error::Unsupported(format!(
                "the kernel tests programs on packets of {ETHERNET_HEADER} to {} bytes, and this one has {}",
                self.longest_packet,
                packet.len()
            )));
        }
        if self.output.is_empty() {
            self.output = vec![0; OUTPUT_BYTES];
        }
        let (result, length, duration) =
            on_cpu(self.cpu, || sys::test_run(self.instance.fd.as_fd(), packet, &mut self.output)).map_err(
                |cause| Error::system(format_args!("run a packet of {} bytes", packet.len()), cause),
            )?;
        self.duration = duration;
        let mut events = Vec::new();
        for (id, buffer) in &mut self.event_buffers {
            buffer.for_each(|event| {
                if let PerfEvent::Sample { head, tail } = event {
                    events.push((*id, [head, tail].concat()));
                }
            });
        }
        for (id, ring) in &mut self.rings {
            while let Some(record) = ring.next() {
                events.push((*id, record.to_vec()));
            }
        }
        Ok(Outcome {
            result,
            verdict: Verdict::new(self.kind, result),
            packet: self.output[..length].to_vec(),
            events,
        })
    }

    /// How long the kernel took over the latest packet, with its reading of the clock.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Stores the entries of `maps`, which must have been made from the program's definitions.
    pub fn write_maps(&mut self, maps: &Maps) -> Result<(), Error> {
        for (id, def, map) in self.state() {
            if def.key_size == 0 || def.kind.holds() == Holds::XdpSockets {
                if maps.entries(id).is_empty() {
                    continue;
                }
                let MapDef { name, kind, .. } = def;
                return Err(Error::Unsupported(format!(
                    "`{name}`, of type {kind}, cannot be given entries in the kernel"
                )));
            }
            let mut entries = Entries::default();
            // `Maps` does not list global data that has been set to zero, which must still be written.
            let global = maps.lookup(id, &[0; 4]).filter(|_| def.is_global_data());
            for (key, value) in
                global.map_or_else(|| maps.entries(id), |at| vec![(vec![0; 4], maps.value(at))])
            {
                let start = entries.values.len();
                entries.keys.extend(key);
                entries.values.resize(start + map.value_size(), 0);
                entries.values[start + self.value_offset(def)..][..value.len()].copy_from_slice(value);
            }
            on_cpu(self.cpu, || map.set_all(&entries))
                .map_err(|cause| Error::system(format_args!("fill the map `{}`", def.name), cause))?;
        }
        Ok(())
    }

    /// Makes `maps` equal the kernel's. Those that the program cannot update by key stay as they are.
    pub fn read_maps(&self, maps: &mut Maps) -> Result<(), Error> {
        for (id, def, map) in self.state().filter(|(_, def, _)| def.kind.supports(MapOp::Update)) {
            let failed = |cause| Error::system(format_args!("read the map `{}`", def.name), cause);
            let Entries { keys, values } = map.entries().map_err(failed)?;
            maps.clear(id);
            for (key, value) in keys.chunks(def.key_size as usize).zip(values.chunks(map.value_size())) {
                let value = &value[self.value_offset(def)..][..def.value_size as usize];
                maps.update(id, key, value, 0).map_err(|errno| failed(std::io::Error::other(errno)))?;
            }
        }
        Ok(())
    }

    /// The maps that `Maps` models and that can change.
    fn state(&self) -> impl Iterator<Item = (MapId, &MapDef, &Map)> {
        let maps = self.instance.maps.iter().map(|(&id, map)| (id, &self.defs[id.index()], map));
        maps.filter(|(_, def, _)| def.kind.holds_bytes() && !(def.is_global_data() && def.is_read_only()))
    }

    /// Where our CPU's value lies among those of all CPUs.
    fn value_offset(&self, def: &MapDef) -> usize {
        let cpu = self.cpu.filter(|_| def.kind.is_per_cpu()).unwrap_or(0);
        cpu * def.value_size.next_multiple_of(8) as usize
    }
}

fn open_event_buffer(
    map: &Map,
    cpu: usize,
) -> Result<PerfEventArrayBuffer<MapData>, Box<dyn std::error::Error + Send + Sync>> {
    let data = MapData::from_fd(map.as_fd().try_clone_to_owned()?)?;
    let mut array = PerfEventArray::try_from(AyaMap::PerfEventArray(data))?;
    Ok(array.open(cpu as u32, Some(EVENT_BUFFER_PAGES))?)
}

fn open_ring(map: &Map) -> Result<RingBuf<MapData>, Box<dyn std::error::Error + Send + Sync>> {
    let data = MapData::from_fd(map.as_fd().try_clone_to_owned()?)?;
    Ok(RingBuf::try_from(AyaMap::RingBuf(data))?)
}

fn on_cpu<T>(cpu: Option<usize>, work: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    let Some(cpu) = cpu else { return work() };
    let (before, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    let result = work();
    sched_setaffinity(None, &before)?;
    result
}
