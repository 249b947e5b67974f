//! The card can send a perf event only to the buffer of the CPU that receives it.
//!
//! ```text
//! call bpf_perf_event_output(ctx, events, 0, ...)   =>   call bpf_perf_event_output(ctx, events, CURRENT_CPU, ...)
//! ```

use xdpfit_bpf::{AluOp, Helper, Insn, Program, Reg, Width};

use super::change::Changes;
use crate::ir::{Argument, Body, Callee, Inst, LOW, Op};
use crate::{Assessment, Rule};

/// `BPF_F_CURRENT_CPU`. The high half of the flags counts the packet's bytes.
pub(super) const CURRENT_CPU: u64 = LOW;

pub(crate) fn tell(input: &Program, before: &Assessment, result: &Program, changes: &mut Changes) {
    let sends =
        result.code.iter().any(|(_, insn)| insn == Insn::CallHelper { helper: Helper::PERF_EVENT_OUTPUT });
    if let Some(finding) = before.findings.iter().find(|finding| finding.rule == Rule::EventCpu && sends) {
        let meaning = format!(
            "the events of `{}` go to the buffer of whichever CPU receives them: read them all",
            input.name
        );
        changes.exact(meaning, finding.slot.and_then(|slot| input.line_at(slot)));
    }
}

/// Changes the flags of each call that `is_refused`.
pub(crate) fn send_to_current_cpu(body: &mut Body, is_refused: impl Fn(&Inst) -> bool) {
    for block in body.blocks.keys() {
        body.rebuild(block, |builder, insts| {
            for mut inst in insts {
                builder.origin = inst.origin;
                if is_refused(&inst)
                    && let Op::Call(Callee::Helper(Helper::PERF_EVENT_OUTPUT), arguments) = &mut inst.op
                    && let Some((_, Argument::Value(flags))) =
                        arguments.iter_mut().find(|(reg, _)| *reg == Reg::R3)
                {
                    *flags = builder.alu(Width::W64, AluOp::Or, *flags, CURRENT_CPU).into();
                }
                builder.push(inst);
            }
        });
    }
}
