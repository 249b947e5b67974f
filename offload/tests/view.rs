//! Ported tries and LRU maps, as user space and packets see them.

use std::collections::BTreeMap;

use fastrand::Rng;
use xdpfit_bpf::{Helper, Insn, Interpreter, Program, interpret};
use xdpfit_nfp::Profile;
use xdpfit_offload::rewrite::{Options, optimize};
use xdpfit_offload::view::{Clocks, Layout, LayoutError, Server, Store, StoreError, View};
use xdpfit_world::{Maps, Room, World};

fn port(text: &str) -> (Program, Layout) {
    let input: Program = text.parse().unwrap_or_else(|error| panic!("{error}"));
    let mut options = Options::default();
    (options.port, options.approximate) = (true, true);
    let mut optimized = optimize(&[input], &Profile::default(), &options).unwrap();
    let result = optimized.programs.remove(0);
    assert!(result.after.offloadable(), "{:?} {:?}", result.after, optimized.obstacles);
    assert_eq!(result.comparison.unreached, []);
    (result.program, optimized.layout)
}

/// A program that takes the packet as a key, and overwrites its first word with the value, or with 0.
fn ported_trie(data_bytes: usize) -> (Program, Layout) {
    let key_size = 4 + data_bytes;
    port(&format!(
        ".map routes lpm_trie key={key_size} value=4 entries=64 flags=1
            r6 = *(u32 *)(r1 + 0)
            r3 = *(u32 *)(r1 + 4)
            r2 = r6
            r2 += 32
            if r2 > r3 goto done
            r1 = map[routes]
            r2 = r6
            call bpf_map_lookup_elem
            r1 = 0
            if r0 == 0 goto answer
            r1 = *(u32 *)(r0 + 0)
        answer:
            *(u32 *)(r6 + 0) = r1
        done:
            w0 = 2
            exit"
    ))
}

fn world_of(program: &Program) -> World {
    World::new(Maps::new(&program.maps).unwrap(), Room::CARD)
}

fn key(length: usize, data: &[u8]) -> Vec<u8> {
    [&(length as u32).to_le_bytes(), data].concat()
}

fn receive(world: &mut World, key: &[u8]) {
    world.receive(&[key, &[0; 32]].concat());
}

fn answer_in(world: &World) -> u32 {
    u32::from_le_bytes(*world.packet.bytes().first_chunk().unwrap())
}

fn answer(program: &Program, world: &mut World, key: &[u8]) -> u32 {
    receive(world, key);
    interpret(program, world).unwrap();
    answer_in(world)
}

/// The reference: prefixes as strings of bits, tried one by one.
#[derive(Clone, Default)]
struct Routes(BTreeMap<String, u32>);

fn bits(key: &[u8]) -> String {
    let all = String::from_iter(key[4..].iter().map(|byte| format!("{byte:08b}")));
    all[..usize::from(key[0])].to_owned()
}

impl Routes {
    fn answer(&self, key: &[u8]) -> u32 {
        let wanted = bits(key);
        let matching = self.0.iter().filter(|(prefix, _)| wanted.starts_with(*prefix));
        matching.max_by_key(|(prefix, _)| prefix.len()).map_or(0, |(_, &value)| value)
    }
}

/// Maps that keep a copy of themselves after each write, and that can stop taking writes.
struct Watched {
    world: World,
    states: Vec<World>,
    writes_left: usize,
}

impl Watched {
    fn write(&mut self, write: impl FnOnce(&mut World) -> Result<(), StoreError>) -> Result<(), StoreError> {
        self.writes_left = self.writes_left.checked_sub(1).ok_or("interrupted")?;
        write(&mut self.world)?;
        self.states.push(self.world.clone());
        Ok(())
    }
}

impl Store for Watched {
    fn lookup(&mut self, map: &str, key: &[u8]) -> Result<Option<Vec<u8>>, StoreError> {
        self.world.lookup(map, key)
    }

    fn update(&mut self, map: &str, key: &[u8], value: &[u8]) -> Result<(), StoreError> {
        self.write(|world| world.update(map, key, value))
    }

    fn delete(&mut self, map: &str, key: &[u8]) -> Result<(), StoreError> {
        self.write(|world| world.delete(map, key))
    }

