//! `xdpfit run`: runs a program on packets, and tests the results.

mod expect;
mod json;
mod packets;
mod profile;
mod rules;
mod text;
mod trace;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use xdpfit_bpf::{MapDef, MapKind, Program};
use xdpfit_nfp::sim::{Cost, Step};
use xdpfit_nfp::{Profile, Trust};
use xdpfit_nfp_jit::WordOrigin;
use xdpfit_world::{Contents, Maps, Room, Verdict};

use self::expect::{Mismatch, PacketTest};
use self::json::JsonReport;
use self::packets::Packets;
use self::profile::{DriverProfiler, Hotspot, Profiler};
use self::rules::Decider;
use self::text::TextReport;
use self::trace::{Trace, Tracer};
use crate::capture::{CaptureWriter, Packet};
use crate::cli::apply::rules::{CompiledFilter, RulesOption};
use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output::OutputFile;
use crate::cli::common::status::Status;
use crate::cli::common::{input, terminal};
use crate::cli::jit::CodegenOptions;
use crate::cli::replay::{advise, read_entries};
use crate::cli::{device, jit};
use crate::entries::{self, NamedEntry};
use crate::opt::Setting;
use crate::run::{self, Deployment, Engine, Outcome, Runner, Side};

const EXAMPLES: &str = "\
Examples:
  xdpfit run prog.o --pcap in.pcap --maps entries.json -o out.pcap
  xdpfit run prog.o --send 'udp 192.0.2.1:4000 > 192.0.2.2:53 text=hello'
  xdpfit run prog.o --pcap in.pcap --expect test.json --bless
  xdpfit run prog.o --pcap in.pcap --trace --packet 7 --registers
  xdpfit run prog.o --pcap in.pcap --profile=driver
  xdpfit run filter --rules rules.toml --pcap in.pcap
  sudo xdpfit run prog.o --pcap in.pcap --engine kernel --format json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A BPF object, or the name of a built-in program
    file: PathBuf,
    /// The packets: an Ethernet capture in pcap or pcapng format
    #[arg(long, value_name = "FILE", required_unless_present_any = ["send", "expect"], conflicts_with = "send")]
    pcap: Option<PathBuf>,
    /// A packet in one line, such as 'tcp 192.0.2.1:4000 > 192.0.2.2:80 flags=syn'; repeat it for more
    #[arg(long, value_name = "PACKET")]
    send: Vec<String>,
    /// Compare verdicts, bytes and map entries with this file, and fail if they differ
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    /// Write the results to the file of --expect instead
    #[arg(long, requires = "expect")]
    bless: bool,
    /// Entries to put in the maps first, as JSON: {"map name": [{"key": KEY, "value": VALUE}]}
    #[arg(long, value_name = "FILE")]
    maps: Option<PathBuf>,
    /// Give a `const volatile` variable a value, or `ingress_ifindex`, `rx_queue_index` or `cpu`
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "rules")]
    set: Vec<Setting>,
    /// Have the program's clock follow the capture's times, rather than move a microsecond a packet
    #[arg(long, requires = "pcap")]
    capture_time: bool,
    /// What runs the program
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    engine: EngineKind,
    /// Simulate this image in place of the compiler's output, with FILE's maps
    #[arg(long)]
    image: Option<PathBuf>,
    /// Write the packets that are passed or sent on, as the program left them, to a pcap file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the dropped packets to the output too
    #[arg(long, requires = "output")]
    keep_dropped: bool,
    /// Show each word that is executed for the chosen packets
    #[arg(long)]
    trace: bool,
    /// The packets to trace, counting from 1 [default: 1]
    #[arg(long, value_name = "N,...", value_delimiter = ',', requires = "trace", value_parser = clap::value_parser!(u64).range(1..))]
    packet: Vec<u64>,
    /// Show the BPF registers at each source line of the trace
    #[arg(long, requires = "trace", conflicts_with = "image")]
    registers: bool,
    /// Sum cycles by source line
    #[arg(long, value_enum, value_name = "CODE", num_args = 0..=1, require_equals = true, default_missing_value = "image")]
    profile: Option<ProfiledCode>,
    /// How many packets, and entries of each map, the text lists; JSON has them all
    #[arg(long, value_name = "N", default_value_t = 100)]
    show: usize,
    /// How to print the results
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    rules: RulesOption,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    codegen: CodegenOptions,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum EngineKind {
    /// The compiled microcode, on the simulator
    #[default]
    Nfp,
    /// The bytecode, on the interpreter
    Bpf,
    /// The bytecode, in the running kernel; this takes root
    Kernel,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ProfiledCode {
    /// The image that is simulated
    Image,
    /// The code that the stock driver would make
    Driver,
}

/// What is known once the last packet has run.
#[derive(Default)]
struct Summary {
    verdicts: BTreeMap<Verdict, u64>,
    /// The sum over all packets, on the simulator.
    cost: Option<Cost>,
    /// Whose code that is: `jit`'s, or that of `--image`.
    cycles_of: &'static str,
    hotspots: Option<Vec<Hotspot>>,
    driver_hotspots: Option<Vec<Hotspot>>,
    maps: BTreeMap<String, Vec<NamedEntry>>,
    /// For a split program.
    finished_on_card: Option<u64>,
    /// With `--expect`.
    differences: Option<Vec<Mismatch>>,
}

/// Prints results as they come, so that memory does not grow with the capture.
trait Report {
    /// `rule` is the one that decided, with `--rules`.
    fn packet(
        &mut self,
        number: u64,
        outcome: Outcome<'_>,
        rule: Option<&str>,
        trace: Option<&Trace>,
    ) -> Result<()>;

    fn finish(&mut self, summary: &Summary) -> Result<()>;

    /// Ends the output early. `trace` is that of the packet which failed.
    fn abandon(&mut self, error: &anyhow::Error, trace: Option<&Trace>) -> Result<()>;
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let simulator_only = [
        ("--image", args.image.is_some()),
        ("--trace", args.trace),
        ("--profile", args.profile == Some(ProfiledCode::Image)),
    ];
    if let Some((option, _)) = simulator_only.iter().find(|(_, is_given)| *is_given) {
        ensure!(args.engine == EngineKind::Nfp, "{option} is for the simulator, so it needs `--engine nfp`");
    }
    let subject = Subject::read(&args)?;
    let mut report: Box<dyn Report> = match args.format {
        Format::Text => Box::new(TextReport::new(args.show)),
        Format::Json => Box::new(JsonReport::new()),
    };
    let mut test = args.expect.as_deref().map(|path| PacketTest::read(path, args.bless)).transpose()?;
    let mut failed_trace = None;
    let summary = match replay(&args, &subject, test.as_mut(), &mut *report, &mut failed_trace) {
        Ok(summary) => summary,
        Err(error) => {
            let error = device::advise(error);
            return report.abandon(&error, failed_trace.as_ref()).and(Err(error));
        }
    };
    report.finish(&summary)?;
    drop(report);
    Ok(test.map_or(Status::Success, |test| test.conclude(args.show)))
}

/// What is run, on which card, and from which map entries.
struct Subject {
    deployment: Deployment,
    profile: Profile,
    contents: Contents,
    /// The rules that the filter was compiled for.
    policy: Option<crate::rules::Policy>,
}

impl Subject {
    fn read(args: &Args) -> Result<Self> {
        let profile = args.target.profile()?;
        let (deployment, mut contents, policy) = match args.rules.compile(&args.file, &profile)? {
            Some(CompiledFilter { program, contents, policy }) => (program.into(), contents, Some(policy)),
            None => (deployment(args)?, Contents::new(), None),
        };
        for (map, entries) in read_entries(args.maps.as_deref(), &deployment.original_maps())? {
            contents.entry(map).or_default().extend(entries);
        }
        Ok(Self { deployment, profile, contents, policy })
    }

    /// The maps that the output lists.
    fn shown_maps(&self) -> Vec<MapDef> {
        let mut defs = self.deployment.original_maps();
        defs.retain(|def| self.policy.is_none() || !rules::is_table(&def.name));
        defs
    }
}

fn deployment(args: &Args) -> Result<Deployment> {
    // A split program's name is that of neither half.
    let file = Selection { prog: None, ..args.selection.clone() }.read(&args.file)?;
    let deployment =
        Deployment::with_settings(&file, args.selection.prog.as_deref(), &args.set).map_err(advise)?;
    if args.engine == EngineKind::Kernel {
        let is_default = deployment.context == run::Context::default();
        ensure!(is_default, "the kernel chooses the interface, the queue and the CPU; use `--engine bpf`");
        ensure!(!args.capture_time, "the kernel has its own clock; use `--engine bpf`");
    } else if let Some(half) = &deployment.host_half {
        jit::verified(&args.file, half)?;
    }
    Ok(deployment)
}

/// The engine and, for microcode from the compiler, where each word comes from.
fn load<'a>(
    args: &Args,
    program: &'a Program,
    profile: &Profile,
    maps: Maps,
) -> Result<(Engine<'a>, Vec<WordOrigin>)> {
    let (image, origins, trust) = match (args.engine, &args.image) {
        (EngineKind::Kernel, _) => return Ok((Engine::kernel(program, maps).map_err(advise)?, Vec::new())),
        (EngineKind::Bpf, _) => {
            jit::verified(&args.file, program)?;
            return Ok((Engine::interpreter(program, Room::KERNEL, maps), Vec::new()));
        }
        // The driver's own images rely on more than our compiler's may.
        (EngineKind::Nfp, Some(path)) => (input::read_image(path)?, Vec::new(), Trust::Inferred),
        (EngineKind::Nfp, None) => {
            let mut options = args.codegen.options();
            options.locate_registers = args.registers;
            let compiled = jit::compile(&args.file, program, profile, &options)?;
            (compiled.image, compiled.origins, Trust::Settled)
        }
    };
    let (words, room) = (image.words().len(), profile.code_store);
    if words > room {
        terminal::warning(format_args!(
            "no card would load this: it takes {words} words, and the code store holds {room}"
        ));
    }
    let is_declared_array = |def: &MapDef| def.kind == MapKind::ARRAY && !def.is_global_data();
    if !profile.maps.creates_array_entries
        && program.used_maps().iter().any(|map| is_declared_array(&program.maps[map.index()]))
    {
        terminal::note(
            "note: this firmware creates no array entries, so a lookup misses unless --maps gives the entry; \
             `xdpfit load` writes them all",
        );
    }
    Ok((Engine::simulator(program, &image, profile, trust, maps).map_err(advise)?, origins))
}

