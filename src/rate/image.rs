//! A bound on what the compiler's image takes for any packet.
//!
//! The image gives the control flow and each edge's cost, and the verifier how often loops go round. The first
//! conditional branch after a loop's header runs whenever the header does, and no more often than the BPF instruction
//! that it came from. An execution is then a path with no cycles, plus that many of each loop's costliest iteration.

use std::collections::BTreeMap;

use xdpfit_bpf::{Insn, Slot, Width};
use xdpfit_flow::Flow;
use xdpfit_nfp::rate::Work;
use xdpfit_nfp::{Address, Command, CommandAddress, Condition, Dest, Form, Operation, Reg, abi};
use xdpfit_nfp_jit::Compiled;

use crate::{Profile, Program};

/// A way on from a word, with what the word and its defer slots take that way.
#[derive(Clone, Copy)]
struct Edge {
    /// The next word, unless the program ends.
    to: Option<usize>,
    work: Work,
}

pub(super) struct ImageGraph {
    edges: Vec<Vec<Edge>>,
    flow: Flow<usize>,
    /// The most executions of each word that a cycle returns to.
    executions: BTreeMap<usize, u64>,
}

/// What a word asks of the memory that holds the maps.
pub(super) fn memory_work(form: Form) -> Work {
    let mut work = Work::default();
    match form {
        Form::Command(Command { operation: Operation::ADD | Operation::ADD_IMM, .. }) => work.atomic_adds = 1,
        Form::Command(Command { address: CommandAddress::Wide { .. }, .. }) => work.map_reads = 1,
        _ => {}
    }
    work
}

struct Words<'a> {
    program: &'a Program,
    compiled: &'a Compiled,
    profile: &'a Profile,
    forms: Vec<Form>,
}

impl Words<'_> {
    fn position(&self, address: Address) -> Option<usize> {
        address.offset_from(self.profile.start).filter(|&position| position < self.forms.len())
    }

    fn origin(&self, position: usize) -> Option<(Slot, Insn)> {
        let slot = self.compiled.origins.get(position)?.slot?;
        Some((slot, self.program.code.get(slot)?))
    }

    /// The word whose address the one at `position` loads, and where to.
    fn loaded_address(&self, position: usize) -> Option<(Dest, usize)> {
        let Form::Immed { dest, value, .. } = self.forms[position] else { return None };
        Some((dest, self.position(Address(value))?))
    }

    /// Where the helper that is called at `position` returns to.
    fn helper_return(&self, position: usize) -> Option<usize> {
        let last_slot = position + usize::from(self.forms[position].defer());
        let mut loaded = (0..=last_slot).rev().filter_map(|position| self.loaded_address(position));
        loaded.find(|(dest, _)| dest.reg() == Some(Reg::Gpr(abi::RETURN_ADDRESS))).map(|(_, word)| word)
    }

    /// Each call of a function that is compiled once, with the word that it returns to.
    fn calls(&self) -> impl Iterator<Item = (Slot, usize)> {
        (0..self.forms.len()).filter_map(|word| match self.origin(word)? {
            (slot, Insn::Call { .. }) => Some((slot, self.loaded_address(word)?.1)),
            _ => None,
        })
    }

    fn edges(&self, position: usize, return_sites: &[usize]) -> Option<Vec<Edge>> {
        let form = self.forms[position];
        let following = position + 1 + usize::from(form.defer());
        let mut straight = memory_work(form);
        straight.cycles = 1 + u64::from(form.defer());
        let mut leaving = straight;
        leaving.cycles += u64::from(form.lost_cycles());
        let onward = Some(following).filter(|&word| word < self.forms.len());

        let taken = match (form, form.target()) {
            (Form::Jump { .. }, _) if return_sites.is_empty() => return None,
            (Form::Jump { .. }, _) => {
                return Some(
                    return_sites.iter().map(|&site| Edge { to: Some(site), work: leaving }).collect(),
                );
            }
            (_, None) => return Some(vec![Edge { to: onward, work: leaving }]),
            (_, Some(helper)) if self.profile.helpers.at(helper).is_some() => {
                leaving.helper_calls = 1;
                Edge { to: Some(self.helper_return(position)?), work: leaving }
            }
            (_, Some(target)) => Edge { to: self.position(target), work: leaving },
        };
        Some(match form {
            Form::Branch { condition: Condition::Always, .. } | Form::ContextSwap { .. } => vec![taken],
            _ => vec![taken, Edge { to: onward, work: straight }],
        })
    }

    /// How often the loop of a division goes round, if the word at `position` belongs to one.
    fn division_steps(&self, position: usize) -> Option<u64> {
        match self.origin(position)? {
            (_, Insn::Alu { width, op, .. }) if op.is_division() => {
                Some(if width == Width::W32 { 32 } else { 64 })
            }
            _ => None,
        }
    }
}