    fn keys(&mut self, map: &str) -> Result<Vec<Vec<u8>>, StoreError> {
        self.world.keys(map)
    }
}

/// Addresses that differ from one another in a few bits, so that their prefixes nest and part.
fn related_addresses(rng: &mut Rng, bytes: usize) -> Vec<Vec<u8>> {
    let mut addresses = vec![Vec::from_iter((0..bytes).map(|_| rng.u8(..)))];
    while addresses.len() < 8 {
        let mut address = rng.choice(&addresses).unwrap().clone();
        address[rng.usize(..bytes)] ^= 1 << rng.u8(..8);
        addresses.push(address);
    }
    addresses
}

#[test]
fn a_lookup_gives_the_old_or_the_new_answer_after_every_write() {
    for bytes in [1, 3, 4, 6, 16] {
        let (program, layout) = ported_trie(bytes);
        let rng = &mut Rng::with_seed(bytes as u64);
        let addresses = related_addresses(rng, bytes);
        let mut view = View::new(
            layout,
            Watched { world: world_of(&program), states: Vec::new(), writes_left: usize::MAX },
        );
        let (mut routes, mut added) = (Routes::default(), Vec::<Vec<u8>>::new());

        for value in 1..150u32 {
            let before = routes.clone();
            let is_removal = rng.usize(..24) < added.len();
            let changed = match is_removal {
                true => added.swap_remove(rng.usize(..added.len())),
                false => key(rng.usize(..=8 * bytes), rng.choice(&addresses).unwrap()),
            };
            let change = |view: &mut View<Watched>| match is_removal {
                true => view.delete("routes", &changed),
                false => view.update("routes", &changed, &value.to_le_bytes()),
            };
            // Some changes are cut short, and then made again.
            view.store_mut().writes_left = rng.usize(..12);
            if change(&mut view).is_err() {
                view.store_mut().writes_left = usize::MAX;
                change(&mut view).unwrap();
            }
            if is_removal {
                routes.0.remove(&bits(&changed));
            } else {
                routes.0.insert(bits(&changed), value);
                added.push(changed);
            }

            let limits = [8 * bytes, rng.usize(..=8 * bytes)];
            let keys =
                Vec::from_iter(addresses.iter().flat_map(|address| limits.map(|limit| key(limit, address))));
            for mut state in std::mem::take(&mut view.store_mut().states) {
                for key in &keys {
                    assert!(
                        [before.answer(key), routes.answer(key)].contains(&answer(&program, &mut state, key))
                    );
                }
            }
            for key in &keys {
                let expected = routes.answer(key);
                assert_eq!(answer(&program, &mut view.store_mut().world, key), expected);
                assert_eq!(
                    view.lookup("routes", key).unwrap(),
                    (expected != 0).then(|| expected.to_le_bytes().into())
                );
            }
            assert_eq!(view.keys("routes").unwrap().len(), routes.0.len());
        }

        view.store_mut().writes_left = usize::MAX;
        added.iter().for_each(|key| view.delete("routes", key).unwrap());
        assert!(view.store().world.maps.contents().values().all(Vec::is_empty));
    }
}

fn is_at_lookup(machine: &Interpreter<'_>) -> bool {
    machine.program().code[machine.slot()] == Insn::CallHelper { helper: Helper::MAP_LOOKUP_ELEM }
}

#[test]
fn a_removal_in_the_middle_of_a_search_leaves_the_shorter_prefix() {
    let (program, layout) = ported_trie(4);
    let address = [10, 1, 2, 3];
    for lookups_before in 0..7 {
        let mut view = View::new(layout.clone(), world_of(&program));
        view.update("routes", &key(8, &address), &[8, 0, 0, 0]).unwrap();
        view.update("routes", &key(23, &address), &[23, 0, 0, 0]).unwrap();
        let mut world = view.into_store();
        receive(&mut world, &key(32, &address));

        let (mut machine, mut lookups) = (Interpreter::new(&program, &mut world), 0);
        while machine.step().unwrap().is_none() {
            if is_at_lookup(&machine) && lookups == lookups_before {
                let mut host = View::new(layout.clone(), machine.world().maps.clone());
                host.delete("routes", &key(23, &address)).unwrap();
                machine.world_mut().maps = host.into_store();
            }
            lookups += usize::from(is_at_lookup(&machine));
        }
        assert_eq!(answer_in(&world), 8, "after {lookups_before} lookups");
    }
}

