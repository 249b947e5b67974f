//! Decides whether a program's use of the bytes past the end of its packet matters.
//!
//! Tight code tests a header before it checks the length, knowing that a short packet has the same fate
//! either way. When a run stops at an undefined value, this looks for a byte past the end whose value
//! would let it go on, and runs it again for each of the 256, and so on. The cases are exhaustive, so if
//! all end alike then the result does not depend on those bytes. Only runs without effects can be repeated.

use std::ops::Range;

use xdpfit_world::{Verdict, World};

use super::run::Stop;
use super::{Problem, Simulator};

/// The instructions that may be spent on one packet's cases, counting some for each start.
const BUDGET: u64 = 2_000_000;
const COST_OF_A_START: u64 = 50;

/// All that a run without effects leaves behind: the verdict, the packet's bounds and the queue.
type Fate = (Verdict, Range<usize>, Option<u32>);

/// If every case ends alike, the values of the bytes in the first, by their offsets in the buffer.
pub(super) fn harmless_case(
    simulator: &mut Simulator,
    world: &mut World,
    arrival: Range<usize>,
    stop: &Stop,
) -> Option<Vec<(usize, u8)>> {
    if simulator.memory.has_had_effects {
        return None;
    }
    let mut cases = Cases { simulator, world, arrival, budget: BUDGET, first: None };
    let agreed = cases.split(stop);
    cases.rewind();
    cases.simulator.memory.assumed.clear();
    agreed.and(cases.first).map(|(_, assumed)| assumed)
}

struct Cases<'a> {
    simulator: &'a mut Simulator,
    world: &'a mut World,
    arrival: Range<usize>,
    budget: u64,
    first: Option<(Fate, Vec<(usize, u8)>)>,
}

impl Cases<'_> {
    fn rewind(&mut self) {
        self.world.queue = None;
        self.world.packet.set_bounds(self.arrival.clone()).expect("the packet arrived within its buffer");
    }

    /// Runs with one more byte assumed, and leaves it assumed. Gives `None` once the budget is spent.
    fn assume(&mut self, offset: usize, value: u8) -> Option<Result<Fate, Stop>> {
        self.rewind();
        self.simulator.memory.assumed.push((offset, value));
        let result = self.simulator.attempt(self.world, |_| {});
        let cost = result.as_ref().map_or_else(|stop| stop.cost, |outcome| outcome.cost);
        self.budget = self.budget.checked_sub(COST_OF_A_START + cost.instructions)?;
        Some(result.map(|outcome| (outcome.verdict, self.world.packet.bounds(), self.world.queue)))
    }

    /// Follows every case of the run that has just ended at `stop`. Gives `None` unless all agree.
    fn split(&mut self, stop: &Stop) -> Option<()> {
        let Problem::Undefined(_) = stop.problem else { return None };
        let offset = self.deciding_byte(stop)?;
        for value in 0..=u8::MAX {
            match self.assume(offset, value)? {
                Err(later) => self.split(&later)?,
                Ok(fate) => {
                    let assumed = &self.simulator.memory.assumed;
                    (self.first.get_or_insert_with(|| (fate.clone(), assumed.clone())).0 == fate)
                        .then_some(())?;
                }
            }
            self.simulator.memory.assumed.pop();
        }
        Some(())
    }

    /// A byte whose value gets the run past `stop`, at least for some values.
    fn deciding_byte(&mut self, stop: &Stop) -> Option<usize> {
        for offset in self.simulator.memory.past_the_end() {
            for value in [0, u8::MAX] {
                let result = self.assume(offset, value)?;
                self.simulator.memory.assumed.pop();
                if result.err().as_ref() != Some(stop) {
                    return Some(offset);
                }
            }
        }
        None
    }
}
