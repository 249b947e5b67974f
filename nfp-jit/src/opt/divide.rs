//! Expands division, which the microengine lacks.
//!
//! This runs after the first simplification, when the bounds of the operands are known. A constant
//! divisor becomes a multiplication by the smallest reciprocal that is exact over the dividend's range.
//! Anything else becomes a shift-and-subtract loop, of 32 steps if the operands fit a word.
//!
//! ```text
//! v2 = v1 / 10        =>    v3 = mul_high(v1, 0xcccccccd)
//!                           v2 = v3 >> 3
//! ```

use rustc_hash::FxHashMap;
use xdpfit_bpf::Width;

use crate::analysis::{Bounds, Scope};
use crate::ir::{Block, Cursor, Edge, End, Fields, Graph, Node, Op, Pair, Value, Values};

/// For each division, the bounds of the dividend's two words and the divisor's.
type OperandBounds = FxHashMap<Value, [Bounds; 4]>;

/// The results of a division, or their state during one.
#[derive(Clone, Copy)]
struct Division {
    quotient: Pair,
    remainder: Pair,
}

impl Division {
    fn from_words([a, b, c, d]: [Value; 4]) -> Self {
        Self { quotient: [a, b], remainder: [c, d] }
    }

    fn words(self) -> Vec<Value> {
        [self.quotient, self.remainder].concat()
    }
}

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph) -> bool {
    if !graph.blocks.values().flat_map(|data| &data.body).any(|&value| is_division(graph, value)) {
        return false;
    }
    let flow = graph.flow();
    let mut bounds = OperandBounds::default();
    Scope::new(graph, &flow).walk(graph, |scope, value| {
        if is_division(graph, value) {
            bounds.insert(value, std::array::from_fn(|at| scope.bounds(graph, graph.nodes[value].args[at])));
        }
    });
    flow.order().iter().for_each(|&block| expand_block(graph, block, &bounds));
    graph.apply_replacements();
    true
}

fn is_division(graph: &Graph, value: Value) -> bool {
    matches!(graph.nodes[value].op, Op::Divide { .. })
}

/// Writes the block anew. A loop cuts it in two, and the rest of it goes on in the second part.
fn expand_block(graph: &mut Graph, block: Block, bounds: &OperandBounds) {
    let data = graph.take_block(block);
    graph.blocks[block].params = data.params;
    let mut cursor = Cursor { graph, block, site: data.site };
    // One expansion gives both words of both the quotient and the remainder.
    let mut done: FxHashMap<Values, Division> = FxHashMap::default();
    for value in data.body {
        let Node { op: Op::Divide { remainder, high }, args } = cursor.graph.nodes[value].clone() else {
            cursor.graph.blocks[cursor.block].body.push(value);
            continue;
        };
        cursor.site = cursor.graph.sites[value];
        let (dividend, divisor) = ([args[0], args[1]], [args[2], args[3]]);
        let division =
            done.entry(args).or_insert_with(|| expand(&mut cursor, dividend, divisor, bounds[&value]));
        let wanted = if remainder { division.remainder } else { division.quotient };
        cursor.graph.replace(value, wanted[usize::from(high)]);
    }
    cursor.site = data.site;
    cursor.end(data.end);
}

fn expand(cursor: &mut Cursor, dividend: Pair, divisor: Pair, bounds: [Bounds; 4]) -> Division {
    let [dividend_low, dividend_high, divisor_low, divisor_high] = bounds;
    let zero = cursor.constant(0);
    let halves = divisor_low.constant().zip(divisor_high.constant());
    let is_narrow = dividend_high.max == 0 && divisor_high.max == 0;
    match halves.map(|(low, high)| u64::from(high) << 32 | u64::from(low)) {
        Some(0) => Division { quotient: [zero; 2], remainder: dividend },
        Some(constant) if constant.is_power_of_two() => {
            let mask = [constant - 1, (constant - 1) >> 32].map(|half| half as u32);
            let remainder = [0, 1].map(|half| cursor.fields(Fields::of(dividend[half]).and(mask[half])));
            Division { quotient: cursor.shift_pair(dividend, constant.ilog2() as i32), remainder }
        }
        Some(constant) if is_narrow => {
            let quotient = by_reciprocal(cursor, dividend[0], dividend_low.max, constant as u32);
            let product = cursor.add_with(Op::Mul, quotient, constant as u32);
            let remainder = cursor.add(Op::Sub, &[dividend[0], product]);
            Division::from_words([quotient, zero, remainder, zero])
        }
        _ if is_narrow => by_loop(cursor, [dividend[0], zero], [divisor[0], zero], Width::W32),
        _ => by_loop(cursor, dividend, divisor, Width::W64),
    }
}

/// A way to divide by a constant: `x * multiplier >> shift`.
#[derive(Clone, Copy)]
struct Reciprocal {
    multiplier: u128,
    shift: u32,
}

