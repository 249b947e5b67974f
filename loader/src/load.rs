//! Loads a program and attaches it, so that it stays after the process has gone.
//!
//! aya loads an object for the host, with its BTF, CO-RE relocations and pinned maps. It can neither create anything
//! on a card nor adopt a running program's maps, so offloaded programs and the filter go through [`Instance`], as
//! does an object that aya cannot read.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;
use std::{io, iter, panic};

use aya::programs::{ProgramError, Xdp};
use aya::{EbpfLoader, VerifierLogLevel};
use xdpfit_bpf::{AluOp, Insn, Operand, Program, ProgramKind, Reg, Width};

use crate::attach::{removable_attachments, replace};
use crate::filter::{self, Filter};
use crate::instance::{Home, Instance, refusal};
use crate::{Attachment, Error, Interface, Mode, Record, sys};

/// What to load, and how.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoadRequest<'a> {
    /// The program.
    pub program: &'a Program,
    /// The ELF object that holds it, if there is one.
    pub object: Option<&'a [u8]>,
    /// Where it came from, for the [`Record`].
    pub source: &'a str,
    /// Without one it is native, or generic if the driver has no XDP.
    pub mode: Option<Mode>,
    /// Whether to replace a program that xdpfit did not load.
    pub force: bool,
}

impl<'a> LoadRequest<'a> {
    /// A request with no object, no mode and no force.
    pub fn new(program: &'a Program, source: &'a str) -> Self {
        Self { program, object: None, source, mode: None, force: false }
    }
}

/// What a load did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The new program.
    pub attachment: Attachment,
    /// The programs that were detached.
    pub replaced: Vec<Attachment>,
    /// Whether it is a filter that has taken over the rules and counters of the one before.
    pub kept_state: bool,
    /// Whether generic mode was chosen because the driver has no XDP.
    pub fell_back: bool,
    /// Why aya could not load the object, if it was loaded without its BTF and pinned maps instead.
    pub without_aya: Option<String>,
}

/// Loads a program onto `interface`. If that fails, the interface keeps the program that it had.
pub fn load(interface: &Interface, request: &LoadRequest) -> Result<Loaded, Error> {
    let program = request.program;
    if program.kind != ProgramKind::Xdp {
        return Err(Error::Unsupported(format!(
            "`{}` is a {} program, not an XDP one",
            program.name, program.kind
        )));
    }
    let replaced = removable_attachments(interface, request.force)?;
    let mode = request.mode.unwrap_or(Mode::Native);
    let home = Home::of(interface, mode);
    if home != Home::Host {
        require_card(interface)?;
    }

    let is_filter = filter::has_maps_of_filter(program);
    let predecessor = if is_filter { Filter::among(interface, &replaced).ok() } else { None };
    let since = predecessor.as_ref().map_or_else(SystemTime::now, |filter| filter.record().since);
    let kept_state = predecessor.is_some();
    let mut without_aya = None;
    let directly = || Instance::load(program, home, BTreeMap::new()).map(|instance| instance.fd);
    let fd = match (predecessor, request.object) {
        (Some(predecessor), _) => predecessor.hand_over(program, home)?,
        (None, Some(object)) if home == Home::Host && !is_filter => {
            match load_with_aya(object, &program.name) {
                Ok(verdict) => verdict?,
                Err(obstacle) => {
                    without_aya = Some(obstacle);
                    directly()?
                }
            }
        }
        (None, _) => directly()?,
    };

    let record = Record::new(&program.name, request.source, since);
    let marked =
        record.bind_to(fd.as_fd()).and_then(|()| Attachment::open(mode, sys::program_id(fd.as_fd())?));
    let mut attachment = marked.map_err(|cause| Error::system("mark the program as xdpfit's", cause))?;
    match replace(interface, &replaced, &attachment) {
        Err(Error::UnsupportedMode { .. }) if request.mode.is_none() => {
            attachment.mode = Mode::Generic;
            replace(interface, &replaced, &attachment)?;
        }
        result => result?,
    }
    Ok(Loaded { fell_back: attachment.mode != mode, attachment, replaced, kept_state, without_aya })
}

/// The kernel answers `EINVAL` both for a device without offload and for a program that a card refuses. Offering a
/// program that every card takes tells the two apart.
fn require_card(interface: &Interface) -> Result<(), Error> {
    let pass = Insn::Alu { width: Width::W64, op: AluOp::Mov, dst: Reg::R0, src: Operand::Imm(2) };
    let probe = Program::new("probe", ProgramKind::Xdp, [pass, Insn::Exit].into_iter().collect(), Vec::new());
    match Instance::load(&probe, Home::of(interface, Mode::Offload), BTreeMap::new()) {
        Err(Error::Refused(_)) => {
            Err(Error::UnsupportedMode { interface: interface.name.clone(), mode: Mode::Offload })
        }
        result => result.map(drop),
    }
}

/// Returns the verifier's verdict, or what kept aya from getting that far.
fn load_with_aya(object: &[u8], name: &str) -> Result<Result<OwnedFd, Error>, String> {
    // aya reads the file in place, so it must be aligned, as an allocation is.
    let object = object.to_vec();
    let open = || {
        EbpfLoader::new().allow_unsupported_maps().verifier_log_level(VerifierLogLevel::DEBUG).load(&object)
    };
    let opened = panic::catch_unwind(open).map_err(|_| "it is damaged")?;
    let mut opened = opened.map_err(|error| with_causes(&error))?;
    let program = opened.program_mut(name).and_then(|program| <&mut Xdp>::try_from(program).ok());
    let program = program.ok_or("its section is not named `xdp`")?;
    match program.load() {
        Err(ProgramError::LoadError { io_error, verifier_log }) => {
            Ok(Err(refusal(io_error, verifier_log.to_string())))
        }
        result => {
            let fd = result.and_then(|()| program.fd()).map_err(|error| with_causes(&error))?;
            fd.as_fd().try_clone_to_owned().map(Ok).map_err(|error: io::Error| error.to_string())
        }
    }
}

fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = String::new();
    for cause in iter::successors(Some(error), |error| error.source()).map(ToString::to_string) {
        // Some of aya's errors repeat their cause, and some do not.
        if !text.contains(&cause) {
            text = if text.is_empty() { cause } else { format!("{text}: {cause}") };
        }
    }
    text
}
