//! Seeded rules against a plain first-match list, in the interpreter, on the simulator and in the kernel.
//!
//! Each rule is generated as text and as a closure over a packet's fields, so the list owes nothing to the product.

use std::net::IpAddr;

use fastrand::Rng;
use xdpfit::loader::{Build, BuiltIn};
use xdpfit::rules::{self, Action, Counters, Policy, Side, Table, compile};
use xdpfit::run::Engine;
use xdpfit::world::{Contents, Entry, Maps, Room, Verdict};
use xdpfit::{Profile, Program};
use xdpfit_testkit::skip;

use crate::packets::*;

type Test = Box<dyn Fn(&Packet) -> bool>;

const KINDS: usize = 19;

fn bits(address: IpAddr) -> (u32, u128) {
    match address {
        IpAddr::V4(address) => (32, address.to_bits().into()),
        IpAddr::V6(address) => (128, address.to_bits()),
    }
}

/// A key with one or two ranges between `values`, for the number that `field` takes from a packet.
fn ranges(
    random: &mut Rng,
    key: &str,
    values: &[u16],
    field: impl Fn(&Packet) -> Option<u16> + 'static,
) -> (String, Test) {
    let range = |_| {
        let (one, other) = (pick(random, values), pick(random, values));
        if random.bool() { one..=one } else { one.min(other)..=one.max(other) }
    };
    let ranges = Vec::from_iter((0..2).map(range));
    let texts = Vec::from_iter(ranges.iter().map(|range| format!("{}-{}", range.start(), range.end())));
    (
        format!("{key} = {texts:?}"),
        Box::new(move |packet| {
            field(packet).is_some_and(|value| ranges.iter().any(|range| range.contains(&value)))
        }),
    )
}

fn prefixes(random: &mut Rng, end: usize) -> (String, Test) {
    let prefixes = Vec::from_iter((0..random.u8(1..4)).map(|_| {
        let address: IpAddr = pick(random, &ADDRESSES).parse().unwrap();
        (address, random.u32(..=bits(address).0))
    }));
    let texts = Vec::from_iter(prefixes.iter().map(|(address, length)| format!("{address}/{length}")));
    let has = move |found: IpAddr| {
        prefixes.iter().any(|&(address, length)| {
            let ((width, wanted), (found_width, found)) = (bits(address), bits(found));
            width == found_width && (wanted ^ found).unbounded_shr(width - length) == 0
        })
    };
    (
        format!("{} = {texts:?}", ["source", "destination"][end]),
        Box::new(move |packet| packet.addresses.is_some_and(|both| has(both[end]))),
    )
}