#[test]
fn a_search_takes_a_logarithmic_number_of_lookups() {
    for (bytes, most) in [(4, 7), (16, 9)] {
        let (program, layout) = ported_trie(bytes);
        let mut view = View::new(layout, world_of(&program));
        for length in 0..=8 * bytes {
            let address = vec![0xff; bytes];
            view.update("routes", &key(length, &address), &[1, 0, 0, 0]).unwrap();
            receive(view.store_mut(), &key(8 * bytes, &address));
            let (mut machine, mut lookups) = (Interpreter::new(&program, view.store_mut()), 0);
            while machine.step().unwrap().is_none() {
                lookups += usize::from(is_at_lookup(&machine));
            }
            assert!(lookups <= most && answer_in(view.store()) == 1, "/{length} took {lookups}");
            view.delete("routes", &key(length, &address)).unwrap();
        }
    }
}

#[test]
fn a_trie_holds_as_many_prefixes_as_were_declared_and_refuses_bad_keys() {
    let (program, layout) = ported_trie(4);
    let mut view = View::new(layout, world_of(&program));
    // A /31 needs the most nodes.
    let mut add = |first: u8| view.update("routes", &key(31, &[first, 0, 0, 0]), &[1; 4]);
    assert!((0..64).all(|first| add(first).is_ok()) && add(64).is_err());
    assert_eq!(answer(&program, view.store_mut(), &key(32, &[64, 0, 0, 0])), 0);

    let mut error = |key: &[u8]| view.update("routes", key, &[1; 4]).unwrap_err().to_string();
    assert_eq!(error(&key(33, &[0; 4])), "map `routes`: the prefix is longer than the key");
    assert_eq!(error(&[0; 4]), "map `routes`: the key has 4 bytes, but must have 8");
}

/// Records when each packet's first word was last seen.
const LAST_SEEN: &str = "
    .map seen lru_hash key=4 value=8 entries=4
        r2 = *(u32 *)(r1 + 0)
        r3 = *(u32 *)(r1 + 4)
        r4 = r2
        r4 += 4
        if r4 > r3 goto done
        r2 = *(u32 *)(r2 + 0)
        *(u32 *)(r10 - 4) = r2
        call bpf_ktime_get_ns
        *(u64 *)(r10 - 16) = r0
        r1 = map[seen]
        r2 = r10
        r2 += -4
        r3 = r10
        r3 += -16
        r4 = 0
        call bpf_map_update_elem
    done:
        w0 = 2
        exit";

#[test]
fn the_entries_that_have_not_changed_for_longest_are_evicted() {
    let (program, layout) = port(LAST_SEEN);
    assert!(layout.has_clock() && layout.evicted_maps().eq(["seen"]));
    let (mut server, mut view) = (Server::new(layout.clone()), View::new(layout, world_of(&program)));
    let mut evicted = 0;
    for (time, source) in (100..).zip([1, 2, 3, 4, 1, 5, 6]) {
        server.tick(view.store_mut(), Clocks::all(time)).unwrap();
        answer(&program, view.store_mut(), &[source, 0, 0, 0]);
        evicted += server.evict(view.store_mut()).unwrap();
    }
    let entries = Vec::from_iter(view.entries("seen").unwrap().iter().map(|(key, value)| (key[0], value[0])));
    assert_eq!((evicted, entries), (2, vec![(1, 104), (4, 103), (5, 105), (6, 106)]));
}

#[test]
fn a_damaged_or_later_layout_is_refused() {
    let json = port(LAST_SEEN).1.to_json();
    assert_eq!(Layout::from_json(json.as_bytes()).unwrap().to_json(), json);
    assert_eq!(Layout::from_json(br#"{"version": 2, "maps": 7}"#), Err(LayoutError::Version(2)));
    for length in 0..json.len() {
        assert!(matches!(Layout::from_json(&json.as_bytes()[..length]), Err(LayoutError::Damaged(_))));
    }
}