impl ImageGraph {
    /// `executions` gives the most times that some BPF instructions run in all for one packet.
    pub(super) fn new(
        program: &Program,
        compiled: &Compiled,
        profile: &Profile,
        executions: impl Fn(&[Slot]) -> Option<u64>,
    ) -> Option<Self> {
        let forms = compiled.image.words().iter().map(|&word| Some(xdpfit_nfp::Insn::decode(word)?.form()));
        let words = Words { program, compiled, profile, forms: forms.collect::<Option<_>>()? };
        let return_sites = Vec::from_iter(words.calls().map(|(_, site)| site));
        let edges = (0..words.forms.len()).map(|position| words.edges(position, &return_sites));
        let edges: Vec<_> = edges.collect::<Option<_>>()?;
        let flow = Flow::new(edges.iter().map(|ways| ways.iter().filter_map(|edge| edge.to)));

        let header_executions = |header: usize| {
            let straight_on = std::iter::successors(Some(header), |&word| match edges[word][..] {
                [only] => only.to,
                _ => None,
            });
            let branch = straight_on.take(edges.len()).last()?;
            // A return has no instruction of its own, but follows a call.
            let slots = match words.forms[branch] {
                Form::Jump { .. } => words.calls().map(|(slot, _)| slot).collect(),
                _ => vec![words.origin(branch)?.0],
            };
            let mut latches =
                flow.predecessors(header).iter().filter(|&&latch| flow.goes_back(latch, header));
            Some(match latches.find_map(|&latch| words.division_steps(latch)) {
                Some(steps) => executions(&slots)?.saturating_mul(steps),
                // A bounds check may have moved up into an iteration that does not get as far as its instruction.
                None => executions(&slots)? + 1,
            })
        };
        let headers = flow.order().iter().filter(|&&word| flow.is_cycle_entry(word));
        let executions =
            headers.map(|&header| Some((header, header_executions(header)?))).collect::<Option<_>>()?;
        Some(Self { edges, flow, executions })
    }

    /// The most that an execution can take of one figure of its work.
    pub(super) fn bound(&self, figure: impl Fn(Work) -> u64) -> u64 {
        let flow = &self.flow;
        let is_natural = |header: usize| {
            let mut latches =
                flow.predecessors(header).iter().filter(|&&latch| flow.goes_back(latch, header));
            latches.all(|&latch| flow.dominates(header, latch))
        };
        let is_reducible = self.executions.keys().all(|&header| is_natural(header));

        // A loop is charged where its outermost one is entered, so that loops on different paths do not add up.
        let (mut charges, mut unplaced) = (vec![0_u64; self.edges.len()], 0_u64);
        for (&header, &executions) in self.executions.iter().filter(|&(&header, _)| is_natural(header)) {
            let iteration = self.costliest_iteration(header, &figure);
            match flow.loops(header).last().filter(|_| is_reducible) {
                Some(outermost) => {
                    let repeats = executions.saturating_sub(1).saturating_mul(iteration);
                    charges[outermost] = charges[outermost].saturating_add(repeats);
                }
                None => unplaced = unplaced.saturating_add(executions.saturating_mul(iteration)),
            }
        }

        let onward = self.longest_onward(&charges, &figure);
        // Each return to another kind of cycle starts a new path that may go anywhere.
        let others = self.executions.iter().filter(|&(&header, _)| !is_natural(header));
        let restarts = others.map(|(&header, &executions)| executions.saturating_mul(onward[header]));
        restarts.fold(onward[0].saturating_add(unplaced), u64::saturating_add)
    }

    /// For each word, the heaviest path from it that ends at the exit or with an edge that goes back.
    fn longest_onward(&self, charges: &[u64], figure: impl Fn(Work) -> u64) -> Vec<u64> {
        let mut onward = vec![0_u64; self.edges.len()];
        for &word in self.flow.order().iter().rev() {
            let by_way_of = |edge: &Edge| {
                let rest = edge.to.filter(|&to| !self.flow.goes_back(word, to)).map_or(0, |to| onward[to]);
                rest.saturating_add(figure(edge.work))
            };
            onward[word] =
                self.edges[word].iter().map(by_way_of).max().unwrap_or(0).saturating_add(charges[word]);
        }
        onward
    }

    /// The heaviest way from `header` back to it that goes round no other loop.
    fn costliest_iteration(&self, header: usize, figure: impl Fn(Work) -> u64) -> u64 {
        let mut to_header: Vec<Option<u64>> = vec![None; self.edges.len()];
        for &word in self.flow.order()[self.flow.rank(header) as usize..].iter().rev() {
            let by_way_of = |edge: &Edge| match edge.to? {
                to if to == header => Some(figure(edge.work)),
                to if self.flow.goes_back(word, to) => None,
                to => Some(to_header[to]? + figure(edge.work)),
            };
            to_header[word] = self.edges[word].iter().filter_map(by_way_of).max();
        }
        to_header[header].unwrap_or(0)
    }
}
