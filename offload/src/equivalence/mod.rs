//! Runs a rewritten program beside its input in the interpreter.
//!
//! [`explore`] makes up trials that reach the input's instructions. Both programs run each of them, and must
//! agree on the verdict, the packet, the events and the maps. The result may have paths of its own, such as
//! those of a division that became a routine, so it is explored as well.
//!
//! This is a test, not a proof. A [`Comparison`] says how much of the input it has covered.

mod assignment;
mod coverage;
mod decision;
mod explore;
mod expression;
mod prefixes;
mod shadow;
mod solver;
mod trace;
mod trial;

use std::fmt;

use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{AluOp, Fault, Insn, Operand, Program, Reg, Slot, Width};
use xdpfit_world::{MapId, Maps, Room, World};

use self::coverage::Coverage;
use self::explore::explore_beyond;
pub use self::explore::{Exploration, explore};
pub use self::trial::Trial;

/// A hash table of this many entries is quick to fill, so that an insertion fails.
const SMALL_TABLE: u32 = 64;
/// An array can still be indexed by a port. A larger one would only take longer to compare.
const SMALL_ARRAY: u32 = 1 << 17;

/// A rewritten program does not do what its input does, or could not be run beside it at all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Mismatch {
    /// The program's name.
    pub program: String,
    /// What differs, such as `verdict`.
    pub what: &'static str,
    /// The last packet that was run. Earlier ones, and made-up entries, have left their mark on the maps.
    pub packet: Vec<u8>,
    /// If no packet could be compared, the reason. Nothing is then known to differ, and `packet` is empty.
    pub not_compared: Option<String>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { program, what, .. } = self;
        match &self.not_compared {
            None => write!(f, "once rewritten, `{program}` gives a different {what}"),
            Some(reason) => write!(f, "`{program}` was rewritten, but no packet could be compared: {reason}"),
        }
    }
}

/// How far a rewritten program was seen to agree with its input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether the code differs from the input's. If not, nothing was run, and the rest is zero or empty.
    pub is_changed: bool,
    /// On how many packets the two agreed.
    pub packets: usize,
    /// How many instructions the input has, without those that the verifier shows to be dead.
    pub instructions: usize,
    /// Those of them that no compared packet reached, in order.
    pub unreached: Vec<Slot>,
    /// What stopped the first run of the input that the interpreter could not finish.
    pub fault: Option<Fault>,
}

impl Comparison {
    /// How many of the input's instructions the compared packets reached.
    pub fn reached(&self) -> usize {
        self.instructions - self.unreached.len()
    }

    /// Fails if the code of `program` has changed and no packet was compared.
    pub fn require_packets(&self, program: &str) -> Result<(), Mismatch> {
        if !self.is_changed || self.packets > 0 {
            return Ok(());
        }
        let reason = self.fault.as_ref().map_or("its maps do not fit in memory".to_owned(), Fault::to_string);
        Err(Mismatch {
            program: program.to_owned(),
            what: "",
            packet: Vec::new(),
            not_compared: Some(reason),
        })
    }
}

/// The number of packets on which the two were seen to agree.
pub(crate) fn compare(input: &Program, result: &Program) -> Result<usize, Mismatch> {
    side_by_side(input, result).map(|comparison| comparison.packets)
}

/// Runs `result` beside `input`, which has the same maps.
///
/// # Errors
/// If they behave differently on some packet.
pub fn side_by_side(input: &Program, result: &Program) -> Result<Comparison, Mismatch> {
    if input.code == result.code {
        return Ok(Comparison::default());
    }
    let [input, result] = [input, result].map(runnable);
    let mut pair = Pair { input: Side::new(&input), result: Side::new(&result), packets: 0, fault: None };
    pair.compare_in(Room::CARD)?;
    // On a host a packet can grow in ways that fail on the card.
    if !pair.input.coverage.is_complete() && moves_packet(&input) {
        pair.compare_in(Room::KERNEL)?;
    }
    let coverage = pair.input.coverage;
    let (instructions, unreached) = (coverage.live(), coverage.unreached().collect());
    Ok(Comparison { is_changed: true, packets: pair.packets, instructions, unreached, fault: pair.fault })
}

fn moves_packet(program: &Program) -> bool {
    let moves = |insn| matches!(insn, Insn::CallHelper { helper } if helper.effect() == Effect::MovesPacket);
    program.code.iter().any(|(_, insn)| moves(insn))
}

