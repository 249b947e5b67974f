//! What every subcommand's output is held to: what it may overwrite, and that names forge no lines.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;

use xdpfit_testkit::{corpus, read};

use crate::support::{BINARY, Finished, Scratch, xdpfit};

/// A folder with one input of each kind.
fn inputs() -> Scratch {
    let (scratch, entry) = (Scratch::new(), corpus::get("port80_count.v3"));
    fs::create_dir(scratch.path("build")).unwrap();
    for name in ["a.o", "b.o", "build/c.o"] {
        scratch.file(name, read(&entry.object_path()));
    }
    scratch.file("in.pcap", read(&entry.pcap_path()));
    scratch.file("card.toml", "version = 1\n");
    scratch.file("maps.json", "{}");
    scratch.file("main.uc", "#include \"part.uc\"\nbr[firmware_done#]\n");
    scratch.file("part.uc", "nop\n");
    run_in(&scratch, "check a.o --save-baseline sizes.json").with_status(0);
    scratch
}

fn command_in(scratch: &Scratch, line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(line.split(' ')).current_dir(scratch.folder());
    command
}

fn run_in(scratch: &Scratch, line: &str) -> Finished {
    Finished::of(&mut command_in(scratch, line))
}

#[test]
fn an_output_is_never_a_file_that_was_read() {
    let scratch = inputs();
    for (line, victim) in [
        ("jit a.o -o", "a.o"),
        ("jit a.o --target card.toml -o", "card.toml"),
        ("opt a.o --target card.toml -o", "card.toml"),
        ("run a.o --pcap in.pcap --target card.toml -o", "card.toml"),
        ("run a.o --pcap in.pcap --maps maps.json -o", "maps.json"),
        ("run a.o --pcap in.pcap -o", "in.pcap"),
        ("size a.o --baseline sizes.json -o", "sizes.json"),
        ("size build -o", "build/c.o"),
        ("asm main.uc -o", "part.uc"),
        ("check b.o --save-baseline", "a.o"),
        ("size b.o --save-baseline", "maps.json"),
    ] {
        let before = read(&scratch.path(victim));
        symlink(victim, scratch.path("soft")).unwrap();
        fs::hard_link(scratch.path(victim), scratch.path("hard")).unwrap();
        for output in [victim, "soft", "hard"] {
            run_in(&scratch, &format!("{line} {output}")).fails(2, &format!("cannot write {output}: "));
            assert_eq!(read(&scratch.path(output)), before, "{line} {output}");
        }
        ["soft", "hard"].into_iter().for_each(|link| fs::remove_file(scratch.path(link)).unwrap());
    }
    run_in(&scratch, "size a.o -o both --save-baseline both").fails(2, "cannot write both");
    run_in(&scratch, "run a.o --pcap in.pcap -o two --expect two --bless").fails(2, "cannot write two");
}

#[test]
fn an_object_and_a_baseline_may_be_updated() {
    let scratch = inputs();
    let before = read(&scratch.path("a.o"));
    symlink("a.o", scratch.path("link.o")).unwrap();
    run_in(&scratch, "opt a.o -o link.o").with_status(0);
    assert!(scratch.path("link.o").is_symlink() && read(&scratch.path("a.o")) != before);
    let before = read(&scratch.path("sizes.json"));
    run_in(&scratch, "check a.o --baseline sizes.json --save-baseline sizes.json").with_status(0);
    assert_ne!(read(&scratch.path("sizes.json")), before);
}

#[test]
fn standard_output_as_a_file_is_appended_to() {
    let scratch = inputs();
    let appending = |name: &str| File::options().append(true).open(scratch.path(name)).unwrap();
    for line in ["size a.o -o /dev/stdout", "size a.o -o /dev/fd/1", "check a.o --save-baseline /dev/stdout"]
    {
        let log = scratch.file("log", "earlier\n");
        Finished::of(command_in(&scratch, line).stdout(appending("log"))).with_status(0);
        let text = fs::read_to_string(log).unwrap();
        assert!(text.starts_with("earlier\n") && text.contains("port80_count"), "{line}: {text}");
    }
    for line in ["opt a.o -o /dev/stdout", "opt a.o -o named.o"] {
        let stdout = if line.ends_with("stdout") { "log" } else { "report" };
        Finished::of(command_in(&scratch, line).stdout(File::create(scratch.path(stdout)).unwrap()))
            .with_status(0);
    }
    assert_eq!(read(&scratch.path("log")), read(&scratch.path("named.o")));
    Finished::of(&mut command_in(&scratch, "jit a.o --embed a.o")).fails(2, "a.o");
    Finished::of(command_in(&scratch, "opt a.o -o /dev/stdout").stdout(appending("a.o")))
        .fails(2, "its source, a.o");
}

#[test]
fn a_full_disk_is_reported_with_the_files_name() {
    let scratch = inputs();
    for line in [
        "jit a.o -o",
        "opt a.o -o",
        "size a.o --format html -o",
        "run a.o --pcap in.pcap -o",
        "check a.o --save-baseline",
    ] {
        let result =
            run_in(&scratch, &format!("{line} /dev/full")).fails(2, "cannot write /dev/full: No space left");
        assert_eq!(result.stderr.matches("/dev/full").count(), 1, "{}", result.stderr);
    }
    for line in ["size a.o", "check a.o --format json", "run a.o --pcap in.pcap"] {
        let full = File::create("/dev/full").unwrap();
        Finished::of(command_in(&scratch, line).stdout(full))
            .fails(2, "cannot write standard output: No space left");
    }
}

#[test]
fn a_name_starts_no_line() {
    let scratch = Scratch::new();
    let refused = read(&corpus::refused()[0].object_path());
    for name in ["x\n::error::forged", "x\nerror: forged", "x\r::error::forged", "x##[error]forged"] {
        let files = [
            scratch.path(&format!("missing{name}")),
            scratch.file(&format!("{name}.bpf"), "exit"),
            scratch.file(&format!("{name}.o"), &refused),
        ];
        let mut results = vec![
            xdpfit!("jit", "filter", "--prog", name),
            xdpfit!("explain", format!("--{name}")),
            xdpfit!(name),
        ];
        for file in files {
            results.extend(["check", "size", "jit", "zext"].map(|command| xdpfit!(command, file)));
            results.push(xdpfit!("opt", file, "-o", scratch.path("out.o")));
        }
        for result in results {
            assert!(!result.stderr.contains("##["), "{result:?}");
            for line in
                result.stderr.split(['\n', '\r']).chain(result.stdout.split(['\n', '\r'])).map(str::trim)
            {
                let is_forged = line.starts_with("::error") || line.starts_with("error: forged");
                assert!(!is_forged, "{result:?}");
            }
        }
    }
}
