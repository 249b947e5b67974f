//! Made-up entries for an LPM trie.

use fastrand::Rng;

const LENGTH_BYTES: usize = size_of::<u32>();
/// At most how many prefixes are made that must not be the answer.
const DECOYS: usize = 5;

/// Prefixes near `key`. If `is_found`, the longest that matches it has `value`; otherwise none matches.
///
/// One prefix alone would test little of a search. The others are shorter ones that match too, and ones
/// that part from the key at some bit.
pub(super) fn around(key: &[u8], is_found: bool, value: Vec<u8>, rng: &mut Rng) -> Vec<(Vec<u8>, Vec<u8>)> {
    let Some((limit, data)) = key.split_first_chunk::<LENGTH_BYTES>() else { return Vec::new() };
    let bits = 8 * data.len() as u32;
    let limit = u32::from_le_bytes(*limit).min(bits);
    let best = if rng.bool() { rng.u32(..=limit) } else { rng.u32(..=limit / 8) * 8 };
    let prefix = |length: u32, data: &[u8]| [&length.to_le_bytes(), data].concat();

    let mut entries = Vec::new();
    for _ in 0..rng.usize(..=DECOYS) {
        let (length, mut data) = (rng.u32(..=bits), data.to_vec());
        let would_win = length <= limit && (!is_found || length >= best);
        if would_win && length == 0 {
            continue;
        }
        if would_win {
            let bit = rng.u32(..length);
            data[bit as usize / 8] ^= 0x80 >> (bit % 8);
        }
        entries.push((prefix(length, &data), value.iter().map(|_| rng.u8(..)).collect()));
    }
    entries.splice(..0, is_found.then(|| (prefix(best, data), value)));
    entries
}
