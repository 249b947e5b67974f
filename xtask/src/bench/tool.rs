//! The time and memory of whole `xdpfit` processes, by hyperfine and GNU time.
//!
//! Times are CPU times, user and system, which other work on the machine disturbs least.

use std::fmt::Write;
use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xdpfit_bpf::Program;
use xdpfit_testkit::corpus::Entry;
use xdpfit_testkit::{pcap_of, read_pcap, skip};
use xdpfit_verifier_sim::verify;

use super::code::{steady_instructions, v3_corpus};
use super::{geometric_mean, print_table, release_binary};
use crate::setup;

/// Times commands in a scratch folder. A command is a line of words, in which `xdpfit` is the release build.
struct Stopwatch {
    folder: tempfile::TempDir,
}

/// What one process takes.
#[derive(Clone, Copy)]
struct Usage {
    cpu_ms: f64,
    wall_ms: f64,
    peak_mib: f64,
}

impl Stopwatch {
    fn new() -> Result<Self> {
        setup::install(&["hyperfine", "time"])?;
        let folder = tempfile::tempdir()?;
        std::os::unix::fs::symlink(release_binary()?, folder.path().join("xdpfit"))?;
        Ok(Self { folder })
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.folder.path().join(name), bytes)?)
    }

    fn copy(&self, name: &str, original: &Path) -> Result<()> {
        self.write(name, fs::read(original)?)
    }

    /// The mean CPU time and the median wall time of `runs` runs, which must end with a `status` in this range.
    fn measure(&self, command: &str, runs: u32, status: RangeInclusive<i32>) -> Result<Usage> {
        // bpftool must pin what it loads. It does so in a file system that only it can see.
        let (shell, preamble): (&[&str], _) = if command.starts_with("bpftool") {
            (&["unshare", "--mount", "sh"], "mkdir -p pins && mount -t bpf bpf pins &&")
        } else {
            (&["sh"], "PATH=.:$PATH")
        };
        let run = |script: String, status: RangeInclusive<i32>| {
            let mut process = Command::new(shell[0]);
            process.args(&shell[1..]).args(["-c", &format!("{preamble} {script}")]);
            let output = process.current_dir(self.folder.path()).stdout(Stdio::null()).output()?;
            ensure!(
                output.status.code().is_some_and(|code| status.contains(&code)),
                "`{script}`: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            Ok(())
        };
        run(format!("/usr/bin/time --quiet --format %M --output peak {command}"), status)?;
        let options = format!("--shell none --ignore-failure --runs {runs} --prepare 'rm -f pins/program'");
        run(format!("hyperfine {options} --export-json times '{command}'"), 0..=0)?;

        let read = |name| fs::read_to_string(self.folder.path().join(name));
        let times: serde_json::Value = serde_json::from_str(&read("times")?)?;
        let time = |field| times["results"][0][field].as_f64().context("hyperfine reported no time");
        Ok(Usage {
            cpu_ms: 1e3 * (time("user")? + time("system")?),
            wall_ms: 1e3 * time("median")?,
            peak_mib: read("peak")?.trim().parse::<f64>()? / 1024.0,
        })
    }
}

pub(super) fn against_bpftool() -> Result<()> {
    if !skip::is_root() {
        println!("Not measured: bpftool needs root.\n");
        return Ok(());
    }
    setup::install(&["bpftool"])?;
    let stopwatch = Stopwatch::new()?;
    let (mut rows, mut cpu_ratios, mut wall_ratios) = (Vec::new(), Vec::new(), Vec::new());
    for entry in v3_corpus() {
        stopwatch.copy("program.o", &entry.object_path())?;
        let ours = stopwatch.measure("xdpfit jit program.o", 50, 0..=0)?;
        let theirs = stopwatch.measure("bpftool prog load program.o pins/program", 50, 0..=0)?;
        let (cpu, wall) = (ours.cpu_ms / theirs.cpu_ms, ours.wall_ms / theirs.wall_ms);
        rows.push(format!(
            "{} | {:.1} | {:.1} | {cpu:.2} | {:.1} | {:.1} | {wall:.2} | {:.1}",
            entry.name, theirs.cpu_ms, ours.cpu_ms, theirs.wall_ms, ours.wall_ms, ours.peak_mib
        ));
        cpu_ratios.push(cpu);
        wall_ratios.push(wall);
    }
    let [cpu, wall] = [cpu_ratios, wall_ratios].map(geometric_mean);
    rows.push(format!("Geometric mean | | | **{cpu:.2}** | | | **{wall:.2}** |"));
    print_table(
        "Program | bpftool, CPU ms | xdpfit | Ratio | bpftool, wall ms | xdpfit | Ratio | xdpfit, peak MiB",
        rows,
    );
    Ok(())
}

