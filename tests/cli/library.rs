//! Loading through the library, on nfp-ref's stand-in card.

use xdpfit::aya::maps::{Array, HashMap, MapData};
use xdpfit::load::{self, LoadError, Options};
use xdpfit::loader::Mode;
use xdpfit::{ObjectFile, check};
use xdpfit_testkit::{corpus, nfp_ref, read, skip};

const NAME: &str = "library::an_application_offloads_and_gets_ayas_maps";
const INSIDE: &str = "XDPFIT_INSIDE_NFP_REF";

/// The driver refuses this as it is.
const MODULO: &str = "\
.map table hash key=4 value=4 entries=8
    call bpf_get_prandom_u32
    w0 %= 7
    *(u32 *)(r10 - 4) = r0
    r2 = r10
    r2 += -4
    r1 = map[table]
    call bpf_map_lookup_elem
    if r0 == 0 goto pass
    r0 = 1
    exit
pass:
    r0 = 2
    exit";

/// It boots the machine, and runs itself there.
#[test]
fn an_application_offloads_and_gets_ayas_maps() {
    if std::env::var_os(INSIDE).is_some() {
        return on_the_card();
    }
    if skip::without_nfp_ref() {
        return;
    }
    let tests = std::env::current_exe().unwrap();
    let run = nfp_ref::shell(&format!("{INSIDE}=1 '{}' --exact {NAME}", tests.display()));
    let output = String::from_utf8_lossy(&run.stdout);
    assert!(run.status.success() && output.contains("1 passed"), "{output}");
}

fn on_the_card() {
    let counting = read(&corpus::get("port80_count.v3").object_path());
    let program = load::offload(&counting, "nfp0").unwrap();
    assert_eq!(program.attachment().mode(), Mode::Offload);
    let mut counts: Array<_, u64> = program.map("http_packets").unwrap();
    counts.set(0, 7, 0).unwrap();
    assert_eq!(counts.get(&0, 0).unwrap(), 7);
    assert!(matches!(program.map::<Array<MapData, u8>>("http_packets"), Err(LoadError::Map { .. })));
    assert!(matches!(program.map::<Array<MapData, u64>>("none"), Err(LoadError::NoSuchMap(_))));

    let modulo = ObjectFile::from_text("modulo", MODULO).unwrap();
    assert!(!check::check(&modulo, &Default::default())[0].passes());
    let program = load::load(&modulo, "nfp0", &Options::default()).unwrap();
    let mut table: HashMap<_, u32, u32> = program.map("table").unwrap();
    table.insert(3, 1, 0).unwrap();
    assert_eq!(Vec::from_iter(table.iter().map(Result::unwrap)), [(3, 1)]);

    let clock = ObjectFile::from_text("clock", "call bpf_ktime_get_ns\nr0 &= 3\nexit").unwrap();
    let mut options = Options::default();
    let error = load::load(&clock, "nfp0", &options).unwrap_err();
    assert!(
        matches!(error, LoadError::NotOffloadable { .. }) && error.to_string().contains("bpf_ktime_get_ns")
    );
    options.mode = Mode::Generic;
    assert_eq!(load::load(&clock, "nfp0", &options).unwrap().attachment().mode(), Mode::Generic);
    load::unload("nfp0").unwrap();
    assert!(xdpfit::loader::Interface::find("nfp0").unwrap().attachments().unwrap().is_empty());
}
