//! Loading the built-in filter compiled for rules: for new ones, or for those of the filter that it replaces.

use anyhow::{Result, bail, ensure};
use xdpfit_loader::filter::{ApplyRequest, Filter};
use xdpfit_loader::{BuiltIn, Interface, Loaded, Mode};

use super::{Args, Input, diagnose};
use crate::cli::apply::{put_in_force, rules};
use crate::cli::common::status::Failure;

/// `None` if this is a load of an object like any other, as the filter is until it has had rules compiled for it.
pub(super) fn try_load(input: &Input, args: &Args) -> Result<Option<(Interface, Loaded)>> {
    let Some(build) = BuiltIn::find(&input.name).filter(|(program, _)| program.is_filter()) else {
        ensure!(args.rules.rules.is_none(), "{}: --rules is for the built-in filter", input.path.display());
        return Ok(None);
    };
    let policy = args.rules.rules.as_deref().map(rules::read).transpose()?;
    let interface = Interface::find(&args.iface)?;
    let has_compiled_rules =
        args.maps.is_none() && Filter::open(&interface).is_ok_and(|filter| filter.is_compiled());
    if policy.is_none() && !has_compiled_rules {
        return Ok(None);
    }

    let (mode, profile) = (super::mode(args, &interface)?, args.target.profile()?);
    if mode == Some(Mode::Offload) && build.0.name() == BuiltIn::logging_filter().name() {
        bail!(Failure(diagnose::CANNOT_LOG.to_owned()));
    }
    let (mut request, prepare) =
        (ApplyRequest::new(policy.as_ref()), rules::preparer(&profile, args.opt || args.ports.port));
    (request.load, request.mode, request.force) = (Some(build), mode, args.force);
    (request.allow_blank_lists, request.prepare) = (args.allow_empty, &prepare);
    let loaded = put_in_force(&interface, request)?.loaded;
    policy.iter().filter(|_| !args.allow_empty).for_each(rules::warn_of_blank_lists);
    Ok(loaded.map(|loaded| (interface, loaded)))
}
