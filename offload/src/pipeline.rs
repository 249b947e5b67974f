//! The passes in order.

use crate::Rule;
use crate::faults::{FIXED_BY_CASES, Faults};
use crate::ir::validate::{Form, validate};
use crate::ir::{Body, Inst};
use crate::legalize::{accesses, arithmetic, operands};
use crate::lift::{Verified, lift};
use crate::lower::emit::{Emitted, emit};
use crate::lower::{allocate, frame, moves, tails};
use crate::passes::{
    addresses, branches, checksums, invariants, keys, lengths, masks, merging, placement, reroll, simplify,
    stack, threading, transfers,
};
use crate::plan::{Pass, Plan};
use crate::ports::{Porting, counters, events};
use crate::stuck::Stuck;

/// Is shown a function after each step, with the step's name.
pub(crate) type Observer<'a> = &'a mut dyn FnMut(&'static str, &Body);

/// One compilation of a program.
pub(crate) struct Pipeline<'a> {
    pub(crate) input: &'a Verified<'a>,
    pub(crate) porting: &'a Porting,
    pub(crate) plan: Plan,
    pub(crate) faults: &'a Faults,
    pub(crate) observer: Option<Observer<'a>>,
}

impl Pipeline<'_> {
    pub(crate) fn compile(mut self) -> Result<Emitted, Stuck> {
        let mut bodies = self.prepare()?;
        for body in &mut bodies {
            self.place_accesses(body)?;
            self.pass(Pass::Reroll, body, reroll::reroll)?;
            let faults = self.faults;
            self.try_step("expand-arithmetic", Form::Ssa, body, |body| arithmetic::expand(body, faults))?;
            if self.pass(Pass::SeparateKeys, body, keys::separate_keys)? {
                self.clean_frame(body)?;
            }
            self.shrink(body)?;
            self.lower(body)?;
        }
        let mut emitted = emit(self.input, &bodies, self.plan, self.faults)?;
        emitted.program.maps.clone_from(&self.porting.maps.0);
        Ok(emitted)
    }

    /// Compiles a function that only the kernel need accept. `amend` runs once its addresses are folded.
    pub(crate) fn compile_for_kernel(
        mut self,
        mut body: Body,
        amend: fn(&mut Body),
    ) -> Result<Emitted, Stuck> {
        self.clean_frame(&mut body)?;
        self.step("amend", Form::Ssa, &mut body, amend)?;
        self.shrink(&mut body)?;
        self.lower(&mut body)?;
        let mut emitted = emit(self.input, &[body], self.plan, self.faults)?;
        emitted.program.maps.clone_from(&self.porting.maps.0);
        Ok(emitted)
    }

    /// The functions as the ports find them.
    pub(crate) fn prepare(&mut self) -> Result<Vec<Body>, Stuck> {
        let mut bodies = lift(self.input, &self.porting.liberties, self.plan, self.faults)?;
        for body in &mut bodies {
            self.step("lift", Form::Ssa, body, |_| ())?;
            self.clean_frame(body)?;
            if self.porting.is_on {
                self.step("atomic-counters", Form::Ssa, body, counters::add_atomically)?;
                let faults = self.faults;
                self.step("current-cpu", Form::Ssa, body, |body| {
                    events::send_to_current_cpu(body, |inst| faults.any_at(inst.origin, &[Rule::EventCpu]));
                })?;
            }
        }
        Ok(bodies)
    }

    /// Leaves only accesses and maps that the card can have.
    fn place_accesses(&mut self, body: &mut Body) -> Result<(), Stuck> {
        let (program, porting, faults) = (self.input.program, self.porting, self.faults);
        let is_refused_for = |inst: &Inst, rules: &[Rule]| faults.any_at(inst.origin, rules);
        let pins_indices = self.plan.has(Pass::PinIndices);
        let changes = [
            self.try_step("separate-areas", Form::Ssa, body, |body| {
                accesses::separate_areas(body, |inst| {
                    porting.replaces(inst) || is_refused_for(inst, &[Rule::MixedPointers])
                })
            })?,
            self.try_step("port", Form::Ssa, body, |body| porting.rewrite(program, body))?,
            self.step("separate-offsets", Form::Ssa, body, |body| {
                accesses::separate_offsets(body, pins_indices, |inst| is_refused_for(inst, &FIXED_BY_CASES))
            })?,
        ];
        if changes.contains(&true) { self.clean_frame(body) } else { Ok(()) }
    }

    fn clean_frame(&mut self, body: &mut Body) -> Result<(), Stuck> {
        self.simplify(body)?;
        self.pass(Pass::ThreadJumps, body, threading::thread_jumps)?;
        self.pass(Pass::FoldAddresses, body, addresses::fold)?;
        self.pass(Pass::PromoteStack, body, stack::promote)?;
        self.pass_with(Pass::PromoteStack, Pass::ForwardStores, body, stack::forward_stores)?;
        self.pass(Pass::RemoveDeadStores, body, |body| {
            stack::remove_dead_stores(body, &stack::exposed(body))
        })?;
        self.simplify(body)
    }

    fn simplify(&mut self, body: &mut Body) -> Result<(), Stuck> {
        let is_timid = !self.plan.has(Pass::Bold);
        self.pass(Pass::FoldAddresses, body, addresses::fold)?;
        self.pass(Pass::Simplify, body, |body| simplify::simplify(body, is_timid))
    }

    fn shrink(&mut self, body: &mut Body) -> Result<(), Stuck> {
        self.simplify(body)?;
        self.pass(Pass::MergeAccesses, body, merging::merge_accesses)?;
        self.pass_with(Pass::MergeAccesses, Pass::ForwardStores, body, stack::forward_stores)?;
        self.pass(Pass::SpecializeJoins, body, branches::specialize_joins)?;
        self.pass(Pass::ThreadJumps, body, threading::thread_jumps)?;
        self.simplify(body)?;
        self.pass_with(Pass::SpecializeJoins, Pass::MergeBoundsChecks, body, branches::merge_bounds_checks)?;
        self.pass(Pass::BranchOnBits, body, masks::branch_on_bits)?;
        self.pass(Pass::FoldChecksums, body, checksums::fold_checksums)?;
        self.pass(Pass::BoundLengths, body, lengths::bound_lengths)?;
        self.simplify(body)?;
        self.pass(Pass::FormTransfers, body, transfers::form_transfers)?;
        self.pass(Pass::Sink, body, placement::sink)?;
        self.pass(Pass::GroupLoads, body, placement::group_packet_loads)?;
        self.pass(Pass::ComputeOnDemand, body, placement::compute_on_demand)?;
        self.pass(Pass::ChainProbes, body, addresses::chain_probes)?;
        self.pass(Pass::HoistConstants, body, invariants::hoist_constants)
    }

    /// Leaves only registers, constants that fit instructions, and the frame's final offsets.
    fn lower(&mut self, body: &mut Body) -> Result<(), Stuck> {
        let exposed = stack::exposed(body);
        let mut traits = self.step("legalize-operands", Form::Variables, body, operands::legalize)?;
        let registers =
            self.try_step("spill", Form::Variables, body, |body| allocate::allocate(body, &mut traits))?;
        self.pass_in(Form::Variables, Pass::RemoveDeadStores, body, |body| {
            stack::remove_dead_stores(body, &exposed)
        })?;
        self.pass_in(Form::Variables, Pass::PackFrame, body, |body| frame::pack(body, &traits, &exposed))?;
        self.step("assign-registers", Form::Registers, body, |body| allocate::assign(body, &registers))?;
        self.pass_in(Form::Registers, Pass::ShareTails, body, tails::share_tails)?;
        self.pass_in(Form::Registers, Pass::ImproveMoves, body, moves::improve)
    }

    fn pass<T: Default>(
        &mut self,
        pass: Pass,
        body: &mut Body,
        run: impl FnOnce(&mut Body) -> T,
    ) -> Result<T, Stuck> {
        self.pass_in(Form::Ssa, pass, body, run)
    }

    /// Runs `pass` if the plan also has the pass that makes work for it.
    fn pass_with(
        &mut self,
        leader: Pass,
        pass: Pass,
        body: &mut Body,
        run: fn(&mut Body),
    ) -> Result<(), Stuck> {
        if self.plan.has(leader) { self.pass(pass, body, run) } else { Ok(()) }
    }

    fn pass_in<T: Default>(
        &mut self,
        form: Form,
        pass: Pass,
        body: &mut Body,
        run: impl FnOnce(&mut Body) -> T,
    ) -> Result<T, Stuck> {
        if self.plan.has(pass) { self.step(pass.name(), form, body, run) } else { Ok(T::default()) }
    }

    fn step<T>(
        &mut self,
        name: &'static str,
        form: Form,
        body: &mut Body,
        run: impl FnOnce(&mut Body) -> T,
    ) -> Result<T, Stuck> {
        self.try_step(name, form, body, |body| Ok(run(body)))
    }

    /// Runs a step that leaves the function in `form`.
    fn try_step<T>(
        &mut self,
        name: &'static str,
        form: Form,
        body: &mut Body,
        run: impl FnOnce(&mut Body) -> Result<T, Stuck>,
    ) -> Result<T, Stuck> {
        let result = run(body)?;
        debug_assert_eq!(validate(body, form), Ok(()), "after {name}:\n{body}");
        self.observer.iter_mut().for_each(|observe| observe(name, body));
        Ok(result)
    }
}
