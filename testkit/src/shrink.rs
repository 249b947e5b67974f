//! Shrinks a failing case by delta debugging: whatever can be removed without losing the failure goes.

use std::ops::Range;

use xdpfit_bpf::{Code, Insn, Program, Slot};

use crate::Case;

/// The smallest case found for which `still_fails` holds.
///
/// Most candidates are invalid programs, or depend on undefined values. The test must say no to those,
/// for instance by demanding that the kernel accepts the program and agrees with the interpreter.
pub fn shrink(mut case: Case, mut still_fails: impl FnMut(&Case) -> bool) -> Case {
    let mut attempt = |case: &mut Case, candidate: Case| {
        let is_better = still_fails(&candidate);
        if is_better {
            *case = candidate;
        }
        is_better
    };
    loop {
        let before = (case.program.code.len(), case.packets.len());
        for index in (0..case.packets.len()).rev() {
            let mut candidate = case.clone();
            candidate.packets.remove(index);
            attempt(&mut case, candidate);
        }
        // From the end, since a use must go before its definition can.
        for length in [64, 32, 16, 8, 1, 2, 3, 4, 5, 6] {
            let mut end = case.program.code.len();
            while end > 0 {
                let start = end.saturating_sub(length);
                let program = without(&case.program, Slot(start as u32)..Slot(end as u32));
                let candidate = Case { program, ..case.clone() };
                let step = if attempt(&mut case, candidate) { length } else { length.div_ceil(4) };
                end = end.saturating_sub(step).min(case.program.code.len());
            }
        }
        if (case.program.code.len(), case.packets.len()) == before {
            break;
        }
    }
    for name in case.maps.clone().into_keys() {
        let mut candidate = case.clone();
        candidate.maps.remove(&name);
        attempt(&mut case, candidate);
    }
    case
}

/// `program` less the instructions that start in `removed`, and whatever is then unreachable.
fn without(program: &Program, removed: Range<Slot>) -> Program {
    let code = &program.code;
    let mut is_reached = vec![false; code.len()];
    let mut pending = vec![Slot(0)];
    while let Some(slot) = pending.pop() {
        let Some(insn) = code.get(slot).filter(|_| !is_reached[slot.index()]) else { continue };
        is_reached[slot.index()] = true;
        let is_removed = removed.contains(&slot);
        pending.extend(insn.target().filter(|_| !is_removed));
        pending.extend((is_removed || insn.falls_through()).then(|| slot.after(insn)));
    }
    let is_kept = |slot: Slot| is_reached[slot.index()] && !removed.contains(&slot);

    let mut next = Slot(0);
    let mut new_slots = vec![next; code.len()];
    for (slot, insn) in code.iter() {
        new_slots[slot.index()] = next;
        if is_kept(slot) {
            next = next.after(insn);
        }
    }
    let retarget = |(_, mut insn): (Slot, Insn)| {
        if let Some(target) = insn.target_mut() {
            *target = new_slots.get(target.index()).copied().unwrap_or(next);
        }
        insn
    };
    let code: Code = code.iter().filter(|&(slot, _)| is_kept(slot)).map(retarget).collect();
    Program::new(&program.name, program.kind, code, program.maps.clone())
}
