//! Images inside programs: what `jit --embed` and `load --jit` share, and what other commands read.

use std::path::Path;

use anyhow::{Context, Result, bail};
use xdpfit_bpf::Program;
use xdpfit_loader::Addition;
use xdpfit_nfp::{Image, Profile};
use xdpfit_nfp_jit::Carrier;

use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{note, warning};
use crate::cli::opt::rewrite_first;
use crate::{ObjectFile, compile, opt};

/// Freezes the object's constant data into its code, since a card has no place for it, and makes the ports
/// that `options` ask for. The result need not suit the stock driver.
pub(super) fn prepare(file: ObjectFile, mut options: opt::Options, is_for_card: bool) -> Result<ObjectFile> {
    let reads_constants = |program: &Program| {
        program.used_maps().into_iter().any(|map| program.maps[map.index()].constant_data().is_some())
    };
    let has_constants = compile::card_programs(&file)?.into_iter().any(reads_constants);
    (options.for_jit, options.freeze) = (true, is_for_card && has_constants);
    if options.port || options.split || options.freeze { rewrite_first(&file, &options) } else { Ok(file) }
}

/// An image changes nothing about the maps that a card can hold, or the kinds of program that it takes.
pub(super) fn warn_of_obstacles(program: &Program, profile: &Profile) {
    let findings = xdpfit_driver_model::assess(program, profile).findings;
    for finding in findings.iter().filter(|finding| compile::outlasts_jit(finding.rule)) {
        warning(format_args!("no driver will load `{}`: {finding}", program.name));
    }
}

pub(super) fn note_untried() {
    note(
        "note: no precompiled image has ever run on a card; they have been tested only on a simulator and a stand-in\n\
         help: `xdpfit crosscheck` compares a card with the simulator, and docs/precompiled.md says how",
    );
}

/// The image that `program` carries, if any, as the simulator takes it.
pub(crate) fn embedded_image(file: &Path, program: &Program, profile: &Profile) -> Result<Option<Image>> {
    let linked = Carrier::find(program)
        .and_then(|found| found.map(|carrier| carrier.link(&program.maps, profile)).transpose());
    linked.with_context(|| format!("{}: `{}`", file.display(), program.name))
}

/// For `load --jit`: the one selected program of `file` with its image, and the carrier of that.
pub(crate) fn on_the_way_in(file: ObjectFile, profile: &Profile) -> Result<(Program, Carrier)> {
    match Addition::probe()? {
        Addition::On => {}
        Addition::Off => bail!(
            "the nfp driver has the addition for precompiled images, but it is turned off\n\
             help: `echo 1 > /sys/module/nfp/parameters/precompiled` turns it on"
        ),
        _ => bail!(
            "the running nfp driver lacks the addition for precompiled images, so it cannot load what --jit makes\n\
             help: `make -C driver` in xdpfit's source builds the module; docs/precompiled.md says how to install it"
        ),
    }
    if Carrier::find(file.program()?) != Ok(None) {
        note("--jit compiles the program again; without it, the image that the object carries is loaded");
    }
    let mut options = opt::Options::default();
    options.profile.clone_from(profile);
    let file = prepare(file, options, true)?;
    let (path, program) = (Path::new(file.name()), Carrier::strip(file.program()?));
    let facts = super::verified(path, &program)?;
    let compiled = xdpfit_nfp_jit::compile(&program, &facts, profile, &Default::default())
        .map_err(|error| super::not_compiled(path, &program, &error))?;
    let failed = |error: compile::Error| Failure(format!("{}: {error}", file.name()));
    super::warn_of_junk(&program, compile::check(&program, &facts, &compiled, profile).map_err(failed)?);
    let embedded = compile::with_carrier(&program, &compiled.carrier).map_err(failed)?;
    note_untried();
    Ok((embedded, compiled.carrier))
}

/// Whether offloading `program` is left to the driver's addition, so that the stock driver's rules do not apply.
pub(crate) fn runs_its_image(program: &Program) -> Result<bool> {
    Ok(Carrier::find(program) != Ok(None) && Addition::probe()? != Addition::Missing)
}
