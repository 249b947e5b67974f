//! Both builds of the filter, with rules as the loader encodes them, in the interpreter and in the kernel.

use std::net::IpAddr;

use xdpfit_bpf::Object;
use xdpfit_testkit::{Case, skip};
use xdpfit_world::{Contents, Entry, Room, Verdict};

use super::layout::{SCAN_DEPTH, TCP, Tally, UDP};
use super::{Rule, Rules, Table};
use crate::sys::Entries;
use crate::{Build, BuiltIn};

const FRIENDS: [&str; 2] = ["192.0.2.1", "2001:db8::1"];
const STRANGERS: [&str; 2] = ["192.0.2.7", "2001:db8::7"];
const ICMP: u8 = 1;

fn ethernet(ether_type: u16, rest: &[u8]) -> Vec<u8> {
    [&[2; 12][..], &ether_type.to_be_bytes(), rest].concat()
}

fn tagged(frame: &[u8], tags: usize) -> Vec<u8> {
    let tags = (0..tags).flat_map(|depth| if depth == 1 { [0x88, 0xa8, 0, 5] } else { [0x81, 0, 0, 5] });
    [&frame[..12], &tags.collect::<Vec<_>>(), &frame[12..]].concat()
}

/// The destination is always a blocked address, which must not matter.
fn ip(source: &str, protocol: u8, rest: &[u8]) -> Vec<u8> {
    match source.parse().unwrap() {
        IpAddr::V4(source) => {
            let start = [0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol, 0, 0];
            ethernet(0x0800, &[&start[..], &source.octets(), &[192, 0, 2, 7], rest].concat())
        }
        IpAddr::V6(source) => {
            let destination: std::net::Ipv6Addr = STRANGERS[1].parse().unwrap();
            ethernet(
                0x86dd,
                &[&[0x60, 0, 0, 0, 0, 0, protocol, 64][..], &source.octets(), &destination.octets(), rest]
                    .concat(),
            )
        }
    }
}

fn udp(from: u16, to: u16, payload: &[u8]) -> Vec<u8> {
    [&from.to_be_bytes()[..], &to.to_be_bytes(), &[0; 4], payload].concat()
}

fn tcp(from: u16, to: u16, options: &[u8], payload: &[u8]) -> Vec<u8> {
    let words = 5 + options.len() as u8 / 4;
    [&udp(from, to, &[0; 4])[..], &[words << 4], &[0; 7], options, payload].concat()
}

fn with_byte(mut frame: Vec<u8>, offset: usize, byte: u8) -> Vec<u8> {
    frame[offset] = byte;
    frame
}

/// Runs the packets, each with what it must be counted as: its outcome, then `Web` if that applies.
fn check(signature: &[u8], packets: &[(Vec<u8>, &[Tally])]) {
    let mut maps = Contents::new();
    let addresses = STRANGERS.map(Rule::address).into_iter();
    for rule in addresses.chain(["udp/1900", "tcp/23"].map(Rule::port)).chain([Rule::signature(signature)]) {
        let (rule, mut entry) = (rule.unwrap(), Entries::default());
        rule.encode(&mut entry);
        maps.entry(rule.table().def().name).or_default().push(Entry { key: entry.keys, value: entry.values });
    }
    for build in Build::BOTH {
        let program = Object::parse(BuiltIn::filter().object(build)).unwrap().programs.remove(0);
        let mut case = Case { program, maps: maps.clone(), packets: Vec::new() };
        for (number, (packet, tallies)) in packets.iter().enumerate() {
            case.packets = vec![packet.clone()];
            let outcome = case.interpret(Room::KERNEL).unwrap();
            let verdict = if tallies[0] == Tally::Pass { Verdict::XdpPass } else { Verdict::XdpDrop };
            let count = |&tally: &Tally| Entry {
                key: (tally as u32).to_ne_bytes().into(),
                value: [1, packet.len() as u64].map(u64::to_ne_bytes).concat(),
            };
            let expected = (verdict, tallies.iter().map(count).collect());
            let found = (outcome.packets[0].verdict, outcome.maps[&Table::Counters.def().name].clone());
            assert_eq!(found, expected, "{build}, packet {number}");
        }
        if !skip::without_root() {
            case.packets = packets.iter().map(|(packet, _)| packet.clone()).collect();
            case.run_in_kernel().unwrap().check(&case.interpret(Room::KERNEL).unwrap()).unwrap();
        }
    }
}

#[test]
fn addresses_and_ports_are_found_behind_any_tags() {
    use Tally::*;
    let mut packets: Vec<(_, &[Tally])> = vec![(ethernet(0x0806, b"attack"), &[Pass])];
    for (friend, stranger) in FRIENDS.into_iter().zip(STRANGERS) {
        let untagged: [(_, &[Tally]); 11] = [
            (ip(friend, UDP, &udp(1900, 53, b"")), &[Pass]),
            (ip(friend, UDP, &udp(1, 23, b"")), &[Pass]),
            (ip(friend, UDP, &udp(1, 80, b"")), &[Pass]),
            (ip(friend, UDP, &udp(1, 1900, b"")), &[DropPort]),
            (ip(friend, TCP, &tcp(1, 1900, b"", b"")), &[Pass]),
            (ip(friend, TCP, &tcp(1, 23, b"", b"")), &[DropPort]),
            (ip(friend, TCP, &tcp(1, 80, b"", b"")), &[Pass, Web]),
            (ip(friend, TCP, &tcp(80, 1, b"", b"")), &[Pass, Web]),
            (ip(friend, ICMP, &udp(1, 1900, b"")), &[Pass]),
            (ip(stranger, ICMP, b""), &[DropAddress]),
            (ip(stranger, TCP, &tcp(1, 80, b"", b"")), &[DropAddress, Web]),
        ];
        for tags in 0..=4 {
            packets.extend(untagged.iter().map(|(frame, tallies)| (tagged(frame, tags), *tallies)));
        }
        packets.push((tagged(&untagged[0].0, 5), &[DropMalformed]));
    }
    check(b"attack", &packets);
}

