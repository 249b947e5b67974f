//! Runs an image on the simulator beside its program on the interpreter.
//!
//! Two things may rightly differ. A compiler may drop a random number that nothing uses, so every draw for one
//! packet gives the same number. And a program may read bytes that it has not written. So a second interpreter
//! runs with other junk in those bytes, and a difference counts only if the two have read the same.

use std::hash::{DefaultHasher, Hash, Hasher};

use xdpfit_bpf::{Fault, Insn, Interpreter};
use xdpfit_nfp::sim::{self, Problem};
use xdpfit_nfp::{Image, Simulator, Trust};
use xdpfit_offload::equivalence::explore;
use xdpfit_verifier_sim::Facts;
use xdpfit_world::{MapDef, Maps, Verdict, World};

use crate::{Profile, Program};

/// Made-up packets run on maps of at most this many entries, which an image does not depend on. A hash
/// table is then quick to fill, and an array can still be indexed by a port.
const SMALL_TABLE: u32 = 64;
const SMALL_ARRAY: u32 = 1 << 17;

/// On how many packets an image and its program were seen to agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreement {
    /// Those on which they agree.
    pub packets: u64,
    /// Those that show nothing, because the program used bytes that it had not written.
    pub undefined: u64,
}

/// Why an image is not known to do what its program does.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Difference {
    /// They leave different results.
    #[error("the image gives {image}, but the interpreter {interpreter}")]
    #[non_exhaustive]
    Outcome {
        /// What the image leaves.
        image: String,
        /// What the interpreter leaves.
        interpreter: String,
    },
    /// They leave different entries in the map of this name.
    #[error("the image and the interpreter leave different entries in map `{0}`")]
    Map(String),
    /// The simulator stopped.
    #[error(transparent)]
    Simulator(#[from] sim::Fault),
    /// The interpreter stopped.
    #[error(transparent)]
    Interpreter(#[from] Fault),
    /// They could not be run, for this reason.
    #[error("the image could not be compared with its program: {0}")]
    NotCompared(String),
    /// One of the others, on a packet that was made up.
    #[error("this is a bug in the compiler: on the packet {}, {difference}", hex::encode(packet))]
    #[non_exhaustive]
    OnMadeUpPacket {
        /// The packet.
        packet: Vec<u8>,
        /// What went wrong.
        difference: Box<Difference>,
    },
}

/// An image and its program, each with maps of its own.
pub struct SideBySide<'a> {
    program: &'a Program,
    facts: &'a Facts,
    simulator: Simulator,
    simulated: World,
    interpreted: World,
    with_other_junk: World,
    agreement: Agreement,
}

impl<'a> SideBySide<'a> {
    /// Both start with `maps`. Arrays have all their entries, as they do once xdpfit has loaded a program.
    pub fn new(
        program: &'a Program,
        facts: &'a Facts,
        image: &Image,
        profile: &Profile,
        maps: Maps,
    ) -> Result<Self, Difference> {
        let mut profile = profile.clone();
        profile.maps.creates_array_entries = true;
        let simulator = Simulator::new(image, &profile, program.kind, Trust::Settled);
        let simulator = simulator.map_err(|violation| Difference::NotCompared(violation.to_string()))?;
        let interpreted = World::new(maps, profile.room());
        let (simulated, with_other_junk) = (interpreted.clone(), with_other_junk(&interpreted));
        Ok(Self {
            program,
            facts,
            simulator,
            simulated,
            interpreted,
            with_other_junk,
            agreement: Agreement::default(),
        })
    }

    fn worlds(&mut self) -> [&mut World; 3] {
        [&mut self.simulated, &mut self.interpreted, &mut self.with_other_junk]
    }

    /// Runs one packet on both, and compares the verdict, the packet, the events and the queue.
    pub fn run(&mut self, packet: &[u8]) -> Result<(), Difference> {
        let random = digest_of(&(self.agreement.packets, packet)) as u32;
        self.run_drawing(packet, random)
    }

