//! The rules for creating maps, against the running kernel.

use xdpfit_bpf::{MapKind, Program, Storage};
use xdpfit_loader::{Error, TestRun};
use xdpfit_testkit::skip;

/// Whether the model and the kernel agree on the map, and if so whether it is valid.
fn agreed(shape: &str) -> Result<bool, String> {
    let program: Program = format!(".map m {shape}\nr1 = map[m]\nr0 = 2\nexit").parse().unwrap();
    let refusal = TestRun::load(&program).err().filter(|error| matches!(error, Error::MapRefused { .. }));
    match (program.maps[0].check_creation(), refusal) {
        (Ok(()), None) => Ok(true),
        (Err(_), Some(_)) => Ok(false),
        (ours, kernels) => Err(format!("{shape}: {ours:?}, but the kernel says {kernels:?}")),
    }
}

/// A valid key size, value size, number of entries and flags for the kind, if it is modelled.
fn valid_shape(kind: MapKind) -> Option<[u32; 4]> {
    Some(match kind.storage() {
        Storage::Ring => [0, 0, 4096, 0],
        Storage::Trie => [8, 4, 2, 1],
        Storage::Queue | Storage::Stack => [0, 4, 2, 0],
        Storage::Other => (kind == MapKind::BLOOM_FILTER).then_some([0, 4, 2, 0])?,
        _ => [4, 4, 2, 0],
    })
}

#[test]
fn each_attribute_of_each_kind_has_the_kernels_limits() {
    if skip::without_root() {
        return;
    }
    let sizes = [0, 1, 3, 4, 5, 8, 12, 260, 261, 512, 513, 32768, 32769];
    // Bits from 13 up are for other kinds of object, or newer than any card's kernel.
    let flags = Vec::from_iter((0..13).map(|bit| 1 << bit).chain([0, 0x18, 0x180, 0x88, 6, 1 << 31]));
    let mut shapes = vec!["0 key=4 value=4 entries=1".to_owned(), "99 key=4 value=4 entries=1".to_owned()];
    for (kind, valid) in MapKind::all().filter_map(|kind| Some((kind, valid_shape(kind)?))) {
        let inner =
            if kind.to_string().ends_with("of_maps") { "inner=(array key=4 value=4 entries=1)" } else { "" };
        let shape = |[key, value, entries, flags]: [u32; 4], special: &str| {
            format!("{kind} key={key} value={value} entries={entries} flags={flags} {special} {inner}")
        };
        assert_eq!(agreed(&shape(valid, "")), Ok(true));
        for (attribute, choices) in [&sizes[..], &sizes, &[0, 1, 3], &flags].into_iter().enumerate() {
            for &choice in choices {
                let mut changed = valid;
                changed[attribute] = if attribute == 3 && choice != 0 { choice | valid[3] } else { choice };
                shapes.push(shape(changed, ""));
            }
        }
        for (special, flags) in [("lock=0", 0), ("lock=0", 0x80), ("timer=0", 0), ("timer=0", 0x100)] {
            shapes.push(shape([valid[0], 16, valid[2], valid[3] | flags], special));
        }
    }
    shapes.push("array_of_maps key=4 value=4 entries=1".to_owned());
    for inner in
        ["hash key=0 value=4", "prog_array key=4 value=4", "lru_hash key=4 value=4", "devmap key=4 value=4"]
    {
        shapes.push(format!("hash_of_maps key=4 value=4 entries=1 inner=({inner} entries=1)"));
    }
    for large in [
        "hash key=4 value=4194251 entries=1",
        "hash key=4 value=4194252 entries=1",
        "hash key=4 value=4 entries=134217729",
        "cpumap key=4 value=4 entries=8193",
    ] {
        shapes.push(format!("{large} flags={}", u8::from(large.starts_with("hash"))));
    }
    let differences = Vec::from_iter(shapes.iter().filter_map(|shape| agreed(shape).err()));
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
