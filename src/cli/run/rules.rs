//! `--rules`: which rule decides each packet.

use anyhow::{Result, ensure};
use xdpfit_world::Verdict;

use crate::cli::common::status::Failure;
use crate::rules::{Action, Decision, Policy};

/// Whether a map of the filter holds the compiled rules, which mean nothing to a reader.
pub(super) fn is_table(map: &str) -> bool {
    map.starts_with("rules_") && map != "rules_counters"
}

type Decide<'a> = dyn Fn(&[u8]) -> Decision<'a> + 'a;

/// The rules as a plain list, of which the first that matches decides.
pub(super) struct Decider<'a>(Box<Decide<'a>>);

impl<'a> Decider<'a> {
    pub(super) fn new(policy: &'a Policy) -> Self {
        Self(Box::new(policy.decider()))
    }

    /// The name of what decides `frame`. The compiled filter gave it `verdict`, and must agree.
    pub(super) fn name(&self, frame: &[u8], verdict: Verdict) -> Result<String> {
        let decision = self.0(frame);
        let expected = if decision.action() == Action::Drop { Verdict::XdpDrop } else { Verdict::XdpPass };
        ensure!(
            verdict == expected,
            Failure(format!("the filter gives {verdict}, but `{decision}` calls for {expected}"))
        );
        Ok(decision.to_string())
    }
}