/// Leaves R6 at 256 bytes of packet, and R7 and R8 with unknown values.
const PROLOGUE: &str =
    "r0 = 2\nr6 = *(u32 *)(r1 + 0)\nr2 = *(u32 *)(r1 + 4)\nr3 = r6\nr3 += 256\nif r3 <= r2 goto +1\nexit
    r7 = *(u64 *)(r6 + 0)\nr8 = *(u64 *)(r6 + 8)\n";
const EPILOGUE: &str = "*(u64 *)(r6 + 0) = r7\n*(u64 *)(r6 + 8) = r8\nr0 = 2\nexit\n";

/// The kinds of code that a program is made larger with: the text of the piece with a given number.
type Piece = fn(usize) -> String;
const SHAPES: [(&str, Piece); 6] = [
    ("Arithmetic", |n| format!("w7 += w8\nw1 = w8\nw1 >>= {}\nw7 ^= w1\nw8 -= w7", 1 + n % 31)),
    ("Branches", |n| format!("w1 = w7\nw1 &= {}\nif w1 == 0 goto +2\nw8 += w7\nw7 ^= w8", 1 << (n % 31))),
    ("Packet and stack", |n| {
        let (from, to, slot) = (n * 7 % 250, n * 13 % 250, 8 + n % 16 * 8);
        format!(
            "w1 = *(u16 *)(r6 + {from})\nw7 += w1\n*(u64 *)(r10 - {slot}) = r7\nw8 ^= w7\n*(u8 *)(r6 + {to}) = w8"
        )
    }),
    ("Map lookups", |_| {
        "*(u32 *)(r10 - 4) = w7\nr2 = r10\nr2 += -4\nr1 = map[table]\ncall bpf_map_lookup_elem
        if r0 == 0 goto +2\nw1 = *(u32 *)(r0 + 0)\nw7 ^= w1\nw7 += w8"
            .to_owned()
    }),
    ("Unrolled sum of bytes", |n| format!("w1 = *(u8 *)(r6 + {})\nw7 += w1\nw7 ^= {n}", n % 250)),
    ("64-bit remainders", |n| format!("r7 ^= {}\nr7 %= r8", 0x123_4567 + n)),
];

fn program_of(piece: Piece, slots: usize) -> Result<String> {
    let map = ".map table hash key=4 value=4 entries=16\n";
    let length = format!("{map}{}", piece(0)).parse::<Program>()?.code.len();
    let pieces: String = (0..slots / length).map(|number| piece(number) + "\n").collect();
    Ok(format!("{map}{PROLOGUE}{pieces}{EPILOGUE}"))
}

/// A loop with a full stack and an exit on every iteration, so that the verifier keeps many large states.
fn long_loop(iterations: u32) -> Result<String> {
    let mut text = PROLOGUE.to_owned();
    for slot in 1..=64 {
        writeln!(text, "*(u64 *)(r10 - {}) = r7", 8 * slot)?;
    }
    let iteration =
        "r7 += r8\n*(u64 *)(r10 - 8) = r9\nr8 ^= r7\nif r7 != r8 goto +1\ngoto done\nr8 += 1\nr9 += 1";
    Ok(format!("{text}r9 = 0\nagain:\n{iteration}\nif r9 < {iterations} goto again\ndone:\n{EPILOGUE}"))
}