    fn run_drawing(&mut self, packet: &[u8], random: u32) -> Result<(), Difference> {
        for world in self.worlds() {
            world.receive(packet);
            world.fix_random(Some(random));
        }
        let found = self.simulator.run(&mut self.simulated);
        let (verdict, digest) = interpret(self.program, self.facts, &mut self.interpreted)?;
        let is_defined =
            interpret(self.program, self.facts, &mut self.with_other_junk) == Ok((verdict, digest));
        let compared = found.map_err(Difference::from).and_then(|found| {
            compare([found.verdict, verdict.on_card()], [&self.simulated, &self.interpreted])
        });
        match compared {
            Ok(()) => self.agreement.packets += 1,
            Err(difference) if is_defined => return Err(difference),
            Err(_) => self.agreement.undefined += 1,
        }
        // Junk may have reached the maps.
        if !is_defined {
            (self.simulated, self.with_other_junk) =
                (self.interpreted.clone(), with_other_junk(&self.interpreted));
        }
        Ok(())
    }

    fn compare_maps(&self, is_wanted: fn(&MapDef) -> bool) -> Result<(), Difference> {
        let (found, expected) = (&self.simulated.maps, &self.interpreted.maps);
        let differing =
            found.defs().find(|&(map, def)| is_wanted(def) && found.entries(map) != expected.entries(map));
        differing.map_or(Ok(()), |(_, def)| Err(Difference::Map(def.name.clone())))
    }

    /// Compares the maps.
    pub fn finish(self) -> Result<Agreement, Difference> {
        self.compare_maps(|_| true).map(|()| self.agreement)
    }
}

fn with_other_junk(world: &World) -> World {
    let mut other = world.clone();
    (other.stack_junk, other.headroom_junk) = (!world.stack_junk, !world.headroom_junk);
    other
}

