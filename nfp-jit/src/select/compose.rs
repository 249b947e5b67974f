//! Finds the shortest way to build [`Fields`] with the shifter, `ld_field` and `dbl_shf`.
//!
//! A plan starts with one term, or two that form a funnel shift, and adds the others by OR or by byte
//! insertion. Masks are what cost words, so a step may leave stray bits wherever they do no harm: where
//! the user does not `care`, where the source is known to be zero, or where a later insertion lands.

use smallvec::SmallVec;
use xdpfit_nfp::{AluOp, Shift, ShiftOp};

use super::plan::{Plan, Source, Step, WORD, constant_words};
use crate::ir::{Fields, Term, Value};
use crate::mir::{Kind, as_rotation, byte_bits};

/// A difference in cost that is less than any word.
pub(crate) const SLACK: u32 = 1;

/// The bits of a value that are known to be clear.
pub(crate) type Zeros<'a> = &'a dyn Fn(Value) -> u32;

pub(crate) fn cost(fields: &Fields, care: u32, zeros: Zeros) -> u32 {
    plan(fields, care, zeros, false).cost()
}

pub(super) fn total_cost(plan: &Plan, into_transfer: bool) -> u32 {
    let merges = plan.steps.last().is_some_and(|step| matches!(step.kind, Kind::Insert { .. }));
    let finish = match plan.result {
        _ if !into_transfer => 0,
        Source::Const(number) => 2 * constant_words(number) - 1,
        Source::Value(_) => 1,
        Source::Step(_) => merges.into(),
    };
    plan.cost() + WORD * finish
}

/// A plan whose result equals `fields` in the bits of `care`.
pub(crate) fn plan(fields: &Fields, care: u32, zeros: Zeros, into_transfer: bool) -> Plan {
    let (mut pieces, flip, mut covered) = (Pieces::new(), fields.flip() & care, 0);
    for &Term { source, rotate, mask } in fields.terms() {
        let live = !zeros(source);
        let mask = mask & care & live.rotate_right(rotate);
        if mask != 0 {
            pieces.push(Piece { source: Source::Value(source), rotate, mask, live });
            covered |= mask;
        }
    }
    if pieces.is_empty() {
        return Plan::of(Source::Const(cheapest_constant(flip, care)));
    }
    let mut best = Best { plan: None, into_transfer };
    let union = |care: u32| {
        if let [piece] = pieces[..] {
            let mut plan = Plan::of(piece.source);
            plan.result = piece.isolate(&mut plan, care);
            return plan;
        }
        let mut best = Best { plan: None, into_transfer };
        best.offer_unions(&pieces, 0, care);
        best.finish()
    };
    let nothing = Plan::of(Source::Const(0));
    if flip == 0 {
        return union(care);
    }
    if flip & covered == 0 {
        // The constant has bits of its own, so it can be the start or the last term.
        best.offer_unions(&pieces, flip, care);
        let (number, shift) = as_operand(flip);
        let rest = union(care & !flip);
        best.offer(
            rest.then(|rest| Step::binary(Kind::Logic(ShiftOp::Or, shift), rest, Source::Const(number))),
        );
    }
    let mut plain = union(care);
    best.offer(plain.clone().then(|plain| Step::binary(Kind::Alu(AluOp::Xor), plain, Source::Const(flip))));
    if flip == care {
        let last = plain.pop_if(|kind| matches!(kind, Kind::Logic(ShiftOp::B, _)));
        best.offer(plain.then(|plain| match last {
            Some(step @ Step { kind: Kind::Logic(_, shift), .. }) => {
                Step::unary(Kind::Logic(ShiftOp::NotB, shift), step.last_source())
            }
            _ => Step::unary(Kind::Logic(ShiftOp::NotB, Shift::NONE), plain),
        }));
    }
    if let [piece] = pieces[..]
        && (flip ^ piece.mask) & (flip | piece.live.rotate_right(piece.rotate)) & covered == 0
        && flip & !covered & piece.live.rotate_right(piece.rotate) == 0
    {
        // The field is inverted as a whole, along with zeros around it: invert its source.
        let shift = rotation(piece.rotate);
        if flip <= 0xff {
            best.offer(nothing.clone().then(|_| {
                Step::binary(Kind::Logic(ShiftOp::AndNot, shift), Source::Const(flip), piece.source)
            }));
        }
        let mut plan = nothing.then(|_| Step::unary(Kind::Logic(ShiftOp::NotB, Shift::NONE), piece.source));
        plan.result =
            Piece { source: plan.result, mask: flip, live: u32::MAX, ..piece }.isolate(&mut plan, care);
        best.offer(plan);
    }
    best.finish()
}

