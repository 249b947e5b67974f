//! Finds the shortest way to build [`Fields`] with the shifter, `ld_field` and `dbl_shf`.
//!
//! A plan starts with one term, or two that form a funnel shift, and adds the others by OR or by byte
//! insertion. Masks are what cost words, so a step may leave stray bits wherever they do no harm: where
//! the user does not `care`, where the source is known to be zero, or where a later insertion lands.
//!
//! ```text
//! x >> 6 & 0x3c             =>    alu_shf[r, 0x3c, AND, x, >>6]
//! x << 13 | y >> 19         =>    dbl_shf[r, x, y, >>19]
//! ```

use smallvec::{SmallVec, smallvec};
use xdpfit_nfp::{AluOp, Shift, ShiftOp};

use super::plan::{Plan, Step, StepInput, WORD, constant_words};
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
    let ends_in_ld_field =
        plan.steps.last().is_some_and(|step| matches!(step.kind, Kind::Insert { .. } | Kind::Extract { .. }));
    let words_to_move = match plan.result {
        _ if !into_transfer => 0,
        StepInput::Const(number) => 2 * constant_words(number) - 1,
        StepInput::Value(_) => 1,
        StepInput::Step(_) => ends_in_ld_field.into(),
    };
    plan.cost() + WORD * words_to_move
}

/// A plan whose result equals `fields` in the bits of `care`.
pub(crate) fn plan(fields: &Fields, care: u32, zeros: Zeros, into_transfer: bool) -> Plan {
    let as_piece = |&Term { source, rotate, mask }: &Term| {
        let live = !zeros(source);
        Piece {
            source: StepInput::Value(source),
            rotate,
            mask: mask & care & live.rotate_right(rotate),
            live,
        }
    };
    let pieces: Pieces = fields.terms().iter().map(as_piece).filter(|piece| piece.mask != 0).collect();
    let flip = fields.flip() & care;
    if pieces.is_empty() {
        return Plan::of(StepInput::Const(cheapest_constant(flip, care)));
    }
    let plain = union(&pieces, care, into_transfer);
    if flip == 0 {
        return plain;
    }
    let mut best = Best { plan: None, into_transfer };
    if flip & covered(&pieces) == 0 {
        // The constant has bits of its own, so it can be the start or the last term.
        best.offer_unions(&pieces, flip, care);
        let (number, shift) = as_operand(flip);
        let rest = union(&pieces, care & !flip, into_transfer);
        best.offer(
            rest.then(|rest| Step::binary(Kind::Logic(ShiftOp::Or, shift), rest, StepInput::Const(number))),
        );
    }
    best.offer(
        plain.clone().then(|plain| Step::binary(Kind::Alu(AluOp::Xor), plain, StepInput::Const(flip))),
    );
    if flip == care {
        best.offer(inverted(plain));
    }
    if let [piece] = pieces[..]
        && piece.is_inverted_whole(flip)
    {
        best.offer_inverted_source(piece, flip, care);
    }
    best.finish()
}

fn covered(pieces: &[Piece]) -> u32 {
    pieces.iter().fold(0, |bits, piece| bits | piece.mask)
}

/// The best plan for the OR of the pieces.
fn union(pieces: &[Piece], care: u32, into_transfer: bool) -> Plan {
    if let [piece] = *pieces {
        let mut plan = Plan::of(piece.source);
        plan.result = piece.isolate(&mut plan, care);
        return plan;
    }
    let mut best = Best { plan: None, into_transfer };
    best.offer_unions(pieces, 0, care);
    best.finish()
}

/// Takes back the plan's last step if that only shifts, since the next one can do so for free. Returns the
/// operand and the shift for that next step.
fn take_last_shift(plan: &mut Plan) -> (StepInput, Shift) {
    match plan.pop_if(|kind| matches!(kind, Kind::Logic(ShiftOp::B, _))) {
        Some(step @ Step { kind: Kind::Logic(_, shift), .. }) => (step.last_source(), shift),
        _ => (plan.result, Shift::NONE),
    }
}

