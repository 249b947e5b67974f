//! Runs a rewritten program beside its input in the interpreter.
//!
//! [`explore`] makes up trials that reach the input's instructions. Both programs run each of them, and must
//! agree on the verdict, the packet, the events and the maps. The result may have paths of its own, such as
//! those of a division that became a routine, so it is explored as well.
//!
//! This is a test, not a proof. A [`Comparison`] says how much of the input it has covered.

mod assignment;
mod coverage;
mod decision;
mod explore;
mod expression;
mod listing;
mod pair;
mod prefixes;
mod resizes;
mod setting;
mod shadow;
mod solver;
mod trace;
mod trial;

use std::fmt;

use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{Fault, Insn, Program, Slot};
use xdpfit_world::Room;

use self::coverage::Coverage;
use self::explore::explore_beyond;
pub use self::explore::{Exploration, explore};
use self::pair::{Difference, Pair, Tally};
pub use self::resizes::failing_resizes;
use self::setting::Machine;
pub use self::trial::Trial;
use crate::options::Options;
use crate::view::Layout;

/// A rewritten program does not do what its input does, or could not be run beside it at all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct Mismatch {
    /// The program's name.
    pub program: String,
    /// What differs, such as `verdict`.
    pub what: &'static str,
    /// The last packet that was run. Earlier ones, and made-up entries, have left their mark on the maps.
    pub packet: Vec<u8>,
    /// If no packet could be compared, the reason. Nothing is then known to differ, and `packet` is empty.
    pub not_compared: Option<String>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { program, what, .. } = self;
        match &self.not_compared {
            None => write!(f, "once rewritten, `{program}` gives a different {what}"),
            Some(reason) => write!(f, "`{program}` was rewritten, but no packet could be compared: {reason}"),
        }
    }
}

/// How far a rewritten program was seen to agree with its input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether the code differs from the input's. If not, nothing was run, and the rest is zero or empty.
    pub is_changed: bool,
    /// On how many packets the two agreed.
    pub packets: usize,
    /// How many instructions the input and its tail callees have, without those that the verifier shows to be dead.
    pub instructions: usize,
    /// The input's own that no compared packet reached, in order.
    pub unreached: Vec<Slot>,
    /// Those of its tail callees, each with the name of its program.
    pub unreached_in_callees: Vec<(String, Slot)>,
    /// What stopped the first run of the input that the interpreter could not finish.
    pub fault: Option<Fault>,
}

impl Comparison {
    /// How many of the input's instructions the compared packets reached.
    pub fn reached(&self) -> usize {
        self.instructions - self.unreached.len() - self.unreached_in_callees.len()
    }

    /// Fails if the code of `program` has changed and no packet was compared.
    pub fn require_packets(&self, program: &str) -> Result<(), Mismatch> {
        if !self.is_changed || self.packets > 0 {
            return Ok(());
        }
        let reason = self.fault.as_ref().map_or("its maps do not fit in memory".to_owned(), Fault::to_string);
        Err(Mismatch {
            program: program.to_owned(),
            what: "",
            packet: Vec::new(),
            not_compared: Some(reason),
        })
    }
}

/// Runs `result` beside `input`, which has the same maps.
///
/// # Errors
/// If they behave differently on some packet.
pub fn side_by_side(input: &Program, result: &Program) -> Result<Comparison, Mismatch> {
    compare_ported(input, result, &Layout::default(), &Options::default())
}

/// Runs `result`, which was made with `options` and whose maps lie as `layout` says, beside `input`.
pub(crate) fn compare_ported(
    input: &Program,
    result: &Program,
    layout: &Layout,
    options: &Options,
) -> Result<Comparison, Mismatch> {
    if input.code == result.code {
        return Ok(Comparison::default());
    }
    compare(input, &[result], layout, options)
}

/// The same for a split program, whose halves have one list of maps. The host's runs on what the card's passes.
pub fn compare_split(
    input: &Program,
    card: &Program,
    host: &Program,
    layout: &Layout,
    options: &Options,
) -> Result<Comparison, Mismatch> {
    compare(input, &[card, host], layout, options)
}

fn compare(
    input: &Program,
    results: &[&Program],
    layout: &Layout,
    options: &Options,
) -> Result<Comparison, Mismatch> {
    let (input, results) = setting::prepare(input, results, layout, options);
    let mut tally = Tally {
        input: Coverage::new(&input),
        results: results.iter().map(Coverage::new).collect(),
        packets: 0,
    };
    let mut fault = compare_on(Machine::new(Room::CARD, options), layout, &mut tally)?;
    // On a host a packet can grow in ways that fail on the card.
    if !tally.input.is_complete() && moves_packet(&input) {
        fault = fault.or(compare_on(Machine::new(Room::KERNEL, options), layout, &mut tally)?);
    }
    let (own, in_callees): (Vec<_>, Vec<_>) =
        tally.input.unreached().partition(|(program, _)| program.name == input.name);
    Ok(Comparison {
        is_changed: true,
        packets: tally.packets,
        instructions: tally.input.live(),
        unreached: own.into_iter().map(|(_, slot)| slot).collect(),
        unreached_in_callees: in_callees
            .into_iter()
            .map(|(program, slot)| (program.name.clone(), slot))
            .collect(),
        fault,
    })
}

/// Explores each program in turn, and runs both on its trials. Returns what stopped a run of the input, if any.
fn compare_on(machine: Machine, layout: &Layout, tally: &mut Tally<'_>) -> Result<Option<Fault>, Mismatch> {
    let (input, result) = (tally.input.listing.first(), tally.results[0].listing.first());
    let Some(mut pair) = Pair::new(input, result, layout, machine) else { return Ok(None) };
    let mismatch = |Difference(what), trial: &Trial| Mismatch {
        program: input.name.clone(),
        what,
        packet: trial.packet.clone(),
        not_compared: None,
    };

    let Exploration { trials, fault } = explore_beyond(tally.input.clone(), machine);
    let Some(last) = trials.last() else { return Ok(fault) };
    for trial in &trials {
        pair.run_trial(trial, tally).map_err(|difference| mismatch(difference, trial))?;
    }
    for trial in tally.results.clone().into_iter().flat_map(|result| explore_beyond(result, machine).trials) {
        let trial = pair.translate(trial);
        pair.run_trial(&trial, tally).map_err(|difference| mismatch(difference, &trial))?;
    }
    pair.compare_all_maps().map_err(|difference| mismatch(difference, last))?;
    Ok(fault)
}

fn moves_packet(program: &Program) -> bool {
    let moves = |insn| matches!(insn, Insn::CallHelper { helper } if helper.effect() == Effect::MovesPacket);
    program.code.iter().any(|(_, insn)| moves(insn))
}
