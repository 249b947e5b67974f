//! Packets that are made from their fields, so that a test knows what they hold without parsing them.

use std::net::IpAddr;

use fastrand::Rng;

/// Few values for each field, so that random rules and random packets meet.
pub(crate) const ADDRESSES: [&str; 10] = [
    "10.0.0.1",
    "10.0.0.130",
    "10.0.17.1",
    "10.200.0.1",
    "192.0.2.255",
    "2001:db8::1",
    "2001:db8::8001",
    "2001:db8:0:1::1",
    "2001:db8:8000::",
    "fe80::1",
];
pub(crate) const PORTS: [u16; 7] = [0, 22, 80, 255, 256, 8080, 65535];
pub(crate) const PROTOCOLS: [u8; 8] = [6, 6, 17, 17, 1, 58, 132, 47];
pub(crate) const BYTES: [u8; 5] = [0, 2, 8, 0x12, 255];
pub(crate) const MACS: [u64; 3] = [0x0200_0000_0001, 0x0200_0100_0002, 0x0100_5e00_0001];
pub(crate) const TAGS: [u16; 4] = [10, 11, 0x600a, 0xffff];
pub(crate) const SIGNATURES: [&str; 4] = ["x", "evil", "nine byte", "sixteen of these"];

pub(crate) fn pick<T: Copy>(random: &mut Rng, values: &[T]) -> T {
    values[random.usize(..values.len())]
}

#[derive(Clone, Debug)]
pub(crate) struct Packet {
    /// The source's and the destination's, as are the other pairs.
    pub(crate) macs: [u64; 2],
    /// Each type with its tag.
    pub(crate) tags: Vec<(u16, u16)>,
    /// `None` for ARP.
    pub(crate) addresses: Option<[IpAddr; 2]>,
    pub(crate) protocol: u8,
    pub(crate) tos: u8,
    pub(crate) ttl: u8,
    /// Whether it is a fragment, and if so whether a later one.
    pub(crate) fragment: Option<bool>,
    pub(crate) has_options: bool,
    /// For ICMP the first is the type and the code.
    pub(crate) ports: [u16; 2],
    pub(crate) tcp_flags: u16,
    pub(crate) payload: String,
}

impl Packet {
    pub(crate) fn new(source: &str, destination: &str, protocol: u8, ports: [u16; 2]) -> Self {
        Self {
            macs: [MACS[0], MACS[1]],
            tags: Vec::new(),
            addresses: Some([source, destination].map(|address| address.parse().unwrap())),
            protocol,
            tos: 0,
            ttl: 64,
            fragment: None,
            has_options: false,
            ports,
            tcp_flags: 2,
            payload: String::new(),
        }
    }

    pub(crate) fn random(random: &mut Rng) -> Self {
        let family = &ADDRESSES[pick(random, &[0, 5])..][..5];
        let protocol = pick(random, &PROTOCOLS);
        let icmp = u16::from_be_bytes([pick(random, &BYTES), pick(random, &BYTES)]);
        let first = if [1, 58].contains(&protocol) { icmp } else { pick(random, &PORTS) };
        let mut packet =
            Self::new(pick(random, family), pick(random, family), protocol, [first, pick(random, &PORTS)]);
        packet.macs = [pick(random, &MACS), pick(random, &MACS)];
        let tags = pick(random, &[0, 0, 0, 1, 1, 2, 3]);
        packet.tags =
            (0..tags).map(|_| (pick(random, &[0x8100, 0x8100, 0x88a8]), pick(random, &TAGS))).collect();
        packet.addresses = packet.addresses.filter(|_| random.u8(..12) > 0);
        (packet.tos, packet.ttl) = (pick(random, &BYTES), pick(random, &BYTES));
        packet.fragment = (random.u8(..5) == 0).then(|| random.bool());
        packet.has_options = random.bool();
        packet.tcp_flags = u16::from_be_bytes([random.u8(..2), pick(random, &BYTES)]);
        packet.payload =
            (0..random.u8(..3)).map(|_| &pick(random, &SIGNATURES)[usize::from(random.bool())..]).collect();
        packet
    }

    pub(crate) fn is_ipv4(&self) -> bool {
        self.addresses.is_some_and(|[source, _]| source.is_ipv4())
    }

    /// The protocol whose header it has.
    pub(crate) fn transport(&self) -> Option<u8> {
        self.addresses.filter(|_| self.fragment != Some(true)).map(|_| self.protocol)
    }

    pub(crate) fn ip_length(&self) -> usize {
        self.frame().len() - 14 - 4 * self.tags.len()
    }

    pub(crate) fn frame(&self) -> Vec<u8> {
        let mut frame = Vec::from_iter(
            [self.macs[1], self.macs[0]].iter().flat_map(|mac| mac.to_be_bytes()[2..].to_vec()),
        );
        frame.extend(self.tags.iter().flat_map(|&(kind, tag)| [kind, tag]).flat_map(u16::to_be_bytes));
        frame.extend(match self.addresses {
            Some([IpAddr::V4(source), IpAddr::V4(destination)]) => {
                self.ipv4([source.octets(), destination.octets()].concat())
            }
            Some([IpAddr::V6(source), IpAddr::V6(destination)]) => {
                self.ipv6([source.octets(), destination.octets()].concat())
            }
            _ => [&[8, 6, 0, 1, 8, 0, 6, 4, 0, 1][..], &[0; 20], self.payload.as_bytes()].concat(),
        });
        frame
    }

    fn ipv4(&self, addresses: Vec<u8>) -> Vec<u8> {
        let (options, rest) = (vec![1; 8 * usize::from(self.has_options)], self.after_ip());
        let [high, low] = ((20 + options.len() + rest.len()) as u16).to_be_bytes();
        let [flags, offset] =
            self.fragment.map_or([0x40, 0], |is_later| if is_later { [0, 9] } else { [0x20, 0] });
        let start = [
            8,
            0,
            0x45 + options.len() as u8 / 4,
            self.tos,
            high,
            low,
            0,
            0,
            flags,
            offset,
            self.ttl,
            self.protocol,
            0,
            0,
        ];
        [start.to_vec(), addresses, options, rest].concat()
    }

    fn ipv6(&self, addresses: Vec<u8>) -> Vec<u8> {
        let (mut next, mut rest) = (self.protocol, self.after_ip());
        if let Some(is_later) = self.fragment {
            (next, rest) = (44, [vec![next, 0, 0, if is_later { 72 } else { 1 }, 0, 0, 0, 0], rest].concat());
        }
        if self.has_options {
            (next, rest) = (0, [vec![next, 1, 1, 12], vec![0; 12], rest].concat());
        }
        let [high, low] = (rest.len() as u16).to_be_bytes();
        [
            vec![0x86, 0xdd, 0x60 | self.tos >> 4, self.tos << 4, 0, 0, high, low, next, self.ttl],
            addresses,
            rest,
        ]
        .concat()
    }

    fn after_ip(&self) -> Vec<u8> {
        let mut bytes = Vec::from_iter(self.ports.iter().flat_map(|port| port.to_be_bytes()).chain([0; 4]));
        if self.protocol == 6 {
            let words = 5 + u16::from(self.has_options);
            bytes.extend([0; 4].into_iter().chain((words << 12 | self.tcp_flags).to_be_bytes()));
            bytes.resize(4 * usize::from(words), 1);
        }
        [bytes, self.payload.clone().into_bytes()].concat()
    }
}