fn inverted(mut plan: Plan) -> Plan {
    let (source, shift) = take_last_shift(&mut plan);
    plan.then(|_| Step::unary(Kind::Logic(ShiftOp::NotB, shift), source))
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
    source: StepInput,
    rotate: u32,
    mask: u32,
    live: u32,
}

type Pieces = SmallVec<[Piece; 4]>;

impl Piece {
    /// The bits of the result that the rotated source may set.
    fn reach(self) -> u32 {
        self.live.rotate_right(self.rotate)
    }

    /// Whether `flip` inverts all of the piece, and otherwise only bits where the source is zero.
    fn is_inverted_whole(self, flip: u32) -> bool {
        flip & self.reach() == self.mask
    }

    /// The shifts that put the piece in place, each with the other bits that it brings along.
    fn shifts(self) -> impl Iterator<Item = (Shift, u32)> {
        let (amount, stray) = (self.rotate as u8, self.reach() & !self.mask);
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
                return Some(logic(ShiftOp::And, shift, StepInput::Const(mask), source));
            } else if stray <= 0xff {
                return Some(logic(ShiftOp::NotAnd, shift, StepInput::Const(stray), source));
            } else if self.rotate == 0 {
                let found = small(mask)
                    .map(|small| (ShiftOp::And, small))
                    .or_else(|| Some((ShiftOp::AndNot, small(stray)?)));
                if let Some((op, (number, shift))) = found {
                    return Some(logic(op, shift, source, StepInput::Const(number)));
                }
            }
        }
        self.as_bytes(care).map(|(bytes, shift)| Step::unary(Kind::Extract { bytes, shift }, source))
    }

    /// The same bits, in the result of `shift` on the source, if they survive it.
    fn after(self, shift: Shift, source: StepInput) -> Option<Self> {
        let (amount, kept) = as_rotation(shift);
        let rotate = (self.rotate + 32 - amount) % 32;
        let live = self.live.rotate_right(amount) & kept;
        (self.mask.rotate_left(rotate) & !kept == 0).then_some(Self { source, rotate, live, ..self })
    }

    /// Adds the steps that give this piece with zeros around it, and returns where it is.
    fn isolate(self, plan: &mut Plan, care: u32) -> StepInput {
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
        let next = StepInput::Step(plan.steps.len() as u8);
        for shift in to_an_end.into_iter().flatten().chain(self.shifts().map(|(shift, _)| shift)) {
            if let Some(second) = self.after(shift, next).and_then(|rest| rest.in_one_step(care)) {
                plan.push(Step::shift(self.source, shift));
                return plan.push(second);
            }
        }
        let must_be_right = care & self.reach() | self.mask;
        let mask = StepInput::Const(cheapest_constant(self.mask, must_be_right));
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

    /// Offers the ways to invert the source of `piece`, and then take the bits of `flip` from that.
    fn offer_inverted_source(&mut self, piece: Piece, flip: u32, care: u32) {
        let start = |step: Step| Plan::of(piece.source).then(|_| step);
        if flip <= 0xff {
            let and_not = Kind::Logic(ShiftOp::AndNot, rotation(piece.rotate));
            self.offer(start(Step::binary(and_not, StepInput::Const(flip), piece.source)));
        }
        let mut plan = start(Step::unary(Kind::Logic(ShiftOp::NotB, Shift::NONE), piece.source));
        let inverted = Piece { source: plan.result, mask: flip, live: u32::MAX, ..piece };
        plan.result = inverted.isolate(&mut plan, care);
        self.offer(plan);
    }

    /// Offers the ways to OR the pieces onto `constant`.
    fn offer_unions(&mut self, pieces: &[Piece], constant: u32, care: u32) {
        let all_bits = constant | covered(pieces);
        let insertions: SmallVec<[_; 4]> =
            pieces.iter().map(|&piece| Insertion::of(piece, all_bits, care)).collect();
        let starts = Start::all(pieces, constant);
        // Each piece takes a word, except that the first may be in place or share a funnel shift.
        let may_save = pieces.iter().any(|piece| piece.rotate == 0)
            || starts.iter().any(|start| matches!(start, Start::Funnel { .. }));
        let least_cost = WORD * (pieces.len() as u32 - u32::from(may_save));

        for start in starts {
            let others = || pieces.iter().zip(&insertions).enumerate().filter(|&(at, _)| !start.takes(at));
            let has_choice = others().any(|(_, (_, insertion))| insertion.is_some_and(|way| way.is_optional));
            let choices: &[bool] = if has_choice { &[false, true] } else { &[false] };
            for &prefers_insertion in choices {
                if self.plan.as_ref().is_some_and(|&(cost, _)| cost <= least_cost) {
                    return;
                }
                let choose = |way: Option<Insertion>| way.filter(|way| prefers_insertion || !way.is_optional);
                let rest: SmallVec<[_; 4]> =
                    others().map(|(_, (&piece, &way))| (piece, choose(way))).collect();
                if let Some(plan) = build_union(start, pieces, &rest, care) {
                    self.offer(plan);
                }
            }
        }
    }
}

