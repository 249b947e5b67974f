//! Cheaper comparisons, as part of [`simplify`](super::simplify).
//!
//! ```text
//! v2 = swap16 v1
//! if eq64 v2, 0x800 goto block1    =>    if eq32 v1, 8 goto block1
//! ```

use xdpfit_bpf::{Cond, Width};

use super::threading::outcome;
use crate::ir::bits::{Bit, Provenance};
use crate::ir::uses::Uses;
use crate::ir::{Block, End, LOW, Op, Test, Value, mask};

/// What a walk over a function knows of the definitions behind it.
pub(super) struct Knowledge {
    pub(super) uses: Uses,
    pub(super) provenance: Provenance,
}

pub(super) fn simplified(
    mut test: Test,
    taken: Block,
    otherwise: Block,
    known: &Knowledge,
    is_timid: bool,
) -> End {
    if let Some(holds) = outcome(test, &known.uses) {
        return End::Goto(if holds { taken } else { otherwise });
    }
    if test.left.constant().is_some() {
        test = Test::new(test.width, test.cond.swapped(), test.right, test.left);
    }
    let is_guarded =
        [test.left, test.right].iter().filter_map(|value| value.var()).any(|var| known.uses.is_guarded(var));
    if is_guarded && is_timid {
        return End::Branch { test, taken, otherwise };
    }
    if let Some(equal) = on_source(test, known).filter(|_| !is_guarded) {
        // `Set` holds where the value is not equal to zero.
        let is_reversed = (test.cond == Cond::Ne) != equal.is_negated;
        let (taken, otherwise) = if is_reversed { (otherwise, taken) } else { (taken, otherwise) };
        return End::Branch { test: narrowed(equal.test, known, false), taken, otherwise };
    }
    End::Branch { test: narrowed(test, known, is_guarded), taken, otherwise }
}

fn narrowed(test: Test, known: &Knowledge, is_guarded: bool) -> Test {
    let operands = [test.left, test.right].map(|value| known.provenance.bits(value));
    let [left, right] = operands.map(|bits| bits.possible());
    // Extending the sign keeps both orders, but the verifier would learn of the low half only.
    let extends_sign =
        !is_guarded && operands.iter().all(|bits| bits.0[32..].iter().all(|&bit| bit == bits.0[31]));
    let fits = match test.cond {
        Cond::Set => left & right <= LOW,
        cond if cond.is_signed() => left | right <= LOW >> 1,
        _ => left | right <= LOW,
    };
    if fits || extends_sign { Test { width: Width::W32, ..test } } else { test }
}

/// A test that holds just when a value equals a constant or, if `is_negated`, just when it does not.
struct Equality {
    test: Test,
    is_negated: bool,
}

/// Compares the variable that a value was masked, shifted or swapped from, so that those steps can go.
fn on_source(test: Test, known: &Knowledge) -> Option<Equality> {
    let expected = test.right.constant().filter(|_| matches!(test.cond, Cond::Eq | Cond::Ne))?;
    let (bits, compared) = (known.provenance.bits(test.left), mask(test.width.size()));
    let source = bits.first_source(compared).filter(|&source| Value::Var(source) != test.left)?;
    let is_sole_use = matches!(known.uses.sole_definition(test.left), Some(Op::Alu { .. } | Op::Swap(..)));
    let (mut selected, mut ones) = (0u64, 0u64);
    for (position, &bit) in bits.0[..test.width.bits() as usize].iter().enumerate() {
        let wanted = expected >> position & 1 != 0;
        match bit {
            Bit::Known(bit) if bit == wanted => {}
            Bit::Of { var, index, inverted } if var == source && selected >> index & 1 == 0 => {
                selected |= 1 << index;
                ones |= u64::from(wanted != inverted) << index;
            }
            _ => return None,
        }
    }
    let (cond, right, is_negated) = match ones {
        _ if known.provenance.possible(source) & !selected == 0 => (Cond::Eq, ones, false),
        _ if selected > LOW => return None,
        0 => (Cond::Set, selected, true),
        _ if selected.is_power_of_two() => (Cond::Set, selected, false),
        _ => return None,
    };
    is_sole_use.then_some(Equality { test: Test::new(Width::W64, cond, source, right), is_negated })
}
