//! What it costs to build [`Fields`], for the passes that choose between several.
//!
//! They ask about the same few shapes again and again, so each is planned only once.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::compose::{self, Zeros};
use super::plan::{StepInput, WORD};
use crate::ir::{Fields, Value};

/// Which of the result and the sources are in transfer registers.
#[derive(Clone, Copy)]
pub(crate) struct Transfers<'a> {
    /// Whether the result goes to a write transfer register, which cannot be read or merged into.
    pub(crate) into_transfer: bool,
    /// Which sources are in read transfer registers, two of which cannot stand together.
    pub(crate) is_transfer: &'a dyn Fn(Value) -> bool,
}

impl Transfers<'_> {
    pub(crate) const NONE: Self = Self { into_transfer: false, is_transfer: &|_| false };
}

/// Everything that a cost depends on, as a list of numbers.
type Question = SmallVec<[u32; 16]>;

#[derive(Default)]
pub(crate) struct Costs(RefCell<FxHashMap<Question, u32>>);

impl Costs {
    /// The cost of a result that equals `fields` in the bits of `care`.
    pub(crate) fn of(&self, fields: &Fields, care: u32, zeros: Zeros, places: Transfers) -> u32 {
        let mut question = Question::from_slice(&[fields.flip(), care, places.into_transfer.into()]);
        for term in fields.terms() {
            let rotate_and_place = 2 * term.rotate + u32::from((places.is_transfer)(term.source));
            [rotate_and_place, term.mask, zeros(term.source)]
                .into_iter()
                .for_each(|number| question.push(number));
        }
        *self.0.borrow_mut().entry(question).or_insert_with(|| {
            let plan = compose::plan(fields, care, zeros, places.into_transfer);
            let is_transfer =
                |source: &StepInput| matches!(*source, StepInput::Value(value) if (places.is_transfer)(value));
            let clashes = plan.steps.iter().filter(|step| step.sources().filter(is_transfer).count() == 2);
            compose::total_cost(&plan, places.into_transfer) + WORD * clashes.count() as u32
        })
    }
}
