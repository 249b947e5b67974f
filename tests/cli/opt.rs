mod options;
mod ports;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use goblin::elf::Elf;
use xdpfit_bpf::{MapKind, Object, Program};
use xdpfit_testkit::rewritten::with_program;
use xdpfit_testkit::{Case, corpus, loaders, nfp_ref, read, root, skip};
use xdpfit_world::{Room, Verdict};

use crate::support::{Finished, Scratch, xdpfit};

fn fixture(name: &str) -> PathBuf {
    root().join(format!("tests/cli/opt/{name}.o"))
}

fn programs(path: &Path) -> Vec<Program> {
    Object::parse(&read(path)).unwrap().programs
}

/// Packets of `length` bytes that differ in every byte.
fn case(program: &Program, length: u8) -> Case {
    let packets = (0..16u8)
        .map(|first| Vec::from_iter((0..length).map(|byte| first.wrapping_add(byte.wrapping_mul(7)))));
    Case { program: program.clone(), maps: Default::default(), packets: packets.collect() }
}

/// The names of the functions and variables, as a second reader of ELF finds them.
fn symbols(path: &Path) -> BTreeSet<String> {
    let bytes = read(path);
    let elf = Elf::parse(&bytes).unwrap();
    for (table, entries) in &elf.shdr_relocs {
        let target = &elf.section_headers[elf.section_headers[*table].sh_info as usize];
        assert!(
            entries
                .iter()
                .all(|entry| entry.r_offset < target.sh_size && elf.syms.get(entry.r_sym).is_some())
        );
    }
    let named = elf.syms.iter().filter(|symbol| symbol.st_size > 0);
    named.map(|symbol| elf.strtab[symbol.st_name].to_owned()).collect()
}

fn check_every_loader(path: &Path) {
    if !loaders::are_missing() {
        loaders::check_all(path);
    }
}

/// Loads it with bpftool and `xdpfit load`, and checks that the kernel has its source lines.
fn check_loads(path: &Path) {
    if skip::without_root() || skip::without_tool("bpftool") || skip::without_tool("ip") {
        return;
    }
    let script = r#"bpftool prog loadall "$0" /sys/fs/bpf/all
        bpftool prog dump xlated pinned "/sys/fs/bpf/all/$1" linum | grep -q line_num
        "$2" load "$0" --prog "$1" --iface two"#;
    in_a_namespace(script, path);
}

/// Runs a script beside the devices `one` and `two`, given an object, its first program, and xdpfit.
fn in_a_namespace(script: &str, path: &Path) -> Finished {
    let script = format!("mount -t bpf bpf /sys/fs/bpf\nip link add one type veth peer name two\n{script}");
    let mut command = Command::new("unshare");
    command
        .args(["--net", "--mount", "sh", "-ec", &script])
        .arg(path)
        .arg(&programs(path)[0].name)
        .arg(crate::support::BINARY);
    Finished::of(&mut command).with_status(0)
}

#[test]
fn an_object_shrinks_to_the_same_bytes_each_time_and_stays_ordinary() {
    let (scratch, entry) = (Scratch::new(), corpus::get("icmp_echo.v3"));
    let [first, second] = ["first.o", "second.o"].map(|name| scratch.path(name));
    let report = xdpfit!("opt", entry.object_path(), "-o", first, "--format", "json").with_status(0).json();
    let words = &report["programs"][0]["driver_insns"];
    let text = xdpfit!("opt", entry.object_path(), "-o", second).with_status(0).stdout;
    assert!(text.starts_with(&format!("icmp_echo: 203 -> {words} words (115 -> ")), "{text}");
    assert_eq!(read(&first), read(&second));
    assert_eq!(
        &xdpfit!("check", first, "--format", "json").with_status(0).json()["programs"][0]["driver_insns"],
        words
    );

    assert_eq!(symbols(&first), symbols(&entry.object_path()));
    let (input, output) = (entry.program(), programs(&first).remove(0));
    assert!(
        output.lines.len() > 10
            && output.lines.values().all(|line| input.lines.values().any(|old| old == line))
    );
    assert_eq!(
        with_program(&entry.case(), output).interpret(Room::KERNEL).unwrap().check(&entry.kernel()),
        Ok(())
    );
    check_loads(&first);
    if !skip::without_tool("llvm-objdump-19") {
        let listing = Finished::of(Command::new("llvm-objdump-19").arg("-drS").arg(&first)).with_status(0);
        assert!(
            listing.stdout.contains("R_BPF_64_64") && listing.stdout.contains("; \tip->ttl = REPLY_TTL;"),
            "{}",
            listing.stdout
        );
    }
}

