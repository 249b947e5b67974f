//! Offloading from an application, which aya alone cannot do. The maps come back as aya's own types.
//!
//! ```no_run
//! use xdpfit::aya::maps::{Array, HashMap};
//!
//! let program = xdpfit::load::offload(&std::fs::read("target/xdpfit/demo.v3.o")?, "eth0")?;
//! let mut blocked: HashMap<_, [u8; 4], u32> = program.map("blocked")?;
//! blocked.insert([198, 51, 100, 7], 1, 0)?;
//! let counters: Array<_, [u64; 2]> = program.map("counters")?;
//! println!("{:?}", counters.get(&0, 0)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! As after `xdpfit load`, the program stays attached when the process ends, and the next load replaces it.

use std::os::fd::AsFd;

use xdpfit_bpf::Object;
use xdpfit_driver_model::Assessment;
use xdpfit_loader::aya::maps::{Map, MapData, MapError};
use xdpfit_loader::{Attachment, Interface, LoadRequest, Mode};
use xdpfit_world::Contents;

use crate::{ObjectFile, Profile, ReadError, opt};

/// How to load.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where the program runs. The default is the card. For the host it is not rewritten.
    pub mode: Mode,
    /// The card's firmware.
    pub profile: Profile,
    /// Values for `const volatile` variables. A card has no global data, so they are compiled in, in any mode.
    pub settings: Vec<opt::Setting>,
    /// Entries to put in the maps before the first packet.
    pub contents: Contents,
    /// Take over each map of the program that is replaced whose definition is unchanged.
    pub keep_maps: bool,
    /// Also replace a program that xdpfit did not load.
    pub force: bool,
}

impl Default for Options {
    fn default() -> Self {
        let (profile, settings, contents) = Default::default();
        Self { mode: Mode::Offload, profile, settings, contents, keep_maps: false, force: false }
    }
}

/// Why a program was not loaded, or a map not opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The bytes do not give one program.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// This object is from `opt --port` or `--split`, so aya's types would misread its maps.
    #[error("{0}: its maps have been ported; load it with `xdpfit load`, which translates their entries")]
    Ported(String),
    /// Rewriting failed.
    #[error(transparent)]
    Rewrite(#[from] opt::Error),
    /// Even rewritten, the program would be refused or translated wrongly. It was not offered to the driver.
    #[error("`{program}` cannot be offloaded: {}", reasons(assessment))]
    NotOffloadable {
        /// Its name.
        program: String,
        /// What is left to fix.
        assessment: Box<Assessment>,
    },
    /// The kernel or the card refused, or the interface is not there.
    #[error(transparent)]
    Kernel(#[from] xdpfit_loader::Error),
    /// The program uses no map of this name.
    #[error("the program has no map `{0}`")]
    NoSuchMap(String),
    /// The map is not of the kind or the sizes that were asked for.
    #[error("cannot open the map `{name}`: {cause}")]
    Map {
        /// Its name.
        name: String,
        /// What aya says.
        cause: Box<MapError>,
    },
}

fn reasons(assessment: &Assessment) -> String {
    let refusal = assessment.refusal.iter().map(ToString::to_string);
    Vec::from_iter(refusal.chain(assessment.findings.iter().map(ToString::to_string))).join("; ")
}

/// A program on an interface. Dropping this leaves it there.
#[derive(Debug)]
pub struct Attached {
    attachment: Attachment,
}

/// Rewrites the one program of an ELF `object` as `xdpfit opt` does, and puts it on the card at `interface`.
pub fn offload(object: &[u8], interface: &str) -> Result<Attached, LoadError> {
    load(&ObjectFile::parse("an application's object", object)?, interface, &Options::default())
}

/// As [`offload`], for the selected program of `file`. If this fails, the interface keeps the program that it had.
///
/// Nothing is ported, since the application's types for its maps would no longer fit.
pub fn load(file: &ObjectFile, interface: &str, options: &Options) -> Result<Attached, LoadError> {
    if !file.layout()?.is_empty() {
        return Err(LoadError::Ported(file.name().to_owned()));
    }
    let interface = Interface::find(interface)?;
    let needs_rewriting = options.mode == Mode::Offload || !options.settings.is_empty();
    let rewritten = needs_rewriting.then(|| rewrite(file, options)).transpose()?;
    let object = rewritten.as_ref().unwrap_or(file);

    let mut request = LoadRequest::new(object.program()?, file.name());
    request.object = Some(object.bytes()).filter(|bytes| Object::is_elf(bytes));
    request.contents = Some(&options.contents).filter(|contents| !contents.is_empty());
    (request.mode, request.keep_maps, request.force) = (Some(options.mode), options.keep_maps, options.force);
    Ok(Attached { attachment: xdpfit_loader::load(&interface, &request)?.attachment })
}

fn rewrite(file: &ObjectFile, options: &Options) -> Result<ObjectFile, LoadError> {
    let program = file.program()?.name.clone();
    let is_for_card = options.mode == Mode::Offload;
    let rewriting = opt::Options {
        profile: options.profile.clone(),
        settings: options.settings.clone(),
        freeze: true,
        // The file's other programs are not loaded, so they need not keep their maps.
        alone: true,
        // On the host, what the driver would refuse does not matter.
        for_jit: !is_for_card,
        ..opt::Options::default()
    };
    let mut outcome = opt::optimize(file, &rewriting)?;
    let assessment = outcome.optimized.programs.remove(0).after;
    let object = outcome.object.filter(|_| !is_for_card || assessment.offloadable());
    object.ok_or_else(|| LoadError::NotOffloadable { program, assessment: assessment.into() })
}

impl Attached {
    /// A map as one of aya's types, such as `HashMap<MapData, K, V>` or `Array<MapData, V>`. Its kind and sizes are
    /// checked. On a card, each call on it is a message to the firmware.
    pub fn map<T: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<T, LoadError> {
        let map = self.attachment.map(name).ok_or_else(|| LoadError::NoSuchMap(name.to_owned()))?;
        let open = || T::try_from(Map::from_map_data(MapData::from_fd(map.as_fd().try_clone_to_owned()?)?)?);
        open().map_err(|cause| LoadError::Map { name: name.to_owned(), cause: cause.into() })
    }

    /// Its id and mode, and its maps as bytes.
    pub fn attachment(&self) -> &Attachment {
        &self.attachment
    }
}

/// Detaches whatever xdpfit has loaded on `interface`.
pub fn unload(interface: &str) -> Result<(), LoadError> {
    xdpfit_loader::unload(&Interface::find(interface)?, false)?;
    Ok(())
}
