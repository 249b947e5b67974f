//! A made-up packet, with the entries and the host's state that take it down one path.

use xdpfit_bpf::{Fault, Helper, Insn, Interpreter, MapDef, MapId, Reg, Slot};
use xdpfit_world::{Storage, Verdict, World};

use super::coverage::Coverage;
use super::listing::Listing;

/// One packet to run, and all else that decides its path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trial {
    /// The packet: 14 to 2,047 bytes.
    pub packet: Vec<u8>,
    /// The map, key and value of all that is in hash tables and tries, and of what the run reads in arrays.
    pub entries: Vec<(MapId, Vec<u8>, Vec<u8>)>,
    /// The time in nanoseconds.
    pub clock: u64,
    /// What the first calls of `bpf_get_prandom_u32` return.
    pub random: Vec<u32>,
}

impl Trial {
    /// Leaves just this trial's entries in the hash tables and tries, sets the clock, and has the packet arrive.
    pub fn prepare(&self, world: &mut World) {
        let tables = world.maps.defs().filter(|(_, def)| is_table(def)).map(|(map, _)| map);
        for map in Vec::from_iter(tables) {
            world.maps.clear(map);
        }
        for (map, key, value) in &self.entries {
            // A table may be full. That is a state worth running in, too.
            let _ = world.maps.update(*map, key, value, 0);
        }
        self.deliver(world);
    }

    pub(super) fn deliver(&self, world: &mut World) {
        world.receive(&self.packet);
        world.clock = self.clock;
    }

    /// Interprets the first program and then, as long as the packet is passed, the next. They get this trial's
    /// random numbers. Also returns the instructions that each has run.
    pub(super) fn run(
        &self,
        programs: &[Coverage<'_>],
        world: &mut World,
    ) -> Result<(Verdict, Vec<Vec<Slot>>), Fault> {
        let (mut random, mut verdict, mut paths) =
            (self.random.iter().copied(), Verdict::XdpPass, Vec::new());
        for program in programs {
            if verdict == Verdict::XdpPass {
                let (outcome, path) = run_one(&program.listing, world, &mut random)?;
                verdict = outcome;
                paths.push(path);
            }
        }
        Ok((verdict, paths))
    }
}

fn run_one(
    listing: &Listing<'_>,
    world: &mut World,
    random: &mut impl Iterator<Item = u32>,
) -> Result<(Verdict, Vec<Slot>), Fault> {
    let (mut machine, mut path) = (Interpreter::new(listing.first(), world), Vec::new());
    loop {
        path.push(listing.position(&machine));
        let insn = machine.program().code.get(machine.slot());
        if let Some(result) = machine.step()? {
            return Ok((Verdict::new(listing.first().kind, result as u32), path));
        }
        if matches!(insn, Some(Insn::CallHelper { helper: Helper::GET_PRANDOM_U32 }))
            && let Some(number) = random.next()
        {
            machine.set_reg(Reg::R0, number.into());
        }
    }
}

/// Whether the map has entries that come and go.
pub(super) fn is_table(def: &MapDef) -> bool {
    def.kind.holds_bytes()
        && matches!(def.kind.storage(), Storage::Hash | Storage::LruHash | Storage::Trie | Storage::Slots)
}
