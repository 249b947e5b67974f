//! The stack frames that the driver gives a program's functions.

use xdpfit_bpf::{Insn, Program, Reg, Slot};
use xdpfit_verifier_sim::Facts;

/// A subprogram's frame starts with its return address.
const RETURN_ADDRESS_BYTES: u32 = 4;
/// Then come R6 to R9, if it saves them.
const SAVED_REGISTER_BYTES: u32 = 32;
/// A frame starts on a window of local memory.
const FRAME_ALIGNMENT: u32 = 64;

/// One function's frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    /// The bytes between its base and R10.
    pub(crate) depth: u32,
    /// Whether calls to the function go through the routines that save and restore R6 to R9.
    pub(crate) saves_registers: bool,
}

impl Frame {
    /// The bytes between its base and that of a callee.
    pub(crate) fn stride(self) -> u32 {
        self.depth.next_multiple_of(FRAME_ALIGNMENT)
    }
}

/// The frame of each of [`Program::functions`]. Code that can never run counts too.
pub(crate) fn lay_out(program: &Program, facts: &Facts) -> Vec<Frame> {
    let frames = program.functions.iter().map(|function| {
        let own = facts.stack_depth(function.slots.start).next_multiple_of(4);
        if function.slots.start == Slot(0) {
            return Frame { depth: own, saves_registers: false };
        }
        let saves_registers = (program.code.range(function.slots.clone()))
            .filter_map(|(_, insn)| destination_field(insn))
            .any(|reg| Reg::CALLEE_SAVED.contains(&reg));
        let saved = if saves_registers { SAVED_REGISTER_BYTES } else { 0 };
        Frame { depth: own + RETURN_ADDRESS_BYTES + saved, saves_registers }
    });
    frames.collect()
}

/// The register in the encoding's destination field, which stores and comparisons only read.
fn destination_field(insn: Insn) -> Option<Reg> {
    match insn {
        Insn::Store { base, .. } | Insn::Atomic { base, .. } => Some(base),
        Insn::Branch { left, .. } => Some(left),
        _ => insn.defines(),
    }
}

/// The chain of calls that needs the most stack, as positions in [`Program::functions`], and its bytes.
pub(crate) fn deepest_chain(program: &Program, frames: &[Frame]) -> (Vec<usize>, u32) {
    fn search(program: &Program, frames: &[Frame], function: usize, known: &mut [Option<(Vec<usize>, u32)>]) {
        if known[function].is_some() {
            return;
        }
        // This also ends the search if the function calls itself.
        known[function] = Some((Vec::new(), 0));
        let mut deepest = (Vec::new(), 0);
        for (_, insn) in program.code.range(program.functions[function].slots.clone()) {
            let Insn::Call { target } = insn else { continue };
            let callee = program.function_index(target);
            search(program, frames, callee, known);
            if let Some(chain) = known[callee].as_ref().filter(|chain| chain.1 > deepest.1) {
                deepest = chain.clone();
            }
        }
        deepest.0.insert(0, function);
        known[function] = Some((deepest.0, deepest.1 + frames[function].stride()));
    }

    let mut known = vec![None; frames.len()];
    search(program, frames, 0, &mut known);
    known.swap_remove(0).unwrap_or_default()
}
