//! The maps, entries and packets of a generated program.

use xdpfit_bpf::ProgramKind;
use xdpfit_world::{Contents, Entry};

use super::Generator;
use super::frame::RESULTS;

pub(super) const VALUE_BYTES: i32 = 16;
pub(super) const GLOBAL_BYTES: i32 = 32;

/// The shortest frame on a wire. Compilers may rely on it when they move the packet's start.
const MIN_FRAME: usize = 60;

impl Generator {
    fn bytes(&mut self, length: usize) -> Vec<u8> {
        std::iter::repeat_with(|| self.edge_value().to_le_bytes()).flatten().take(length).collect()
    }

    pub(super) fn declarations(&mut self) -> Vec<String> {
        let mut lines = vec![
            format!(".kind {}", self.kind),
            // The table is small enough for updates to fill it.
            format!(".map table hash key={} value={VALUE_BYTES} entries=3", self.key_size),
            ".map events perf_event_array key=4 value=4 entries=0".to_owned(),
            format!(".map settings array key=4 value={VALUE_BYTES} entries=4"),
            format!(".map counters array key=4 value={VALUE_BYTES} entries=4"),
        ];
        for (is_wanted, name) in [(self.features.rodata, ".rodata"), (self.features.host_only, ".data")] {
            if is_wanted {
                lines.push(format!(
                    "{name} {name} size={GLOBAL_BYTES} {}",
                    hex::encode(self.bytes(GLOBAL_BYTES as usize))
                ));
            }
        }
        lines
    }

    pub(super) fn entries(&mut self) -> Contents {
        let mut contents = Contents::new();
        for (map, key_size, count) in [("table", self.key_size, 2), ("settings", 4, 4), ("counters", 4, 2)] {
            let entries = (0..count).map(|number| {
                let mut key = vec![0; key_size as usize];
                key[0] = number;
                Entry { key, value: self.bytes(VALUE_BYTES as usize) }
            });
            contents.insert(map.to_owned(), entries.collect());
        }
        contents
    }

    /// Mostly packets with room for the results, and two that fail some bounds checks.
    pub(super) fn packets(&mut self) -> Vec<Vec<u8>> {
        let shortest = if self.adjustments == 0 && self.kind == ProgramKind::Xdp { 50 } else { MIN_FRAME };
        let roomy = RESULTS.end as usize + 40;
        let lengths = (0..8).map(|index| if index % 4 == 2 { shortest..110 } else { roomy..roomy + 40 });
        let packet = |lengths| {
            let length = self.rng.usize(lengths);
            self.bytes(length)
        };
        lengths.map(packet).collect()
    }
}
