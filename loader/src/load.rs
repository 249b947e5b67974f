//! Loads a program and attaches it, so that it stays after the process has gone.
//!
//! aya loads an object for the host, with its BTF, CO-RE relocations and pinned maps. It cannot create anything
//! on a card, adopt a running program's maps, or fill a map from its definition. Whatever needs one of those goes
//! through [`Instance`], as does an object that aya cannot read.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;
use std::{io, iter, panic};

use aya::programs::{ProgramError, Xdp};
use aya::{EbpfLoader, VerifierLogLevel};
use xdpfit_bpf::{AluOp, Attach, Insn, MapId, MapKind, Operand, Program, ProgramKind, Reg, Width};
use xdpfit_world::Contents;

use crate::attach::{removable_attachments, replace};
use crate::filter::{self, Filter};
use crate::inherit::{self, Inheritance};
use crate::instance::{Home, Instance, refusal};
use crate::sys::Map;
use crate::{Attachment, Error, Interface, Mode, Record, pins, split, sys};

/// What to load, and how.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoadRequest<'a> {
    /// The program.
    pub program: &'a Program,
    /// For a split program, the half that runs on the host. `program` is then the card's.
    pub host_half: Option<&'a Program>,
    /// The ELF object that holds it, if there is one.
    pub object: Option<&'a [u8]>,
    /// Where it came from, for the [`Record`].
    pub source: &'a str,
    /// Without one it is native, or generic if the driver has no XDP.
    pub mode: Option<Mode>,
    /// Whether to replace a program that xdpfit did not load.
    pub force: bool,
    /// Entries to put in its maps before it is attached.
    pub contents: Option<&'a Contents>,
    /// Whether it takes over each map of the program that it replaces whose definition is unchanged.
    pub keep_maps: bool,
    /// Whether the maps that it does not use are created too, and last as long as it does.
    pub all_maps: bool,
    /// The image that the program carries. It is attached only if the driver holds just that.
    pub image: Option<&'a xdpfit_nfp::Relocatable>,
    /// For the [`Record`]. Maps are kept only if the note named [`LoadRequest::LAYOUT`] stays the same.
    pub notes: &'a BTreeMap<String, String>,
}

impl<'a> LoadRequest<'a> {
    /// The name of the note that says how to read the maps, if their definitions do not.
    pub const LAYOUT: &'static str = "layout";

    /// A request with no object, no mode, no force and no entries.
    pub fn new(program: &'a Program, source: &'a str) -> Self {
        const NO_NOTES: &BTreeMap<String, String> = &BTreeMap::new();
        Self {
            program,
            host_half: None,
            object: None,
            source,
            mode: None,
            force: false,
            contents: None,
            keep_maps: false,
            all_maps: false,
            image: None,
            notes: NO_NOTES,
        }
    }
}