/// One condition of this kind. Ports count for TCP and UDP, since no rule with ports names a protocol.
fn condition(random: &mut Rng, kind: usize, signatures: &'static [&str]) -> (String, Test) {
    let (bytes, end) = (BYTES.map(u16::from), kind % 2);
    let of_ip = |field: fn(&Packet) -> u16| move |packet: &Packet| packet.addresses.map(|_| field(packet));
    let of = |protocols: [u8; 2], field: fn(&Packet) -> u16| {
        move |packet: &Packet| {
            packet.transport().filter(|protocol| protocols.contains(protocol)).map(|_| field(packet))
        }
    };
    match kind {
        0 | 1 => prefixes(random, end),
        2 => ranges(random, "source_ports", &PORTS, of([6, 17], |packet| packet.ports[0])),
        3 => ranges(random, "ports", &PORTS, of([6, 17], |packet| packet.ports[1])),
        4 => ranges(random, "tcp_flags", &bytes, of([6, 6], |packet| packet.tcp_flags & 0xff)),
        5 => ranges(random, "icmp_type", &bytes, of([1, 58], |packet| packet.ports[0] >> 8)),
        6 => ranges(random, "icmp_code", &bytes, of([1, 58], |packet| packet.ports[0] & 0xff)),
        7 => ranges(random, "protocol", &PROTOCOLS.map(u16::from), of_ip(|packet| packet.protocol.into())),
        8 => ranges(random, "tos", &bytes, of_ip(|packet| packet.tos.into())),
        9 => ranges(random, "ttl", &bytes, of_ip(|packet| packet.ttl.into())),
        10 => ranges(random, "length", &[28, 36, 48, 60, 90], of_ip(|packet| packet.ip_length() as u16)),
        11 => ranges(random, "vlan", &[10, 11, 4095], |packet| Some(packet.tags.first()?.1 & 0xfff)),
        12 => ranges(random, "inner_vlan_priority", &[0, 3, 7], |packet| Some(packet.tags.get(1)?.1 >> 13)),
        13 => ranges(random, "ether_type", &[0x800, 0x806, 0x86dd], |packet| {
            Some(packet.addresses.map_or(0x806, |_| if packet.is_ipv4() { 0x800 } else { 0x86dd }))
        }),
        14 | 15 => {
            let (mac, mask) =
                (pick(random, &MACS), pick(random, &[0xffff_ffff_ffff, 0xffff_ffff_ffff, 0x0100_0000_0003]));
            let [mac_text, mask_text] = [mac, mask].map(|bits| {
                Vec::from_iter(bits.to_be_bytes()[2..].iter().map(|byte| format!("{byte:02x}"))).join(":")
            });
            let key = ["source_mac", "destination_mac"][end];
            (
                format!("{key} = '{mac_text}/{mask_text}'"),
                Box::new(move |packet| (packet.macs[end] ^ mac) & mask == 0),
            )
        }
        16 => {
            let (text, wanted) =
                pick(random, &[("false", None), ("'first'", Some(false)), ("'later'", Some(true))]);
            (
                format!("fragment = {text}"),
                Box::new(move |packet| packet.addresses.is_some() && packet.fragment == wanted),
            )
        }
        17 => {
            let signature = pick(random, signatures);
            (
                format!("signature = '{signature}'"),
                Box::new(move |packet| packet.addresses.is_some() && packet.payload.contains(signature)),
            )
        }
        _ => {
            let (wanted, port) = (pick(random, &ADDRESSES[..5]), pick(random, &PORTS));
            let test = move |packet: &Packet| {
                let differs = packet
                    .addresses
                    .map_or(0, |[source, _]| bits(source).1 ^ bits(wanted.parse().unwrap()).1);
                packet.is_ipv4()
                    && differs & 0xff00_00f0 == 0
                    && packet.transport().is_some()
                    && packet.ports[1] == port
            };
            (
                format!("ethtool = 'flow-type ip4 src-ip {wanted} m 0.255.255.15 dst-port {port}'"),
                Box::new(test),
            )
        }
    }
}

struct Generated {
    policy: Policy,
    tests: Vec<Vec<Test>>,
}

impl Generated {
    /// `count` rules, each with this many conditions of these `kinds`.
    fn new(
        random: &mut Rng,
        kinds: &[usize],
        count: usize,
        conditions: std::ops::RangeInclusive<usize>,
    ) -> Self {
        let signatures = &SIGNATURES[random.usize(..4)..];
        let (mut text, mut tests) =
            (format!("default = '{}'\n", pick(random, &["pass", "drop"])), Vec::new());
        for _ in 0..count {
            let mut kinds = kinds.to_vec();
            random.shuffle(&mut kinds);
            kinds.truncate(random.usize(conditions.clone()));
            // Only the first that implies a protocol stays, but both ports may.
            let about_protocol = kinds.iter().copied().find(|kind| (2..=7).contains(kind));
            kinds.retain(|&kind| {
                !(2..=7).contains(&kind)
                    || Some(kind) == about_protocol
                    || (kind < 4 && about_protocol < Some(4))
            });
            let (lines, rule): (Vec<_>, _) =
                kinds.iter().map(|&kind| condition(random, kind, signatures)).unzip();
            text +=
                &format!("[[rule]]\naction = '{}'\n{}\n", pick(random, &["pass", "drop"]), lines.join("\n"));
            tests.push(rule);
        }
        Self { policy: text.parse().unwrap_or_else(|error| panic!("{error}\n{text}")), tests }
    }

    /// The index of the rule that decides, or one more than the last.
    fn first_match(&self, packet: &Packet) -> usize {
        self.tests.iter().position(|rule| rule.iter().all(|test| test(packet))).unwrap_or(self.tests.len())
    }
}

fn maps_with(program: &Program, contents: &Contents) -> Maps {
    let mut maps = Maps::new(&program.maps).unwrap();
    maps.fill(contents).unwrap();
    maps
}

/// Checks each verdict, and that each rule has counted its own packets.
fn check(name: &str, mut engine: Engine<'_>, rules: &Generated, packets: &[Packet]) {
    let (counters, listing) = (Counters::new(&rules.policy), rules.policy.to_toml());
    let mut expected = vec![0; counters.entries() as usize];
    for packet in packets {
        let counter = counters.numbers()[rules.first_match(packet)];
        let verdict =
            if Counters::action(counter) == Action::Drop { Verdict::XdpDrop } else { Verdict::XdpPass };
        assert_eq!(engine.run(&packet.frame()).unwrap().verdict, verdict, "{name}: {packet:?}\n{listing}");
        expected[2 * counter as usize
            + usize::from(packet.transport() == Some(6) && packet.ports.contains(&80))] += 1;
    }
    let mut found = vec![0; expected.len()];
    for Entry { key, value } in &engine.maps().unwrap().contents()["rules_counters"] {
        found[u32::from_le_bytes(*key.first_chunk().unwrap()) as usize] =
            u64::from_le_bytes(*value.first_chunk().unwrap());
    }
    assert_eq!(found, expected, "{name}\n{listing}");
}

