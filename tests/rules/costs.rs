//! What rules cost on a card, through the stock driver.

use std::net::{Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use xdpfit::bpf::{Helper, Insn, Interpreter};
use xdpfit::loader::{Build, BuiltIn};
use xdpfit::rules::{self, Counters, Limit, Policy, Side, compile};
use xdpfit::world::{Contents, Maps, Room, World};
use xdpfit::{Profile, Program};
use xdpfit_testkit::{nfp_ref, skip};

use crate::packets::Packet;

/// What libkefir's program for one port takes.
const LIBKEFIR_WORDS: u32 = 269;

struct Filter {
    program: Program,
    contents: Contents,
    words: u32,
}

impl Filter {
    fn of(text: &str) -> Self {
        let profile = Profile::default();
        let (program, contents) = rules::filter(&text.parse().unwrap(), Build::V3, &profile).unwrap();
        let assessment = xdpfit::driver_model::assess(&program, &profile);
        assert!(assessment.works(), "{:?} {:?}", assessment.refusal, assessment.findings);
        let filter = Self { words: assessment.image_size().unwrap().words, program, contents };
        println!("{} words, {} entries", filter.words, filter.contents.values().map(Vec::len).sum::<usize>());
        filter
    }

    /// The most that any of the packets makes, the counter's included.
    fn lookups(&self, packets: &[Packet]) -> usize {
        let mut maps = Maps::new(&self.program.maps).unwrap();
        maps.fill(&self.contents).unwrap();
        let mut world = World::new(maps, Room::KERNEL);
        let count = |packet: &Packet| {
            world.receive(&packet.frame());
            let (mut interpreter, mut lookups) = (Interpreter::new(&self.program, &mut world), 0);
            loop {
                let insn = self.program.code[interpreter.slot()];
                lookups += usize::from(insn == Insn::CallHelper { helper: Helper::MAP_LOOKUP_ELEM });
                if interpreter.step().unwrap().is_some() {
                    return lookups;
                }
            }
        };
        let most = packets.iter().map(count).max().unwrap();
        println!("{most} lookups");
        most
    }
}

const ONE_PORT: &str = "[[rule]]\naction = 'drop'\nprotocol = 'tcp'\nports = '23'";

#[test]
fn one_port_takes_fewer_words_than_with_libkefir_and_ten_thousand_no_more() {
    let words = Filter::of(ONE_PORT).words;
    assert!(words < LIBKEFIR_WORDS, "{words}");
    for line in [
        "flower = 'protocol ip flower ip_proto tcp dst_port 23 action drop'",
        "ethtool = 'flow-type tcp4 dst-port 23 action -1'",
    ] {
        let words = Filter::of(&format!("[[rule]]\n{line}")).words;
        assert!(words < LIBKEFIR_WORDS, "{line}: {words}");
    }
    let ranges = Vec::from_iter((0..10_000).map(|index| format!("{}-{}", 6 * index, 6 * index + index % 4)));
    assert_eq!(Filter::of(&ONE_PORT.replace("'23'", &format!("{ranges:?}"))).words, words);
    let rules = Vec::from_iter(ranges.iter().map(|range| ONE_PORT.replace("23", range)));
    assert_eq!(Filter::of(&rules.join("\n")).words, words);
}

#[test]
fn a_hundred_thousand_prefixes_take_four_lookups_and_the_counters() {
    let mut random = Rng::with_seed(1);
    // None is inside another, which would make it cheaper.
    let prefixes = Vec::from_iter(
        (0..100_000).map(|index| (Ipv4Addr::from(index << 15 | random.u32(..1 << 15)), random.u32(17..=32))),
    );
    let list = Vec::from_iter(prefixes.iter().map(|(address, length)| format!("{address}/{length}")));
    let filter = Filter::of(&format!("[block]\naddresses = {list:?}"));
    let packets = Vec::from_iter(
        prefixes[..500].iter().map(|(address, _)| Packet::new(&address.to_string(), "10.0.0.1", 6, [1, 2])),
    );
    assert!(filter.words <= 1000 && filter.lookups(&packets) <= 4 + 1);
}

/// Rules that each combine both addresses, of both families, and both ports; and packets that reach deep into them.
fn combined_rules(count: usize) -> (String, Vec<Packet>) {
    let (mut random, mut text, mut packets) = (Rng::with_seed(2), String::new(), Vec::new());
    for _ in 0..count {
        let ipv4 = [0, 1].map(|_| Ipv4Addr::from(random.u32(..1 << 20)).to_string());
        let ipv6 =
            [0, 1].map(|_| Ipv6Addr::from(1 << 125 | random.u128(..) >> random.u32(3..128)).to_string());
        let ports = [0, 1].map(|_| random.u16(..60_000));
        text += "[[rule]]\naction = 'drop'\n";
        for (end, (address, port)) in
            [("source", "source_ports"), ("destination", "ports")].into_iter().enumerate()
        {
            text += &format!(
                "{address} = ['{}/{}', '{}/{}']\n",
                ipv4[end],
                random.u8(8..=32),
                ipv6[end],
                random.u8(8..=128)
            );
            text += &format!("{port} = '{}-{}'\n", ports[end], ports[end] + random.u16(..2000));
        }
        packets
            .extend([ipv4, ipv6].map(|[source, destination]| Packet::new(&source, &destination, 6, ports)));
    }
    (text, packets)
}

#[test]
fn three_hundred_rules_of_four_fields_take_24_lookups_and_a_thousand_fit() {
    let (text, packets) = combined_rules(300);
    assert!(Filter::of(&text).lookups(&packets) <= 24);
    let (text, packets) = combined_rules(1000);
    let thousand = Filter::of(&text);
    assert!(thousand.words as usize <= Profile::default().code_store && thousand.lookups(&packets) <= 31);

    if !skip::without_nfp_ref() {
        let filters = [
            thousand,
            Filter::of(ONE_PORT),
            Filter::of("[block]\naddresses = '10.0.0.0/8'\nsignature = 'evil'"),
        ];
        for (filter, real) in
            filters.iter().zip(nfp_ref::offload_programs(filters.iter().map(|filter| &filter.program), false))
        {
            assert_eq!((real.accepted, real.nfp_insns), (true, filter.words as usize), "{}", real.reason);
        }
    }
}

#[test]
fn rules_that_do_not_fit_the_card_are_refused_with_its_limit() {
    let policy: Policy = ONE_PORT.parse().unwrap();
    let form = BuiltIn::filter().compiled_form(Build::V3).unwrap();
    let program = compile(&policy, &Counters::new(&policy)).unwrap().specialize(form, Side::First);
    let mut profile = Profile::default();
    profile.code_store = 100;
    let refusal = rules::for_card(program, &profile).unwrap_err().to_string();
    assert!(refusal.contains("do not fit the card") && refusal.contains("100"), "{refusal}");
}

#[test]
fn rules_past_a_limit_are_refused_with_it() {
    let limit = |count, rule: fn(usize) -> String| {
        let text = String::from_iter(
            (0..count).map(|index| format!("[[rule]]\naction = 'drop'\n{}\n", rule(index))),
        );
        let policy: Policy = text.parse().unwrap();
        compile(&policy, &Counters::new(&policy)).unwrap_err()
    };
    assert_eq!(limit(5, |index| format!("signature = 'a{index}'")), Limit::Signatures(5));
    assert_eq!(
        limit(385, |index| format!("signature = 'a'\nports = {index}")),
        Limit::RulesWithSignature(385)
    );
    assert_eq!(limit(4609, |index| format!("ttl = 1\nports = {index}")), Limit::CombinedRules(4609));
    const MASK: &str = "101:101:101:101:101:101:101:101";
    assert_eq!(
        limit(1, |_| format!("ethtool = 'flow-type ip6 src-ip :: m {MASK} dst-ip :: m {MASK}'")),
        Limit::Fields(33)
    );
}