/// What a union begins with. The numbers are positions among its pieces.
#[derive(Clone, Copy)]
enum Start {
    Constant(u32),
    Piece(usize),
    Funnel { high: usize, low: usize },
}

impl Start {
    fn all(pieces: &[Piece], constant: u32) -> SmallVec<[Self; 8]> {
        if constant != 0 {
            return smallvec![Self::Constant(constant)];
        }
        let pairs = (0..pieces.len()).flat_map(|high| (0..pieces.len()).map(move |low| (high, low)));
        let equally_rotated = pairs.filter(|&(high, low)| pieces[high].rotate == pieces[low].rotate);
        equally_rotated
            .map(|(high, low)| if high == low { Self::Piece(high) } else { Self::Funnel { high, low } })
            .collect()
    }

    fn takes(self, position: usize) -> bool {
        match self {
            Self::Constant(_) => false,
            Self::Piece(only) => position == only,
            Self::Funnel { high, low } => position == high || position == low,
        }
    }
}

/// How `ld_field` can put a piece into a union.
#[derive(Clone, Copy)]
struct Insertion {
    bytes: u8,
    shift: Shift,
    /// Whether one OR would do as well.
    is_optional: bool,
}

impl Insertion {
    /// `ld_field` overwrites whole bytes, so no other of `all_bits` may lie in the piece's.
    fn of(piece: Piece, all_bits: u32, care: u32) -> Option<Self> {
        let (bytes, shift) = piece.as_bytes(care)?;
        let has_bytes_to_itself = byte_bits(bytes) & all_bits == piece.mask;
        has_bytes_to_itself.then(|| Self { bytes, shift, is_optional: piece.clean_shift(care).is_some() })
    }
}

/// Insertions come last, so the steps before them may leave anything in their bytes.
fn build_union(
    start: Start,
    pieces: &[Piece],
    rest: &[(Piece, Option<Insertion>)],
    care: u32,
) -> Option<Plan> {
    let inserted = || rest.iter().filter_map(|&(piece, way)| Some((piece, way?)));
    let care = inserted().fold(care, |care, (_, way)| care & !byte_bits(way.bytes));
    let mut plan = Plan::of(StepInput::Const(0));
    plan.result = match start {
        Start::Constant(number) => StepInput::Const(number),
        Start::Piece(only) => pieces[only].isolate(&mut plan, care),
        Start::Funnel { high, low } => plan.push(funnel(pieces[high], pieces[low], care)?),
    };
    for &(piece, _) in rest.iter().filter(|(_, way)| way.is_none()) {
        or_onto(&mut plan, piece, care);
    }
    for (piece, Insertion { bytes, shift, .. }) in inserted() {
        plan.push(Step::binary(Kind::Insert { bytes, shift }, plan.result, piece.source));
    }
    Some(plan)
}

fn or_onto(plan: &mut Plan, piece: Piece, care: u32) {
    let so_far = plan.result;
    let isolated = piece.isolate(plan, care);
    let is_in_place = isolated == piece.source;
    let (source, shift) = if is_in_place { (isolated, Shift::NONE) } else { take_last_shift(plan) };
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