impl Reciprocal {
    /// The one with the least shift, from `least_shift` on, that is exact for every dividend up to `max`.
    ///
    /// Rounding the reciprocal up adds `excess / divisor` to it. That changes no quotient as long as
    /// `max * excess` stays below `2^shift` (Granlund and Montgomery).
    fn new(max: u32, divisor: u32, least_shift: u32) -> Self {
        let at = |shift: u32| Self { multiplier: (1u128 << shift).div_ceil(divisor.into()), shift };
        let is_exact = |&Self { multiplier, shift }: &Self| {
            let excess = multiplier * u128::from(divisor) - (1 << shift);
            excess * u128::from(max) < 1 << shift
        };
        (least_shift..64).map(at).find(is_exact).unwrap_or(at(64))
    }
}

fn shift_right(cursor: &mut Cursor, value: Value, amount: u32) -> Value {
    cursor.fields(Fields::of(value).shift_right(amount))
}

fn by_reciprocal(cursor: &mut Cursor, dividend: Value, max: u32, divisor: u32) -> Value {
    if max < divisor {
        return cursor.constant(0);
    }
    // The product's low word is cheaper than its high word. Taking out the divisor's factors of two first
    // can make either fit.
    for (multiply, word_start) in [(Op::Mul, 0), (Op::MulHigh, 32)] {
        for twos in [0, divisor.trailing_zeros()] {
            let Reciprocal { multiplier, shift } = Reciprocal::new(max >> twos, divisor >> twos, word_start);
            let fits = match multiply {
                Op::Mul => multiplier * u128::from(max >> twos) < 1 << 32 && shift < 32,
                _ => multiplier < 1 << 32,
            };
            if fits {
                let reduced = shift_right(cursor, dividend, twos);
                let product = cursor.add_with(multiply, reduced, multiplier as u32);
                return shift_right(cursor, product, shift - word_start);
            }
        }
    }
    by_33_bit_reciprocal(cursor, dividend, Reciprocal::new(max, divisor, 32))
}

/// The multiplier's top bit adds the dividend, by way of an average that cannot overflow.
fn by_33_bit_reciprocal(cursor: &mut Cursor, dividend: Value, reciprocal: Reciprocal) -> Value {
    let product = cursor.add_with(Op::MulHigh, dividend, reciprocal.multiplier as u32);
    let difference = cursor.add(Op::Sub, &[dividend, product]);
    let half = shift_right(cursor, difference, 1);
    let average = cursor.add(Op::Add, &[half, product]);
    shift_right(cursor, average, reciprocal.shift - 33)
}

/// Long division. The dividend's bits leave `quotient` at the top as the result's enter at the bottom.
fn by_loop(cursor: &mut Cursor, dividend: Pair, divisor: Pair, width: Width) -> Division {
    let zero = cursor.constant(0);
    let (head, [before @ .., count]) = cursor.new_join::<5>();
    let (latch, after) = cursor.new_join::<4>();
    let (done, result) = cursor.new_join::<4>();

    let any_bit = if width == Width::W64 { cursor.add(Op::Or, &divisor) } else { divisor[0] };
    let is_zero = cursor.test(Op::Equal, any_bit, 0);
    cursor.leave_if(is_zero, true, done, &Division { quotient: [zero; 2], remainder: dividend }.words());
    let mut start = Division { quotient: dividend, remainder: [zero; 2] }.words();
    start.push(cursor.constant(width.bits()));
    cursor.jump(head, &start);

    cursor.block = head;
    let shifted = bring_down_bit(cursor, Division::from_words(before), width);
    let is_less = match width {
        Width::W64 => Node::new(Op::BelowWide, &[shifted.remainder, divisor].concat()),
        Width::W32 => Node::new(Op::Below, &[shifted.remainder[0], divisor[0]]),
    };
    cursor.leave_if(is_less, true, latch, &shifted.words());
    let remainder = match width {
        Width::W64 => cursor.subtract_pairs(shifted.remainder, divisor),
        Width::W32 => [cursor.add(Op::Sub, &[shifted.remainder[0], divisor[0]]), zero],
    };
    let quotient = [cursor.add_with(Op::Add, shifted.quotient[0], 1), shifted.quotient[1]];
    cursor.jump(latch, &Division { quotient, remainder }.words());

    cursor.block = latch;
    let count = cursor.add_with(Op::Add, count, u32::MAX);
    let again = Edge { to: head, args: after.into_iter().chain([count]).collect() };
    let test = cursor.test(Op::Equal, count, 0);
    cursor.end(End::Branch { test, edges: [Edge { to: done, args: after.to_vec() }, again] });
    cursor.block = done;
    Division::from_words(result)
}

/// Shifts the remainder and the quotient left by one bit, as one number.
fn bring_down_bit(cursor: &mut Cursor, state: Division, width: Width) -> Division {
    let halves = width.bits() as usize / 32;
    let words = [&state.quotient[..halves], &state.remainder[..halves]].concat();
    let mut shifted = [cursor.constant_pair(0); 2];
    // From the top down, so that each word is dead by the time that it is replaced.
    for index in (0..words.len()).rev() {
        shifted[index / halves][index % halves] = cursor.word_at(&words, 32 * index as i32 - 1);
    }
    Division { quotient: shifted[0], remainder: shifted[1] }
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
