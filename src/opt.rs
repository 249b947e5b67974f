//! Rewriting a whole object, so that the stock driver takes it and needs fewer words for it.
//!
//! ```
//! use xdpfit::{ObjectFile, opt};
//!
//! let object = ObjectFile::open("tests/corpus/objects/icmp_echo.v3.o")?;
//! let outcome = opt::optimize(&object, &opt::Options::default())?;
//! let smaller = outcome.object.expect("nothing was left to fix");
//! assert!(smaller.program()?.code.len() < object.program()?.code.len());
//! // std::fs::write("small.o", smaller.bytes())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod names;
mod settings;
mod writing;

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{Object, ObjectEditor, ObjectError};
use xdpfit_offload::Assessment;
use xdpfit_offload::rewrite::{self, Mismatch, Remedy};
pub use xdpfit_offload::rewrite::{Change, Optimized, Pass, Preview, Rewritten};
use xdpfit_offload::split;
pub use xdpfit_offload::split::{HandOver, HostHalf};

pub use self::names::{MaxEntries, TailCall};
pub use self::settings::Setting;
use crate::{ObjectFile, Profile, Program};

/// How to rewrite.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The card's firmware.
    pub profile: Profile,
    /// Also make the [`Change`]s that user space can notice.
    pub port: bool,
    /// With [`Self::port`], also make those after which a packet may be treated differently.
    pub approximate: bool,
    /// Split a program between the card and the host, if the card cannot run it whole.
    pub split: bool,
    /// Freeze read-only data into the code, even without [`Self::port`].
    pub freeze: bool,
    /// Values for `const volatile` variables, and for what ported programs cannot ask the card.
    pub settings: Vec<Setting>,
    /// New sizes for maps, with [`Self::port`].
    pub max_entries: Vec<MaxEntries>,
    /// Programs for tail calls to enter, besides those that the object names, with [`Self::port`].
    pub tail_calls: Vec<TailCall>,
    /// Remove ring buffers with their records, where [`Self::port`] would make perf events of them.
    pub drop_events: bool,
    /// Leave the programs that were not selected out of the new object.
    pub alone: bool,
    /// Write the object even if the stock driver would refuse it, as long as it verifies. The JIT may take it.
    pub for_jit: bool,
    /// The passes to leave out.
    pub without: BTreeSet<Pass>,
    /// Keep the IR after each step, in [`Rewritten::stages`].
    pub keep_ir: bool,
    /// Those of [`rewrite::Options`], which [`crate::speed`] sets.
    pub(crate) unroll: usize,
    pub(crate) executions: BTreeMap<String, Vec<u64>>,
}

/// What became of an object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The new file, with the rewritten programs selected. None if one of them cannot be fixed.
    pub object: Option<ObjectFile>,
    /// What became of each selected program, and what has changed.
    pub optimized: Optimized,
    /// For each selected program, the host's half, if it was split.
    pub hosts: Vec<Option<HostHalf>>,
    /// The programs that the new file lacks.
    pub left_out: Vec<String>,
    /// The maps that are still at fault, and that porting had to leave to the object's other code.
    pub maps_held: BTreeSet<String>,
}

/// Why an object was not rewritten at all.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It cannot be edited, or written again.
    #[error(transparent)]
    Object(#[from] ObjectError),
    /// An option does not suit it.
    #[error("{0}")]
    Option(String),
    /// A result behaves differently from its input.
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
}

/// Rewrites the selected programs of `file`.
///
/// Its other programs stay, with the maps that they use, unless that stops the selected ones and they are inlined
/// tail callees or cannot be fixed exactly themselves.
pub fn optimize(file: &ObjectFile, options: &Options) -> Result<Outcome, Error> {
    let job = Job::new(file, options)?;
    if options.split && job.programs.iter().any(|program| split::needs_host(program, &options.profile)) {
        return job.run(options.alone || job.shares_maps()?, true);
    }
    let works = |outcome: &Outcome| outcome.optimized.programs.iter().all(|result| result.after.works());
    let mut outcome = job.run(options.alone, false)?;
    let is_held_back = outcome.object.is_none() && !options.alone && job.shares_maps()?;
    let inlines_siblings = options.port && !job.common.tail_calls.is_empty();
    let is_alone = options.alone
        || (is_held_back && (options.split || inlines_siblings || job.has_unfixable_siblings()?));
    if is_alone && !options.alone {
        outcome = job.run(true, false)?;
    }
    if options.split && !works(&outcome) { job.run(is_alone, true) } else { Ok(outcome) }
}

/// For each selected program with its assessment, what [`optimize`] would do about its findings, and with which
/// options it would work. This is quicker than trying them.
pub fn preview(
    file: &ObjectFile,
    assessments: &[Assessment],
    options: &Options,
) -> Result<Vec<Preview>, Error> {
    preview_from(Remedy::Rewrite, file, assessments, options)
}

/// The same, without trying what is milder than `mildest`.
pub(crate) fn preview_from(
    mildest: Remedy,
    file: &ObjectFile,
    assessments: &[Assessment],
    options: &Options,
) -> Result<Vec<Preview>, Error> {
    let job = Job::new(file, options)?;
    Ok(rewrite::preview(&job.programs, assessments, &options.profile, &job.rewrite_options(false)?, mildest))
}

/// The mildest command that would split programs of `file`, and where each selected one would hand over.
pub(crate) fn preview_split(
    file: &ObjectFile,
    options: &Options,
) -> Option<(&'static str, Vec<Vec<HandOver>>)> {
    let job = Job::new(file, options).ok()?;
    let mut rewrite_options = job.rewrite_options(false).ok()?;
    let commands = [("xdpfit opt --split", false), ("xdpfit opt --split --port --approximate", true)];
    commands.into_iter().find_map(|(command, is_ported)| {
        (rewrite_options.port, rewrite_options.approximate) = (is_ported, is_ported);
        Some((command, split::hand_overs(&job.programs, &options.profile, &rewrite_options)?))
    })
}

