//! Folds an Internet checksum with one copy instead of two.
//!
//! Adding a word to itself with its halves exchanged carries from the low half into the high one, which is just the
//! end-around carry that a second fold adds.
//!
//! ```text
//! v2 = (v1 >> 16) + (v1 & 0xffff)          v2 = (v1 >> 16) + v1 + (v1 << 16)
//! v3 = (v2 >> 16) + v2               =>    v3 = v2 >> 16
//! store packet[v0; 2], v3                  store packet[v0; 2], v3
//! ```

use xdpfit_bpf::{AluOp, Size, Width};

use crate::ir::bits::Provenance;
use crate::ir::uses::{Uses, demanded_bits};
use crate::ir::{Body, Op, Value, mask, ssa};

const HALF: u64 = 16;

pub(crate) fn fold_checksums(body: &mut Body) {
    let takes_high_half = |op: &Op| matches!(op, Op::Alu { op: AluOp::Rsh, right: Value::Const(HALF), .. });
    if !body.insts().any(|inst| takes_high_half(&inst.op)) {
        return;
    }
    let (graph, uses) = (body.graph(), Uses::of(body));
    let (provenance, demanded) = (Provenance::of(body, &graph, &uses), demanded_bits(body, &graph));
    // The word whose high half `value` adds to its low half (true), or to all of it (false).
    let fold = |value: Value| {
        let &Op::Alu { op: AluOp::Add, left, right, .. } = uses.definition(value)? else { return None };
        [[left, right], [right, left]].into_iter().find_map(|[high, rest]| {
            let word = *uses.sole_definition(high).filter(|op| takes_high_half(op))?.reads().first()?;
            let bits = provenance.bits(word).truncated(Size::Word);
            let is_clean = provenance.bits(rest) == bits.truncated(Size::Half);
            let is_fold = provenance.bits(high) == bits.shifted_right(HALF as usize)
                && (is_clean || rest == word.into());
            is_fold.then_some((word, is_clean))
        })
    };
    let folded_twice = |result| {
        let (once, is_clean) = fold(Value::Var(result)).filter(|_| !uses.is_guarded(result))?;
        let (sum, is_first_clean) = fold(once.into()).filter(|_| uses.counts[once] == 2)?;
        (is_first_clean && (is_clean || demanded[result] <= mask(Size::Half))).then_some((result, sum))
    };
    body.replace_each(|builder, inst| {
        let Some((result, sum)) = inst.dst.and_then(folded_twice) else { return builder.push(inst) };
        let high = builder.alu(Width::W32, AluOp::Rsh, sum, HALF);
        let with_high = builder.alu(Width::W32, AluOp::Add, high, sum);
        let low = builder.alu(Width::W32, AluOp::Lsh, sum, HALF);
        let with_both = builder.alu(Width::W32, AluOp::Add, low, with_high);
        builder.assign(result, Op::alu(Width::W32, AluOp::Rsh, with_both, HALF));
    });
    ssa::clean(body);
}
