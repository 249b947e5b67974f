//! Running a result beside its input in the interpreter.
//!
//! Random packets would all fail the first check of a header. So the input's runs are watched: where a
//! branch has not yet gone one way, the bytes that it tested are set to what it compared them with, and a
//! key that is looked up gets an entry.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use xdpfit_bpf::{
    AluOp, Fault, Helper, Insn, Interpreter, MapId, Operand, Program, Reg, Slot, Width, interpret,
};
use xdpfit_world::{Maps, Room, Verdict, World};

use crate::ir::only_asks_the_host;
use crate::ports::is_printk;

const MAX_PACKETS: usize = 2_000;
const MAX_STEPS: usize = 1_000_000;
/// Room for any headers, and for a loop over some payload.
const PACKET_BYTES: usize = 320;
const ETHERNET_HEADER: usize = 14;
/// Larger maps would only take longer to make and to compare.
const MAX_ENTRIES: u32 = 4096;
/// From how many packets each way out of a branch is sought.
const TRIES: usize = 3;

/// A rewritten program does not do what its input does.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("once rewritten, `{program}` gives a different {what}")]
#[non_exhaustive]
pub struct Mismatch {
    /// The program's name.
    pub program: String,
    /// What differs, such as `verdict`.
    pub what: &'static str,
    /// The last packet that was run. Earlier ones, and made-up entries, have left their mark on the maps.
    pub packet: Vec<u8>,
}

/// Returns the number of packets on which the two were seen to agree. They have the same maps.
pub(crate) fn compare(input: &Program, result: &Program) -> Result<usize, Mismatch> {
    let [input, result] = [input, result].map(runnable);
    let Some(maps) = Maps::new(&input.maps).ok().filter(|_| input.code != result.code) else { return Ok(0) };
    let (mut expected, mut found) = (World::new(maps.clone(), Room::CARD), World::new(maps, Room::CARD));
    let mut guide = Guide::new(&input);
    let mut compared = 0;
    while let Some(packet) =
        guide.packets.pop_front().filter(|_| compared < MAX_PACKETS && guide.steps < MAX_STEPS)
    {
        expected.receive(&packet);
        found.receive(&packet);
        let (verdict, other) = match (guide.run(&mut expected, &packet), interpret(&result, &mut found)) {
            (Ok(verdict), other) => (verdict, other),
            // The input needs more of the kernel than the interpreter has, and so than the card has.
            (Err(_), _) => {
                found = expected.clone();
                guide.steps += MAX_STEPS / 100;
                continue;
            }
        };
        let differences = [
            ("verdict", other != Ok(verdict)),
            ("packet", found.packet.bytes() != expected.packet.bytes()),
            ("event", found.events != expected.events),
            ("queue", found.queue != expected.queue),
            (
                "map value",
                guide
                    .keys_seen
                    .iter()
                    .any(|(map, key)| value(&found, *map, key) != value(&expected, *map, key)),
            ),
        ];
        if let Some((what, _)) = differences.into_iter().find(|&(_, differs)| differs) {
            return Err(Mismatch { program: input.name.clone(), what, packet });
        }
        compared += 1;
        guide.add_entries([&mut expected.maps, &mut found.maps], packet);
    }
    match found.maps == expected.maps {
        true => Ok(compared),
        false => Err(Mismatch {
            program: input.name.clone(),
            what: "map value",
            packet: found.packet.bytes().to_vec(),
        }),
    }
}

fn value<'a>(world: &'a World, map: MapId, key: &[u8]) -> Option<&'a [u8]> {
    world.maps.lookup(map, key).map(|handle| world.maps.value(handle))
}

/// The program with small maps, and with 0 from `bpf_printk` and from the helpers that read the host's state.
fn runnable(program: &Program) -> Program {
    let mut runnable = program.clone();
    runnable.maps.iter_mut().for_each(|map| map.max_entries = map.max_entries.min(MAX_ENTRIES));
    let is_idle =
        |insn| is_printk(insn) || matches!(insn, Insn::CallHelper { helper } if only_asks_the_host(helper));
    for (slot, _) in program.code.iter().filter(|&(_, insn)| is_idle(insn)) {
        runnable.code.replace(
            slot,
            Insn::Alu { width: Width::W64, op: AluOp::Mov, dst: Reg::R0, src: Operand::Imm(0) },
        );
    }
    runnable
}

struct Guide<'a> {
    program: &'a Program,
    packets: VecDeque<Vec<u8>>,
    steps: usize,
    random: fastrand::Rng,
    /// For each slot, how often each way out of its branch has been sought; `TRIES` once it was taken.
    sought: Vec<[usize; 2]>,
    /// The keys that the last run passed to map helpers.
    keys_seen: Vec<(MapId, Vec<u8>)>,
    /// The keys that were given an entry, or passed over.
    keys_settled: BTreeSet<(MapId, Vec<u8>)>,
}