pub(super) fn scaling() -> Result<()> {
    let stopwatch = Stopwatch::new()?;
    let mut rows = Vec::new();
    for command in ["jit", "check", "size", "opt -o out.o"] {
        for (name, piece) in SHAPES {
            let measure = |slots, runs| {
                stopwatch.write("program.bpf", program_of(piece, slots)?)?;
                // The larger programs exceed the code store, and that answer counts as much as any.
                stopwatch.measure(&format!("xdpfit {command} program.bpf"), runs, 0..=1)
            };
            let (small, large) = (measure(700, 5)?, measure(7000, 2)?);
            let (time, memory) = (large.cpu_ms / small.cpu_ms, large.peak_mib / small.peak_mib);
            rows.push(format!(
                "`{}` | {name} | {:.1} | {:.1} | {time:.1} | {:.1} | {:.1} | {memory:.1}",
                command.split(' ').next().unwrap_or(command),
                small.cpu_ms,
                large.cpu_ms,
                small.peak_mib,
                large.peak_mib
            ));
        }
    }
    print_table(
        "Command | Instructions | 700, CPU ms | 7,000 | Factor | 700, peak MiB | 7,000 | Factor",
        rows,
    );

    let mut rows = Vec::new();
    for iterations in [110_000, 1_000_000] {
        let text = long_loop(iterations)?;
        let steps = verify(&text.parse()?, &Default::default()).map(|facts| facts.steps());
        stopwatch.write("program.bpf", &text)?;
        let status = i32::from(steps.is_err());
        let usage = stopwatch.measure("xdpfit jit program.bpf", 2, status..=status)?;
        let steps =
            steps.map_or_else(|refusal| format!("refused: {}", refusal.reason), |steps| steps.to_string());
        rows.push(format!("{iterations} | {steps} | {:.0} | {:.0}", usage.cpu_ms, usage.peak_mib));
    }
    print_table("Iterations of a loop | Verifier steps | CPU ms | Peak MiB", rows);
    Ok(())
}

pub(super) fn simulator() -> Result<()> {
    const INSTRUCTIONS: u64 = 20_000_000;
    let stopwatch = Stopwatch::new()?;
    let replay = |entry: &Entry, packets: usize, options: &str| {
        stopwatch.copy("program.o", &entry.object_path())?;
        stopwatch.write("maps.json", serde_json::to_vec(&entry.case().maps)?)?;
        stopwatch.write("in.pcap", pcap_of(read_pcap(&entry.pcap_path()).iter().cycle().take(packets)))?;
        stopwatch.measure(
            &format!("xdpfit run program.o --pcap in.pcap --maps maps.json {options}"),
            2,
            0..=0,
        )
    };
    let (entries, mut rows, mut rates) = (v3_corpus(), Vec::new(), Vec::new());
    for entry in &entries {
        let round = read_pcap(&entry.pcap_path()).len();
        let instructions = steady_instructions(entry)?;
        let rounds = INSTRUCTIONS / instructions;
        let packets = rounds as usize * round;
        let seconds = replay(entry, packets, "")?.cpu_ms / 1e3;
        let rate = (rounds * instructions) as f64 / seconds / 1e6;
        rows.push(format!(
            "{} | {} | {rate:.0} | {:.2}",
            entry.name,
            instructions / round as u64,
            packets as f64 / seconds / 1e6
        ));
        rates.push(rate);
    }
    rows.push(format!("Geometric mean | | **{:.0}** |", geometric_mean(rates)));
    print_table(
        "Program | Instructions a packet | Million instructions a second | Million packets a second",
        rows,
    );

    let mut rows = Vec::new();
    for packets in [250_000, 1_000_000, 4_000_000] {
        let usage = replay(&entries[0], packets, "--format json --output /dev/null")?;
        rows.push(format!("{packets} | {:.2} | {:.1}", usage.cpu_ms / 1e3, usage.peak_mib));
    }
    print_table(
        &format!("Packets through {}, as JSON and pcap | CPU seconds | Peak MiB", entries[0].name),
        rows,
    );
    Ok(())
}