/// What a load did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The new program.
    pub attachment: Attachment,
    /// For a split program, the half on the host. `attachment` is then the card's.
    pub host_half: Option<Attachment>,
    /// The programs that were detached.
    pub replaced: Vec<Attachment>,
    /// Whether it is a filter that has taken over the rules and counters of the one before.
    pub kept_state: bool,
    /// Whether generic mode was chosen because the driver has no XDP.
    pub fell_back: bool,
    /// Why aya could not load the object, if it was loaded without its BTF and pinned maps instead.
    pub without_aya: Option<String>,
    /// The maps that ask to be pinned and were not, since only aya does that.
    pub unpinned: Vec<String>,
    /// The maps that were taken over on request.
    pub kept_maps: Vec<String>,
    /// The maps of the replaced programs that had entries and are gone, each with how many.
    pub discarded: Vec<(String, usize)>,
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
    if program.section_kind().attach != Attach::Device {
        return Err(Error::Unsupported(format!(
            "`{}` is in section `{}`, so it is for an entry of a map, and the kernel will not attach it to an interface",
            program.name, program.section
        )));
    }
    if let Some(host_half) = request.host_half {
        return split::load(interface, request, host_half);
    }
    let replaced = removable_attachments(interface, request.force)?;
    let home = home(interface, request.mode)?;
    let is_filter = filter::has_maps_of_filter(program);
    let predecessor = if is_filter { Filter::among(interface, &replaced).ok() } else { None };
    let inheritance = Inheritance::find(&replaced, request, home, &BTreeMap::new());
    let kept_state = predecessor.is_some();
    let since = match &predecessor {
        Some(filter) => filter.record().since,
        None => inheritance.since().unwrap_or_else(SystemTime::now),
    };

    let mut without_aya = None;
    let has_values = program.maps.iter().any(|def| !def.values.is_empty());
    let suits_aya = home == Home::Host && !is_filter && !has_values && inheritance.since().is_none();
    let directly =
        || Ok::<_, Error>(Created::of(inheritance.instantiate(request, BTreeMap::new())?, program));
    let created = match (predecessor, request.object.filter(|_| suits_aya)) {
        (Some(predecessor), _) => Created::of(predecessor.hand_over(program, home)?, program),
        (None, Some(object)) => load_with_aya(object, &program.name).unwrap_or_else(|obstacle| {
            without_aya = Some(obstacle);
            directly()
        })?,
        (None, None) => directly()?,
    };

    let record = record(&program.name, request, since);
    let attachment = created.mark(record, request.mode, request.all_maps)?;
    request.image.map_or(Ok(()), |image| attachment.require_code(image))?;
    let rollback = inheritance.prepare_rollback(request)?;
    fill(&attachment, request)?;
    pins::pin_program_arrays(&attachment, program)?;
    let kept_maps = if kept_state { Vec::new() } else { inheritance.names() };
    let mut loaded = attach(interface, replaced, attachment, request.mode)?;
    rollback.cancel();
    if !kept_state {
        loaded.discarded = inherit::discarded(interface, &loaded, &kept_maps);
    }
    let has_pins = suits_aya && request.object.is_some() && without_aya.is_none();
    let unpinned = program
        .maps
        .iter()
        .filter(|def| def.pinned && !has_pins && loaded.attachment.map(&def.name).is_some());
    loaded.unpinned = unpinned.map(|def| def.name.clone()).collect();
    Ok(Loaded { kept_state, without_aya, kept_maps, ..loaded })
}

pub(crate) fn record(name: &str, request: &LoadRequest, since: SystemTime) -> Record {
    let mut record = Record::new(name, request.source, since);
    record.notes.clone_from(request.notes);
    record
        .map_types
        .extend(request.program.maps.iter().map(|def| (def.name.clone(), def.declaration.clone())));
    record
}

/// Where a program for this mode lives. For a card, it is checked that there is one.
pub(crate) fn home(interface: &Interface, mode: Option<Mode>) -> Result<Home, Error> {
    let home = Home::of(interface, mode.unwrap_or(Mode::Native));
    if home != Home::Host {
        require_card(interface)?;
    }
    Ok(home)
}

/// Puts `attachment` in the place of the programs that are `replaced`.
pub(crate) fn attach(
    interface: &Interface,
    replaced: Vec<Attachment>,
    mut attachment: Attachment,
    mode: Option<Mode>,
) -> Result<Loaded, Error> {
    let mut result = replace(interface, &replaced, &attachment);
    let fell_back = mode.is_none() && matches!(result, Err(Error::UnsupportedMode { .. }));
    if fell_back {
        attachment.mode = Mode::Generic;
        result = replace(interface, &replaced, &attachment);
    }
    if result.is_err() && !Interface::find(&interface.name).is_ok_and(|now| now.runs(attachment.id)) {
        pins::remove(interface, &attachment)?;
    }
    result?;
    Ok(Loaded { fell_back, ..Loaded::new(attachment, replaced) })
}

impl Loaded {
    pub(crate) fn new(attachment: Attachment, replaced: Vec<Attachment>) -> Self {
        Self {
            attachment,
            host_half: None,
            replaced,
            kept_state: false,
            fell_back: false,
            without_aya: None,
            unpinned: Vec::new(),
            kept_maps: Vec::new(),
            discarded: Vec::new(),
        }
    }
}

/// A program that the kernel has accepted, and its maps by name.
pub(crate) struct Created {
    pub(crate) fd: OwnedFd,
    pub(crate) maps: Vec<(String, Box<dyn AsFd>)>,
}

