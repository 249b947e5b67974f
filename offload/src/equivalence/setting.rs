//! What is the same in every trial: the machine that the programs run on, and the sizes of their maps.

use xdpfit_bpf::{MapDef, MapId, Program};
use xdpfit_world::{Maps, MapsTooLarge, Room, Storage, World};

use crate::options::Options;
use crate::view::Layout;

/// A hash table of this many entries is quick to fill, so that an insertion fails.
pub(super) const SMALL_TABLE: u32 = 64;
/// An array can still be indexed by a port. A larger one would only take longer to compare.
const SMALL_ARRAY: u32 = 1 << 17;
/// No trial fills an LRU map of this size. What is evicted is allowed to differ.
const ROOMY_LRU: u32 = 1 << 16;
/// An index that is not 0 or 1, which a wrong rewrite might give too.
const SOME_INTERFACE: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub(super) room: Room,
    pub(super) interface: u32,
    queue: u32,
    cpu: u32,
}

impl Machine {
    /// The machine that ported programs take themselves to be on.
    pub(super) fn new(room: Room, options: &Options) -> Self {
        let interface = options.interface_index.unwrap_or(SOME_INTERFACE);
        Self { room, interface, queue: options.queue_index, cpu: options.cpu }
    }

    pub(super) fn world(self, program: &Program) -> Result<World, MapsTooLarge> {
        let mut world = World::new(Maps::new(&program.maps)?, self.room);
        (world.ifindex, world.rx_queue, world.cpu) = (self.interface, self.queue, self.cpu);
        world.makes_up_routes = true;
        Ok(world)
    }
}

/// Copies of the programs, with maps of sizes that suit a test, and with the tail calls that the user named.
pub(super) fn prepare(
    input: &Program,
    results: &[&Program],
    layout: &Layout,
    options: &Options,
) -> (Program, Vec<Program>) {
    let (mut input, mut results) = (input.clone(), Vec::from_iter(results.iter().copied().cloned()));
    for (map, def) in (0..).map(MapId).zip(&mut input.maps) {
        let declared =
            options.max_entries.get(&map).copied().filter(|_| options.port).unwrap_or(def.max_entries);
        def.max_entries = entries_for_test(def, declared);
        let sides = [&*def.name].into_iter().chain(layout.twin_of(&def.name).map(|twin| &*twin.card));
        let names = Vec::from_iter(
            sides.flat_map(|name| layout.find(name).map_or(vec![name], |ported| ported.map_names())),
        );
        for holder in results
            .iter_mut()
            .flat_map(|result| &mut result.maps)
            .filter(|holder| names.contains(&&*holder.name))
        {
            if holder.max_entries == declared || def.kind.storage() == Storage::LruHash {
                holder.max_entries = def.max_entries;
            }
        }
    }
    for (map, callees) in options.tail_calls.iter().filter(|_| options.port) {
        input.maps[map.index()].values =
            callees.iter().map(|(&index, callee)| (index, callee.name.clone())).collect();
        input.tail_callees = callees.values().chain(&*input.tail_callees).cloned().collect();
    }
    (input, results)
}

fn entries_for_test(def: &MapDef, declared: u32) -> u32 {
    match def.kind.storage() {
        Storage::Hash if def.kind.is_hash() => declared.min(SMALL_TABLE),
        Storage::Array => declared.min(SMALL_ARRAY),
        Storage::LruHash => ROOMY_LRU,
        _ => declared,
    }
}