/// The number that is easiest to load among those that equal `number` in the bits of `care`.
pub(crate) fn cheapest_constant(number: u32, care: u32) -> u32 {
    let (low, high) = (number & care, number | !care);
    if constant_words(high) < constant_words(low) { high } else { low }
}

/// A number as a right operand: eight bits and a rotation, or else the number itself.
fn as_operand(number: u32) -> (u32, Shift) {
    // The eight bits either wrap around the ends of the word, or start at its lowest one.
    let mut amounts = (0..8).chain([32 - number.trailing_zeros()]);
    let amount = amounts.find(|&amount| number.rotate_left(amount) <= 0xff).unwrap_or(0) % 32;
    (number.rotate_left(amount), rotation(amount))
}

fn rotation(amount: u32) -> Shift {
    Shift::RotateRight(amount as u8)
}

/// The bytes that have any of `bits`.
fn bytes_of(bits: u32) -> u8 {
    bits.to_le_bytes().iter().zip(0..).map(|(&byte, index)| u8::from(byte != 0) << index).sum()
}

/// The bits `source.rotate_right(rotate) & mask`, of a source that is zero outside `live`.
#[derive(Clone, Copy)]
struct Piece {
    source: Source,
    rotate: u32,
    mask: u32,
    live: u32,
}

type Pieces = SmallVec<[Piece; 4]>;

impl Piece {
    /// The shifts that put the piece in place, each with the other bits that it brings along.
    fn shifts(self) -> impl Iterator<Item = (Shift, u32)> {
        let (amount, stray) = (self.rotate as u8, self.live.rotate_right(self.rotate) & !self.mask);
        // A plain shift keeps one side of the point where the rotation wraps, if the piece is all there.
        let low = u32::MAX >> amount;
        let plain = match self.mask & low {
            _ if amount == 0 => None,
            0 => Some((Shift::left(32 - amount), stray & !low)),
            kept => (kept == self.mask).then(|| (Shift::right(amount), stray & low)),
        };
        plain.into_iter().chain([(rotation(self.rotate), stray)])
    }

    fn clean_shift(self, care: u32) -> Option<Shift> {
        // The first has the fewest stray bits.
        self.shifts().next().filter(|(_, stray)| stray & care == 0).map(|(shift, _)| shift)
    }

    /// The bytes and shift with which `ld_field` can place it.
    fn as_bytes(self, care: u32) -> Option<(u8, Shift)> {
        let bytes = bytes_of(self.mask);
        self.clean_shift(care & byte_bits(bytes)).map(|shift| (bytes, shift))
    }

    fn in_one_step(self, care: u32) -> Option<Step> {
        let Self { source, mask, .. } = self;
        let logic = |op, shift, left, right| Step::binary(Kind::Logic(op, shift), left, right);
        if let Some(shift) = self.clean_shift(care) {
            return Some(Step::shift(source, shift));
        }
        for (shift, stray) in self.shifts() {
            let stray = stray & care;
            let small = |number: u32| Some(as_operand(number)).filter(|&(small, _)| small <= 0xff);
            if mask <= 0xff {
                return Some(logic(ShiftOp::And, shift, Source::Const(mask), source));
            } else if stray <= 0xff {
                return Some(logic(ShiftOp::NotAnd, shift, Source::Const(stray), source));
            } else if self.rotate == 0 {
                let found = small(mask)
                    .map(|small| (ShiftOp::And, small))
                    .or_else(|| Some((ShiftOp::AndNot, small(stray)?)));
                if let Some((op, (number, shift))) = found {
                    return Some(logic(op, shift, source, Source::Const(number)));
                }
            }
        }
        self.as_bytes(care).map(|(bytes, shift)| Step::unary(Kind::Extract { bytes, shift }, source))
    }

