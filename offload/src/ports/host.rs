//! What a program asks of the machine that it runs on: the interface, the queue, the CPU and the time.
//!
//! The card can tell none of them. Each becomes a constant, or a field of an array that the host writes:
//!
//! ```text
//! v1 = call bpf_ktime_get_ns()   =>   v2 = call bpf_map_lookup_elem(host, 0)
//!                                     v1 = load host[v2 + 0; 8]
//! ```

use std::collections::BTreeMap;

use xdpfit_bpf::{Helper, MapDef, MapId, MapKind, ProgramKind, SourceLine};

use super::change::Changes;
use super::layout::HostMap;
use super::new_maps::MapList;
use crate::ir::{Body, Builder, Callee, Inst, Location, Op, Space, Var, ssa};
use crate::options::Options;

const INGRESS_IFINDEX: i32 = 12;
const RX_QUEUE_INDEX: i32 = 16;

/// A field of the host's array. Each has 8 bytes, and its discriminant is its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HostField {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    Monotonic = 0,
    /// `CLOCK_BOOTTIME`.
    Boot = 8,
    /// `CLOCK_TAI`.
    Tai = 16,
    InterfaceIndex = 24,
}

pub(crate) const HOST_VALUE_BYTES: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reading {
    Interface,
    Queue,
    Cpu,
    NumaNode,
    Clock(HostField),
}

pub(crate) fn reading(body: &Body, inst: &Inst) -> Option<Reading> {
    let is_queue = |place: Location| (place.space, place.offset) == (Space::Context, RX_QUEUE_INDEX);
    let chooses_queue = || body.insts().any(|inst| matches!(inst.op, Op::Store(to, _) if is_queue(to)));
    match inst.op {
        Op::Load(from @ Location { space: Space::Context, bytes: 4, .. })
            if body.kind == ProgramKind::Xdp =>
        {
            match from.offset {
                INGRESS_IFINDEX => Some(Reading::Interface),
                RX_QUEUE_INDEX if !chooses_queue() => Some(Reading::Queue),
                _ => None,
            }
        }
        Op::Call(Callee::Helper(helper), _) => match helper {
            Helper::GET_SMP_PROCESSOR_ID => Some(Reading::Cpu),
            Helper::GET_NUMA_NODE_ID => Some(Reading::NumaNode),
            Helper::KTIME_GET_NS | Helper::KTIME_GET_COARSE_NS => Some(Reading::Clock(HostField::Monotonic)),
            Helper::KTIME_GET_BOOT_NS => Some(Reading::Clock(HostField::Boot)),
            Helper::KTIME_GET_TAI_NS => Some(Reading::Clock(HostField::Tai)),
            _ => None,
        },
        _ => None,
    }
}

#[derive(Clone, Copy, Debug)]
enum Answer {
    Constant(u32),
    Field(MapId, HostField),
}

/// What each reading becomes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Answers(BTreeMap<Reading, Answer>);

impl Answers {
    /// Also gives the record of the host's array, if that is needed.
    pub(crate) fn decide(
        readings: &BTreeMap<Reading, Option<SourceLine>>,
        options: &Options,
        maps: &mut MapList,
        changes: &mut Changes,
    ) -> (Self, Option<HostMap>) {
        let (mut answers, mut host) = (BTreeMap::new(), None);
        let mut field = |field| {
            let def = MapDef::new("xdpfit_host", MapKind::ARRAY, 4, HOST_VALUE_BYTES, 1);
            Answer::Field(*host.get_or_insert_with(|| maps.add(def)), field)
        };
        for (&reading, line) in readings {
            let mut constant = |what: &str, value: u32| {
                changes.exact(format!("{what} is now the constant {value}"), line.as_ref());
                Answer::Constant(value)
            };
            let answer = match (reading, options.interface_index) {
                (Reading::Cpu, _) => constant("the CPU's number", options.cpu),
                (Reading::NumaNode, _) => constant("the NUMA node", 0),
                (Reading::Queue, _) => constant("`rx_queue_index`", options.queue_index),
                (Reading::Interface, Some(index)) => constant("`ingress_ifindex`", index),
                (Reading::Interface, None) => {
                    let meaning = "`ingress_ifindex` is read from a map that `xdpfit load` writes; \
                                   for another loader, give it with `--set ingress_ifindex=N`";
                    changes.exact(meaning.to_owned(), line.as_ref());
                    field(HostField::InterfaceIndex)
                }
                (Reading::Clock(_), _) if !options.approximate => continue,
                (Reading::Clock(clock), _) => {
                    let meaning = "the time is read from a map that `xdpfit load --serve` ticks, and stands still between ticks";
                    changes.approximate(meaning.to_owned(), line.as_ref());
                    field(clock)
                }
            };
            answers.insert(reading, answer);
        }
        let has_clock = answers.keys().any(|reading| matches!(reading, Reading::Clock(_)));
        (Self(answers), host.map(|map| HostMap { map: maps[map].name.clone(), has_clock }))
    }

    /// Returns whether the function had any reading.
    pub(crate) fn rewrite(&self, body: &mut Body) -> bool {
        let answered = body.insts().filter_map(|inst| Some((inst.dst?, *self.0.get(&reading(body, inst)?)?)));
        let answers = BTreeMap::from_iter(answered);
        if answers.is_empty() {
            return false;
        }
        ssa::leave(body);
        body.replace_each(|builder, inst| match inst.dst.and_then(|dst| Some((dst, answers.get(&dst)?))) {
            Some((dst, &Answer::Constant(value))) => builder.assign(dst, Op::copy(u64::from(value))),
            Some((dst, &Answer::Field(map, field))) => load_field(builder, dst, map, field),
            None => builder.push(inst),
        });
        ssa::enter(body);
        true
    }
}

/// A field that the host has not yet written is 0.
fn load_field(builder: &mut Builder<'_>, dst: Var, map: MapId, field: HostField) {
    let (key, done) = (builder.key(0), builder.new_block());
    builder.assign(dst, Op::copy(0));
    let pointer = builder.look_up(map, key, done);
    let bytes = if field == HostField::InterfaceIndex { 4 } else { 8 };
    builder.assign(dst, Op::Load(Location::in_value(map, pointer, field as u32, bytes)));
    builder.enter(done);
}