#[test]
fn the_driver_accepts_every_refused_object_once_ported() {
    let scratch = Scratch::new();
    let port = |entry: corpus::Entry| {
        let output = scratch.path(&entry.label());
        xdpfit!("opt", entry.object_path(), "-o", output, "--port").with_status(0);
        output
    };
    let outputs = Vec::from_iter(corpus::refused().into_iter().map(port));
    if !skip::without_nfp_ref() {
        let offloads = nfp_ref::offload(&outputs, false);
        assert_eq!(offloads.iter().filter(|offload| offload.accepted).count(), outputs.len());
    }
}

#[test]
fn programs_that_share_functions_are_rewritten_without_disturbing_each_other() {
    let (scratch, input) = (Scratch::new(), fixture("several"));
    let output = scratch.path("out.o");
    xdpfit!("opt", input, "-o", output, "--prog", "by_seven").with_status(0);
    let [before, after] = [&input, &output].map(|path| programs(path));
    assert!(after[0].code != before[0].code);
    assert!(
        before
            .iter()
            .zip(&after)
            .skip(1)
            .all(|(old, new)| (&old.code, &old.lines) == (&new.code, &new.lines))
    );

    xdpfit!("opt", output, "-o", output, "--prog", "by_five").with_status(0);
    for (old, new) in before.iter().zip(programs(&output)).take(2) {
        let [expected, found] = [old, &new].map(|program| case(program, 20).interpret(Room::KERNEL).unwrap());
        assert_eq!(found.check(&expected), Ok(()));
    }
    assert!(symbols(&output).is_superset(&symbols(&input)));
    check_loads(&output);
}

#[test]
fn constants_that_the_compiler_left_behind_go_without_porting() {
    let (scratch, input) = (Scratch::new(), fixture("table"));
    let output = scratch.path("out.o");
    let text = xdpfit!("opt", input, "-o", output).with_status(0).stdout;
    assert!(text.contains("`.rodata.cst16` is removed"), "{text}");
    let [expected, found] =
        [&input, &output].map(|path| case(&programs(path)[0], 20).interpret(Room::KERNEL).unwrap());
    assert!(
        found
            .packets
            .iter()
            .zip(&expected.packets)
            .all(|(found, expected)| found.verdict == expected.verdict)
    );
    check_loads(&output);
}

#[test]
fn what_cannot_be_fixed_is_diagnosed_and_leaves_the_output_alone() {
    let scratch = Scratch::new();
    let output = scratch.file("out.o", "precious");
    xdpfit!("opt", fixture("several"), "-o", output).fails(1, "error[E0211]");
    xdpfit!("opt", fixture("port"), "-o", output).fails(1, "`xdpfit opt --port` would fix this");
    xdpfit!("opt", scratch.file("unsafe.bpf", "r0 = *(u8 *)(r2 + 0)\nexit"), "-o", output)
        .fails(1, "was not written");
    assert_eq!(read(&output), b"precious");
}

#[test]
fn a_program_that_is_only_too_long_is_written_with_status_1() {
    let scratch = Scratch::new();
    let (input, output) = (corpus::get("port80_count.v2").object_path(), scratch.path("out.o"));
    let finished = xdpfit!("opt", input, "-o", output, "--code-store", "40").with_status(1);
    assert!(finished.stderr.contains("E0501"), "{}", finished.stderr);
    xdpfit!("check", output).with_status(0);
}

#[test]
fn porting_prints_each_change_and_honours_settings() {
    let scratch = Scratch::new();
    let output = scratch.path("out.o");
    let settings = ["--set=longest=0x1e", "--set=verdicts=hex:03020201", "--set=overhead.bytes.extra=20"];
    let text = xdpfit!("opt", fixture("port"), "-o", output, "--port", settings[0], settings[1], settings[2])
        .with_status(0)
        .stdout;
    for change in [
        "bpf_printk",
        "`blocked` no longer has the flag",
        "`totals` is now a shared array",
        "`spare` is removed",
        "`.rodata` is frozen",
        "`.bss` is removed",
    ] {
        assert!(text.contains(change), "{change} is not in {text}");
    }
    let program = programs(&output).remove(0);
    let maps = Vec::from_iter(program.maps.iter().map(|map| (&*map.name, map.kind, map.flags)));
    assert_eq!(maps, [("blocked", MapKind::HASH, 0), ("totals", MapKind::ARRAY, 0)]);

    let [short, long] = [30, 31].map(|length| case(&program, length).interpret(Room::KERNEL).unwrap());
    let verdict = |code| Verdict::new(program.kind, code);
    assert!(short.packets.iter().zip([3, 2, 2, 1]).all(|(fate, code)| fate.verdict == verdict(code)));
    assert!(long.packets.iter().all(|fate| fate.verdict == verdict(1)));
    assert_eq!(long.maps["totals"][0].value, [16u64, 16 * (31 + 20)].map(u64::to_le_bytes).concat());
    check_loads(&output);
}

