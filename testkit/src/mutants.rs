//! Programs with the small mistakes that people and compilers make (a dropped check, or a changed offset,
//! register or operation), and what two kernels were recorded to make of those of the corpus.

use std::path::PathBuf;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use xdpfit_bpf::{AluOp, Cond, Insn, Operand, Program, Reg, Size, Slot, Width};

use crate::{corpus, read_json};

/// The corpus, then `count` mutants of it, each with a label.
pub fn corpus_and_mutants(count: usize) -> impl Iterator<Item = (String, Program)> {
    let originals: Vec<_> = corpus::all().iter().map(|entry| (entry.label(), entry.program())).collect();
    let mutants = originals.clone().into_iter().cycle().zip(0..).take(count);
    let mutants =
        mutants.map(|((label, program), seed)| (format!("{label} mutant {seed}"), mutant(&program, seed)));
    originals.into_iter().chain(mutants)
}

/// What one kernel made of [`corpus_and_mutants`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdicts {
    /// The kernel's version.
    pub release: String,
    /// For each program, the steps that its verifier took, or `None` if it refused.
    pub steps: Vec<Option<u32>>,
}

/// The verdicts that `cargo xtask verifier --record` stores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recording {
    /// How many mutants follow the corpus.
    pub mutants: usize,
    /// The kernel of nfp-ref.
    pub reference: Verdicts,
    /// The kernel of the machine that recorded them.
    pub host: Verdicts,
}

impl Recording {
    /// Where they are stored.
    pub fn path() -> PathBuf {
        corpus::folder().join("verdicts.json")
    }

    /// The stored verdicts.
    pub fn read() -> Self {
        read_json(&Self::path())
    }
}

/// `program` with one instruction changed.
pub fn mutant(program: &Program, seed: u64) -> Program {
    let rng = &mut Rng::with_seed(seed);
    let mutate = [drop_check, change_offset, change_register, change_operation][rng.u32(..4) as usize];
    loop {
        let slot = Slot(rng.u32(..program.code.end().0));
        let Some(original) = program.code.get(slot) else { continue };
        let mut insn = original;
        mutate(rng, slot, &mut insn);
        if insn != original {
            let mut mutant = program.clone();
            mutant.code.replace(slot, insn);
            return mutant;
        }
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.u32(..choices.len() as u32) as usize]
}

fn drop_check(_: &mut Rng, slot: Slot, insn: &mut Insn) {
    if let Insn::Branch { .. } | Insn::Alu { op: AluOp::And, .. } = insn {
        *insn = Insn::Jump { target: Slot(slot.0 + 1), long: false };
    }
}

fn change_offset(rng: &mut Rng, _: Slot, insn: &mut Insn) {
    let change = pick(rng, &[1, 2, 4, 8, 16, 64, 512]) * pick(rng, &[1, -1]);
    match insn {
        Insn::Load { offset, .. } | Insn::Store { offset, .. } | Insn::Atomic { offset, .. } => {
            *offset += change
        }
        Insn::Alu { op: AluOp::Add | AluOp::And | AluOp::Mov, src: Operand::Imm(imm), .. }
        | Insn::Branch { right: Operand::Imm(imm), .. } => *imm = imm.wrapping_add(change.into()),
        _ => {}
    }
}

fn change_register(rng: &mut Rng, _: Slot, insn: &mut Insn) {
    let (first, second) = match insn {
        Insn::Alu { dst: first, src: second, .. }
        | Insn::Store { base: first, src: second, .. }
        | Insn::Branch { left: first, right: second, .. } => match second {
            Operand::Reg(second) => (first, Some(second)),
            Operand::Imm(_) => (first, None),
        },
        Insn::Load { dst: first, base: second, .. } | Insn::Atomic { base: first, src: second, .. } => {
            (first, Some(second))
        }
        _ => return,
    };
    *second.filter(|_| rng.bool()).unwrap_or(first) = pick(rng, &Reg::ALL);
}

fn change_operation(rng: &mut Rng, _: Slot, insn: &mut Insn) {
    match insn {
        Insn::Alu { width, .. } | Insn::Branch { width, .. } if rng.bool() => {
            *width = pick(rng, &[Width::W32, Width::W64])
        }
        Insn::Alu { op, .. } => *op = pick(rng, &AluOp::ALL),
        Insn::Branch { cond, .. } => *cond = pick(rng, &Cond::ALL),
        Insn::Load { size, signed: false, .. } | Insn::Store { size, .. } => *size = pick(rng, &Size::ALL),
        _ => {}
    }
}
