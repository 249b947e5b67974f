//! What our own models can add to a load. The kernel gives the verdict, but seldom a source line or a way out.

use std::path::Path;

use anyhow::Result;
use xdpfit_bpf::{Insn, Program, Reg};
use xdpfit_loader::{Error, Interface};
use xdpfit_nfp::Profile;
use xdpfit_offload::assess;
use xdpfit_verifier_sim::{Options, Ranges, verify};

use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{note, show, warning};
use crate::cli::diagnostic::Diagnostic;
use crate::cli::report::problem::{Kind, Problem};

const XDP_TX: u64 = 3;

/// How much of the kernel's log is shown when nothing better is known.
const LOG_LINES: usize = 20;

/// Stops what must not reach the driver. Returns everything else that `check` has against the program, which is shown
/// once the driver has had its say: the real card may be roomier than `profile`.
pub(super) fn before_offload(
    file: &Path,
    program: &Program,
    profile: &Profile,
    logs: bool,
) -> Result<Vec<Problem>> {
    if logs {
        let reason = "a program that logs cannot be offloaded: aya-log needs a ring buffer and global data, and a \
                      card has neither\nhelp: load a build without logging, or use `--mode native`";
        return Err(Failure(reason.to_owned()).into());
    }
    let problems = Problem::all(&file.to_string_lossy(), program, profile, &assess(program, profile));
    if problems.iter().any(|problem| problem.kind == Kind::Crash) {
        problems.iter().for_each(|problem| show(&problem.rendered));
        return Err(Failure(
            "the program was not offered to the driver, which would crash the kernel".to_owned(),
        )
        .into());
    }
    Ok(problems)
}

/// Warns of what the driver has accepted but translates wrongly.
pub(super) fn after_offload(problems: &[Problem]) {
    let wrong: Vec<_> = problems.iter().filter(|problem| problem.kind == Kind::WrongCode).collect();
    if !wrong.is_empty() {
        wrong.iter().for_each(|problem| show(&problem.rendered));
        warning(
            "the program is loaded, but the card may compute something else than it says; --opt mends that",
        );
    }
}

/// Shows where the program is at fault: by the card's `problems`, or else by our verifier, or else by the kernel's log.
pub(super) fn after_refusal(file: &Path, program: &Program, problems: &[Problem], error: &Error) {
    if !problems.is_empty() {
        return problems.iter().for_each(|problem| show(&problem.rendered));
    }
    let Error::Refused(refusal) = error else { return };
    match verify(program, &Options::default()) {
        Err(ours) if !ours.is_unsupported() => show(Diagnostic::from(&ours).render(file, program)),
        _ => {
            let log: Vec<_> = refusal.log.lines().collect();
            note(format_args!(
                "note: the verifier's log ends:\n{}",
                log[log.len().saturating_sub(LOG_LINES)..].join("\n")
            ));
            let slot = refusal.slot().filter(|&slot| program.code.get(slot).is_some());
            if let Some(line) = slot.and_then(|slot| program.line_at(slot)) {
                note(format_args!("note: it stopped at {}:{}: {}", line.file, line.line, line.text.trim()));
            }
        }
    }
}

pub(super) fn warn_of_lost_transmissions(program: &Program, interface: &Interface) {
    if interface.loses_xdp_tx() && may_transmit(program) {
        warning(format_args!(
            "the program may return XDP_TX, but the veth {} loses such packets unless its peer has an XDP \
             program or GRO\n\
             help: run `ethtool -K PEER gro on`, load a program on the peer, or use `--mode generic`",
            interface.name()
        ));
    }
}

fn may_transmit(program: &Program) -> bool {
    let Ok(facts) = verify(program, &Options::default()) else { return false };
    let ranges = Ranges::new(program, &facts);
    let mut entry_function = program.code.range(program.functions[0].slots.clone());
    entry_function
        .any(|(slot, insn)| insn == Insn::Exit && ranges.before(slot, Reg::R0).low_half().contains(XDP_TX))
}