#[test]
fn an_unused_map_leaves_no_gap_in_a_legacy_section_and_a_shared_one_stays() {
    let scratch = Scratch::new();
    let output = scratch.path("out.o");
    xdpfit!("opt", fixture("legacy"), "-o", output, "--port", "--prog", "counts")
        .fails(1, "`totals` stays as it is");
    xdpfit!("opt", fixture("legacy"), "-o", output, "--port").with_status(0);
    let program = programs(&output).remove(0);
    let maps = Vec::from_iter(program.maps.iter().map(|map| (&*map.name, map.kind, map.max_entries)));
    assert_eq!(maps, [("totals", MapKind::ARRAY, 2), ("blocked", MapKind::HASH, 4)]);
    // libbpf no longer reads such maps, but aya writes and reads them.
    if !skip::without_root() && !skip::without_tool("ip") {
        in_a_namespace(r#""$2" load "$0" --prog "$1" --iface one"#, &output);
    }
}

#[test]
fn load_rewrites_on_the_way_in() {
    if skip::without_root() || skip::without_tool("ip") {
        return;
    }
    let script = r#""$2" load "$0" --opt --iface one; "$2" status"#;
    let finished = in_a_namespace(script, &corpus::get("ecmp_modulo.v3").object_path());
    assert!(finished.stderr.contains("ecmp_modulo: refused -> "), "{}", finished.stderr);
    assert!(finished.stdout.contains("ecmp_modulo"), "{}", finished.stdout);
}

#[test]
fn a_section_that_asks_for_a_huge_alignment_is_refused() {
    let (scratch, mut bytes) = (Scratch::new(), read(&fixture("table")));
    let alignment = Elf::parse(&bytes).unwrap().header.e_shoff as usize + 3 * 64 + 48;
    bytes[alignment..][..8].copy_from_slice(&(1u64 << 50).to_le_bytes());
    xdpfit!("opt", scratch.file("wide.o", bytes), "-o", scratch.path("out.o")).fails(2, "wide.o");
}

#[test]
fn bad_settings_are_explained() {
    let scratch = Scratch::new();
    for (setting, message) in [
        ("longest", "expected NAME=VALUE"),
        ("longest=many", "must be a number"),
        ("longest=65536", "does not fit its 16 bits"),
        ("verdicts=hex:01", "it has 4 bytes, not 1"),
        ("shortest=1", "the read-only variables are `"),
        ("overhead.flag=1", "the members that can be set are `overhead.bytes`"),
        ("longest.low=1", "`longest` has no members"),
        ("unused_total=1", "it is writable"),
    ] {
        xdpfit!("opt", fixture("port"), "-o", scratch.path("out.o"), "--port", "--set", setting)
            .fails(2, message);
    }
    xdpfit!("opt", fixture("port"), "-o", scratch.path("out.o"), "--set", "longest=1").fails(2, "--port");
    assert!(!scratch.path("out.o").exists());
}

#[test]
fn plain_bytecode_stays_plain() {
    let scratch = Scratch::new();
    let program: Program = "call bpf_get_prandom_u32\nw0 %= 3\nexit".parse().unwrap();
    let (input, output) = (scratch.file("in.bin", program.code.encode().unwrap()), scratch.path("out.bin"));
    xdpfit!("opt", "--raw", input, "-o", output).with_status(0);
    xdpfit!("check", "--raw", output).with_status(0);
}

#[test]
fn relocations_that_no_kernel_changes_are_taken_as_compiled() {
    let (scratch, input) = (Scratch::new(), fixture("relocated"));
    let output = scratch.path("out.o");
    xdpfit!("opt", input, "-o", output).with_status(0);
    xdpfit!("check", output).with_status(0);
    check_loads(&output);
    if skip::without_root() || skip::without_tool("bpftool") {
        return;
    }
    // libbpf reports each as `patched insn #1 (LDX/ST/STX) off 4 -> 4`.
    let log = in_a_namespace(r#"bpftool --debug prog load "$0" /sys/fs/bpf/program"#, &input).stderr;
    let patches: Vec<_> = log.lines().filter(|line| line.contains("patched insn")).collect();
    assert!(patches.len() >= 10, "{log}");
    for patch in patches {
        let (old, new) = patch.split_once(" -> ").unwrap();
        assert!(old.ends_with(&format!(" {new}")), "{patch}");
    }
}
