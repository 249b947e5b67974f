//! What the subcommands that act on an interface share: their options, and the next step after each error.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use signal_hook::consts::{SIGINT, SIGTERM};
use xdpfit_loader::{Error, Interface, Mode};

use crate::cli::common::status::Failure;

/// How many interfaces are offered in place of one that does not exist.
const MAX_SUGGESTIONS: usize = 12;

pub(crate) fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    PossibleValuesParser::new(Mode::ALL.map(Mode::name))
        .try_map(|name| Mode::ALL.into_iter().find(|mode| mode.name() == name).ok_or("unknown mode"))
}

/// Makes Ctrl-C and SIGTERM end the process at once and with success, for commands that run until then. They keep
/// all their state in the kernel, so there is nothing to finish first.
pub(crate) fn stop_on_signal() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, Arc::new(AtomicBool::new(true)))?;
    }
    Ok(())
}

/// Adds the next step to an error of the loader.
pub(crate) fn advise(error: anyhow::Error) -> anyhow::Error {
    let Some(cause) = error.downcast_ref::<Error>() else { return error };
    let message = match next_step(cause) {
        Some(step) => format!("{error:#}\nhelp: {step}"),
        None => format!("{error:#}"),
    };
    if is_refusal(cause) { Failure(message).into() } else { anyhow!(message) }
}

/// Whether the fault lies in the program.
pub(crate) fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::Refused(_) | Error::MapRefused { .. } | Error::DoesNotFit(_))
}

fn next_step(error: &Error) -> Option<String> {
    Some(match error {
        Error::Privileges { .. } => "run it with sudo; a container must be privileged".to_owned(),
        Error::NoSuchInterface { .. } => {
            let interfaces = Interface::all().ok()?;
            let mut names: Vec<_> = interfaces.iter().map(Interface::name).take(MAX_SUGGESTIONS).collect();
            names.extend((interfaces.len() > MAX_SUGGESTIONS).then_some("..."));
            format!("choose one of {}, or enter another namespace with `ip netns exec NAME xdpfit`", names.join(", "))
        }
        Error::UnsupportedMode { mode: Mode::Offload, .. } => {
            "offload takes a Netronome card with BPF firmware; use `--mode native`, or `--mode generic`, which works \
             on every interface"
                .to_owned()
        }
        Error::UnsupportedMode { .. } => "use `--mode generic`, which works on every interface".to_owned(),
        Error::MtuTooLarge { interface, mode, mtu, largest } => {
            let (limit, target) = match largest {
                Some(largest) => (format!("the largest MTU that works is {largest}"), *largest),
                None => ("most drivers need a frame to fit in one page".to_owned(), 1500),
            };
            let other_way = if *mode == Mode::Offload { "run it on the host" } else { "use `--mode generic`" };
            format!(
                "{limit}, and {interface} has {mtu}; lower it with `ip link set {interface} mtu {target}` (on a veth \
                 pair, at both ends), or {other_way}"
            )
        }
        Error::ForeignProgram { .. } => "pass --force to detach it anyway".to_owned(),
        Error::BlankList { .. } => "if it is meant to be empty, put a comment in it, or pass --allow-empty".to_owned(),
        Error::Raced { .. } => "look at `xdpfit status`, and try again".to_owned(),
        Error::NoFilter { interface, other: None } => format!("load it with `xdpfit load --iface {interface}`"),
        Error::NoFilter { interface, other: Some(other) } => {
            format!("`{other}` runs there; replace it with `xdpfit load --iface {interface}`, and --force if xdpfit did not load it")
        }
        _ => return None,
    })
}
