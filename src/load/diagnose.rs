//! What our own models can add to a load. The kernel gives the verdict, but seldom a source line or a way out.

use anyhow::Result;
use xdpfit_bpf::{Insn, Program, Reg};
use xdpfit_loader::Error;
use xdpfit_nfp::Profile;
use xdpfit_offload::{Effect, Finding, assess};
use xdpfit_verifier_sim::{Options, Ranges, verify};

use crate::common::status::Failure;
use crate::common::terminal::{note, warning};

const XDP_TX: u64 = 3;

/// Stops what must not reach the driver, and warns of what it will translate wrongly.
pub(super) fn before_offload(program: &Program, profile: &Profile, logs: bool) -> Result<()> {
    if logs {
        let reason = "a program that logs cannot be offloaded: aya-log needs a ring buffer and global data, and a \
                      card has neither\nhelp: load a build without logging, or use `--mode native`";
        return Err(Failure(reason.to_owned()).into());
    }
    let findings = assess(program, profile).findings;
    let with_effect = |effect| findings.iter().filter(move |finding| finding.rule.effect() == effect);
    with_effect(Effect::Crash)
        .chain(with_effect(Effect::WrongCode))
        .for_each(|finding| show_finding(program, finding));
    if with_effect(Effect::Crash).next().is_some() {
        return Err(Failure(
            "the program was not offered to the driver, which would crash the kernel".to_owned(),
        )
        .into());
    }
    if with_effect(Effect::WrongCode).next().is_some() {
        warning("the card may compute something else than the program says; `xdpfit opt` mends that");
    }
    Ok(())
}

/// Shows where the program is at fault. `card` is the firmware, if it was offered to one.
pub(super) fn after_refusal(program: &Program, card: Option<&Profile>, error: &Error) {
    let _ = (program, card, error);
}

fn show_finding(program: &Program, finding: &Finding) {
    note(format_args!("{finding}\nhelp: {}", finding.fix(program)));
}

/// Whether the program may return `XDP_TX`.
pub(super) fn may_transmit(program: &Program) -> bool {
    let Ok(facts) = verify(program, &Options::default()) else { return false };
    let ranges = Ranges::new(program, &facts);
    let mut entry_function = program.code.range(program.functions[0].slots.clone());
    entry_function
        .any(|(slot, insn)| insn == Insn::Exit && ranges.before(slot, Reg::R0).low_half().contains(XDP_TX))
}
