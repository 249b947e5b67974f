//! Follows the tutorial and the README, and checks that their commands print what the pages say.
//!
//! In a `console` block, a line that starts with `$ ` is a command and the lines below it are its output, where `...`
//! stands for any number of lines. In a `console numbers-vary` block any number matches any other, so that a smaller
//! program or another id fails no test. A `diff FILE` block is an edit. `XDPFIT_BLESS=1` rewrites the outputs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use xdpfit::build::Toolchain;
use xdpfit_testkit::{filetest, root, skip};

use crate::support::{BINARY, Finished, Scratch};

const NAMESPACE: &str = "xdpfit-tutorial";
const FENCE: &str = "```";

#[test]
fn the_readme_shows_real_output() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(root().join("tests"), scratch.path("tests")).unwrap();
    follow("README.md", scratch.folder());
}

#[test]
fn the_tutorial_works_from_an_empty_folder() {
    if !["XDPFIT_TUTORIAL", "XDPFIT_TEST_ALL", "CI"].iter().any(|variable| env::var_os(variable).is_some()) {
        return skip::announce(
            "the network and two minutes; run `cargo xtask test`, or set XDPFIT_TUTORIAL=1",
        );
    }
    if skip::without_root() {
        return;
    }
    let scratch = Scratch::new();
    // What is printed only on a machine's first build would not match the page.
    Toolchain::fetch(scratch.folder(), &|_| {}).unwrap();
    let outcome = std::panic::catch_unwind(|| follow("docs/tutorial.md", scratch.folder()));
    // The page deletes it, unless a step has failed.
    let _ = Command::new("ip").args(["netns", "delete", &private_namespace()]).output();
    outcome.unwrap();
}

/// What the test calls the tutorial's network namespace, so that it meets no other.
fn private_namespace() -> String {
    format!("{NAMESPACE}-{}", std::process::id())
}

fn follow(page: &str, folder: &Path) {
    let path = root().join(page);
    let text = fs::read_to_string(&path).unwrap();
    let mut shell = Shell { folder: folder.to_owned(), state: Scratch::new(), commands: 0 };
    let mut parts = Vec::from_iter(text.split(FENCE).map(str::to_owned));
    for block in parts.iter_mut().skip(1).step_by(2) {
        let (label, body) = block.split_once('\n').unwrap();
        match label.split_once(' ').unwrap_or((label, "")) {
            ("console", option) => {
                *block = format!("{label}\n{}", shell.replay(body, option == "numbers-vary"))
            }
            ("diff", file) => edit(&shell.folder.join(file), body),
            _ => {}
        }
    }
    assert!(shell.commands > 0, "{page} has no commands");
    if filetest::is_blessing() {
        fs::write(path, parts.join(FENCE)).unwrap();
    }
}

fn edit(path: &Path, diff: &str) {
    let without = |sign| {
        let kept = diff.lines().filter(|line| !line.starts_with(sign));
        String::from_iter(kept.flat_map(|line| [line.get(1..).unwrap_or_default(), "\n"]))
    };
    let (text, before, after) = (fs::read_to_string(path).unwrap(), without('+'), without('-'));
    assert_eq!(text.matches(&before).count(), 1, "{before}");
    fs::write(path, text.replace(&before, &after)).unwrap();
}

/// Runs each command in the folder where the last one ended.
struct Shell {
    folder: PathBuf,
    state: Scratch,
    commands: usize,
}

impl Shell {
    /// Checks a block. When blessing, returns it as it should be instead.
    fn replay(&mut self, block: &str, numbers_vary: bool) -> String {
        let mut blessed = String::new();
        for step in format!("\n{}", block.trim_end()).split("\n$ ").skip(1) {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            let actual = self.run(&command.replace(NAMESPACE, &private_namespace()));
            let masked = numbers_vary && !filetest::is_blessing();
            let is_right = matches(&normalized(expected, masked), &normalized(&actual, masked));
            assert!(
                is_right || filetest::is_blessing(),
                "$ {command}\n--- expected\n{expected}\n--- actual\n{actual}"
            );
            let output = if is_right { expected } else { &actual };
            blessed += &(format!("$ {command}\n{output}").trim_end().to_owned() + "\n");
        }
        blessed
    }

    fn run(&mut self, command: &str) -> String {
        self.commands += 1;
        let (binary_folder, last_folder) = (Path::new(BINARY).parent().unwrap(), self.state.path("folder"));
        // The test is root already.
        let script = format!(
            "exec 2>&1; sudo() {{ \"$@\"; }}\n{command}\nstatus=$?; printf %s \"$PWD\" >\"$0\"\n[ $status = 0 ] || echo \"[exit status $status]\""
        );
        let mut bash = Command::new("bash");
        bash.arg("-c").arg(script).arg(&last_folder).current_dir(&self.folder);
        bash.env("PATH", format!("{}:{}", binary_folder.display(), env::var("PATH").unwrap()));
        bash.env("CARGO_TERM_QUIET", "true").env_remove("CARGO_TARGET_DIR");
        let output = Finished::of(&mut bash).with_status(0).stdout;
        self.folder = fs::read_to_string(last_folder).unwrap().into();
        output
    }
}

/// The lines that are not blank, with single spaces. Masking makes each number `0`.
fn normalized(text: &str, masks_numbers: bool) -> Vec<String> {
    let normalize = |line: &str| {
        let mut letters = Vec::from_iter(Vec::from_iter(line.split_whitespace()).join(" ").chars());
        if masks_numbers {
            letters.iter_mut().filter(|letter| letter.is_ascii_digit()).for_each(|digit| *digit = '0');
            letters.dedup_by(|next, last| (*next, *last) == ('0', '0'));
        }
        String::from_iter(letters)
    };
    text.lines().map(normalize).filter(|line| !line.is_empty()).collect()
}

fn matches(expected: &[String], actual: &[String]) -> bool {
    match expected {
        [] => actual.is_empty(),
        [first, rest @ ..] if first == "..." => {
            (0..=actual.len()).any(|skipped| matches(rest, &actual[skipped..]))
        }
        [first, rest @ ..] => actual.first() == Some(first) && matches(rest, &actual[1..]),
    }
}