/// The selected programs of `file` with `settings` made, and the rewriter's options with those that name no variable.
pub fn configure(file: &ObjectFile, settings: &[Setting]) -> Result<(Vec<Program>, rewrite::Options), Error> {
    let options = Options { settings: settings.to_vec(), ..Options::default() };
    Job::new(file, &options).map(|job| (job.programs, job.common))
}

struct Job<'a> {
    file: &'a ObjectFile,
    options: &'a Options,
    /// None for text and plain bytecode.
    editor: Option<ObjectEditor<'a>>,
    /// The selected programs, and the others, with the settings made.
    programs: Vec<Program>,
    siblings: Vec<Program>,
    /// All but which maps are foreign.
    common: rewrite::Options,
}

impl<'a> Job<'a> {
    fn new(file: &'a ObjectFile, options: &'a Options) -> Result<Self, Error> {
        let editor = Object::is_elf(file.bytes()).then(|| ObjectEditor::new(file.bytes())).transpose()?;
        let mut all =
            if editor.is_some() { Object::parse(file.bytes())?.programs } else { file.programs().to_vec() };
        let variables = editor.as_ref().map(ObjectEditor::variables).transpose()?.unwrap_or_default();

        if options.split && editor.is_none() {
            return Err(Error::Option(
                "only an ELF object can hold the two halves of a split program".to_owned(),
            ));
        }

        let mut common = rewrite::Options::default();
        (common.port, common.approximate, common.freeze) =
            (options.port, options.approximate, options.freeze);
        (common.drop_events, common.keep_ir) = (options.drop_events, options.keep_ir);
        (common.unroll, common.executions) = (options.unroll, options.executions.clone());
        common.without.clone_from(&options.without);
        settings::apply(&options.settings, &variables, &mut all, &mut common).map_err(Error::Option)?;
        common.max_entries = names::max_entries(&options.max_entries, &all[0].maps).map_err(Error::Option)?;
        common.tail_calls = names::tail_calls(&options.tail_calls, &all).map_err(Error::Option)?;

        let is_selected =
            |program: &Program| file.programs().iter().any(|selected| selected.name == program.name);
        let (programs, siblings) = all.into_iter().partition(is_selected);
        Ok(Self { file, options, editor, programs, siblings, common })
    }

    fn rewrite_options(&self, is_alone: bool) -> Result<rewrite::Options, Error> {
        let mut options = self.common.clone();
        if let Some(editor) = self.editor.as_ref().filter(|_| !is_alone) {
            options.foreign_maps = editor.maps_used_outside(&self.programs)?;
        }
        options.foreign_maps.extend(self.maps_of_earlier_ports()?);
        options.max_entries.retain(|map, _| !options.foreign_maps.contains(map));
        options.drop_unused_maps = is_alone;
        Ok(options)
    }

    fn run(&self, is_alone: bool, is_split: bool) -> Result<Outcome, Error> {
        let (options, profile) = (self.rewrite_options(is_alone)?, &self.options.profile);
        let (optimized, hosts) = match is_split {
            true => {
                split::split(&self.programs, profile, &options).map(|split| (split.optimized, split.hosts))?
            }
            false => (rewrite::optimize(&self.programs, profile, &options)?, vec![None; self.programs.len()]),
        };
        let will_do = |result: &Rewritten| {
            result.is_fixed() || (self.options.for_jit && result.after.refusal.is_none())
        };
        let left_out = if is_alone { self.sibling_names()? } else { Vec::new() };
        let write = || {
            let cards = optimized.programs.iter().map(|result| result.program.clone());
            let programs =
                Vec::from_iter(cards.chain(hosts.iter().flatten().map(|host| host.program.clone())));
            let removed = [&left_out[..], optimized.layout.splits()].concat();
            self.write_programs(&programs, &optimized.layout, &removed)
        };
        let object = optimized.programs.iter().all(will_do).then(write).transpose()?;

        let foreign = BTreeSet::from_iter(
            options.foreign_maps.iter().map(|map| &self.programs[0].maps[map.index()].name),
        );
        let at_fault = optimized.programs.iter().flat_map(|result| {
            result
                .after
                .findings
                .iter()
                .filter_map(|finding| Some(&result.program.maps[finding.map?.index()].name))
        });
        let maps_held = at_fault.filter(|name| foreign.contains(name)).cloned().collect();
        Ok(Outcome { object, optimized, hosts, left_out, maps_held })
    }

    /// Whether the file has other programs, and maps that must stay as they are for those.
    fn shares_maps(&self) -> Result<bool, Error> {
        Ok(!self.sibling_names()?.is_empty() && !self.programs[0].maps.is_empty())
    }

    /// The file's other programs, for any hook.
    fn sibling_names(&self) -> Result<Vec<String>, Error> {
        let for_other_hooks =
            if self.editor.is_some() { Object::parse(self.file.bytes())?.other_programs } else { Vec::new() };
        let names = self.siblings.iter().map(|sibling| sibling.name.clone());
        Ok(names.chain(for_other_hooks.into_iter().map(|(name, _)| name)).collect())
    }

    /// Whether rewriting the whole object would need more than exact ports.
    fn has_unfixable_siblings(&self) -> Result<bool, Error> {
        if self.sibling_names()?.len() > self.siblings.len() {
            return Ok(true);
        }
        let (all, mut exact) = ([&self.programs[..], &self.siblings].concat(), self.common.clone());
        exact.approximate = false;
        Ok(!rewrite::can_fix(&all, &self.options.profile, &exact))
    }
}