/// Rules of one kind, of a few, and of them all.
fn generate(seed: u64) -> (Generated, Vec<Packet>) {
    let random = &mut Rng::with_seed(seed);
    let few = Vec::from_iter(std::collections::BTreeSet::from_iter((0..4).map(|_| random.usize(..KINDS))));
    let rules = match seed as usize {
        kind @ ..KINDS => Generated::new(random, &[kind], 3, 1..=1),
        KINDS => Generated::new(random, &[0, 1, 2, 3, 8, 9, 10], 900, 7..=7),
        _ if seed.is_multiple_of(4) => Generated::new(random, &Vec::from_iter(0..KINDS), 60, 2..=4),
        _ => Generated::new(random, &few, 12, 1..=3),
    };
    (rules, (0..250).map(|_| Packet::random(random)).collect())
}

#[test]
fn the_interpreter_and_the_kernel_follow_the_list() {
    for seed in 0..29 {
        let (rules, packets) = generate(seed);
        let decide = rules.policy.decider();
        for packet in &packets {
            let name =
                rules.policy.rules().get(rules.first_match(packet)).map_or("default", |rule| rule.name());
            assert_eq!(decide(&packet.frame()).to_string(), name, "{packet:?}\n{}", rules.policy.to_toml());
        }
        for hidden in rules.policy.hidden_rules() {
            assert!(
                packets.iter().all(|packet| decide(&packet.frame()).to_string() != hidden.rule.name()),
                "seed {seed}: {hidden}"
            );
        }
        let compiled = compile(&rules.policy, &Counters::new(&rules.policy)).unwrap();
        for (build, side) in Build::BOTH.into_iter().zip([Side::Second, Side::First]) {
            let program = compiled.specialize(BuiltIn::filter().compiled_form(build).unwrap(), side);
            let (name, maps) = (format!("seed {seed}, {build}"), maps_with(&program, &compiled.contents()));
            check(&name, Engine::interpreter(&program, Room::KERNEL, maps.clone()), &rules, &packets);
            if !skip::without_root() {
                check(
                    &name,
                    Engine::kernel(&program, maps).unwrap_or_else(|error| panic!("{name}: {error}")),
                    &rules,
                    &packets,
                );
            }
        }
    }
}

#[test]
fn what_a_card_is_given_follows_the_list_on_the_simulator() {
    for seed in [3, 17, KINDS as u64, 21, 24] {
        let ((rules, packets), mut profile) = (generate(seed), Profile::default());
        // The last uses every field at once, signatures included.
        profile.code_store += if seed == 24 { 500 } else { 0 };
        let (program, contents) = rules::filter(&rules.policy, Build::V3, &profile).unwrap();
        let assessment = xdpfit::driver_model::assess(&program, &profile);
        assert!(assessment.works(), "seed {seed}: {:?} {:?}", assessment.refusal, assessment.findings);
        check(
            &format!("seed {seed}"),
            Engine::compiled(&program, &profile, maps_with(&program, &contents)).unwrap(),
            &rules,
            &packets,
        );
    }
}

