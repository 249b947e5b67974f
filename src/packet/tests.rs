use super::{build, differences};

const LINES: [&str; 7] = [
    "udp 192.0.2.1:4000 > 192.0.2.2:53 text=hi",
    "tcp [2001:db8::1]:4000 > [2001:db8::2]:80 flags=syn,ack seq=7 ack=0x10 vlan=5,6",
    "icmp 192.0.2.1 > 192.0.2.2 id=1 seq=2 length=60",
    "icmp 2001:db8::1 > 2001:db8::2",
    "arp 192.0.2.1 > 192.0.2.2 dst_mac=ff:ff:ff:ff:ff:ff",
    "ip 192.0.2.1 > 192.0.2.2 proto=4 hex=4500001c0000000040110000c0000203c00002040001000200080000",
    "hex 0102 03",
];

fn report(expected: &str, found: &str) -> Vec<String> {
    differences(&build(expected).unwrap(), &build(found).unwrap()).iter().map(ToString::to_string).collect()
}

/// The bytes are those that scapy makes of the same packets.
#[test]
fn lines_give_the_right_bytes() {
    for (line, bytes) in LINES.iter().zip(SCAPY) {
        assert_eq!(hex::encode(build(line).unwrap()), bytes, "{line}");
    }
    assert_eq!(build("  UDP\t192.0.2.1:4000 -> 192.0.2.2:53  Text='hi'\r\n"), build(LINES[0]));
}

const SCAPY: [&str; 5] = [
    "02000000000202000000000108004500001e000040004011b6cbc0000201c00002020fa00035000a03986869",
    "020000000002020000000001810000058100000686dd600000000014064020010db80000000000000000000000012001\
     0db80000000000000000000000020fa0005000000007000000105012ffff44570000",
    "02000000000202000000000108004500002e000040004001b6cbc0000201c00002020800f7fc00010002000000000000\
     000000000000000000000000",
    "02000000000202000000000186dd6000000000083a4020010db800000000000000000000000120010db8000000000000\
     0000000000028000244800000000",
    "ffffffffffff02000000000108060001080006040001020000000001c0000201000000000000c0000202",
];

#[test]
fn mistakes_are_named() {
    for (line, message) in [
        ("", "expected a packet such as"),
        ("sctp 192.0.2.1:1 > 192.0.2.2:2", "`sctp` is not one of"),
        ("udp 192.0.2.1 > 192.0.2.2:2", "`192.0.2.1` is not an address and port"),
        ("udp 192.0.2.1:1 > [::1]:2", "one address is IPv4 and the other IPv6"),
        ("udp 192.0.2.1:1 > 192.0.2.2:2 flags=syn", "`udp` has no setting `flags`"),
        ("udp 192.0.2.1:1 > 192.0.2.2:2 ttl=256", "`ttl` must be a number of 8 bits, not `256`"),
        ("udp 192.0.2.1:1 > 192.0.2.2:2 ttl=1 TTL=2", "`TTL` is given twice"),
        ("udp 192.0.2.1:1 > 192.0.2.2:2 length=41", "the packet has 42 bytes already"),
        ("udp 192.0.2.1:1 > 192.0.2.2:2 text='a", "not closed"),
        ("hex 123", "bad hex"),
    ] {
        let error = build(line).unwrap_err().to_string();
        assert!(error.contains(message), "{line}: {error}");
    }
}

#[test]
fn the_field_that_differs_is_named() {
    assert_eq!(
        report("tcp [::1]:1 > [::2]:2", "tcp [::2]:1 > [::1]:2 dst_mac=02:00:00:00:00:0a"),
        [
            "ethernet.destination: expected 02:00:00:00:00:02, found 02:00:00:00:00:0a",
            "ipv6.source: expected ::1, found ::2",
            "ipv6.destination: expected ::2, found ::1",
        ]
    );
    assert_eq!(
        report(LINES[0], &format!("{} vlan=9", LINES[0])),
        [
            "length: expected 44, found 48",
            "headers: expected [ethernet ipv4 udp], found [ethernet vlan ipv4 udp]",
            "ethernet.type: expected 0x0800, found 0x8100",
        ]
    );
    assert_eq!(
        report(LINES[5], &LINES[5].replace("c0000204", "c0000205")),
        ["inner_ipv4.destination: expected 192.0.2.4, found 192.0.2.5"]
    );
}

#[test]
fn no_changed_or_missing_byte_goes_unreported() {
    for packet in LINES.map(|line| build(line).unwrap()) {
        assert_eq!(differences(&packet, &packet), []);
        for (index, bit) in (0..packet.len()).flat_map(|index| (0..8).map(move |bit| (index, bit))) {
            let mut changed = packet.clone();
            changed[index] ^= 1 << bit;
            for other in [&changed[..], &packet[..index]] {
                assert!(!differences(&packet, other).is_empty() && !differences(other, &packet).is_empty());
            }
        }
    }
}
