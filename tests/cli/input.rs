//! What every subcommand shares: wrong files, choosing programs and targets, output and the pipe.

use std::process::{Command, Stdio};

use xdpfit_testkit::{corpus, read, root};

use crate::support::{BINARY, Scratch, xdpfit};

const RETURN_PASS: [u8; 16] = [0xb7, 0, 0, 0, 2, 0, 0, 0, 0x95, 0, 0, 0, 0, 0, 0, 0];

#[test]
fn a_wrong_file_gets_one_message_and_status_2() {
    let (scratch, entry) = (Scratch::new(), corpus::get("nat44.v3"));
    let object = read(&entry.object_path());
    let mut big_endian = object.clone();
    big_endian[5] = 2;
    big_endian.swap(18, 19);
    let mut native = object.clone();
    native[18] = 62;
    let huge = scratch.file("huge.o", "");
    std::fs::File::options().write(true).open(&huge).unwrap().set_len(1 << 32).unwrap();
    for (file, message) in [
        (scratch.path("missing.o"), "No such file"),
        (scratch.folder().to_owned(), "Is a directory"),
        (scratch.file("empty.o", ""), "the file is empty"),
        (scratch.file("text.o", "int main() {}"), "not an ELF object"),
        (scratch.file("cut.o", &object[..object.len() / 2]), "truncated"),
        (scratch.file("be.o", big_endian), "big-endian"),
        (scratch.file("x86.o", native), "another machine"),
        (huge, "larger than the limit of 64 MiB"),
        ("/dev/zero".into(), "larger than the limit of 64 MiB"),
        (root().join("bpf/tests/fixtures/no_xdp.o"), "no XDP or TC program; `keep` is in section `socket`"),
        (scratch.file("typo.bpf", "r0 = 2\nexti"), "line 2: expected an instruction"),
    ] {
        for result in [xdpfit!("jit", file), xdpfit!("run", file, "--pcap", entry.pcap_path())] {
            let result = result.fails(2, message).fails(2, file.to_str().unwrap());
            assert_eq!((result.stderr.lines().count(), &*result.stdout), (1, ""), "{}", result.stderr);
        }
    }
}

#[test]
fn one_of_several_programs_is_chosen_by_name_or_section() {
    let (object, pcap) = (root().join("bpf/tests/fixtures/linking.o"), corpus::get("nat44.v3").pcap_path());
    let run =
        |name: &str| xdpfit!("run", object, "--pcap", pcap, "--engine=bpf", "--format=json", "--prog", name);
    assert_eq!(run("with_globals").with_status(0).json()["packets"][0]["verdict"], "XDP_TX");
    assert_eq!(run("tc").with_status(0).json()["packets"][0]["verdict"], "TC_ACT_SHOT");
    run("xdp").fails(2, "choose one of `nested`, `with_globals` with --prog");
    run("\x1b[2J").fails(2, r"no XDP or TC program `\u{1b}[2J`, only `nested`, `with_globals`, `classify`");
}

#[test]
fn plain_bytecode_needs_raw() {
    let scratch = Scratch::new();
    let bytecode = scratch.file("pass.bin", RETURN_PASS);
    assert_eq!(
        xdpfit!("jit", bytecode, "--raw", "--format=json").with_status(0).json()["programs"][0]["name"],
        "pass"
    );
    xdpfit!("jit", bytecode).fails(2, "pass --raw");
    xdpfit!("jit", scratch.file("cut.bin", &RETURN_PASS[..9]), "--raw").fails(2, "not a whole number");
    xdpfit!("jit", corpus::get("nat44.v3").object_path(), "--raw").fails(2, "leave out --raw");
}

#[test]
fn text_may_have_a_byte_order_mark_and_windows_line_ends() {
    let scratch = Scratch::new();
    let profile = scratch.file("card.toml", "\u{feff}version = 1\r\ncode_store = 100\r\n");
    xdpfit!("jit", scratch.file("pass.bpf", "\u{feff}r0 = 2\r\nexit\r\n"), "--target", profile)
        .with_status(0);
    xdpfit!("jit", "filter", "--target", scratch.file("wide.toml", b"\xff\xfev\0"))
        .fails(2, "save it as UTF-8");
    xdpfit!("jit", "filter", "--target", "corenik").fails(2, "is not `default`, `corenic` or a file");
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let pcap = corpus::get("nat44.v3").pcap_path();
    let run = ["run", "checksum_loop", "--pcap", pcap.to_str().unwrap()];
    for arguments in [&["completions", "bash"][..], &run, &[&run[..], &["--format=json"]].concat()] {
        let (_, writer) = std::io::pipe().unwrap();
        let output =
            Command::new(BINARY).args(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(141), &[][..]), "{arguments:?}");
    }
}

#[test]
fn it_has_a_version_completions_and_usage_errors() {
    assert_eq!(xdpfit!("--version").with_status(0).stdout, format!("xdpfit {}\n", env!("CARGO_PKG_VERSION")));
    assert!(xdpfit!("completions", "bash").with_status(0).stdout.contains("--code-store"));
    xdpfit!("run", "filter").fails(2, "--pcap");
}
