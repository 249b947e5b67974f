//! Loading the built-in filter compiled for rules: for new ones, or for those of the filter that it replaces.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use xdpfit_loader::filter::{ApplyRequest, Filter};
use xdpfit_loader::{BuiltIn, Error, Interface, Loaded, Messages, Mode};

use super::{Args, Input, diagnose};
use crate::cli::apply::{put_in_force, rules};
use crate::cli::common::output::stdout;
use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{note, safe};
use crate::cli::device;

/// How often `--log` looks whether the program is still attached.
const LOG_PERIOD: Duration = Duration::from_millis(250);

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

    ensure!(!args.jit, "--jit does not take the filter that is compiled for rules");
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

/// Follows the successor too if that logs, since a change of rules may replace the filter.
pub(super) fn follow_messages(interface: &str, mut program_id: u32) -> Result<()> {
    device::stop_on_signal()?;
    let mut messages = Messages::open(program_id)?;
    note("following its messages; Ctrl-C stops that, and leaves the program attached");
    loop {
        for message in messages.wait(LOG_PERIOD) {
            writeln!(stdout(), "{}", safe(&message))?;
        }
        match Interface::find(interface) {
            Ok(interface) if interface.runs(program_id) => {}
            Ok(interface) => {
                match interface.attachments()?.iter().find(|new| new.map(Messages::MAP).is_some()) {
                    Some(new) => (messages, program_id) = (Messages::open(new.id())?, new.id()),
                    None => break,
                }
            }
            Err(Error::NoSuchInterface { .. }) => break,
            Err(error) => return Err(error.into()),
        }
    }
    note(format_args!("the program is no longer attached to {interface}"));
    Ok(())
}
