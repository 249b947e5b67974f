//! Every operation is sound: applied to members of its operands, it gives a member of its result.

use fastrand::Rng;
use xdpfit_bpf::{AluOp, ByteOrder, Cond, Size, Width};

use super::Scalar;
use crate::Kernel;

const ROUNDS: u64 = 4000;

/// A few numbers, mostly close to each other and to where something wraps, and a set that covers them.
fn sample(rng: &mut Rng) -> (Scalar, Vec<u64>) {
    let edges = [0, 1 << 7, 1 << 8, 1 << 15, 1 << 16, 1 << 31, 1 << 32, 3 << 31, 1 << 63, u64::MAX << 31];
    let centre =
        if rng.u8(..8) == 0 { rng.u64(..) } else { edges[rng.usize(..edges.len()) * rng.usize(..2)] };
    let spread = [2, 4, 6, 16, 32, 33, 64][rng.usize(..7)];
    let below = rng.bool();
    let members: Vec<u64> = (0..rng.usize(1..4))
        .map(|_| (rng.u64(..) >> (64 - spread), below && rng.bool()))
        .map(
            |(distance, below)| {
                if below { centre.wrapping_sub(distance) } else { centre.wrapping_add(distance) }
            },
        )
        .collect();
    let joined = members.iter().map(|&member| Scalar::constant(member)).reduce(|a, b| a.join(&b)).unwrap();
    (joined.reconciled().expect("a set with members is not empty"), members)
}

fn for_each_case(check: impl Fn(Kernel, Width, [&Scalar; 2], [u64; 2])) {
    for seed in 0..ROUNDS {
        let rng = &mut Rng::with_seed(seed);
        let kernel = if rng.bool() { Kernel::Linux6_12 } else { Kernel::Latest };
        let ((left, lefts), (right, rights)) = (sample(rng), sample(rng));
        for width in [Width::W32, Width::W64] {
            for (&x, &y) in lefts.iter().flat_map(|x| rights.iter().map(move |y| (x, y))) {
                check(kernel, width, [&left, &right], [x, y]);
            }
        }
    }
}

#[test]
fn binary_operations_cover_their_results() {
    for_each_case(|kernel, width, [left, right], [x, y]| {
        for op in AluOp::ALL {
            let result = left.apply(op, width, right, kernel).unwrap_or(Scalar::UNKNOWN);
            assert!(result.contains(op.apply(width, x, y)), "{op:?} {width:?} {x:#x} {y:#x}: {result:x?}");
        }
    });
}

#[test]
fn unary_operations_cover_their_results() {
    for_each_case(|kernel, width, [set, _], [x, _]| {
        let negated = set.negate(width, kernel).unwrap_or(Scalar::UNKNOWN);
        assert!(negated.contains(AluOp::Sub.apply(width, 0, x)), "-{x:#x}");
        for size in Size::ALL {
            assert!(set.truncate(size).contains(size.truncate(x)), "{size:?} of {x:#x}");
            for order in [ByteOrder::Little, ByteOrder::Big] {
                let swapped = set.swap(order, size, kernel).unwrap_or(Scalar::UNKNOWN);
                assert!(swapped.contains(order.apply(size, x)), "{order:?} {size:?} of {x:#x}");
            }
            if size < width.size() {
                let extended = width.size().truncate(size.sign_extend(x) as u64);
                assert!(set.sign_extend(size, width).contains(extended), "signed {size:?} of {x:#x}");
            }
        }
    });
}

#[test]
fn comparisons_keep_each_pair_on_its_side() {
    for_each_case(|kernel, width, [left, right], [x, y]| {
        for cond in Cond::ALL {
            let outcomes = left.compare(cond, width, right, kernel);
            let side = if cond.holds(width, x, y) { outcomes.holds } else { outcomes.fails };
            let kept = side.is_some_and(|[left, right]| left.contains(x) && right.contains(y));
            assert!(kept, "{cond:?} {width:?} {x:#x} {y:#x}: {side:x?}");
        }
    });
}

#[test]
fn widening_covers_both_sets() {
    for_each_case(|_, _, [left, right], [x, y]| {
        let wider = left.widen(right, &[-1, 0, 255, 1 << 31]);
        assert!(wider.contains(x) && wider.contains(y), "{x:#x} {y:#x}: {wider:x?}");
    });
}

#[test]
fn a_masked_and_scaled_index_keeps_its_bounds_and_alignment() {
    let apply = |set: Scalar, op, imm| set.apply(op, Width::W64, &Scalar::immediate(imm), Kernel::Linux6_12);
    let index = apply(Scalar::UNKNOWN, AluOp::And, 15).and_then(|set| apply(set, AluOp::Lsh, 2)).unwrap();
    assert_eq!((index.umin(), index.umax(), index.bits().unknown()), (0, 60, 0b11_1100));
}

#[test]
fn the_short_cut_for_small_numbers_changes_nothing() {
    let mut compared = 0;
    for seed in 0..20 * ROUNDS {
        let rng = &mut Rng::with_seed(seed);
        let unsigned = sample(rng).0.unsigned;
        let mut part = || if rng.u8(..3) == 0 { Scalar::UNKNOWN } else { sample(rng).0 };
        let (bits, signed, low_unsigned) = (part().bits, part().signed, part().low_unsigned);
        let mixed = Scalar { bits, unsigned, signed, low_unsigned, low_signed: part().low_signed };
        assert_eq!(mixed.reconciled(), mixed.reconciled_in_general(), "{mixed:x?}");
        compared += u32::from(mixed.umax() < 1 << 31 && mixed.reconciled().is_some());
    }
    assert!(compared > 200, "{compared}");
}