    /// The same bits, in the result of `shift` on the source, if they survive it.
    fn after(self, shift: Shift, source: Source) -> Option<Self> {
        let (amount, kept) = as_rotation(shift);
        let rotate = (self.rotate + 32 - amount) % 32;
        let live = self.live.rotate_right(amount) & kept;
        (self.mask.rotate_left(rotate) & !kept == 0).then_some(Self { source, rotate, live, ..self })
    }

    /// Adds the steps that give this piece with zeros around it, and returns where it is.
    fn isolate(self, plan: &mut Plan, care: u32) -> Source {
        if self.rotate == 0 && self.live & !self.mask & care == 0 {
            return self.source;
        }
        if let Some(step) = self.in_one_step(care) {
            return plan.push(step);
        }
        // Shifting the field against one end of the word clears that side of it.
        let in_source = self.mask.rotate_left(self.rotate);
        let (above, below) = (in_source.leading_zeros() as u8, in_source.trailing_zeros() as u8);
        let to_an_end = [(above > 0).then(|| Shift::left(above)), (below > 0).then(|| Shift::right(below))];
        let next = Source::Step(plan.steps.len() as u8);
        for shift in to_an_end.into_iter().flatten().chain(self.shifts().map(|(shift, _)| shift)) {
            if let Some(second) = self.after(shift, next).and_then(|rest| rest.in_one_step(care)) {
                plan.push(Step::shift(self.source, shift));
                return plan.push(second);
            }
        }
        let free = !care | !self.live.rotate_right(self.rotate);
        let mask = Source::Const(cheapest_constant(self.mask, !free | self.mask));
        plan.push(Step::binary(Kind::Logic(ShiftOp::And, rotation(self.rotate)), mask, self.source))
    }
}

/// The one `dbl_shf` that places both pieces, if there is one.
fn funnel(high: Piece, low: Piece, care: u32) -> Option<Step> {
    let amount = high.rotate as u8;
    let is_clean =
        |piece: Piece, wanted| piece.shifts().any(|(shift, stray)| shift == wanted && stray & care == 0);
    (low.rotate == high.rotate
        && is_clean(low, Shift::right(amount))
        && is_clean(high, Shift::left(32 - amount)))
    .then(|| Step::binary(Kind::Funnel(amount), high.source, low.source))
}

struct Best {
    plan: Option<(u32, Plan)>,
    into_transfer: bool,
}

impl Best {
    fn offer(&mut self, plan: Plan) {
        let cost = total_cost(&plan, self.into_transfer);
        if self.plan.as_ref().is_none_or(|&(best, _)| cost < best) {
            self.plan = Some((cost, plan));
        }
    }

    fn finish(self) -> Plan {
        self.plan.expect("every set of pieces has a plan").1
    }