/// Headers that are cut short or spoiled, and the fixed filter as the reference for `[block]`.
#[test]
fn damaged_packets_are_decided_as_by_the_fixed_filter() {
    let policy: Policy =
        "[block]\naddresses = ['10.0.0.1', 'fe80::1']\nports = ['tcp/22']\nsignature = 'x'".parse().unwrap();
    let compiled = compile(&policy, &Counters::new(&policy)).unwrap();
    let program = compiled.specialize(BuiltIn::filter().compiled_form(Build::V3).unwrap(), Side::First);
    let fixed = xdpfit::ObjectFile::built_in("filter").unwrap().into_programs().remove(0);
    let entries = r#"{
        "block_addresses": [{"key": "00000000000000000000ffff0a000001", "value": "01"},
                            {"key": "fe800000000000000000000000000001", "value": "01"}],
        "block_ports": [{"key": "16000600", "value": "01"}],
        "block_signature": [{"key": "00000000",
            "value": "78000000000000000000000000000000ff0000000000000000000000000000008787878787878787"}]}"#;
    let mut reference =
        Engine::interpreter(&fixed, Room::KERNEL, maps_with(&fixed, &serde_json::from_str(entries).unwrap()));
    let mut engine = Engine::interpreter(&program, Room::KERNEL, maps_with(&program, &compiled.contents()));

    let (random, decide) = (&mut Rng::with_seed(8), policy.decider());
    let mut frames = vec![Packet::new("::ffff:10.0.0.1", "::1", 17, [1, 1]).frame()];
    for length in [2047, 2048] {
        frames.push(
            Packet { payload: ".".repeat(length) + "x", ..Packet::new("::2", "::1", 17, [1, 1]) }.frame(),
        );
    }
    frames.extend((0..4000).map(|_| {
        let mut frame = Packet::random(random).frame();
        for _ in 0..random.u8(..4) {
            let index = random.usize(12..frame.len());
            frame[index] = pick(random, &[0, 1, 0x44, 0x4f, 43, 44, 51, 60, 0x81, 0xf0]);
        }
        frame.truncate(random.usize(14..2 * frame.len()));
        frame
    }));
    for frame in frames {
        let verdict = reference.run(&frame).unwrap().verdict;
        assert_eq!(engine.run(&frame).unwrap().verdict, verdict, "{}", hex::encode(&frame));
        assert_eq!(
            decide(&frame).action() == Action::Drop,
            verdict == Verdict::XdpDrop,
            "{}",
            hex::encode(&frame)
        );
    }
}

/// Whichever writes of a change have been made, the side in force is whole.
#[test]
fn tables_that_are_half_way_through_a_change_keep_to_one_side() {
    let random = &mut Rng::with_seed(6);
    for kinds in [&[3][..], &[0], &[0, 1, 3, 9]] {
        let versions = [0, 1].map(|_| Generated::new(random, kinds, 20, 1..=3));
        let compiled =
            versions.each_ref().map(|rules| compile(&rules.policy, &Counters::new(&rules.policy)).unwrap());
        for (rules, (at_rest, side)) in versions.iter().zip(compiled.iter().zip([Side::First, Side::Second]))
        {
            let mut program = at_rest.specialize(BuiltIn::filter().compiled_form(Build::V3).unwrap(), side);
            program
                .maps
                .iter_mut()
                .filter(|def| def.kind.is_hash())
                .for_each(|def| def.max_entries = 1 << 18);
            let mut contents = at_rest.contents();
            contents.insert(
                "rules_switch".to_owned(),
                vec![Entry { key: vec![0; 4], value: vec![side as u8, 0, 0, 0] }],
            );
            for table in Table::ALL {
                let (keys, values) =
                    compiled[0].rows(table).staged(compiled[1].rows(table), Side::First).to_bytes();
                let def = table.def(0);
                let staged = keys.chunks(def.key_size as usize).zip(values.chunks(def.value_size as usize));
                let written = staged
                    .filter(|_| random.bool())
                    .map(|(key, value)| Entry { key: key.to_vec(), value: value.to_vec() });
                contents.entry(def.name).or_default().extend(written);
            }
            let packets = Vec::from_iter((0..200).map(|_| Packet::random(random)));
            check(
                &format!("{side:?}"),
                Engine::interpreter(&program, Room::KERNEL, maps_with(&program, &contents)),
                rules,
                &packets,
            );
        }
    }
}

/// The search takes several bytes at a time, so each start and each end of the payload is tried around a step.
#[test]
fn a_signature_is_found_wherever_it_lies_within_the_depth() {
    for signature in SIGNATURES {
        let policy: Policy = format!("[block]\nsignature = '{signature}'").parse().unwrap();
        let (program, contents) = rules::filter(&policy, Build::V3, &Profile::default()).unwrap();
        let mut engine = Engine::interpreter(&program, Room::KERNEL, maps_with(&program, &contents));
        let mut is_dropped = |payload: String| {
            let packet = Packet { payload, ..Packet::new("10.0.0.1", "10.0.0.2", 17, [1, 2]) };
            engine.run(&packet.frame()).unwrap().verdict == Verdict::XdpDrop
        };
        for (before, after) in
            (0..20).chain(2020..2050).flat_map(|before| (0..10).map(move |after| (before, after)))
        {
            let around = |text: &str| format!("{}{text}{}", ".".repeat(before), ".".repeat(after));
            assert_eq!(
                is_dropped(around(signature)),
                before + signature.len() <= 2048,
                "{signature}, {before}, {after}"
            );
            assert!(
                !is_dropped(around(&signature[1..]))
                    && !is_dropped(around(&signature[..signature.len() - 1]))
            );
        }
    }
}