fn digest_of(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The verdict, and a digest of all that the program and its helpers have read, and of the packet afterwards.
fn interpret(program: &Program, facts: &Facts, world: &mut World) -> Result<(Verdict, u64), Fault> {
    let mut read = DefaultHasher::new();
    let mut interpreter = Interpreter::new(program, world);
    let result = loop {
        let slot = interpreter.slot();
        let insn = program.code.get(slot);
        if let (Some(Insn::CallHelper { helper }), Some(facts)) = (insn, facts.joined(slot)) {
            for &reg in helper.arguments().iter().filter(|&&reg| facts.kinds(reg).may_be_pointer()) {
                let buffer = facts
                    .size(reg)
                    .and_then(|size| interpreter.read(interpreter.reg(reg), *size.end() as usize));
                buffer.hash(&mut read);
            }
        }
        if let Some(result) = interpreter.step()? {
            break result;
        }
        if let Some(Insn::Load { dst, .. }) = insn {
            interpreter.reg(dst).hash(&mut read);
        }
    };
    world.packet.bytes().hash(&mut read);
    Ok((Verdict::new(program.kind, result as u32), read.finish()))
}

/// Each pair has the image's first.
fn compare(verdicts: [Verdict; 2], worlds: [&World; 2]) -> Result<(), Difference> {
    let packets = worlds.map(|world| world.packet.bytes());
    let first_byte = packets[0].iter().zip(packets[1]).position(|(one, other)| one != other);
    let queues = worlds.map(|world| world.queue);
    let [image, interpreter] = match first_byte {
        _ if verdicts[0] != verdicts[1] => verdicts.map(|verdict| verdict.to_string()),
        _ if packets[0].len() != packets[1].len() => packets.map(|packet| format!("{} bytes", packet.len())),
        Some(at) => packets.map(|packet| format!("{:#04x} in byte {at}", packet[at])),
        _ if worlds[0].events != worlds[1].events => worlds.map(|world| {
            let records =
                world.events.iter().map(|event| hex::encode([&*event.data, &event.packet].concat()));
            format!("the events [{}]", Vec::from_iter(records).join(", "))
        }),
        // A card has eight bits for the queue, and falls back on its own choice for any larger.
        _ if queues[0] != queues[1] && queues[1].is_none_or(|queue| queue < 256) => {
            queues.map(|queue| queue.map_or("no queue".to_owned(), |queue| format!("queue {queue}")))
        }
        _ => return Ok(()),
    };
    Err(Difference::Outcome { image, interpreter })
}

/// Compares the two on packets and entries that are made up to reach all of the program.
pub(super) fn on_made_up_packets(
    program: &Program,
    facts: &Facts,
    image: &Image,
    profile: &Profile,
) -> Result<Agreement, Difference> {
    let mut small = program.clone();
    for def in small.maps.iter_mut().filter(|def| def.kind.has_entries()) {
        def.max_entries = def.max_entries.min(if def.kind.is_hash() { SMALL_TABLE } else { SMALL_ARRAY });
    }
    let maps = Maps::new(&small.maps).map_err(|error| Difference::NotCompared(error.to_string()))?;
    let mut pair = SideBySide::new(&small, facts, image, profile, maps)?;
    let exploration = explore(&small, profile.room());
    let mut last_fault = exploration.fault.map(|fault| fault.to_string());
    for trial in exploration.trials.iter().filter(|trial| trial.packet.len() <= profile.inline_mtu as usize) {
        pair.worlds().into_iter().for_each(|world| trial.prepare(world));
        let random = trial.random.first().copied().unwrap_or_else(|| digest_of(&trial.packet) as u32);
        // The next trial empties the hash tables.
        match pair
            .run_drawing(&trial.packet, random)
            .and_then(|()| pair.compare_maps(|def| def.kind.is_hash()))
        {
            Ok(()) => {}
            Err(
                limit @ (Difference::Interpreter(_)
                | Difference::Simulator(sim::Fault { problem: Problem::Runaway(_), .. })),
            ) => {
                last_fault = Some(limit.to_string());
                (pair.simulated, pair.with_other_junk) =
                    (pair.interpreted.clone(), with_other_junk(&pair.interpreted));
            }
            Err(difference) => {
                return Err(Difference::OnMadeUpPacket {
                    packet: trial.packet.clone(),
                    difference: difference.into(),
                });
            }
        }
    }
    match pair.finish()? {
        Agreement { packets: 0, undefined: 0 } => {
            Err(Difference::NotCompared(last_fault.unwrap_or_default()))
        }
        agreement => Ok(agreement),
    }
}

#[cfg(test)]
mod tests {
    use xdpfit_testkit::{corpus, mutants::mutant};

    use super::*;

    fn compare_with(program: &Program, compiled_from: &Program) -> Option<Result<Agreement, Difference>> {
        let verify = |program| xdpfit_verifier_sim::verify(program, &Default::default()).ok();
        let (facts, profile) = (verify(compiled_from)?, Profile::default());
        let compiled = xdpfit_nfp_jit::compile(compiled_from, &facts, &profile, &Default::default()).ok()?;
        Some(on_made_up_packets(program, &verify(program)?, &compiled.image, &profile))
    }

    #[test]
    fn no_right_image_raises_an_alarm() {
        let originals =
            corpus::all().into_iter().filter(|entry| entry.cpu != "v2").map(|entry| entry.program());
        for (program, seed) in originals.zip(0..) {
            assert!(compare_with(&program, &program).unwrap().unwrap().packets > 10, "{}", program.name);
            let changed = mutant(&program, seed);
            compare_with(&changed, &changed).transpose().unwrap_or_else(|error| panic!("{error}\n{changed}"));
        }
    }

    /// The image of a mutant stands for a miscompilation.
    #[test]
    fn an_image_that_the_capture_shows_wrong_is_caught() {
        let case = corpus::get("icmp_echo.v3").case();
        let expected = case.interpret(xdpfit_world::Room::CARD).unwrap();
        let mut caught = 0;
        for seed in 0..60 {
            let mut changed = case.clone();
            changed.program = mutant(&case.program, seed);
            let differs = changed
                .interpret(xdpfit_world::Room::CARD)
                .is_ok_and(|outcome| outcome.check(&expected).is_err());
            if let Some(result) = differs.then(|| compare_with(&case.program, &changed.program)).flatten() {
                assert!(result.is_err(), "{}", changed.program);
                caught += 1;
            }
        }
        assert!(caught >= 10, "{caught}");
    }

    #[test]
    fn bytes_that_were_never_written_prove_nothing() {
        let program = "r0 = *(u32 *)(r10 - 4)\nr0 &= 3\nexit".parse().unwrap();
        let agreement = compare_with(&program, &program).unwrap().unwrap();
        assert!(agreement.undefined > 0 && agreement.packets == 0, "{agreement:?}");
    }
}