/// Runs every packet. `trace` is left holding that of a traced packet which fails.
fn replay(
    args: &Args,
    subject: &Subject,
    mut test: Option<&mut PacketTest>,
    report: &mut dyn Report,
    trace: &mut Option<Trace>,
) -> Result<Summary> {
    let Subject { deployment, profile, contents, policy } = subject;
    let program = &deployment.program;
    let maps = deployment.initial_maps(contents).map_err(advise)?;
    let mut packets = Packets::choose(args, test.as_deref_mut())?;
    let profiles_driver = args.profile == Some(ProfiledCode::Driver);
    let driver =
        profiles_driver.then(|| DriverProfiler::new(deployment, profile, maps.clone())).transpose()?;
    let (engine, origins) = load(args, program, profile, maps)?;
    let runner = Runner::new(deployment, engine).map_err(advise)?;
    let decider = policy.as_ref().map(Decider::new);
    let mut output = match &args.output {
        Some(path) => Some(CaptureWriter::new(OutputFile::create(path)?, packets.has_nanoseconds())?),
        None => None,
    };
    let traced = if args.trace && args.packet.is_empty() { &[1] } else { &args.packet[..] };
    let profiler = (args.profile == Some(ProfiledCode::Image)).then(Profiler::default);
    let mut observed = ObservedRunner { runner, program, origins: &origins, traced, profiler, driver };
    let (mut summary, origin) = (Summary::default(), packets.origin());

    while let Some(packet) = packets.next()? {
        if args.capture_time {
            observed.runner.set_clock(packet.time.as_nanos() as u64);
        }
        let position = || format!("{origin}: packet {}", packet.number);
        let outcome = observed.run(packet, trace).with_context(position)?;
        let rule = decider.as_ref().map(|decider| decider.name(packet.data, outcome.verdict));
        let rule = rule.transpose().with_context(position)?;
        report.packet(packet.number, outcome, rule.as_deref(), trace.take().as_ref())?;
        summary.count(outcome);
        if let Some(test) = &mut test {
            test.observe(packet.data, outcome);
        }
        if let Some(output) = output.as_mut().filter(|_| outcome.verdict.forwards() || args.keep_dropped) {
            output.write(packet.time, outcome.data)?;
        }
    }

    let count = summary.packets();
    if let Some(missing) = traced.iter().find(|&&number| number > count) {
        bail!("{origin}: there is no packet {missing} to trace; the capture has {count}");
    }
    summary.hotspots = observed.profiler.map(|profiler| profiler.hotspots(program, &origins));
    summary.driver_hotspots = observed.driver.map(DriverProfiler::hotspots);
    summary.cycles_of = if args.image.is_some() { "image" } else { "jit" };
    let (maps, defs) = (observed.runner.maps().map_err(advise)?, subject.shown_maps());
    summary.maps = entries::name_all(maps.contents(), &defs);
    summary.differences = test.map(|test| test.finish(&defs, maps)).transpose()?;
    output.map(|output| output.into_inner().commit()).transpose()?;
    Ok(summary)
}

