//! The passes in order.

use crate::faults::Faults;
use crate::ir::Body;
use crate::legalize::arithmetic::expand;
use crate::lift::{Verified, lift};
use crate::lower::{Emitted, emit, lower};
use crate::passes::{addresses, arithmetic, branches, merging, placement, stack};
use crate::plan::{Pass, Plan};
use crate::ports::counters;
use crate::stuck::Stuck;

impl Plan {
    pub(crate) fn compile(self, source: &Verified<'_>, faults: &Faults) -> Result<Emitted, Stuck> {
        let mut bodies = lift(source, self, faults)?;
        for body in &mut bodies {
            self.simplify(body);
            self.run(body, Pass::PromoteStack, stack::promote);
            self.run(body, Pass::PromoteStack, stack::forward_stores);
            stack::remove_dead_stores(body);
            self.simplify(body);
            if source.is_ported {
                counters::add_atomically(body);
            }
            expand(body, faults);
            self.shrink(body);
            lower(body, self)?;
        }
        emit(source.program, &bodies, self, faults)
    }

    fn run(self, body: &mut Body, pass: Pass, rewrite: fn(&mut Body)) {
        if self.has(pass) {
            rewrite(body);
        }
    }

    fn simplify(self, body: &mut Body) {
        self.run(body, Pass::FoldAddresses, addresses::fold);
        arithmetic::simplify(body, !self.has(Pass::Bold));
    }

    fn shrink(self, body: &mut Body) {
        self.simplify(body);
        self.run(body, Pass::MergeAccesses, merging::merge_accesses);
        self.run(body, Pass::MergeAccesses, stack::forward_stores);
        self.run(body, Pass::SpecializeJoins, branches::specialize_joins);
        self.simplify(body);
        self.run(body, Pass::SpecializeJoins, branches::merge_bounds_checks);
        self.simplify(body);
        self.run(body, Pass::FormTransfers, merging::form_transfers);
        self.run(body, Pass::Sink, placement::sink);
        self.run(body, Pass::GroupLoads, placement::group_packet_loads);
        self.run(body, Pass::ComputeOnDemand, placement::compute_on_demand);
        self.run(body, Pass::ChainProbes, addresses::chain_probes);
    }
}