impl<'a> Guide<'a> {
    fn new(program: &'a Program) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let mut packets = VecDeque::from([vec![0; PACKET_BYTES], vec![0xff; PACKET_BYTES]]);
        packets.extend((0..16).map(|_| Vec::from_iter((0..PACKET_BYTES).map(|_| random.u8(..)))));
        packets.rotate_left(2);
        let sought = vec![[0; 2]; program.code.len()];
        Self {
            program,
            packets,
            steps: 0,
            random,
            sought,
            keys_seen: Vec::new(),
            keys_settled: BTreeSet::new(),
        }
    }

    fn run(&mut self, world: &mut World, packet: &[u8]) -> Result<Verdict, Fault> {
        self.keys_seen.clear();
        let mut interpreter = Interpreter::new(self.program, world);
        // The bytes of the packet that each register was last computed from, and the map last put in R1.
        let (mut sources, mut map) = (<[Option<Range<usize>>; 11]>::default(), None);
        loop {
            let slot = interpreter.slot();
            let insn = self.program.code.get(slot).unwrap_or(Insn::Exit);
            let mut source =
                insn.uses().filter_map(|reg| sources[reg.index()].clone()).reduce(|one, other| {
                    let both = one.start.min(other.start)..one.end.max(other.end);
                    if both.len() <= 8 { both } else { one }
                });
            match insn {
                Insn::Load { size, base, offset, .. } => {
                    let start =
                        interpreter.packet_offset(interpreter.reg(base).wrapping_add_signed(offset.into()));
                    source = start.map(|start| start..start + size.bytes() as usize);
                }
                Insn::LoadMap { map: loaded, .. } => map = Some(loaded),
                Insn::CallHelper {
                    helper: Helper::MAP_LOOKUP_ELEM | Helper::MAP_UPDATE_ELEM | Helper::MAP_DELETE_ELEM,
                } => {
                    let key = |map: MapId| {
                        interpreter
                            .read(interpreter.reg(Reg::R2), self.program.maps[map.index()].key_size as usize)
                    };
                    self.keys_seen.extend(map.and_then(|map| Some((map, key(map)?.to_vec()))));
                }
                Insn::Branch { .. } => self.seek_other_way(slot, &interpreter, &sources, packet),
                _ => {}
            }
            if let Some(dst) = insn.defines() {
                sources[dst.index()] = source;
            }
            self.steps += 1;
            if let Some(result) = interpreter.step()? {
                return Ok(Verdict::new(self.program.kind, result as u32));
            }
        }
    }

    fn seek_other_way(
        &mut self,
        slot: Slot,
        interpreter: &Interpreter<'_>,
        sources: &[Option<Range<usize>>],
        packet: &[u8],
    ) {
        let Insn::Branch { width, cond, left, right, .. } = self.program.code[slot] else { return };
        let values = [
            interpreter.reg(left),
            match right {
                Operand::Reg(reg) => interpreter.reg(reg),
                Operand::Imm(imm) => imm as u64,
            },
        ];
        let way = usize::from(cond.holds(width, values[0], values[1]));
        let sought = &mut self.sought[slot.index()];
        sought[way] = TRIES;
        if sought[1 - way] == TRIES {
            return;
        }
        sought[1 - way] += 1;

        if let [Some(one), Some(other)] = values.map(|value| interpreter.packet_offset(value)) {
            let length = one.min(other).clamp(ETHERNET_HEADER + 1, packet.len().max(ETHERNET_HEADER + 1));
            self.packets
                .extend([length - 1, length].map(|length| packet.iter().copied().take(length).collect()));
            return;
        }
        for (reg, wanted) in [(Some(left), values[1]), (right.reg(), values[0])] {
            let Some(range) =
                reg.and_then(|reg| sources[reg.index()].clone()).filter(|range| range.end <= packet.len())
            else {
                continue;
            };
            for value in
                [wanted, wanted.wrapping_add(1), wanted.wrapping_sub(1), !wanted, self.random.u64(..)]
            {
                let mut changed = packet.to_vec();
                changed[range.clone()].copy_from_slice(&value.to_le_bytes()[..range.len()]);
                self.packets.push_back(changed.clone());
                changed[range.clone()].reverse();
                self.packets.extend((range.len() > 1).then_some(changed));
            }
        }
    }

    /// Gives most of the last run's new keys an entry, and then has its packet run again.
    fn add_entries(&mut self, mut all_maps: [&mut Maps; 2], packet: Vec<u8>) {
        let mut is_changed = false;
        for (map, key) in std::mem::take(&mut self.keys_seen) {
            let def = &self.program.maps[map.index()];
            // Now and then an entry gets a new value, since those of arrays decide what a program does.
            let is_due = self.keys_settled.insert((map, key.clone())) || self.random.u8(..) < 16;
            if is_due && def.kind.has_entries() && self.random.u8(..) < 192 {
                let most = [1, 3, u8::MAX][self.random.usize(..3)];
                let byte = |index: u32| {
                    if most == u8::MAX || index.is_multiple_of(4) { self.random.u8(..=most) } else { 0 }
                };
                let value = Vec::from_iter((0..def.value_size).map(byte));
                all_maps.iter_mut().for_each(|maps| is_changed |= maps.update(map, &key, &value, 0).is_ok());
            }
        }
        self.packets.extend(is_changed.then_some(packet));
    }
}
