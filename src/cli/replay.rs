//! What the commands that run packets share: the capture, the first entries of the maps, and advice on errors.

pub(crate) mod capture;
pub(crate) mod goal;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use xdpfit_bpf::{MapDef, Program};
use xdpfit_nfp::sim::{Fault, Problem};
use xdpfit_world::{Contents, Maps, Room};

use self::capture::Capture;
use crate::cli::common::input;
use crate::cli::common::options::with_advice;
use crate::cli::common::status::Failure;
use crate::run::{Deployment, Engine, RunError, Runner, Side};
use crate::{ObjectFile, entries};

/// The program's maps, with the entries of the file at `entries`, if one is given.
pub(crate) fn initial_maps(program: &Program, entries: Option<&Path>) -> Result<Maps> {
    let mut maps = Maps::new(&program.maps)?;
    maps.fill(&read_entries(entries, &program.maps)?)?;
    Ok(maps)
}

/// The entries in the file at `path`, if one is given. They fit the maps `defs`.
pub(crate) fn read_entries(path: Option<&Path>, defs: &[MapDef]) -> Result<Contents> {
    let Some(path) = path else { return Ok(Contents::new()) };
    let text = input::read_text(path)?;
    let read = || {
        let contents = entries::read(&text, defs)?;
        Maps::new(defs)?.fill(&contents)?;
        anyhow::Ok(contents)
    };
    read().with_context(|| path.display().to_string())
}

/// How a split program shares a capture between its halves.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub(crate) struct SplitShare {
    pub(crate) packets: u64,
    pub(crate) finished_on_card: u64,
    pub(crate) card_instructions: u64,
    pub(crate) host_instructions: u64,
}

/// Interprets both halves of the split program `name` on a capture. `file` must have both selected.
pub(crate) fn measure_split(
    file: &ObjectFile,
    name: &str,
    pcap: &Path,
    maps: Option<&Path>,
) -> Result<SplitShare> {
    let deployment = Deployment::new(file, Some(name)).map_err(advise)?;
    let contents = read_entries(maps, &deployment.original_maps())?;
    let card = Engine::interpreter(&deployment.program, Room::KERNEL, deployment.initial_maps(&contents)?);
    let mut runner = Runner::new(&deployment, card).map_err(advise)?;
    let (mut capture, mut share) = (Capture::open(pcap)?, SplitShare::default());
    while let Some(packet) = capture.next_packet()? {
        let outcome = runner.run(packet.data, None).map_err(advise);
        let outcome = outcome.with_context(|| format!("{}: packet {}", pcap.display(), packet.number))?;
        share.packets += 1;
        share.finished_on_card += u64::from(outcome.finished_on != Some(Side::Host));
    }
    [share.card_instructions, share.host_instructions] = runner.instructions();
    Ok(share)
}

/// Says what to do about `error`, and gives it status 1 if it lies in the program.
pub(crate) fn advise(error: RunError) -> anyhow::Error {
    match error {
        RunError::Simulator(Fault { problem: problem @ Problem::PacketTooLong(_), .. }) => {
            anyhow!("{problem}; capture with GRO and TSO off, or use `--engine bpf`")
        }
        RunError::Interpreter(fault) if fault.kind.is_unsupported() => {
            Failure(format!("{fault}; `xdpfit run --engine kernel` can run it")).into()
        }
        RunError::Kernel(error) => error.into(),
        RunError::Read(error) => with_advice(error),
        RunError::Setting(_) | RunError::TooLarge(_) | RunError::Contents(_) | RunError::PortedMap(_) => {
            error.into()
        }
        other => Failure(other.to_string()).into(),
    }
}
