//! Where the BPF registers are at each word of the image, for tracing.
//!
//! Lifting notes which values the registers have before each BPF instruction. The optimizer never hears
//! of these notes, so they cannot change the code. In the end, a half is reported only if its value is
//! a constant, or is live in a place and right in all 32 bits.

use cranelift_entity::{PrimaryMap, SecondaryMap};
use xdpfit_nfp::Gpr;

use crate::alloc::{Allocation, Moment};
use crate::emit::StateId;
use crate::emit::encode::Encoded;
use crate::ir::{Graph, Site, Value};
use crate::lift::Origin;
use crate::mir::{Cell, Input};
use crate::opt::promote::{OBSERVED, Observation};
use crate::opt::sweep::Incoming;
use crate::select::Exact;

/// Where one half of a BPF register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Nowhere: it is known to be this number.
    Constant(u32),
    /// In a general register.
    Gpr(Gpr),
    /// In the read transfer register of this number.
    Transfer(u8),
    /// In the word of local memory at this byte offset from the stack base.
    Stack(u32),
}

/// The low and high halves of R0 to R9. A half that was not kept has no location, and nor has a pointer.
pub type Registers = [[Option<Location>; 2]; OBSERVED / 2];

type State = [Option<Input>; OBSERVED];

#[derive(Default)]
pub(crate) struct Tracker {
    values: SecondaryMap<Site, Option<[Option<Value>; OBSERVED]>>,
    states: PrimaryMap<StateId, State>,
}

impl Tracker {
    /// Keeps the observed numbers that depend on no undefined value, such as an unmarked high half.
    pub(crate) fn new(
        graph: &Graph,
        observations: Vec<Observation>,
        origins: &PrimaryMap<Site, Origin>,
    ) -> Self {
        let mut tracker = Self::default();
        if observations.is_empty() {
            return tracker;
        }
        let is_tainted = tainted(graph);
        for (site, values) in observations {
            let is_number = |half: usize| origins[site].numbers >> (half / 2) & 1 == 1;
            tracker.values[site] = Some(std::array::from_fn(|half| {
                Some(values[half]).filter(|&value| is_number(half) && !is_tainted[value])
            }));
        }
        tracker
    }

    pub(crate) fn record(
        &mut self,
        graph: &Graph,
        exact: &Exact,
        allocation: &Allocation,
        site: Site,
        moment: Moment,
    ) -> Option<StateId> {
        let locate = |value: Option<Value>| match exact[graph.heir(value?)?]? {
            Input::Value(value) if allocation.liveness.life(value).contains(moment.input()) => {
                allocation.places[value].map(Input::Fixed)
            }
            Input::Value(_) => None,
            known => Some(known),
        };
        let state = self.values[site]?.map(locate);
        Some(self.states.push(state))
    }

    pub(crate) fn registers(&self, word: &Encoded) -> Option<Registers> {
        let state = &self.states[word.state?];
        let location = |input: Option<Input>| match input? {
            Input::Const(number) => Some(Location::Constant(number)),
            Input::Fixed(place) if word.stale.holds(place) => None,
            Input::Fixed(Cell::Both(number)) => Some(Location::Gpr(Gpr::a(number))),
            Input::Fixed(Cell::Single(gpr)) => Some(Location::Gpr(gpr)),
            Input::Fixed(Cell::Read(number)) => Some(Location::Transfer(number)),
            Input::Fixed(Cell::Local(word)) => Some(Location::Stack(4 * u32::from(word))),
            Input::Fixed(Cell::Write(_) | Cell::Vector(_)) | Input::Value(_) => None,
        };
        Some(std::array::from_fn(|register| [0, 1].map(|half| location(state[2 * register + half]))))
    }
}

/// The values that may differ from what the BPF program would have. Stack words in memory count, since
/// an unmarked high half may have been stored there.
fn tainted(graph: &Graph) -> SecondaryMap<Value, bool> {
    use crate::ir::Op;
    let incoming = Incoming::new(graph);
    let mut users: SecondaryMap<Value, Vec<Value>> = SecondaryMap::new();
    let mut pending = Vec::new();
    for (value, node) in graph.nodes.iter() {
        if node.op.is_pure() || node.op == Op::Param {
            incoming.inputs(graph, value).iter().for_each(|&arg| users[arg].push(value));
        } else if matches!(node.op, Op::Undefined | Op::Fetched | Op::LocalLoad(_) | Op::IndexedLoad) {
            pending.push(value);
        }
    }
    let mut is_tainted = SecondaryMap::new();
    while let Some(value) = pending.pop() {
        if !std::mem::replace(&mut is_tainted[value], true) {
            pending.extend(&users[value]);
        }
    }
    is_tainted
}
