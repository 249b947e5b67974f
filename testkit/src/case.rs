//! A program with its input, and what an engine makes of them.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use xdpfit_bpf::Program;
use xdpfit_loader::TestRun;
use xdpfit_world::{Contents, Entry, Maps, Room, Verdict, World};

/// A program, the entries that its maps start with, and the packets to replay in order.
#[derive(Clone, Debug)]
pub struct Case {
    /// The program.
    pub program: Program,
    /// The entries.
    pub maps: Contents,
    /// The packets.
    pub packets: Vec<Vec<u8>>,
}

/// Everything that a replay leaves behind. It reads the JSON of `xdpfit run`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// What became of each packet.
    pub packets: Vec<Fate>,
    /// The maps at the end.
    pub maps: Contents,
}

/// What became of one packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fate {
    /// The verdict.
    pub verdict: Verdict,
    /// The packet afterwards.
    #[serde(with = "hex")]
    pub data: Vec<u8>,
    /// Each perf event in hex: its data, then its packet bytes, then from the kernel up to 7 of padding.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "perf_records")]
    pub events: Vec<String>,
}

impl Case {
    /// The maps with their entries.
    pub fn initial_maps(&self) -> Maps {
        let mut maps = Maps::new(&self.program.maps).expect("a test's maps fit in memory");
        maps.fill(&self.maps).expect("a test's entries fit its maps");
        maps
    }

    /// Gives each packet to `engine`. An error says which packet it was about.
    pub fn replay<E: Display>(
        &self,
        room: Room,
        mut engine: impl FnMut(&mut World) -> Result<Verdict, E>,
    ) -> Result<Outcome, String> {
        let mut world = World::new(self.initial_maps(), room);
        let mut packets = Vec::new();
        for (number, packet) in (1..).zip(&self.packets) {
            world.receive(packet);
            let verdict = engine(&mut world).map_err(|error| format!("packet {number}: {error}"))?;
            let events = world.events.iter().map(|event| hex::encode([&*event.data, &event.packet].concat()));
            packets.push(Fate { verdict, data: world.packet.bytes().to_vec(), events: events.collect() });
        }
        Ok(Outcome { packets, maps: world.maps.contents() })
    }

    /// Replays on the interpreter.
    pub fn interpret(&self, room: Room) -> Result<Outcome, String> {
        self.replay(room, |world| xdpfit_bpf::interpret(&self.program, world))
    }

    /// Replays in the running kernel, which takes root.
    pub fn run_in_kernel(&self) -> Result<Outcome, xdpfit_loader::Error> {
        let (mut kernel, mut maps) = (TestRun::load(&self.program)?, self.initial_maps());
        kernel.write_maps(&maps)?;
        let mut packets = Vec::new();
        for packet in &self.packets {
            let outcome = kernel.run(packet)?;
            let events = outcome.events.iter().map(|(_, record)| hex::encode(record)).collect();
            packets.push(Fate { verdict: outcome.verdict, data: outcome.packet, events });
        }
        kernel.read_maps(&mut maps)?;
        Ok(Outcome { packets, maps: maps.contents() })
    }
}

/// BPF text, with the input in comments: `;entry MAP KEY VALUE` and `;packet BYTES`.
impl Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.program.fmt(f)?;
        for (map, entries) in &self.maps {
            for Entry { key, value } in entries {
                writeln!(f, ";entry {map} {} {}", hex::encode(key), hex::encode(value))?;
            }
        }
        self.packets.iter().try_for_each(|packet| writeln!(f, ";packet {}", hex::encode(packet)))
    }
}

/// Reads what `Display` writes. A packet may also come in pieces: hex bytes, `0x` and a little-endian 64-bit
/// word, or `..N` for zeros up to that length.
impl FromStr for Case {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let program = text.parse::<Program>().map_err(|error| error.to_string())?;
        let mut case = Self { program, maps: Contents::new(), packets: Vec::new() };
        for line in text.lines() {
            let bytes = |digits: &str| hex::decode(digits).map_err(|error| format!("{line}: {error}"));
            match &line.split_whitespace().collect::<Vec<_>>()[..] {
                [";entry", map, key, value] => {
                    let entry = Entry { key: bytes(key)?, value: bytes(value)? };
                    case.maps.entry((*map).to_owned()).or_default().push(entry);
                }
                [";packet", pieces @ ..] => {
                    case.packets.push(packet(pieces).map_err(|error| format!("{line}: {error}"))?)
                }
                _ => {}
            }
        }
        Ok(case)
    }
}

fn packet(pieces: &[&str]) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut packet = Vec::new();
    for piece in pieces {
        match piece.split_at_checked(2) {
            Some(("0x", word)) => packet.extend(u64::from_str_radix(word, 16)?.to_le_bytes()),
            Some(("..", length)) => packet.resize(length.parse()?, 0),
            _ => packet.extend(hex::decode(piece)?),
        }
    }
    Ok(packet)
}

impl Outcome {
    /// The same outcome, with the verdicts as a card reports them.
    pub fn on_card(mut self) -> Self {
        for fate in &mut self.packets {
            fate.verdict = fate.verdict.on_card();
        }
        self
    }

    /// The same outcome, for comparing with one that does not record perf events.
    pub fn without_events(mut self) -> Self {
        for fate in &mut self.packets {
            fate.events.clear();
        }
        self
    }

    /// Describes the first way in which this differs from `expected`.
    pub fn check(&self, expected: &Self) -> Result<(), String> {
        if self.packets.len() != expected.packets.len() {
            return Err(format!("{} packets, expected {}", self.packets.len(), expected.packets.len()));
        }
        for (number, (fate, expected)) in (1..).zip(self.packets.iter().zip(&expected.packets)) {
            fate.check(expected).map_err(|difference| format!("packet {number}: {difference}"))?;
        }
        let mut names = self.maps.keys().chain(expected.maps.keys());
        let Some(name) = names.find(|&name| self.maps.get(name) != expected.maps.get(name)) else {
            return Ok(());
        };
        let [found, expected] = [self, expected].map(|outcome| serde_json::json!(outcome.maps.get(name)));
        Err(format!("map `{name}` is {found}, expected {expected}"))
    }
}

impl Fate {
    fn check(&self, expected: &Self) -> Result<(), String> {
        if self.verdict != expected.verdict {
            return Err(format!("{}, expected {}", self.verdict, expected.verdict));
        }
        if self.data.len() != expected.data.len() {
            return Err(format!("{} bytes, expected {}", self.data.len(), expected.data.len()));
        }
        if let Some(first) =
            self.data.iter().zip(&expected.data).position(|(found, expected)| found != expected)
        {
            let around = first / 8 * 8..(first / 8 * 8 + 8).min(self.data.len());
            let [found, expected] = [self, expected].map(|fate| hex::encode(&fate.data[around.clone()]));
            return Err(format!("bytes {around:?} are {found}, expected {expected}"));
        }
        let same = |(one, other): (&String, &String)| {
            (one.starts_with(other) || other.starts_with(one)) && one.len().abs_diff(other.len()) < 16
        };
        if self.events.len() != expected.events.len() || !self.events.iter().zip(&expected.events).all(same) {
            return Err(format!("events {:?}, expected {:?}", self.events, expected.events));
        }
        Ok(())
    }
}
