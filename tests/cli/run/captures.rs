//! The forms that captures come in. They are put together word by word, in both byte orders.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use pcap_file::pcap::PcapReader;
use xdpfit::capture::Capture;
use xdpfit_testkit::{pcap_of, read, read_pcap};

use super::PASS;
use crate::support::{BINARY, Scratch, xdpfit};

const FRAME: [u32; 8] = [0x0707_0707; 8];

#[derive(Clone, Copy, Debug)]
struct Writer {
    is_big_endian: bool,
}

const BOTH_ORDERS: [Writer; 2] = [Writer { is_big_endian: false }, Writer { is_big_endian: true }];

impl Writer {
    fn words(self, words: &[u32]) -> Vec<u8> {
        let bytes = if self.is_big_endian { u32::to_be_bytes } else { u32::to_le_bytes };
        words.iter().copied().flat_map(bytes).collect()
    }

    /// The word that holds two 16-bit fields.
    fn pair(self, first: u32, second: u32) -> u32 {
        if self.is_big_endian { first << 16 | second } else { second << 16 | first }
    }

    fn byte_option(self, code: u32, value: u32) -> Vec<u32> {
        vec![self.pair(code, 1), if self.is_big_endian { value << 24 } else { value }]
    }

    fn block(self, kind: u32, body: &[u32]) -> Vec<u8> {
        let length = 12 + 4 * body.len() as u32;
        self.words(&[&[kind, length], body, &[length]].concat())
    }

    /// A section with one interface and one packet block. No list of options has an end mark.
    fn pcapng(self, snapshot: u32, interface: &[u32], kind: u32, header: &[u32], options: &[u32]) -> Vec<u8> {
        let section = self.block(0x0a0d_0d0a, &[0x1a2b_3c4d, self.pair(1, 0), !0, !0]);
        let interface = self.block(1, &[&[self.pair(1, 0), snapshot], interface].concat());
        [section, interface, self.block(kind, &[header, &FRAME, options].concat())].concat()
    }

    /// The whole frame in an enhanced block, five ticks after the start.
    fn enhanced(self, interface: &[u32], options: &[u32]) -> Vec<u8> {
        self.pcapng(0, interface, 6, &[0, 0, 5, 32, 32], options)
    }

    fn pcap(self, magic: u32, link: u32) -> Vec<u8> {
        self.words(&[&[magic, self.pair(2, 4), 0, 0, 99, link, 100, 5, 32, 32][..], &FRAME].concat())
    }
}

#[test]
fn each_form_gives_the_right_bytes_and_time() {
    let scratch = Scratch::new();
    let (program, output) = (scratch.file("pass.bpf", PASS), scratch.path("out.pcap"));
    for order in BOTH_ORDERS {
        let micros = Duration::from_micros(5);
        let start =
            if order.is_big_endian { [order.pair(14, 8), 0, 100] } else { [order.pair(14, 8), 100, 0] };
        let latin1_comment = [order.pair(1, 4), 0xe9e9_e9e9];
        for (form, capture, length, time) in [
            ("no options", order.enhanced(&[], &[]), 32, micros),
            ("a start time", order.enhanced(&start, &[]), 32, Duration::new(100, 5000)),
            ("nanoseconds", order.enhanced(&order.byte_option(9, 9), &[]), 32, Duration::from_nanos(5)),
            (
                "binary ticks",
                order.enhanced(&order.byte_option(9, 0x82), &[]),
                32,
                Duration::from_millis(1250),
            ),
            ("a time zone", order.enhanced(&[order.pair(10, 4), 3600], &[]), 32, micros),
            ("Latin-1", order.enhanced(&latin1_comment, &latin1_comment), 32, micros),
            ("a check sequence in bytes", order.enhanced(&order.byte_option(13, 4), &[]), 28, micros),
            ("a check sequence in bits", order.enhanced(&order.byte_option(13, 32), &[]), 28, micros),
            ("a packet's check sequence", order.enhanced(&[], &[order.pair(2, 4), 4 << 5]), 28, micros),
            (
                "no check sequence captured",
                order.pcapng(30, &order.byte_option(13, 4), 6, &[0, 0, 5, 30, 60], &[]),
                30,
                micros,
            ),
            (
                "an obsolete block",
                order.pcapng(30, &[], 2, &[order.pair(0, 9), 0, 5, 30, 60], &[]),
                30,
                micros,
            ),
            ("a simple block", order.pcapng(30, &[], 3, &[60], &[]), 30, Duration::ZERO),
            (
                "pcap with a check sequence",
                order.pcap(0xa1b2_c3d4, 0x2400_0001),
                28,
                Duration::new(100, 5000),
            ),
            ("pcap with nanoseconds", order.pcap(0xa1b2_3c4d, 1), 32, Duration::new(100, 5)),
        ] {
            xdpfit!("run", program, "--pcap", scratch.file("in", capture), "-o", output).with_status(0);
            let written =
                PcapReader::new(&read(&output)[..]).unwrap().next_packet().unwrap().unwrap().timestamp;
            assert_eq!((read_pcap(&output), written), (vec![vec![7; length]], time), "{form}, {order:?}");
        }
    }
    xdpfit!("run", program, "--pcap", scratch.file("in", pcap_of([[0; 20_000]]))).fails(2, "of 20000 bytes");
}

/// How many packets it has, and whether it is cut off.
fn count(bytes: &[u8]) -> Option<(u64, bool)> {
    let (mut capture, mut packets) = (Capture::new(bytes).ok()?, 0);
    while let Some(packet) = capture.next_packet().ok()? {
        packets = packet.number;
    }
    Some((packets, capture.is_cut_off()))
}

#[test]
fn a_capture_that_is_cut_anywhere_gives_its_whole_packets() {
    let [little, big] = BOTH_ORDERS.map(|order| order.enhanced(&[], &[]));
    for (whole, first_end) in [(pcap_of([[0; 60]; 2]), 100), ([&little[..], &big].concat(), little.len())] {
        assert_eq!([count(&whole[..first_end]), count(&whole)], [Some((1, false)), Some((2, false))]);
        for end in first_end + 1..whole.len() {
            let is_between_blocks = whole.len() > 200 && [28, 48].contains(&(end - first_end));
            assert_eq!(count(&whole[..end]), Some((1, !is_between_blocks)), "{end} of {}", whole.len());
        }
    }
    // A packet that is longer than its block is damage, though it too makes the parser ask for more.
    assert_eq!(count(&BOTH_ORDERS[0].pcapng(0, &[], 6, &[0, 0, 5, 36, 36], &[])), None);
}

#[test]
fn a_cut_off_last_record_is_a_warning() {
    let (scratch, whole) = (Scratch::new(), pcap_of([[0; 60]; 3]));
    let (input, output) = (scratch.file("in.pcap", &whole[..whole.len() - 1]), scratch.path("out.pcap"));
    let run = xdpfit!("run", scratch.file("pass.bpf", PASS), "--pcap", input, "-o", output);
    assert!(
        run.fails(0, "in.pcap: the capture is truncated after packet 2")
            .stdout
            .contains("2 packets: 2 XDP_PASS")
    );
    assert_eq!(read_pcap(&output).len(), 2);
}

#[test]
fn a_long_capture_may_come_through_a_pipe() {
    let mut command = Command::new(BINARY);
    command.args(["run", "filter", "--engine=bpf", "--pcap", "/dev/stdin"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    pcap_of(vec![[0; 1000]; 9000]).chunks(4099).for_each(|chunk| pipe.write_all(chunk).unwrap());
    drop(pipe);
    assert!(String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap().contains("9000 packets"));
}
