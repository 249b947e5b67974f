//! Real traffic through both halves of a split program. `card.sh` has their loading on a card.

use xdpfit_testkit::skip;

use super::bed::Bed;

/// Plays the wire before the card's half, the bus between the halves, and the neighbour that packets are sent on to.
/// It prints what became of each packet. A marker that both halves pass follows it, so no timeout decides.
const TRAFFIC: &str = r#"
import socket
def link(name):
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    end.bind((name, 0))
    end.settimeout(60)
    return end
wire, card, bus, host, neighbour = map(link, ["wire", "card", "bus", "host", "neighbour"])
marker = bytes(12) + b"\x88\xb5" + bytes(46)
def through(sender, receiver, packets):
    for packet in packets + [marker]:
        sender.send(packet)
    return list(iter(lambda: receiver.recv(2000), marker))
def udp(port, ttl):
    return bytes([2] * 12 + [8, 0, 0x45, 0, 0, 46, 0, 0, 0, 0, ttl, 17, 64 - ttl, 0] + [9] * 10 + [port >> 8, port & 255]) + bytes(22)

print("dropped on the card:", through(wire, card, [udp(1900, 64)]) == [])
[hand_over] = through(wire, card, [udp(53, 64)])
print("kept from the stack:", len(hand_over) > 60 and through(bus, host, [hand_over]) == [])
print("sent on:", neighbour.recv(2000) == udp(53, 63))
print("cannot be posed as:", through(bus, host, through(wire, card, [hand_over])) == [hand_over])
"#;

#[test]
fn a_packet_goes_through_both_halves_to_its_redirect() {
    let Some(bed) = Bed::new().filter(|_| !skip::without_tool("bpftool") && !skip::without_tool("python3"))
    else {
        return;
    };
    bed.folder.file("traffic.py", TRAFFIC);
    let run = bed.shell(
        "$XDPFIT opt --split $ROOT/tests/cli/device/fixtures/forward.o -o split.o >&2
         mount -t bpf bpf /sys/fs/bpf; bpftool prog loadall split.o /sys/fs/bpf/halves
         echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6 || true
         ip link add wire type veth peer name card; ip link add bus type veth peer name host
         ip link add out index 40 type veth peer name neighbour
         for name in wire card bus host out neighbour; do ip link set $name up; done
         for half in card host; do ip link set $half xdpgeneric pinned /sys/fs/bpf/halves/forward_$half; done
         python3 traffic.py",
    );
    let lines = ["dropped on the card", "kept from the stack", "sent on", "cannot be posed as"];
    assert_eq!(run.succeeds(), String::from_iter(lines.map(|line| format!("{line}: True\n"))));
    for object in ["split.o", "$ROOT/tests/cli/device/fixtures/forward.o --split"] {
        bed.xdpfit(&format!("load {object} --mode native"))
            .says(2, &["is split between a card and the host"]);
    }
}