/// The program with small maps, and with 0 from `bpf_printk` and from the helpers that read the host's state.
fn runnable(program: &Program) -> Program {
    let mut runnable = program.clone();
    runnable.tail_callees = Default::default();
    for map in &mut runnable.maps {
        if map.kind.has_entries() {
            map.max_entries = map.max_entries.min(if map.kind.is_hash() { SMALL_TABLE } else { SMALL_ARRAY });
        }
    }
    let return_zero = Insn::Alu { width: Width::W64, op: AluOp::Mov, dst: Reg::R0, src: Operand::Imm(0) };
    for (slot, insn) in program.code.iter() {
        if matches!(insn, Insn::CallHelper { helper } if matches!(helper.effect(), Effect::Logs | Effect::ReadsClock | Effect::ReadsCpu))
        {
            runnable.code.replace(slot, return_zero);
        }
    }
    runnable
}

/// One of the two programs, with the world that it acts on.
struct Side<'a> {
    program: &'a Program,
    world: World,
    coverage: Coverage<'a>,
}

impl<'a> Side<'a> {
    fn new(program: &'a Program) -> Self {
        Self { program, world: World::new(Maps::default(), Room::CARD), coverage: Coverage::new(program) }
    }

    /// Gives it fresh maps.
    fn reset(&mut self, room: Room) {
        // Maps that are too large give no trials, so nothing then runs in this world.
        self.world = World::new(Maps::new(&self.program.maps).unwrap_or_default(), room);
    }

    fn explore(&self, room: Room) -> Exploration {
        explore_beyond(self.program, room, self.coverage.clone())
    }

    fn value(&self, map: MapId, key: &[u8]) -> Option<&[u8]> {
        self.world.maps.lookup(map, key).map(|handle| self.world.maps.value(handle))
    }
}

struct Pair<'a> {
    input: Side<'a>,
    result: Side<'a>,
    packets: usize,
    fault: Option<Fault>,
}

impl Pair<'_> {
    fn compare_in(&mut self, room: Room) -> Result<(), Mismatch> {
        self.input.reset(room);
        self.result.reset(room);
        let Exploration { trials, fault } = self.input.explore(room);
        self.fault = self.fault.take().or(fault);
        self.compare(&trials)?;
        if !trials.is_empty() {
            self.compare(&self.result.explore(room).trials)?;
        }
        Ok(())
    }

    fn compare(&mut self, trials: &[Trial]) -> Result<(), Mismatch> {
        for trial in trials {
            trial.prepare(&mut self.input.world);
            trial.prepare(&mut self.result.world);
            // The second run meets what the first has left in the maps.
            for _ in 0..2 {
                self.run(trial).map_err(|what| self.mismatch(what, trial))?;
            }
        }
        match trials.last() {
            Some(last) if self.input.world.maps != self.result.world.maps => {
                Err(self.mismatch("map value", last))
            }
            _ => Ok(()),
        }
    }

    /// Runs the trial's packet on both sides. An error is what differs.
    fn run(&mut self, trial: &Trial) -> Result<(), &'static str> {
        let Self { input, result, .. } = self;
        let mut slots = Vec::new();
        trial.deliver(&mut input.world);
        let Ok(verdict) = trial.run(input.program, &mut input.world, |slot| slots.push(slot)) else {
            // The input needs more of the kernel than the interpreter has, so it shows nothing.
            result.world = input.world.clone();
            return Ok(());
        };
        input.coverage.add(slots);
        trial.deliver(&mut result.world);
        let other = trial.run(result.program, &mut result.world, |slot| _ = result.coverage.add([slot]));

        let (expected, found) = (&input.world, &result.world);
        let mut tables = expected.maps.defs().filter(|(_, def)| trial::is_table(def.kind.storage()));
        let differences = [
            ("verdict", other != Ok(verdict)),
            ("packet", found.packet.bytes() != expected.packet.bytes()),
            ("event", found.events != expected.events),
            ("queue", found.queue != expected.queue),
            ("map value", tables.any(|(map, _)| found.maps.entries(map) != expected.maps.entries(map))),
            (
                "map value",
                trial.entries.iter().any(|(map, key, _)| result.value(*map, key) != input.value(*map, key)),
            ),
        ];
        self.packets += 1;
        differences.into_iter().find(|&(_, differs)| differs).map_or(Ok(()), |(what, _)| Err(what))
    }

    fn mismatch(&self, what: &'static str, trial: &Trial) -> Mismatch {
        Mismatch {
            program: self.input.program.name.clone(),
            what,
            packet: trial.packet.clone(),
            not_compared: None,
        }
    }
}
