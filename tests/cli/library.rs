//! Loading through the library, on nfp-ref's stand-in card.

use xdpfit::aya::maps::{Array, HashMap, MapData};
use xdpfit::load::{self, LoadError, Options};
use xdpfit::loader::Mode;
use xdpfit::{ObjectFile, check};
use xdpfit_testkit::{corpus, nfp_ref, read, skip};

const NAME: &str = "library::an_application_offloads_and_gets_ayas_maps";
const INSIDE: &str = "XDPFIT_INSIDE_NFP_REF";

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
    // The driver refuses this one as it is.
    let modulo = corpus::get("ecmp_modulo.v3").object_path();
    let file = ObjectFile::open(&modulo).unwrap();
    assert!(!check::check(&file, &Default::default())[0].passes());
    let program = load::offload(&read(&modulo), "nfp0").unwrap();
    assert_eq!(program.attachment().mode(), Mode::Offload);
    assert!(matches!(program.map::<Array<MapData, u8>>("none"), Err(LoadError::NoSuchMap(_))));

    let filter = ObjectFile::built_in("filter").unwrap();
    let program = load::offload(filter.bytes(), "nfp0").unwrap();
    let mut ports: HashMap<_, u32, u8> = program.map("block_ports").unwrap();
    ports.insert(6 << 16 | 23, 1, 0).unwrap();
    assert_eq!(Vec::from_iter(ports.iter().map(Result::unwrap)), [(6 << 16 | 23, 1)]);
    assert_eq!(program.attachment().map("block_ports").unwrap().entries().unwrap().len(), 1);
    let counters: Array<_, [u64; 2]> = program.map("filter_counters").unwrap();
    assert_eq!(counters.get(&0, 0).unwrap(), [0, 0]);
    assert!(matches!(program.map::<Array<MapData, u8>>("filter_counters"), Err(LoadError::Map { .. })));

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