impl Created {
    pub(crate) fn of(instance: Instance, program: &Program) -> Self {
        let named = |(id, map): (MapId, Map)| (program.maps[id.index()].name.clone(), Box::new(map) as _);
        Self { fd: instance.fd, maps: instance.maps.into_iter().map(named).collect() }
    }

    /// Makes it known as xdpfit's. With `holds_all`, it also holds on to the maps that it does not use.
    pub(crate) fn mark(
        self,
        mut record: Record,
        mode: Option<Mode>,
        holds_all: bool,
    ) -> Result<Attachment, Error> {
        let program = self.fd.as_fd();
        let mut mark = || {
            for (name, map) in &self.maps {
                record.map_names.insert(sys::map_id(map.as_fd())?, name.clone());
                if holds_all {
                    sys::bind_map(program, map)?;
                }
            }
            record.bind_to(program)?;
            Attachment::open(mode.unwrap_or(Mode::Native), sys::program_id(program)?)
        };
        mark().map_err(|cause| Error::system("mark the program as xdpfit's", cause))
    }
}

/// Writes the request's entries. Those for a map that the program does not use have nowhere to go.
pub(crate) fn fill(attachment: &Attachment, request: &LoadRequest) -> Result<(), Error> {
    for (name, entries) in request.contents.into_iter().flatten() {
        if let Some(map) = attachment.map(name) {
            map.set_all(entries.iter().map(|entry| (&entry.key[..], &entry.value[..])))?;
        } else if request.program.maps.iter().all(|def| def.name != *name) {
            return Err(Error::Unsupported(format!("`{}` has no map `{name}`", request.program.name)));
        }
    }
    Ok(())
}

/// Loads `program` with the `maps` that exist already, and creates the others.
///
/// The open firmware creates no entries for an array, so a lookup would miss until the host has written one. They are
/// written after the load, since only then does the driver know which words are counters.
pub(crate) fn instantiate(
    program: &Program,
    home: Home,
    maps: BTreeMap<MapId, Map>,
) -> Result<Instance, Error> {
    let existing = Vec::from_iter(maps.keys().copied());
    let instance = Instance::load(program, home, maps)?;
    for (id, map) in instance.maps.iter().filter(|(id, _)| home != Home::Host && !existing.contains(id)) {
        let def = &program.maps[id.index()];
        if def.kind == MapKind::ARRAY && !def.is_global_data() {
            let zeros = vec![0; map.value_size()];
            let written = (0..def.max_entries).try_for_each(|index| map.set(&index.to_ne_bytes(), &zeros));
            written.map_err(|cause| {
                Error::system(format_args!("create the entries of `{}`", def.name), cause)
            })?;
        }
    }
    Ok(instance)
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
fn load_with_aya(object: &[u8], name: &str) -> Result<Result<Created, Error>, String> {
    // aya reads the file in place, so it must be aligned, as an allocation is.
    let object = object.to_vec();
    sys::raise_locked_memory_limit();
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
            let fd = fd.as_fd().try_clone_to_owned().map_err(|error: io::Error| error.to_string())?;
            let maps = opened
                .maps()
                .filter_map(|(name, map)| Some((name.to_owned(), Box::new(descriptor(map)?) as _)));
            Ok(Ok(Created { fd, maps: maps.collect() }))
        }
    }
}

/// aya has a type for each kind of map, and no common way to its descriptor. These are the kinds that XDP can use.
fn descriptor(map: &aya::maps::Map) -> Option<OwnedFd> {
    macro_rules! of_any {
        ($($kind:ident)*) => {
            match map {
                $(aya::maps::Map::$kind(data))|* => data.fd().as_fd().try_clone_to_owned().ok(),
                _ => None,
            }
        };
    }
    of_any!(
        Array ArrayOfMaps BloomFilter CpuMap DevMap DevMapHash HashMap HashOfMaps LpmTrie LruHashMap PerCpuArray
        PerCpuHashMap PerCpuLruHashMap PerfEventArray ProgramArray Queue RingBuf SockHash SockMap Stack XskMap Unsupported
    )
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
