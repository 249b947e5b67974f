//! The words that the driver spent on each instruction, from the offsets that nfp-ref reports.

use xdpfit_bpf::Code;

use crate::nfp_ref::Offload;

/// The relocation tag of a branch to the firmware. The first such branch starts the exit code.
const TAG_DONE: u64 = 6;

impl Offload {
    /// The words of the instruction in each slot of `code`, which the driver has accepted.
    pub fn words_by_slot(&self, code: &Code) -> Vec<u32> {
        let exit = self.jited.iter().position(|word| word >> 56 == TAG_DONE).expect("an image has exit code");
        let offset = |index| self.offsets.get(index).copied().unwrap_or(exit as u32);
        let mut words = vec![0; code.len()];
        for (slot, insn) in code.iter() {
            words[slot.index()] = offset(slot.after(insn).index()) - offset(slot.index());
        }
        words
    }
}
