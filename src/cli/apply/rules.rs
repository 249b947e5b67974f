//! Reading a file of rules for any subcommand, and the `--rules` option of those that run or measure a program.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xdpfit_loader::filter::Applied;
use xdpfit_loader::{Build, BuiltIn, Interface, Mode};
use xdpfit_world::Contents;

use crate::cli::common::input::{read_bytes, read_text};
use crate::cli::common::terminal::warning;
use crate::rate::Code;
use crate::rules::{self, MAX_FILE_BYTES, Policy};
use crate::{Profile, Program};

/// How many hidden rules are named.
const MAX_WARNINGS: usize = 20;

// (A doc comment here would become the subcommand's help.)
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct RulesOption {
    /// Compile the built-in filter for the firewall rules in this file
    #[arg(long, value_name = "FILE")]
    pub(crate) rules: Option<PathBuf>,
}

/// The filter, compiled for some rules as it would be for a card.
pub(crate) struct CompiledFilter {
    /// The program, which needs no further rewriting.
    pub(crate) program: Program,
    /// The entries of its maps.
    pub(crate) contents: Contents,
    /// The rules. Their [`decider`](Policy::decider) names the one that decides a packet.
    pub(crate) policy: Policy,
}

impl RulesOption {
    /// `None` without the option. With it, the FILE argument must be the built-in filter.
    pub(crate) fn compile(&self, file: &Path, profile: &Profile) -> Result<Option<CompiledFilter>> {
        let Some(path) = &self.rules else { return Ok(None) };
        let build = build_of(file)?;
        let policy = read(path)?;
        warn_of_blank_lists(&policy);
        let (program, contents) =
            rules::filter(&policy, build, profile).with_context(|| path.display().to_string())?;
        Ok(Some(CompiledFilter { program, contents, policy }))
    }
}

fn build_of(file: &Path) -> Result<Build> {
    match file.to_str().and_then(BuiltIn::find) {
        Some((program, build)) if program.name() == BuiltIn::filter().name() => Ok(build),
        _ => bail!("{}: --rules is for the built-in filter; give `filter` as the program", file.display()),
    }
}

/// Reads a file of rules, and warns of those that never decide.
pub(crate) fn read(path: &Path) -> Result<Policy> {
    let policy = read_checking(path, &mut |_| Ok(()))?;
    warn_of_hidden_rules(path, &policy);
    Ok(policy)
}

/// `before_reading` is told each file's path, and may refuse it.
pub(super) fn read_checking(
    path: &Path,
    before_reading: &mut dyn FnMut(&Path) -> Result<()>,
) -> Result<Policy> {
    before_reading(path)?;
    let mut read_list = |list: &Path| {
        before_reading(list)
            .and_then(|()| read_bytes(list, MAX_FILE_BYTES))
            .map_err(|error| format!("{error:#}"))
    };
    Ok(Policy::parse(&read_text(path)?, path, &mut read_list)?)
}

pub(super) fn warn_of_hidden_rules(path: &Path, policy: &Policy) {
    let hidden = policy.hidden_rules();
    for hidden in hidden.iter().take(MAX_WARNINGS) {
        warning(format_args!("{}:{}: {hidden}", path.display(), hidden.rule.line()));
    }
    if hidden.len() > MAX_WARNINGS {
        warning(format_args!("{}: {} more rules never decide", path.display(), hidden.len() - MAX_WARNINGS));
    }
}

/// For where there are no earlier rules that a blank list could lift.
pub(crate) fn warn_of_blank_lists(policy: &Policy) {
    for list in policy.blank_lists() {
        warning(format_args!(
            "{} is blank\nhelp: if it is meant to be empty, put a comment in it",
            list.display()
        ));
    }
}

/// Warns if `policy` halves the rate that a card can be relied on for. A table's size costs nothing, so the rate
/// changes only with the program, and `[block]` without a signature is never that slow.
pub(super) fn warn_of_slowdown(applied: &Applied, policy: &Policy, interface: &Interface, profile: &Profile) {
    const SHORTEST_FRAME: usize = 60;
    const LINK_HEADERS: u32 = 18;
    let worst_rate = |policy| {
        let (program, _) = rules::filter(policy, Build::default(), profile).ok()?;
        let work = Code::of_driver(&program, profile)?.worst_up_to(interface.mtu() + LINK_HEADERS)?;
        Some(profile.rate.rate(work, SHORTEST_FRAME).packets_per_second / 1e6)
    };
    let is_cheap = policy.is_only_block() && !policy.has_signature();
    if applied.is_new_program
        && !is_cheap
        && let Some((before, after)) = worst_rate(&applied.previous).zip(worst_rate(policy))
        && after < before / 2.0
    {
        let cause = if policy.has_signature() {
            "a signature is searched for through the whole packet"
        } else {
            "each field costs lookups"
        };
        warning(format_args!(
            "these rules cut a card's worst-case rate by more than half, from {before:.1} to {after:.1} million packets a \
             second\nnote: {cause}; `xdpfit rate filter --rules FILE` has the figures"
        ));
    }
}

/// What makes the filter ready for where it runs. On the host the verifier folds its settings, unless `always`.
pub(crate) fn preparer(profile: &Profile, always: bool) -> impl Fn(Program, Mode) -> Result<Program, String> {
    move |program, mode| match always || mode == Mode::Offload {
        true => rules::for_card(program, profile).map_err(|error| error.to_string()),
        false => Ok(program),
    }
}