impl Summary {
    fn count(&mut self, outcome: Outcome<'_>) {
        *self.verdicts.entry(outcome.verdict).or_default() += 1;
        if let Some(side) = outcome.finished_on {
            *self.finished_on_card.get_or_insert(0) += u64::from(side == Side::Card);
        }
        if let Some(cost) = outcome.cost {
            *self.cost.get_or_insert_default() += cost;
        }
    }

    fn packets(&self) -> u64 {
        self.verdicts.values().sum()
    }
}

/// A runner whose steps go to the tracer and the profiler.
struct ObservedRunner<'a> {
    runner: Runner<'a>,
    program: &'a Program,
    origins: &'a [WordOrigin],
    /// The numbers of the packets to trace.
    traced: &'a [u64],
    profiler: Option<Profiler>,
    driver: Option<DriverProfiler<'a>>,
}

impl ObservedRunner<'_> {
    /// If the packet is traced, that is left in `trace`, even after an error.
    fn run(&mut self, packet: Packet<'_>, trace: &mut Option<Trace>) -> Result<Outcome<'_>> {
        self.driver.iter_mut().try_for_each(|driver| driver.record(packet.data))?;
        let mut tracer =
            self.traced.contains(&packet.number).then(|| Tracer::new(self.program, self.origins));
        let is_observed = tracer.is_some() || self.profiler.is_some();
        let mut observer = |step: &Step| {
            tracer.iter_mut().for_each(|tracer| tracer.record(step));
            self.profiler.iter_mut().for_each(|profiler| profiler.record(step));
        };
        let outcome = self.runner.run(packet.data, is_observed.then_some(&mut observer));
        *trace = tracer.map(Tracer::finish);
        outcome.map_err(advise)
    }
}