    /// Offers the ways to OR the pieces onto `constant`.
    fn offer_unions(&mut self, pieces: &[Piece], constant: u32, care: u32) {
        let covered = pieces.iter().fold(constant, |bits, piece| bits | piece.mask);
        // How each piece can be inserted, and whether it could be ORed in just as well.
        let insertion = |piece: &Piece| {
            let (bytes, shift) = piece.as_bytes(care)?;
            let is_clean = || piece.clean_shift(care).is_some();
            (byte_bits(bytes) & covered == piece.mask).then(|| (bytes, shift, is_clean()))
        };
        let insertions: SmallVec<[_; 4]> = pieces.iter().map(insertion).collect();
        let count = pieces.len();
        let mut firsts: SmallVec<[_; 8]> = SmallVec::new();
        for high in (0..count).filter(|_| constant == 0) {
            let partners = (0..count).filter(|&low| pieces[high].rotate == pieces[low].rotate);
            firsts.extend(partners.map(|low| Some((high, low))));
        }
        // Each piece takes a word, except that the first may be in place or share a funnel shift.
        let may_save = firsts.len() > count || pieces.iter().any(|piece| piece.rotate == 0);
        let least = WORD * (count as u32 - u32::from(may_save));
        if constant != 0 {
            firsts.push(None);
        }
        for first in firsts {
            let rest = || (0..count).filter(|&at| first.is_none_or(|(high, low)| at != high && at != low));
            let has_choice = rest().any(|at| matches!(insertions[at], Some((_, _, true))));
            for insert_clean in [false, true].into_iter().take(1 + usize::from(has_choice)) {
                if self.plan.as_ref().is_some_and(|&(cost, _)| cost <= least) {
                    return;
                }
                let inserted =
                    |at: usize| insertions[at].filter(|&(_, _, is_clean)| insert_clean || !is_clean);
                let care =
                    rest().filter_map(inserted).fold(care, |care, (bytes, ..)| care & !byte_bits(bytes));
                let mut plan = Plan::of(Source::Const(constant));
                plan.result = match first {
                    None => plan.result,
                    Some((only, same)) if only == same => pieces[only].isolate(&mut plan, care),
                    Some((high, low)) => match funnel(pieces[high], pieces[low], care) {
                        Some(step) => plan.push(step),
                        None => continue,
                    },
                };
                for at in rest().filter(|&at| inserted(at).is_none()) {
                    or_onto(&mut plan, pieces[at], care);
                }
                for at in rest() {
                    if let Some((bytes, shift, _)) = inserted(at) {
                        plan.push(Step::binary(
                            Kind::Insert { bytes, shift },
                            plan.result,
                            pieces[at].source,
                        ));
                    }
                }
                self.offer(plan);
            }
        }
    }
}

fn or_onto(plan: &mut Plan, piece: Piece, care: u32) {
    let (so_far, length) = (plan.result, plan.steps.len());
    let isolated = piece.isolate(plan, care);
    // The OR can do the last shift itself.
    let is_new = plan.steps.len() > length;
    let (source, shift) = match plan.pop_if(|kind| is_new && matches!(kind, Kind::Logic(ShiftOp::B, _))) {
        Some(step @ Step { kind: Kind::Logic(_, shift), .. }) => (step.last_source(), shift),
        _ => (isolated, Shift::NONE),
    };
    plan.push(Step::binary(Kind::Logic(ShiftOp::Or, shift), so_far, source));
}

#[cfg(test)]
mod tests {
    use cranelift_entity::EntityRef;

    use super::*;
    use crate::testing::{edgy_number, evaluate_fields, random_fields};

    #[test]
    fn a_plan_builds_its_fields() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..30_000 {
            let (fields, zeros) = random_fields(&mut random);
            let care = if random.bool() { u32::MAX } else { edgy_number(&mut random) };
            let plan = plan(&fields, care, &|source| zeros[source.index()], random.bool());
            let numbers = zeros.map(|zeros| random.u32(..) & !zeros);
            let built = plan.evaluate(plan.result, &|source| numbers[source.index()]);
            assert_eq!(
                built & care,
                evaluate_fields(&fields, &numbers) & care,
                "{fields:x?} {care:x} {plan:x?}"
            );
        }
    }

    #[test]
    fn common_shapes_take_few_words() {
        let [x, y] = [0, 1].map(|index| Fields::of(Value::new(index)));
        let words = |fields: Fields| cost(&fields, u32::MAX, &|_| 0) / WORD;
        assert_eq!(words(x.clone().swap_bytes()), 2);
        assert_eq!(words(x.clone().shift_right(6).and(0x3c)), 1);
        assert_eq!(words(x.clone().shift_left(13).join(y.shift_right(19))), 1);
        assert_eq!(words(x.shift_right(5).and(0x1fff)), 2);
    }
}
