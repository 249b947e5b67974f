//! What our own models can add to a load. The kernel gives the verdict, but seldom a source line or a way out.

use std::path::Path;

use anyhow::Result;
use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{Insn, Program, Reg};
use xdpfit_loader::{BuiltIn, Error, Interface, LoadRequest, Loaded, Mode};
use xdpfit_nfp::Profile;
use xdpfit_offload::assess;
use xdpfit_verifier_sim::{Facts, Options, Ranges, Region, verify};

use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{note, show, warning};
use crate::cli::diagnostic::Diagnostic;
use crate::cli::report::problem::{Kind, Problem};
use crate::cli::{device, jit};

const XDP_TX: u64 = 3;
const XDP_REDIRECT: u64 = 4;

/// How much of the kernel's log is shown when nothing better is known.
const LOG_LINES: usize = 20;

pub(super) const CANNOT_LOG: &str = "a program that logs cannot be offloaded: aya-log needs a ring buffer and global \
    data, and a card has neither\nhelp: load a build without logging, or use `--mode native`";

/// Loads the program of `file`, and tells what is wrong with it, whether the kernel takes it or not.
pub(super) fn load(
    file: &Path,
    interface: &Interface,
    request: &LoadRequest,
    profile: &Profile,
) -> Result<Loaded> {
    let program = request.program;
    let problems = match request.mode {
        Some(Mode::Offload) if !jit::runs_its_image(program)? => {
            before_offload(file, program, profile, super::logs(program))?
        }
        _ => Vec::new(),
    };
    let (warnings, problems): (Vec<_>, Vec<_>) =
        problems.into_iter().partition(|problem| problem.kind == Kind::Warning);
    let loaded = xdpfit_loader::load(interface, request).inspect_err(|error| {
        if device::is_refusal(error) {
            after_refusal(
                file,
                request.host_half.filter(|_| problems.is_empty()).unwrap_or(program),
                &problems,
                error,
            );
        }
    })?;
    warnings.iter().for_each(|warning| show(&warning.rendered));
    after_offload(&problems);
    // No built-in program writes or transmits, and finding that out would take longer than the load.
    if BuiltIn::find(request.source).is_none() {
        warn_of_veth(program, interface, loaded.attachment.mode());
    }
    Ok(loaded)
}

/// Stops what must not reach the driver. Returns everything else that `check` has against the program, which is shown
/// once the driver has had its say: the real card may be roomier than `profile`.
fn before_offload(file: &Path, program: &Program, profile: &Profile, logs: bool) -> Result<Vec<Problem>> {
    if logs {
        return Err(Failure(CANNOT_LOG.to_owned()).into());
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
fn after_offload(problems: &[Problem]) {
    let wrong: Vec<_> = problems.iter().filter(|problem| problem.kind == Kind::WrongCode).collect();
    if !wrong.is_empty() {
        wrong.iter().for_each(|problem| show(&problem.rendered));
        warning(
            "the program is loaded, but the card may compute something else than it says; --opt fixes that",
        );
    }
}

/// Shows where the program is at fault: by the card's `problems`, or else by our verifier, or else by the kernel's log.
fn after_refusal(file: &Path, program: &Program, problems: &[Problem], error: &Error) {
    if !problems.is_empty() {
        return problems.iter().for_each(|problem| show(&problem.rendered));
    }
    let Error::Refused(refusal) = error else { return };
    match verify(program, &Options::default()) {
        Err(ours) if !ours.is_unsupported() => {
            show(Diagnostic::of_refusal(program, &ours).render(file, program))
        }
        _ => {
            let log: Vec<_> = refusal.log.lines().collect();
            note("note: the verifier's log ends:");
            log[log.len().saturating_sub(LOG_LINES)..].iter().for_each(note);
            let slot = refusal.slot().filter(|&slot| program.code.get(slot).is_some());
            if let Some(line) = slot.and_then(|slot| program.line_at(slot)) {
                note(format_args!("note: it stopped at {}:{}: {}", line.file, line.line, line.text.trim()));
            }
        }
    }
}

/// Warns of the settings of a veth that would make this program look broken.
fn warn_of_veth(program: &Program, interface: &Interface, mode: Mode) {
    let loses_packets = mode == Mode::Native && interface.loses_xdp_tx();
    let lacks_checksums = interface.gets_unfinished_checksums();
    if !loses_packets && !lacks_checksums {
        return;
    }
    let Ok(facts) = verify(program, &Options::default()) else { return };
    let (name, ranges) = (interface.name(), Ranges::new(program, &facts));
    let may_return = |verdict| {
        let mut entry_function = program.code.range(program.functions[0].slots.clone());
        entry_function.any(|(slot, insn)| {
            insn == Insn::Exit && ranges.before(slot, Reg::R0).low_half().contains(verdict)
        })
    };
    if loses_packets && may_return(XDP_TX) {
        warning(format_args!(
            "the program may return XDP_TX, but the veth {name} loses such packets unless its peer has an XDP \
             program or GRO\n\
             help: run `ethtool -K PEER gro on`, load a program on the peer, or use `--mode generic`"
        ));
    }
    if lacks_checksums
        && (may_return(XDP_TX) || may_return(XDP_REDIRECT) || writes_to_packet(program, &facts))
    {
        warning(format_args!(
            "the program may rewrite packets or send them on, but the peer of the veth {name} leaves TCP and UDP \
             checksums unfinished, so such packets are later dropped as corrupt\n\
             help: turn its checksum offload off, with `ethtool -K PEER tx off`"
        ));
    }
}

fn writes_to_packet(program: &Program, facts: &Facts) -> bool {
    program.code.iter().any(|(slot, insn)| match (insn, facts.joined(slot)) {
        (Insn::Store { base, .. }, Some(facts)) => {
            facts.targets(base).any(|target| target.region == Region::Packet)
        }
        (Insn::CallHelper { helper }, Some(_)) => helper.effect() == Effect::WritesPacket,
        _ => false,
    })
}
