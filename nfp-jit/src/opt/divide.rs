//! Expands division, which the microengine lacks.
//!
//! This runs after the first simplification, when the bounds of the operands are known. A constant
//! divisor becomes a multiplication by the smallest reciprocal that is exact over the dividend's range.
//! Anything else becomes a shift-and-subtract loop, of 32 steps if the operands fit a word.

use rustc_hash::FxHashMap;

use crate::analysis::{Bounds, Scope};
use crate::ir::{Cursor, Edge, End, Fields, Graph, Node, Op, Pair, Value, Values};

/// The quotient, then the remainder.
type Division = [Pair; 2];

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph) -> bool {
    let divides = |graph: &Graph, value: Value| matches!(graph.nodes[value].op, Op::Divide { .. });
    if !graph.blocks.values().flat_map(|data| &data.body).any(|&value| divides(graph, value)) {
        return false;
    }
    let flow = graph.flow();
    let mut scope = Scope::new(graph, &flow);
    let mut operand_bounds = FxHashMap::<Value, [Bounds; 4]>::default();
    scope.walk(graph, |scope, value| {
        if divides(graph, value) {
            operand_bounds
                .insert(value, std::array::from_fn(|at| scope.bounds(graph, graph.nodes[value].args[at])));
        }
    });

    for &block in flow.order() {
        let data = graph.take_block(block);
        graph.blocks[block].params = data.params;
        let mut cursor = Cursor { graph, block, site: data.site };
        let mut done: FxHashMap<Values, Division> = FxHashMap::default();
        for value in data.body {
            let Node { op: Op::Divide { remainder, high }, args } = cursor.graph.nodes[value].clone() else {
                cursor.graph.blocks[cursor.block].body.push(value);
                continue;
            };
            cursor.site = cursor.graph.sites[value];
            let (a, b) = ([args[0], args[1]], [args[2], args[3]]);
            let division =
                done.entry(args).or_insert_with(|| expand(&mut cursor, a, b, operand_bounds[&value]));
            cursor.graph.replace(value, division[usize::from(remainder)][usize::from(high)]);
        }
        cursor.site = data.site;
        cursor.end(data.end);
    }
    graph.apply_replacements();
    true
}

fn expand(cursor: &mut Cursor, a: Pair, b: Pair, [a_low, a_high, b_low, b_high]: [Bounds; 4]) -> Division {
    let zero = cursor.constant(0);
    let divisor =
        b_low.constant().zip(b_high.constant()).map(|(low, high)| u64::from(high) << 32 | u64::from(low));
    let is_narrow = a_high.max == 0 && b_high.max == 0;
    match divisor {
        Some(0) => [[zero; 2], a],
        Some(divisor) if divisor.is_power_of_two() => {
            let remainder = [0, 1]
                .map(|half| cursor.fields(Fields::of(a[half]).and(((divisor - 1) >> (32 * half)) as u32)));
            [cursor.shift_pair(a, divisor.ilog2() as i32), remainder]
        }
        Some(divisor) if is_narrow => {
            let quotient = by_reciprocal(cursor, a[0], a_low.max, divisor as u32);
            let product = cursor.add_with(Op::Mul, quotient, divisor as u32);
            [[quotient, zero], [cursor.add(Op::Sub, &[a[0], product]), zero]]
        }
        _ if is_narrow => by_loop(cursor, [a[0], zero], [b[0], zero], false),
        _ => by_loop(cursor, a, b, true),
    }
}

/// `(multiplier, shift)` such that `x * multiplier >> shift` is `x / divisor` for every `x` up to `max`.
///
/// Rounding the reciprocal up adds `excess / divisor` to it. That changes no quotient as long as
/// `max * excess` stays below `2^shift` (Granlund and Montgomery).
fn reciprocal(max: u32, divisor: u32, least_shift: u32) -> (u128, u32) {
    let multiplier = |shift: u32| (1u128 << shift).div_ceil(divisor.into());
    let excess = |shift: u32| multiplier(shift) * u128::from(divisor) - (1 << shift);
    let shift = (least_shift..64).find(|&shift| excess(shift) * u128::from(max) < 1 << shift).unwrap_or(64);
    (multiplier(shift), shift)
}

