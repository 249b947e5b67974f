use serde_json::json;
use xdpfit_bpf::Object;
use xdpfit_testkit::{corpus, root};
use xdpfit_world::{Contents, Entry, MapDef};

use super::{Schema, name_all, read};

fn fixture() -> Vec<MapDef> {
    Object::parse(&xdpfit_testkit::read(&root().join("bpf/tests/fixtures/fields.o"))).unwrap().maps
}

fn schema(map: &str) -> Schema {
    Schema::of(fixture().iter().find(|def| def.name == map).unwrap())
}

#[test]
fn fields_have_the_bytes_that_the_compiler_gives_them() {
    // `example` is initialized with these values in the C source.
    let data = fixture().into_iter().find(|def| def.name == ".data").unwrap();
    let line = "example={flow={saddr=192.0.2.1 daddr=2001:db8::1 port=443 protocol=6} mac=02:00:5e:00:53:01 \
        action=REJECT is_open=true weight=-2 low=5 high=-3 name=\"a b\" counts=[1 2] word=258 halves=[258 0]}";
    let (format, bytes) = (Schema::of(&data).value, data.data.unwrap());
    assert_eq!(format.show(&bytes).to_string(), line);
    assert_eq!(format.parse(line, None).unwrap(), &*bytes);
}

#[test]
fn whatever_is_shown_reads_back_as_the_same_fields() {
    let mut rng = fastrand::Rng::with_seed(0);
    for def in corpus::all().iter().flat_map(|entry| entry.program().maps).chain(fixture()) {
        let (schema, defs) = (Schema::of(&def), [def.clone()]);
        for limit in [1, 2, 127, 255] {
            let mut bytes = |size| Vec::from_iter((0..size).map(|_| rng.u8(..=limit)));
            let mut entry = Entry { key: bytes(def.key_size), value: bytes(def.value_size) };
            if def.kind == xdpfit_world::MapKind::LPM_TRIE {
                entry.key[..4].copy_from_slice(&u32::from(limit % 32).to_le_bytes());
            }
            for (format, bytes) in [(&schema.key, &entry.key), (&schema.value, &entry.value)] {
                let shown = format.show(bytes);
                assert_eq!(format.show(&format.parse(&shown.to_string(), None).unwrap()), shown);
            }
            let contents = Contents::from([(def.name.clone(), vec![entry])]);
            assert_eq!(read(&json!(name_all(contents.clone(), &defs)).to_string(), &defs).unwrap(), contents);
        }
    }
}

#[test]
fn a_key_can_be_typed_in_several_ways() {
    for (map, text, bytes) in [
        ("routes", "10.0.0.0/8", "080000000a000000"),
        ("routes", "10.0.0.1", "200000000a000001"),
        ("routes", "Length = 8, network = 10.0.0.0", "080000000a000000"),
        ("numbers", "10.0.0.1", "0a000001"),
        ("numbers", "ntohl(10.0.0.1)", "0100000a"),
        ("numbers", " 0X50 ", "50000000"),
        ("numbers", "htonl(80)", "00000050"),
        ("numbers", "hex:0A000001", "0a000001"),
    ] {
        assert_eq!(schema(map).key.parse(text, None).map(hex::encode).as_deref(), Ok(bytes), "{text}");
    }
    let value = schema("policies").value;
    let changed =
        value.parse("flow.port=80 counts.1=7", Some(&value.parse("weight=3", None).unwrap())).unwrap();
    let (zeros, changed) = (value.show(&value.parse("{}", None).unwrap()), value.show(&changed));
    let differences =
        zeros.differences(&changed).into_iter().map(|(path, _, value)| format!("{path}={value}"));
    assert_eq!(Vec::from_iter(differences), ["flow.port=80", "weight=3", "counts.1=7"]);
}

#[test]
fn a_mistake_names_its_field() {
    for (text, message) in [
        ("flow={prot=6}", "`flow`: there is no field `prot`; there are `saddr`, `daddr`, `port`, `protocol`"),
        ("flow.port=65536", "`flow.port`: 65536 is not between 0 and 65535"),
        ("flow.daddr=10.0.0.1", "`flow.daddr`: expected an IPv6 address, found `10.0.0.1`"),
        ("low=8", "`low`: it has only 3 bits"),
        ("weight=01000000", "`weight`: expected a number, found `01000000`"),
        ("action=MAYBE", "`action`: expected a number or one of `ALLOW`, `REJECT`, found `MAYBE`"),
        ("counts=[1 2 3]", "`counts`: it has room for 2 values, not 3"),
        ("word=1 halves=[2]", "`halves`: another member of its union"),
        ("low=1 low=2", "`low`: it is given twice"),
        ("flow={port=1", "expected `NAME=VALUE` or `}` at the end"),
        (&"[".repeat(100_000), "nested too deeply"),
        ("7", "expected its fields: `flow`, `mac`"),
    ] {
        let error = schema("policies").value.parse(text, None).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_file_has_hex_or_fields_or_both_if_they_agree() {
    let read =
        |entry| read(&json!({"numbers": [entry]}).to_string(), &fixture()).map_err(|error| error.to_string());
    let expected = read(json!({"key": "0a000001", "value": "0500000000000000"})).unwrap();
    for entry in [
        json!({"key": "10.0.0.1", "value": 5}),
        json!({"fields": {"key": "10.0.0.1", "value": "5"}}),
        json!({"key": "0a000001", "fields": {"key": "10.0.0.1", "value": 5}}),
    ] {
        assert_eq!(read(entry).as_ref(), Ok(&expected));
    }
    let stale = read(json!({"key": 1, "value": "0500000000000000", "fields": {"value": 6}})).unwrap_err();
    assert!(stale.starts_with("map `numbers`, entry 1: `value`: it is not what `fields` says"), "{stale}");
    assert!(read(json!({"key": 1})).unwrap_err().contains("`value`: it is missing at line 1"));
}

#[test]
fn the_numbers_of_all_cpus_are_added_up() {
    let value = schema("policies").value;
    let [one, other] =
        ["counts=[1 2]", "counts=[255 0] flow.saddr=10.0.0.1"].map(|text| value.parse(text, None).unwrap());
    assert_eq!(
        value.total(&[&one, &other, &other]),
        value.parse("counts=[511 2] flow.saddr=10.0.0.1", None).unwrap()
    );
}
