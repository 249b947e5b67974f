//! The file tests in `tests/cases`.
//!
//! A file is a prelude, then cases that each follow it. A case starts with a line such as
//! `; refuse: its name`, which states its verdict: `accept`, `refuse`, `unsupported`, or `newer` for one
//! that only kernels after 6.12 accept. The expected output has each refusal and, for a case with packets,
//! its marks, which are also checked by poisoning.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use xdpfit_loader::{Error, TestRun};
use xdpfit_testkit::{Case, filetest, skip};
use xdpfit_verifier_sim::{Facts, Kernel, Options, Refusal, marks, verify};

use crate::execution::{check_facts, check_marks};

const VERDICTS: [&str; 4] = ["accept", "refuse", "unsupported", "newer"];

struct Named {
    verdict: &'static str,
    name: String,
    case: Case,
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases")
}

fn parse(input: &str) -> Result<Vec<Named>, String> {
    let mut prelude = String::new();
    let mut texts: Vec<(&str, &str, String)> = Vec::new();
    for line in input.lines() {
        let header =
            |verdict| Some((verdict, line.strip_prefix(&format!("; {verdict}: "))?, prelude.clone()));
        texts.extend(VERDICTS.into_iter().find_map(header));
        writeln!(texts.last_mut().map_or(&mut prelude, |(_, _, text)| text), "{line}").unwrap();
    }
    let parse_one = |(verdict, name, text): (_, &str, String)| {
        let case = text.parse().map_err(|error| format!("{name}: {error}"))?;
        Ok(Named { verdict, name: name.to_owned(), case })
    };
    texts.into_iter().map(parse_one).collect()
}

fn verdict_of(old: &Result<Facts, Refusal>, new: &Result<Facts, Refusal>) -> &'static str {
    match (old, new) {
        (Ok(_), Ok(_)) => "accept",
        (Err(_), Ok(_)) => "newer",
        (Err(_), Err(refusal)) if refusal.is_unsupported() => "unsupported",
        (Err(_), Err(_)) => "refuse",
        (Ok(_), Err(_)) => "older",
    }
}

fn describe(Named { verdict, name, case }: &Named) -> Result<String, String> {
    let program = &case.program;
    let at = |slot| format!("`{}`", program.describe(program.code[slot]));
    let (old, new) =
        (verify(program, &Options::for_kernel(Kernel::Linux6_12)), verify(program, &Options::default()));
    if verdict_of(&old, &new) != *verdict {
        return Err(format!("it is `{}`: {:?}", verdict_of(&old, &new), old.and(new).err()));
    }
    let mut lines = Vec::new();
    if let Err(refusal) = new.as_ref().and(old.as_ref()) {
        lines.push(format!("{}: {}", at(refusal.slot), refusal.reason));
        lines.extend(refusal.cause.map(|(slot, cause)| format!("{}: {cause}", at(slot))));
    }
    if let (Ok(old), Ok(new), false) = (&old, &new, case.packets.is_empty()) {
        check_facts(case, new).and(check_marks(case, new)).and(check_marks(case, old))?;
        let marks = marks(program, new);
        lines.extend(marks.iter().map(|(slot, reader)| format!("{} is read by {}", at(slot), at(reader))));
        lines.extend((marks.iter().len() == 0).then(|| "no marks".to_owned()));
    }
    Ok(if lines.is_empty() { String::new() } else { format!("{name}\n    {}\n", lines.join("\n    ")) })
}

/// Joins the results for the cases of `input`, or else all their failures.
fn for_each_case(input: &str, test: impl Fn(&Named) -> Result<String, String>) -> Result<String, String> {
    let (mut output, mut failures) = (String::new(), String::new());
    for named in parse(input)? {
        match test(&named) {
            Ok(text) => output += &text,
            Err(error) => writeln!(failures, "{}: {error}", named.name).unwrap(),
        }
    }
    if failures.is_empty() { Ok(output) } else { Err(failures) }
}

#[test]
fn each_case_has_its_verdict_and_message() {
    filetest::each(folder(), "bpf", |file| file.check(&for_each_case(&file.input, describe)?));
}

/// Any kernel accepts what 6.12 does. What newer ones refuse varies, so only 6.12 is held to that.
#[test]
fn the_running_kernel_agrees() {
    if skip::without_root() {
        return;
    }
    let is_reference = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.12.");
    let load = |Named { verdict, case, name }: &Named| match (*verdict, is_reference) {
        // Linux 6.12 takes minutes over these in QEMU.
        _ if name.ends_with("(slow)") => Ok(String::new()),
        ("accept", _) => {
            TestRun::load(&case.program).map(|_| String::new()).map_err(|error| error.to_string())
        }
        ("refuse" | "newer", true) => match TestRun::load(&case.program) {
            Err(Error::Refused(_)) => Ok(String::new()),
            other => Err(format!("the kernel does not refuse it: {:?}", other.err())),
        },
        _ => Ok(String::new()),
    };
    filetest::each(folder(), "bpf", |file| for_each_case(&file.input, load).map(drop));
}

#[test]
fn the_kernel_of_nfp_ref_agrees() {
    if skip::without_nfp_ref() {
        return;
    }
    let this = std::env::current_exe().unwrap();
    let output = xdpfit_testkit::nfp_ref::shell(&format!(
        "'{}' --exact cases::the_running_kernel_agrees",
        this.display()
    ));
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed") && !text.contains("skipped"), "{text}");
}
