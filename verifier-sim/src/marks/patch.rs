//! Makes the marks explicit, for a JIT that never clears a high half unless an instruction says so.

use xdpfit_bpf::{AluOp, Code, CodeError, Insn, Operand, Program, Slot, Width};

use super::Marks;
use crate::structure::{may_goto, may_goto_target};

impl Marks {
    /// `program` with `wN = wN` after each marked definition, as Linux hands it to a 32-bit JIT.
    ///
    /// A jump to the instruction after a definition skips the new one, since it also skips the definition.
    pub fn patch(&self, program: &Program) -> Result<Program, CodeError> {
        let marked: Vec<Slot> = self.readers.keys().copied().collect();
        let moved = |slot: Slot| Slot(slot.0 + marked.partition_point(|&mark| mark < slot) as u32);

        let mut code = Code::default();
        for (slot, mut insn) in program.code.iter() {
            if let Some(target) = may_goto_target(slot, insn) {
                insn = may_goto(moved(slot), moved(target)).ok_or(CodeError::JumpTooFar(slot))?;
            } else if let Some(target) = insn.target_mut() {
                *target = moved(*target);
            }
            if let Insn::Jump { target, long } = &mut insn {
                *long |= i16::try_from(moved(slot).distance_to(*target)).is_err();
            }
            insn.encode(code.push(insn)).ok_or(CodeError::JumpTooFar(slot))?;
            if let Some(reg) = insn.defines().filter(|_| self.contains(slot)) {
                code.push(Insn::Alu { width: Width::W32, op: AluOp::Mov, dst: reg, src: Operand::Reg(reg) });
            }
        }

        let mut patched = program.clone();
        patched.code = code;
        patched.lines = program.lines.iter().map(|(&slot, line)| (moved(slot), line.clone())).collect();
        for function in &mut patched.functions {
            function.slots = moved(function.slots.start)..moved(function.slots.end);
        }
        Ok(patched)
    }

    /// Where the new instructions are in the result of [`Self::patch`], in order.
    pub fn inserted(&self) -> impl Iterator<Item = Slot> {
        (1..).zip(self.readers.keys()).map(|(shift, mark)| Slot(mark.0 + shift))
    }
}