fn by_reciprocal(cursor: &mut Cursor, dividend: Value, max: u32, divisor: u32) -> Value {
    if max < divisor {
        return cursor.constant(0);
    }
    let shifted = |cursor: &mut Cursor, value, amount| cursor.fields(Fields::of(value).shift_right(amount));
    // Taking out the divisor's factors of two first can make the product fit a word.
    let twos = divisor.trailing_zeros();
    for first in [0, twos] {
        let (multiplier, shift) = reciprocal(max >> first, divisor >> first, 0);
        if multiplier * u128::from(max >> first) < 1 << 32 && shift < 32 {
            let dividend = shifted(cursor, dividend, first);
            let product = cursor.add_with(Op::Mul, dividend, multiplier as u32);
            return shifted(cursor, product, shift);
        }
    }
    for first in [0, twos] {
        let (multiplier, shift) = reciprocal(max >> first, divisor >> first, 32);
        if let Ok(multiplier) = u32::try_from(multiplier) {
            let dividend = shifted(cursor, dividend, first);
            let product = cursor.add_with(Op::MulHigh, dividend, multiplier);
            return shifted(cursor, product, shift - 32);
        }
    }
    // The multiplier has 33 bits. Its top bit adds the dividend, by way of an average that cannot overflow.
    let (multiplier, shift) = reciprocal(max, divisor, 32);
    let product = cursor.add_with(Op::MulHigh, dividend, multiplier as u32);
    let difference = cursor.add(Op::Sub, &[dividend, product]);
    let half = shifted(cursor, difference, 1);
    let average = cursor.add(Op::Add, &[half, product]);
    shifted(cursor, average, shift - 33)
}

/// Long division. The dividend's bits leave `quotient` at the top as the result's enter at the bottom.
fn by_loop(cursor: &mut Cursor, a: Pair, b: Pair, is_wide: bool) -> Division {
    let zero = cursor.constant(0);
    let (step, [q_low, q_high, r_low, r_high, count]) = cursor.new_join();
    let (next, state) = cursor.new_join::<4>();
    let (done, [quotient_low, quotient_high, remainder_low, remainder_high]) = cursor.new_join();

    let either = if is_wide { cursor.add(Op::Or, &b) } else { b[0] };
    let is_zero = cursor.test(Op::Equal, either, 0);
    cursor.leave_if(is_zero, true, done, &[zero, zero, a[0], a[1]]);
    let steps = cursor.constant(if is_wide { 64 } else { 32 });
    cursor.jump(step, &[a[0], a[1], zero, zero, steps]);

    cursor.block = step;
    let (quotient, remainder, is_less) = if is_wide {
        let [r_high, r_low, q_high, q_low] =
            [95, 63, 31, -1].map(|bit| cursor.word_at(&[q_low, q_high, r_low, r_high], bit));
        ([q_low, q_high], [r_low, r_high], Node::new(Op::BelowWide, &[r_low, r_high, b[0], b[1]]))
    } else {
        let [r_low, q_low] = [31, -1].map(|bit| cursor.word_at(&[q_low, r_low], bit));
        ([q_low, zero], [r_low, zero], Node::new(Op::Below, &[r_low, b[0]]))
    };
    cursor.leave_if(is_less, true, next, [quotient, remainder].as_flattened());
    let reduced = if is_wide {
        cursor.subtract_pairs(remainder, b)
    } else {
        [cursor.add(Op::Sub, &[remainder[0], b[0]]), zero]
    };
    let raised = cursor.add_with(Op::Add, quotient[0], 1);
    cursor.jump(next, &[raised, quotient[1], reduced[0], reduced[1]]);

    cursor.block = next;
    let count = cursor.add_with(Op::Add, count, u32::MAX);
    let again = Edge { to: step, args: state.into_iter().chain([count]).collect() };
    let test = cursor.test(Op::Equal, count, 0);
    cursor.end(End::Branch { test, edges: [Edge { to: done, args: state.to_vec() }, again] });
    cursor.block = done;
    [[quotient_low, quotient_high], [remainder_low, remainder_high]]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{ENTRY, Site};
    use crate::testing::edgy_number;

    fn evaluate(graph: &Graph, value: Value, dividend: u32) -> u32 {
        let node = &graph.nodes[value];
        let args: Vec<u32> = node.args.iter().map(|&arg| evaluate(graph, arg, dividend)).collect();
        node.op.evaluate(&args).unwrap_or(dividend)
    }

    #[test]
    fn a_reciprocal_gives_the_quotient() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let (max, divisor) = (edgy_number(&mut random), edgy_number(&mut random));
            if divisor.count_ones() < 2 {
                continue;
            }
            let mut graph = Graph::with_capacity(0);
            let mut cursor = Cursor { graph: &mut graph, block: ENTRY, site: Site::default() };
            let input = cursor.add(Op::Random, &[]);
            let quotient = by_reciprocal(&mut cursor, input, max, divisor);
            let last_multiple = max - max % divisor;
            for dividend in [max, last_multiple, last_multiple.saturating_sub(1), random.u32(0..=max)] {
                assert_eq!(
                    evaluate(&graph, quotient, dividend),
                    dividend / divisor,
                    "{dividend} / {divisor}"
                );
            }
        }
    }
}
