//! Objects that carry their images: on the host, in the other commands, and through the real driver.

use std::path::PathBuf;

use xdpfit::jit::Carrier;
use xdpfit::nfp::{Image, Profile, Trust};
use xdpfit_testkit::corpus::{self, Entry, first_program};
use xdpfit_testkit::differential::simulate;
use xdpfit_testkit::rewritten::with_program;
use xdpfit_testkit::{loaders, nfp_ref, read, root, skip};

use crate::support::{BINARY, Scratch, xdpfit};

/// The object with its image inside. The image alone is beside it, as `.bin`.
fn embedded(scratch: &Scratch, entry: &Entry) -> PathBuf {
    let object = scratch.path(&format!("{}.o", entry.label()));
    let result = xdpfit!("jit", entry.object_path(), "--embed", object, "-o", object.with_extension("bin"));
    assert!(result.with_status(0).stderr.contains("has ever run on a card"));
    object
}

#[test]
fn every_command_takes_an_object_with_an_image() {
    let (scratch, entry) = (Scratch::new(), corpus::get("port80_count.v3"));
    let (object, pcap) = (embedded(&scratch, &entry), entry.pcap_path());
    for engine in ["nfp", "bpf"].into_iter().chain(skip::is_root().then_some("kernel")) {
        let run = |file: &PathBuf| {
            let document = xdpfit!("run", file, "--pcap", pcap, "--engine", engine, "--format=json")
                .with_status(0)
                .json();
            [document["packets"].clone(), document["maps"].clone()]
        };
        assert_eq!(run(&object), run(&entry.object_path()), "{engine}");
    }
    for command in ["check", "size", "zext"] {
        xdpfit!(command, object).with_status(0);
    }
    let listing = |file: PathBuf| xdpfit!("disasm", file).with_status(0).stdout;
    assert_eq!(listing(object.clone()), listing(object.with_extension("bin")));
    xdpfit!("disasm", entry.object_path()).fails(2, "carries no image");

    let smaller = scratch.path("smaller.o");
    xdpfit!("opt", object, "-o", smaller).with_status(0);
    assert_eq!(Carrier::find(&first_program(&smaller)), Ok(None));

    let again = scratch.path("again.o");
    xdpfit!("jit", object, "--embed", again).with_status(0);
    assert_eq!(first_program(&again).code, first_program(&object).code);
}

#[test]
fn other_loaders_take_it_unchanged() {
    if loaders::are_missing() {
        return;
    }
    let scratch = Scratch::new();
    for label in ["flow_table.v3", "sample_slice.v2"] {
        loaders::check_all(&embedded(&scratch, &corpus::get(label)));
    }
}

#[test]
fn run_takes_the_image_that_is_carried_and_refuses_a_damaged_one() {
    let (scratch, entry) = (Scratch::new(), corpus::get("icmp_echo.v3"));
    let (object, pcap) = (scratch.path("slow.o"), entry.pcap_path());
    xdpfit!("jit", entry.object_path(), "-O0", "--embed", object).with_status(0);
    let carried = xdpfit!("run", object, "--pcap", pcap, "--format=json").with_status(0).json();
    let compiled =
        xdpfit!("run", entry.object_path(), "-O0", "--pcap", pcap, "--format=json").with_status(0).json();
    assert_eq!(carried["packets"], compiled["packets"]);

    let mut bytes = read(&object);
    let magic = bytes.windows(4).position(|bytes| bytes == b"NFPI").unwrap();
    bytes[magic + 8 * 22] ^= 1;
    xdpfit!("run", scratch.file("damaged.o", bytes), "--pcap", pcap).fails(2, "its checksum is wrong");
}

#[test]
fn nothing_is_embedded_unless_all_of_it_can_be() {
    let scratch = Scratch::new();
    let object = scratch.path("out.o");
    xdpfit!("jit", "filter", "--code-store=100", "--embed", object).fails(1, "the code store holds 100");
    xdpfit!("jit", scratch.file("pass.bpf", "r0 = 2\nexit"), "--embed", object)
        .fails(2, "only in an ELF object");
    assert!(!object.exists());
}

#[test]
fn the_corpus_reaches_the_device_word_for_word() {
    if skip::without_nfp_ref() {
        return;
    }
    let (scratch, entries) = (Scratch::new(), corpus::all());
    let objects: Vec<PathBuf> = entries.iter().map(|entry| embedded(&scratch, entry)).collect();
    let extended = nfp_ref::offload_with(&objects, &["--precompiled"]);
    for ((entry, object), offload) in entries.iter().zip(&objects).zip(extended) {
        assert!(offload.accepted, "{}: {}", entry.label(), offload.reason);
        let (program, received) = (first_program(object), Image::from_words(offload.image));
        let carrier = Carrier::find(&program).unwrap().unwrap();
        assert_eq!(carrier.image().first_difference(&offload.jited), None, "{}", entry.label());
        // A perf event array has whatever id the kernel gave it.
        if program.maps.iter().all(|def| def.kind.has_entries()) {
            assert_eq!(received.to_bytes(), read(&object.with_extension("bin")), "{}", entry.label());
        }
        let (outcome, _) =
            simulate(&with_program(&entry.case(), program), &received, Trust::Settled).unwrap();
        let mut expected = entry.kernel().on_card();
        expected.maps.retain(|name, _| outcome.maps.contains_key(name));
        assert_eq!(outcome.check(&expected), Ok(()), "{}", entry.label());
    }

    // The stock driver compiles the body, and refuses what it refused before. Constant data has been frozen.
    let stock = entries.iter().zip(nfp_ref::offload(&objects, false));
    for (entry, offload) in stock.filter(|(entry, _)| entry.name != "pcp_to_dscp") {
        assert_eq!(offload.accepted, !entry.is_refused, "{}: {}", entry.label(), offload.reason);
        if offload.accepted && offload.nfp_insns <= Profile::default().code_store {
            assert_eq!(offload.check_image(&entry.case()), Ok(()), "{}", entry.label());
        }
    }
}

fn run_script(arguments: &[&str], part: &str) {
    let (scratch, folder) = (Scratch::new(), root().join("tests/cli/jit"));
    let object = embedded(&scratch, &corpus::get("class_limits.v3"));
    let settings = format!("XDPFIT='{BINARY}' ROOT='{}' EMBEDDED='{}'", root().display(), object.display());
    let script = format!("{settings} sh '{}/card.sh' {part}", folder.display());
    let run = nfp_ref::command().arg("sh").args(arguments).arg(script).output().unwrap();
    let output = String::from_utf8_lossy(&run.stdout);
    assert!(
        run.status.success() && output.ends_with("all passed\n"),
        "{output}{}",
        String::from_utf8_lossy(&run.stderr)
    );
}

#[test]
fn the_extended_driver_is_operated_and_guarded() {
    if !skip::without_nfp_ref() {
        run_script(&["--precompiled"], "extended");
    }
}

#[test]
fn load_says_that_the_stock_driver_lacks_the_addition() {
    if !skip::without_nfp_ref() {
        run_script(&[], "stock");
    }
}
