//! The interpreter's helpers and kinds of map, on seeded programs, against the running kernel.
//!
//! Each program makes a run of calls with random arguments, and writes every result into the packet.

use std::fmt::Write;

use fastrand::Rng;
use xdpfit_bpf::{MapId, Program, interpret};
use xdpfit_testkit::{Case, skip};
use xdpfit_world::{Maps, Redirect, Room, Verdict, World};

const SEEDS: u64 = 40;
const CALLS: usize = 40;
/// The packet has this many random bytes, and then room for the results.
const INPUT: usize = 64;
const LENGTH: usize = 1024;

/// A program being written. R6 is the context, R7 the packet, and the top 64 bytes of the stack are a copy
/// of the packet's first.
struct Script {
    rng: Rng,
    text: String,
    results: usize,
}

impl Script {
    fn new(seed: u64, declarations: &str) -> Self {
        let mut text = format!(
            "{declarations}
            r6 = r1
            r7 = *(u32 *)(r6 + 0)
            r1 = *(u32 *)(r6 + 4)
            r2 = r7
            r2 += {LENGTH}
            if r2 > r1 goto done\n"
        );
        for at in (0..INPUT).step_by(8) {
            writeln!(text, "r1 = *(u64 *)(r7 + {at})\n*(u64 *)(r10 - {}) = r1", INPUT - at).unwrap();
        }
        Self { rng: Rng::with_seed(seed), text, results: 0 }
    }

