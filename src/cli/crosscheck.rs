//! `xdpfit crosscheck`: sends a capture through a loaded program, and compares what comes out with the simulator.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use xdpfit_bpf::{Helper, Insn, Program};
use xdpfit_loader::{Attachment, Interface, Port};
use xdpfit_nfp::Trust;
use xdpfit_nfp::abi::MIN_FRAME_LENGTH;
use xdpfit_world::{Contents, Maps, Verdict};

use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{safe, warning};
use crate::cli::replay::advise;
use crate::cli::replay::capture::Capture;
use crate::cli::{device, jit};
use crate::run::Engine;

const EXAMPLES: &str = "\
Example:
  xdpfit crosscheck card.o --pcap in.pcap --iface nfp0 --from eth1

Cable the two ports to each other and to nothing else, and give them no addresses: any other frame counts as a
difference.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The object that is loaded, or the name of a built-in program
    file: PathBuf,
    /// The packets to send
    #[arg(long, value_name = "FILE")]
    pcap: PathBuf,
    /// The interface that runs the program
    #[arg(long, value_name = "IF")]
    iface: String,
    /// The port at the other end of its cable, from which the packets are sent
    #[arg(long, value_name = "IF")]
    from: String,
    /// How long to wait for a packet before taking it as dropped
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = humantime::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// What can be seen of a packet's fate from outside. A card drops an aborted packet too.
#[derive(PartialEq, Eq)]
enum Fate {
    Passed(Vec<u8>),
    Returned(Vec<u8>),
    Dropped,
}

impl Fate {
    fn describe(&self, other: &Self) -> String {
        let (what, frame) = match self {
            Self::Passed(frame) => ("passed", frame),
            Self::Returned(frame) => ("sent back", frame),
            Self::Dropped => return "dropped".to_owned(),
        };
        let theirs =
            if let Self::Passed(theirs) | Self::Returned(theirs) = other { &theirs[..] } else { &[] };
        match frame.iter().zip(theirs).position(|(own, their)| own != their) {
            Some(at) => format!("{what} with {:#04x} in byte {at}", frame[at]),
            None => format!("{what} with {} bytes", frame.len()),
        }
    }
}

/// A wire pads a short frame with zeros.
fn padded(frame: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame.resize(frame.len().max(MIN_FRAME_LENGTH as usize), 0);
    frame
}

#[derive(Default, Serialize)]
struct Report {
    packets: u64,
    differences: Vec<PacketDifference>,
    different_maps: Vec<String>,
}

#[derive(Serialize)]
struct PacketDifference {
    packet: u64,
    device: String,
    simulator: String,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let report = compare(&args).map_err(device::advise)?;
    let agrees = report.differences.is_empty() && report.different_maps.is_empty();
    match args.format {
        Format::Json => print_json(&report)?,
        Format::Text => {
            let mut out = stdout();
            for PacketDifference { packet, device, simulator } in &report.differences {
                writeln!(out, "packet {packet}: {device} on the device, but {simulator} on the simulator")?;
            }
            for map in &report.different_maps {
                writeln!(out, "map `{}` has other entries on the device than on the simulator", safe(map))?;
            }
            let agreed = report.packets - report.differences.len() as u64;
            let maps = if report.different_maps.is_empty() { ", and on the maps" } else { "" };
            writeln!(
                out,
                "{} and the simulator agree on {agreed} of {} packets{maps}.",
                safe(&args.iface),
                report.packets
            )?;
        }
    }
    Ok(if agrees { Status::Success } else { Status::Failed })
}

fn compare(args: &Args) -> Result<Report> {
    ensure!(args.iface != args.from, "--iface and --from must be the two ends of a cable");
    let (program, profile) = (args.selection.program(&args.file)?, args.target.profile()?);
    let image = match jit::embedded_image(&args.file, &program, &profile)? {
        Some(image) => image,
        None => jit::compile(&args.file, &program, &profile, &Default::default())?.image,
    };
    if program.code.iter().any(|(_, insn)| insn == Insn::CallHelper { helper: Helper::GET_PRANDOM_U32 }) {
        warning("the program draws random numbers, so whatever depends on them will differ");
    }
    let mut capture = Capture::open(&args.pcap)?;
    let (interface, peer) = (Interface::find(&args.iface)?, Interface::find(&args.from)?);
    let Some(attachment) = interface.attachments()?.pop() else {
        bail!("{} has no XDP program\nhelp: `xdpfit load` attaches one", args.iface);
    };
    let maps = live_maps(&program, &attachment)?;
    let mut simulator =
        Engine::simulator(&program, &image, &profile, Trust::Settled, maps).map_err(advise)?;
    let cable = Cable { host: Port::open(&interface)?, peer: Port::open(&peer)?, wait: args.wait };

    let mut report = Report::default();
    while let Some(packet) = capture.next_packet()? {
        let (frame, number) = (padded(packet.data), packet.number);
        let place = || format!("{}: packet {number}", args.pcap.display());
        let outcome = simulator.run(&frame).map_err(advise).with_context(place)?;
        let expected = match outcome.verdict {
            Verdict::XdpPass => Fate::Passed(padded(outcome.data)),
            Verdict::XdpTx => Fate::Returned(padded(outcome.data)),
            _ => Fate::Dropped,
        };
        let found = cable.exchange(&frame).with_context(place)?;
        if found != expected {
            let (device, simulator) = (found.describe(&expected), expected.describe(&found));
            report.differences.push(PacketDifference { packet: number, device, simulator });
        }
        report.packets += 1;
    }
    ensure!(report.packets > 0, "{}: there are no packets to send", args.pcap.display());

    let (found, expected) = (live_maps(&program, &attachment)?, simulator.maps().map_err(advise)?);
    let differing = found.defs().filter(|&(map, _)| found.entries(map) != expected.entries(map));
    report.different_maps = differing.map(|(_, def)| def.name.clone()).collect();
    Ok(report)
}

/// The program's maps, with the entries that they have on the device now.
fn live_maps(program: &Program, attachment: &Attachment) -> Result<Maps> {
    let mut contents = Contents::new();
    let used = program.used_maps().into_iter().map(|map| &program.maps[map.index()]);
    for def in used.filter(|def| def.kind.has_entries() && !def.is_global_data()) {
        // The kernel keeps only the start of a name that another loader has given.
        let is_same = |name: &str| name.len() == 15 && def.name.starts_with(name);
        let live =
            attachment.map(&def.name).or_else(|| attachment.maps().find(|map| is_same(&map.def().name)));
        let live = live.with_context(|| {
            format!("`{}` is loaded there, and has no map `{}`", attachment.name(), def.name)
        })?;
        contents.insert(def.name.clone(), live.entries()?);
    }
    let mut maps = Maps::new(&program.maps)?;
    maps.fill(&contents).context("the loaded program's maps are not this object's")?;
    Ok(maps)
}

struct Cable {
    /// Gets what the program passes.
    host: Port,
    /// Sends, and gets what the program sends back.
    peer: Port,
    wait: Duration,
}

impl Cable {
    fn exchange(&self, frame: &[u8]) -> Result<Fate> {
        self.peer.send(frame)?;
        Ok(match Port::receive(&[&self.host, &self.peer], self.wait)? {
            Some((0, frame)) => Fate::Passed(padded(&frame)),
            Some((_, frame)) => Fate::Returned(padded(&frame)),
            None => Fate::Dropped,
        })
    }
}
