//! What loads without a word, and then does not do what its author expects.

use xdpfit_bpf::{AluOp, Helper, Insn, MapId, Operand, Program, ProgramKind, Reg, Slot};
use xdpfit_verifier_sim::{Facts, Kernel, Options, Reason, Refusal, Scalar, Visit, verify_observed};

use super::maps::first_uses;
use super::{Finding, Findings, Rule};
use crate::flow::Flow;

const XDP_REDIRECT: i32 = 4;
/// Keeping every verdict apart can multiply the paths. What was seen until then still holds.
const STEP_LIMIT: u32 = 250_000;

const ADJUST_TAIL: Insn = Insn::CallHelper { helper: Helper::XDP_ADJUST_TAIL };

/// Every rule with [`Effect::Surprise`](crate::Effect::Surprise) that `program` breaks. The driver checks none.
pub fn surprises(program: &Program) -> Vec<Finding> {
    let mut findings = Findings::default();
    if program.kind == ProgramKind::Xdp {
        check_values(program, &mut findings);
    }
    check_declarations(program, &mut findings);
    findings.into_sorted()
}

fn check_declarations(program: &Program, findings: &mut Findings) {
    let Program { section, kind, .. } = program;
    if !section.is_empty() && !program.section_kind().is_known {
        let message =
            format_args!("libbpf does not know the section `{section}`, so the program is taken as {kind}");
        findings.add(None, Rule::UnknownSection, None, message);
    }
    if program.is_unoptimized() {
        findings.add(None, Rule::Unoptimized, None, "the program was compiled without optimization");
    }
    let first_uses = first_uses(program);
    for (map, definition) in (0..).map(MapId).zip(&program.maps).filter(|(_, definition)| definition.pinned) {
        let message = format_args!("`{}` is pinned, and that is ignored in offload mode", definition.name);
        if let Some(&slot) = first_uses.get(&map) {
            findings.add(Some(slot), Rule::PinnedMap, Some(map), message);
        }
    }
}

/// Walks the program with the verdict and each change of length kept exact, since Linux prunes by neither.
fn check_values(program: &Program, findings: &mut Findings) {
    let decisive = |(slot, insn)| match insn {
        Insn::Exit if program.function_index(slot) == 0 => Some((slot, Reg::R0)),
        ADJUST_TAIL => Some((slot, Reg::R2)),
        _ => None,
    };
    let mut options = Options::for_kernel(Kernel::Latest);
    options.always_precise = program.code.iter().filter_map(decisive).collect();
    options.step_limit = STEP_LIMIT;

    let mut redirecting_exit = None;
    let facts = verify_observed(program, &options, &mut |visit: &Visit<'_>| {
        let slot = visit.slot();
        let Some((_, reg)) = decisive((slot, program.code[slot])) else { return };
        match (reg, visit.reg(reg).scalar()) {
            (Reg::R0, Some(verdict)) if *verdict.low_signed().end() == XDP_REDIRECT => {
                redirecting_exit = Some(slot)
            }
            (Reg::R2, Some(delta)) => check_tail_move(slot, delta, findings),
            _ => {}
        }
    });
    if let Err(Refusal { slot, reason: reason @ Reason::PointerBeforeStart { .. }, .. }) = &facts {
        findings.at(*slot, Rule::NewerKernelRefuses, reason);
    }
    if let Some(exit) = redirecting_exit {
        let slot = facts.ok().and_then(|facts| redirect_constant(program, &facts)).unwrap_or(exit);
        findings.at(
            slot,
            Rule::Redirect,
            "the card cannot redirect, and drops a packet with the verdict `XDP_REDIRECT`",
        );
    }
}

fn check_tail_move(slot: Slot, delta: &Scalar, findings: &mut Findings) {
    let message = match delta.low_signed().into_inner() {
        (0, 0) => "on the card this call always fails, since it does not shrink the packet",
        (0.., _) => "on the card this call always fails, since a packet cannot grow at its end",
        _ => return,
    };
    findings.at(slot, Rule::Resize, message);
}

/// A move of `XDP_REDIRECT` whose result is copied on to the verdict. Its line says more than the exit's.
fn redirect_constant(program: &Program, facts: &Facts) -> Option<Slot> {
    let flow = Flow::new(program, facts);
    let mut tracker = flow.tracker();
    let mut reaches_exit = |definition: Slot, reg: Reg| {
        let mut copies = vec![(definition, reg)];
        while let Some((definition, reg)) = copies.pop() {
            for reader in tracker.follow(definition, reg).into_iter().filter(|&slot| flow.reads(slot, reg)) {
                match program.code[reader] {
                    Insn::Exit => return true,
                    Insn::Alu { op: AluOp::Mov, dst, .. } => copies.push((reader, dst)),
                    _ => {}
                }
            }
        }
        false
    };
    program.code.iter().find_map(|(slot, insn)| match insn {
        Insn::Alu { op: AluOp::Mov, dst, src: Operand::Imm(XDP_REDIRECT), .. } => {
            reaches_exit(slot, dst).then_some(slot)
        }
        _ => None,
    })
}