    fn emit(&mut self, lines: &str) {
        writeln!(self.text, "{lines}").unwrap();
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// Calls `helper`. An argument is a number, a map, a register, or `fp-N` for a place on the stack.
    fn call(&mut self, helper: &str, arguments: &str) {
        for (number, argument) in (1..).zip(arguments.split_whitespace()) {
            match argument.strip_prefix("fp") {
                Some(offset) => self.emit(&format!("r{number} = r10\nr{number} += {offset}")),
                None => self.emit(&format!("r{number} = {argument}")),
            }
        }
        self.emit(&format!("call bpf_{helper}"));
    }

    fn keep(&mut self) {
        self.emit(&format!("*(u64 *)(r7 + {}) = r0", 2 * INPUT + 8 * self.results));
        self.results += 1;
    }

    fn call_and_keep(&mut self, helper: &str, arguments: &str) {
        self.call(helper, arguments);
        self.keep();
    }

    /// Runs `lines` unless R0 is null, and then keeps R0.
    fn unless_null(&mut self, lines: &str) {
        self.emit(&format!("if r0 == 0 goto null{0}\n{lines}\nnull{0}:", self.results));
        self.keep();
    }

    /// Ends the program by copying its stack to the packet. `rest` has other functions and entries.
    fn check(mut self, rest: &str) {
        for at in (0..INPUT).step_by(8) {
            self.emit(&format!("r1 = *(u64 *)(r10 - {})\n*(u64 *)(r7 + {}) = r1", INPUT - at, INPUT + at));
        }
        self.emit(&format!("done: r0 = 2\nexit\n{rest}"));
        for fill in [None, None, Some(0), Some(0xff)] {
            let bytes = Vec::from_iter((0..INPUT).map(|_| fill.unwrap_or_else(|| self.rng.u8(..))));
            self.emit(&format!(";packet {} ..{LENGTH}", hex::encode(bytes)));
        }
        check_against_kernel(&self.text);
    }
}

fn check_against_kernel(text: &str) {
    let case: Case = text.parse().unwrap();
    let expected = case.run_in_kernel().unwrap_or_else(|error| panic!("{error:?}\n{text}"));
    if let Err(difference) = case.interpret(Room::KERNEL).and_then(|outcome| outcome.check(&expected)) {
        panic!("{difference}\n{text}");
    }
}

/// Checks a program for each seed, in which `step` writes each call.
fn check_scripts(declarations: &str, rest: &str, step: impl Fn(&mut Script)) {
    if skip::without_root() {
        return;
    }
    for seed in 0..SEEDS {
        let mut script = Script::new(seed, declarations);
        (0..CALLS).for_each(|_| step(&mut script));
        script.check(rest);
    }
}

#[test]
fn checksum_differences() {
    check_scripts("", "", |script| {
        let sizes = [0, 0, 4, 8, 20, 32, 1, 2, 7];
        let (from, to, any) = (script.pick(&sizes), script.pick(&sizes), script.rng.i32(..));
        let seed = script.pick(&[0, -1, 0xffff, any]);
        script.call_and_keep("csum_diff", &format!("fp-64 {from} fp-32 {to} {seed}"));
    });
}

#[test]
fn copies_from_and_to_the_packet() {
    check_scripts("", "", |script| {
        let offset = script.pick(&[0, 1, 13, 40, LENGTH as i32 - 8, LENGTH as i32, 0xffff, 0x10000, -1]);
        let helper = script.pick(&["xdp_load_bytes", "xdp_store_bytes"]);
        let (place, length) = (script.rng.u32(16..=64), script.rng.u32(1..=16));
        script.call_and_keep(helper, &format!("r6 {offset} fp-{place} {length}"));
        script.call_and_keep("xdp_get_buff_len", "r6");
    });
}

#[test]
fn comparisons_of_strings() {
    check_scripts(".rodata text size=8 6162ff6162", "", |script| {
        let start = script.rng.usize(..6);
        for at in 0..8 {
            let same = b"ab\xffab\0\0\0\0\0\0\0\0\0"[start + at];
            let byte = script.pick(&[same, same, same, same, 0, b'a', 0x80]);
            script.emit(&format!("*(u8 *)(r10 - {}) = {byte}", 8 - at));
        }
        let length = script.rng.u32(1..=8);
        script.call_and_keep("strncmp", &format!("fp-8 {length} &map[text]+{start}"));
    });
}

#[test]
fn updates_lookups_and_deletions_in_each_kind_of_map() {
    // The kernel's LRU maps evict before they are full, so these have room to spare.
    for shape in [
        "array key=4 value=8 entries=4",
        "array key=4 value=8 entries=4 lock=4",
        "percpu_array key=4 value=8 entries=4",
        "hash key=8 value=8 entries=6",
        "hash key=8 value=8 entries=6 lock=4",
        "percpu_hash key=8 value=8 entries=6",
        "lru_hash key=8 value=8 entries=4096",
        "lru_percpu_hash key=8 value=8 entries=4096",
        "lpm_trie key=6 value=8 entries=6 flags=1",
    ] {
        check_scripts(&format!(".map m {shape}"), "", |script| {
            let is_trie = shape.starts_with("lpm");
            let first = if is_trie { script.pick(&[0, 1, 7, 8, 9, 16, 16, 17]) } else { script.rng.u32(..6) };
            let second = script.pick(&[0, 0x80, 0x8080]);
            script.emit(&format!("*(u32 *)(r10 - 72) = {first}\n*(u32 *)(r10 - 68) = {second}"));
            let (value, flags) = (8 * script.rng.u32(1..=8), script.pick(&[0, 0, 0, 1, 2, 3, 4, 5, 6, 8]));
            match script.rng.u8(..5) {
                0 | 1 => script.call_and_keep("map_update_elem", &format!("map[m] fp-72 fp-{value} {flags}")),
                2 => script.call_and_keep("map_delete_elem", "map[m] fp-72"),
                _ => {
                    script.call("map_lookup_elem", "map[m] fp-72");
                    let locked = "r8 = r0\nr1 = r8\nr1 += 4\ncall bpf_spin_lock\nr1 = r8\nr1 += 4\ncall bpf_spin_unlock\nr0 = r8";
                    let start = if shape.contains("lock") { locked } else { "" };
                    script.unless_null(&format!(
                        "{start}\nr1 = 1\nlock *(u32 *)(r0 + 0) += w1\nr0 = *(u32 *)(r0 + 0)"
                    ));
                }
            }
        });
    }
}

#[test]
fn queues_and_stacks() {
    for kind in ["queue", "stack"] {
        check_scripts(&format!(".map m {kind} key=0 value=8 entries=3"), "", |script| {
            let (value, flags) = (8 * script.rng.u32(1..=8), script.pick(&[0, 0, 2, 2, 1, 3]));
            let helper = script.pick(&["push", "push", "pop", "peek"]);
            script.call_and_keep(&format!("map_{helper}_elem"), &format!("map[m] fp-{value} {flags}"));
        });
    }
}

#[test]
fn ring_buffers() {
    check_scripts(".map ring ringbuf key=0 value=0 entries=4096", "", |script| {
        let (size, flags) = (script.pick(&[1, 8, 13, 64]), script.pick(&[0, 0, 0, 1, 2, 4]));
        if script.rng.bool() {
            return script.call_and_keep("ringbuf_output", &format!("map[ring] fp-64 {size} {flags}"));
        }
        // A large record is only reserved, to fill the ring. While a small one is open, another is sent.
        let large = script.pick(&[0, 0, 0, 800]);
        script.call("ringbuf_reserve", &format!("map[ring] {} {flags}", 8 + large));
        let end = if large == 0 { script.pick(&["submit", "submit", "discard"]) } else { "discard" };
        script.unless_null(&format!(
            "r8 = r0\nr1 = *(u64 *)(r10 - 8)\n*(u64 *)(r8 + 0) = r1
            r1 = map[ring]\nr2 = r10\nr2 += -16\nr3 = 3\nr4 = 0\ncall bpf_ringbuf_output
            r1 = r8\nr2 = 0\ncall bpf_ringbuf_{end}\nr0 = 1"
        ));
    });
}

#[test]
fn loops_with_callbacks() {
    let callbacks = "
        add: r3 = *(u64 *)(r2 + 0)\nr3 += r1\n*(u64 *)(r2 + 0) = r3\nr0 = 0\nif r1 != 6 goto +1\nr0 = 1\nexit
        visit: r1 = *(u32 *)(r2 + 0)\nr0 = *(u64 *)(r3 + 0)\nr0 += r1\n*(u64 *)(r3 + 0) = r0
            lock *(u64 *)(r4 + 0) += r0\nr0 = 0\nexit
        ;entry table 05000000 0100000000000000
        ;entry table 09000000 0200000000000000";
    let maps = ".map table hash key=4 value=8 entries=4\n.map list array key=4 value=8 entries=3";
    if skip::without_root() {
        return;
    }
    for seed in 0..SEEDS {
        let mut script = Script::new(seed, maps);
        for _ in 0..3 {
            let (count, flags) =
                (script.pick(&[0, 1, 5, 7, 100, 1 << 23, (1 << 23) + 1]), script.pick(&[0, 0, 0, 1]));
            script.call_and_keep("loop", &format!("{count} &add fp-8 {flags}"));
            let map = script.pick(&["table", "list"]);
            script.call_and_keep("for_each_map_elem", &format!("map[{map}] &visit fp-16 {flags}"));
        }
        script.check(callbacks);
    }
}

#[test]
fn numeric_iterators() {
    if skip::without_root() {
        return;
    }
    let (min, max) = (i32::MIN, i32::MAX);
    for (start, end) in [(0, 10), (-3, 4), (5, 5), (6, 5), (0, (1 << 23) + 1), (max - 2, max), (min, min + 2)]
    {
        let mut script = Script::new(0, "");
        script.call("iter_num_new", &format!("fp-72 {start} {end}"));
        script.emit("w0 = w0");
        script.keep();
        script.emit("next:");
        script.call("iter_num_next", "fp-72");
        script.emit(
            "if r0 == 0 goto drained\nr0 = *(u32 *)(r0 + 0)\nr1 = *(u64 *)(r10 - 8)\nr1 *= 3\nr1 += r0",
        );
        script.emit("*(u64 *)(r10 - 8) = r1\ngoto next\ndrained:");
        script.call("iter_num_destroy", "fp-72");
        script.check("");
    }
}

const REDIRECT_MAPS: &str = "
    .map ports devmap key=4 value=4 entries=4
    .map named devmap_hash key=4 value=4 entries=4
    .map cpus cpumap key=4 value=4 entries=1
    .map sockets xskmap key=4 value=4 entries=4
    ;entry ports 01000000 01000000
    ;entry named 09000000 01000000
    ;entry cpus 00000000 40000000";

#[test]
fn the_results_of_redirects_and_what_the_machine_tells() {
    check_scripts(REDIRECT_MAPS, "", |script| {
        let (map, key) = (script.pick(&["ports", "named", "cpus", "sockets"]), script.pick(&[0, 1, 9]));
        let flags = script.pick(&[0, 0, 1, 2, 3, 4, 8, 16, 26, 32]);
        match script.rng.u8(..6) {
            0 => script.call_and_keep("redirect", &format!("{key} {flags}")),
            1 if map != "cpus" && map != "sockets" => {
                script.emit(&format!("*(u32 *)(r10 - 72) = {key}"));
                script.call("map_lookup_elem", &format!("map[{map}] fp-72"));
                script.unless_null("r0 = *(u32 *)(r0 + 0)");
            }
            2 => {
                let field = script.pick(&[12, 16]);
                script.emit(&format!("r0 = *(u32 *)(r6 + {field})"));
                script.keep();
            }
            _ => script.call_and_keep("redirect_map", &format!("map[{map}] {key} {flags}")),
        }
    });
}

#[test]
fn route_lookups_refuse_the_same_arguments() {
    check_scripts("", "", |script| {
        let (family, size, flags) = script.pick(&[(0, 64, 0), (7, 64, 1), (2, 60, 0), (10, 64, 1 << 20)]);
        script.emit(&format!("*(u8 *)(r10 - 64) = {family}\n*(u32 *)(r10 - 56) = 1"));
        script.call_and_keep("fib_lookup", &format!("r6 fp-64 {size} {flags}"));
    });
}

#[test]
fn tail_calls_and_maps_of_maps_follow_their_values() {
    if skip::without_root() {
        return;
    }
    // The first byte picks a slot. `again` counts until the kernel's limit stops it.
    for entry in ["call pick\nr0 += 1\nexit\npick:", ""] {
        let text = format!(
            ".map stages prog_array key=4 value=4 entries=4 values=(0=again 2=inner)
            .map tables array_of_maps key=4 value=4 entries=2 inner=(array key=4 value=8 entries=1) values=(1=table)
            .map table array key=4 value=8 entries=1
            .data count size=8
            {entry}
                r2 = *(u32 *)(r1 + 0)\nr3 = *(u32 *)(r1 + 4)\nr4 = r2\nr4 += 1\nif r4 > r3 goto out
                r3 = *(u8 *)(r2 + 0)\nr2 = map[stages]\ncall bpf_tail_call
            out: r0 = 2\nexit
            .program again
                r2 = &map[count]\nr3 = 1\nlock *(u64 *)(r2 + 0) += r3
                r2 = map[stages]\nr3 = 0\ncall bpf_tail_call\nr0 = 1\nexit
            .program inner
                *(u64 *)(r10 - 8) = 1\nr1 = map[tables]\nr2 = r10\nr2 += -8\ncall bpf_map_lookup_elem
                if r0 == 0 goto out\nr1 = r0\nr2 = r10\nr2 += -4\ncall bpf_map_lookup_elem
                if r0 == 0 goto out\n*(u8 *)(r0 + 0) = 7
            out: r0 = 0\nexit
            ;packet 00 ..64\n;packet 01 ..64\n;packet 02 ..64\n;packet 09 ..64"
        );
        check_against_kernel(&text);
        let case: Case = text.parse().unwrap();
        let maps = case.interpret(Room::KERNEL).unwrap().maps;
        assert_eq!((maps["count"][0].value[0], maps["table"][0].value[0]), (33, 7));
        assert_eq!(case.program.to_string().parse::<Program>().unwrap(), case.program);
    }
}

fn run(text: &str, prepare: impl FnOnce(&mut World)) -> (Verdict, World) {
    let case: Case = text.parse().unwrap();
    let mut world = World::new(case.initial_maps(), Room::KERNEL);
    world.receive(&[0; 64]);
    prepare(&mut world);
    (interpret(&case.program, &mut world).unwrap(), world)
}

#[test]
fn the_last_redirect_gives_the_target() {
    let by_map =
        |map, key, flags| format!("r1 = map[{map}]\nr2 = {key}\nr3 = {flags}\ncall bpf_redirect_map");
    for (call, target) in [
        (String::new(), Some(Redirect::Device(5))),
        (by_map("named", 9, 0), Some(Redirect::Device(1))),
        (by_map("cpus", 0, 0), Some(Redirect::Cpu(0))),
        (by_map("ports", 0, 8), Some(Redirect::Devices(vec![1]))),
        (by_map("ports", 0, 24), Some(Redirect::Devices(vec![]))),
        (by_map("ports", 0, 2), None),
    ] {
        let text = format!("{REDIRECT_MAPS}\nr1 = 5\nr2 = 0\ncall bpf_redirect\n{call}\nexit");
        let (verdict, world) = run(&text, |_| {});
        assert_eq!((verdict == Verdict::XdpRedirect, world.redirect), (target.is_some(), target), "{call}");
    }
}

#[test]
fn the_caller_sets_the_clock_the_cpu_and_the_interface() {
    let text = ".data seen size=4\nr6 = &map[seen]
        r0 = *(u32 *)(r1 + 12)\n*(u8 *)(r6 + 0) = r0\nr0 = *(u32 *)(r1 + 16)\n*(u8 *)(r6 + 1) = r0
        call bpf_ktime_get_ns\n*(u8 *)(r6 + 2) = r0\ncall bpf_get_smp_processor_id\n*(u8 *)(r6 + 3) = r0\nexit";
    let (_, world) =
        run(text, |world| (world.ifindex, world.rx_queue, world.clock, world.cpu) = (4, 5, 6, 7));
    assert_eq!(world.maps.entries(MapId(0))[0].1, [4, 5, 6, 7]);
}

#[test]
fn a_full_lru_map_evicts_what_was_used_longest_ago() {
    let text = ".map m lru_hash key=1 value=1 entries=2\n;entry m 01 01\n;entry m 02 02
        *(u8 *)(r10 - 1) = 1\nr1 = map[m]\nr2 = r10\nr2 += -1\ncall bpf_map_lookup_elem
        *(u8 *)(r10 - 1) = 3\nr1 = map[m]\nr2 = r10\nr2 += -1\nr3 = r2\nr4 = 0\ncall bpf_map_update_elem\nexit";
    let (_, world) = run(text, |_| {});
    assert_eq!(world.maps.entries(MapId(0)), [(vec![1], &[1u8][..]), (vec![3], &[3][..])]);
}

#[test]
fn made_up_routes_have_every_outcome_and_never_change() {
    let mut world = World::new(Maps::default(), Room::KERNEL);
    world.makes_up_routes = true;
    let ask = |host: u8| {
        let mut params = [0; 64];
        (params[0], params[35]) = (2, host);
        (world.look_up_route(&mut params, 0).unwrap(), params)
    };
    let results = std::collections::BTreeSet::from_iter((0..=255).map(|host| ask(host).0));
    assert!(results.into_iter().eq(0..=8));
    assert!((0..=255).all(|host| ask(host) == ask(host)));
}