#[test]
fn options_extensions_and_fragments_are_followed() {
    use Tally::*;
    let [v4, v6] = FRIENDS;
    let blocked = udp(1, 1900, b"");
    let behind = |first, headers: &[u8]| ip(v6, first, &[headers, &blocked].concat());
    let options =
        |count: usize| [[60, 0, 0, 0, 0, 0, 0, 0].repeat(count - 1), vec![UDP, 0, 0, 0, 0, 0, 0, 0]].concat();
    let packets: [(_, &[Tally]); 13] = [
        (with_byte(ip(v4, UDP, &[&[1; 40], &blocked[..]].concat()), 14, 0x4f), &[DropPort]),
        (with_byte(ip(v4, UDP, &blocked), 20, 0x20), &[DropPort]),
        (with_byte(ip(v4, UDP, &blocked), 21, 1), &[Pass]),
        (with_byte(ip(v4, UDP, b"attack"), 21, 1), &[DropSignature]),
        (with_byte(ip(STRANGERS[0], UDP, b""), 21, 1), &[DropAddress]),
        (behind(0, &options(1)), &[DropPort]),
        (behind(43, &with_byte(with_byte(vec![0; 24], 0, UDP), 1, 2)), &[DropPort]),
        (behind(51, &with_byte(with_byte(vec![0; 16], 0, UDP), 1, 2)), &[DropPort]),
        (behind(44, &[UDP, 9, 0, 1, 0, 0, 0, 0]), &[DropPort]),
        (behind(44, &[UDP, 0, 0, 8, 0, 0, 0, 0]), &[Pass]),
        (behind(60, &options(6)), &[DropPort]),
        (behind(60, &options(7)), &[DropMalformed]),
        (ip(v4, TCP, &tcp(1, 2, b"attack..", b"")), &[Pass]),
    ];
    check(b"attack", &packets);
}

#[test]
fn headers_that_are_cut_short_or_impossible_are_dropped() {
    let mut frames = Vec::new();
    for friend in FRIENDS {
        let whole = tagged(&ip(friend, TCP, &tcp(1, 2, &[1; 4], b"")), 1);
        frames.extend((14..whole.len()).map(|length| whole[..length].to_vec()));
    }
    frames.push(with_byte(ip(FRIENDS[0], ICMP, b""), 14, 0x44));
    frames.push(with_byte(ip(FRIENDS[0], TCP, &tcp(1, 2, b"", b"")), 46, 0x40));
    check(
        b"attack",
        &frames.into_iter().map(|frame| (frame, &[Tally::DropMalformed][..])).collect::<Vec<_>>(),
    );
}

#[test]
fn a_signature_is_found_anywhere_in_the_payload_and_only_there() {
    for signature in [&b"x"[..], b"\0\0x", b"\xff\xff\xffx", b"eight by", b"nine byte", b"sixteen of these"] {
        let frame = |parts: &[&[u8]]| ip(FRIENDS[0], UDP, &udp(1, 2, &parts.concat()));
        let mut packets: Vec<(_, &[Tally])> = vec![
            (frame(&[signature]), &[Tally::DropSignature]),
            (frame(&[&signature[..1], signature, b"..."]), &[Tally::DropSignature]),
            (frame(&[&[b'.'; SCAN_DEPTH][signature.len()..], signature]), &[Tally::DropSignature]),
            (frame(&[&[b'.'; SCAN_DEPTH][signature.len() - 1..], signature]), &[Tally::Pass]),
            // The UDP header ends in zeros, which are not payload.
            (frame(&[&signature[1..]]), &[Tally::Pass]),
            (frame(&[&signature[..signature.len() - 1]]), &[Tally::Pass]),
        ];
        let spoiled = (0..signature.len()).map(|index| with_byte(signature.to_vec(), index, b'?'));
        packets.extend(spoiled.map(|spoiled| (frame(&[b"..", &spoiled]), &[Tally::Pass][..])));
        check(signature, &packets);
    }
}

#[test]
fn rules_read_back_as_they_were_written() {
    let mut rules = Rules::default();
    let mut tables: [Entries; 3] = Default::default();
    let written =
        [Rule::signature(b"\0\0ab"), Rule::port("TCP/0"), Rule::port("udp/65535"), Rule::address("::1")];
    for rule in written.into_iter().chain([Rule::address("::ffff:192.0.2.7"), Rule::address("192.0.2.7/32")])
    {
        let rule = rule.unwrap();
        rules.insert(rule).unwrap();
        rule.encode(&mut tables[rule.table() as usize]);
    }
    let [signature, ports, addresses] = tables;
    assert_eq!(Rules::decode(Some(&signature.values), &ports.keys, &addresses.keys), rules);
    assert_eq!(rules.to_string(), "2 addresses, 2 ports and a signature");
}
