//! Kernel-style BPF verification, and what follows from it.
//!
//! [`verify`] walks every path of a program with abstract values, as Linux does for a privileged loader,
//! and gives either a [`Refusal`] or [`Facts`] that hold on every execution. Two analyses build on those:
//! [`marks`] finds the 32-bit results whose high half matters, and [`Ranges`] bounds every number. [`Paths`] keeps
//! the walk itself, to bound what an execution costs.

mod advice;
mod facts;
mod fields;
mod graph;
mod kernel;
mod location;
mod marks;
mod paths;
mod ranges;
mod refusal;
mod scalar;
mod structure;
mod value;
mod walk;

use std::collections::BTreeSet;

use xdpfit_bpf::{Program, Reg, Slot};

pub use advice::{Advice, advise};
pub use facts::{Context, Facts, Kinds, SlotFacts, Target};
pub use kernel::{Kernel, UnknownKernel};
pub use marks::{Marks, marks, stack_live_after};
pub use paths::{Heaviest, Paths, Step};
pub use ranges::Ranges;
pub use refusal::{Category, Cause, Limit, Reason, Refusal};
pub use scalar::{KnownBits, Scalar};
pub use value::{Pointer, Region, StackByte, Value};
pub use walk::Visit;
pub use xdpfit_bpf::helper::SocketKind;

use walk::{GlobalCalls, summarize, walk};

/// The most instructions that the walk may visit, as in Linux.
pub const STEP_LIMIT: u32 = 1_000_000;

/// How to verify. The default suits a compiler: the latest kernel's precision, and facts that hold on a card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Which Linux to agree with.
    pub kernel: Kernel,
    /// Whether the verdict is to be the kernel's own. If not, it suits a compiler by keeping to Linux 6.12 on the
    /// size of the stack, on arithmetic that makes a number of a pointer, and on pointers before their object.
    pub exact_verdict: bool,
    /// The most instructions that the walk may visit. Linux allows [`STEP_LIMIT`].
    pub step_limit: u32,
    /// Whether the facts of a global function come from its actual callers, where they can. Linux knows
    /// only the types of its parameters, and the verdict is always reached that way.
    pub follow_global_calls: bool,
    /// Whether a lookup in an array counts as able to fail even at a constant index, if the program verifies
    /// that way. Recent kernels take its null test for dead code, but a card looks arrays up like hash tables.
    pub keep_null_tests: bool,
    /// Whether [`verify`] may take all the iterations of a counted loop at once. That is far quicker, but the facts
    /// may admit a jump or an offset that no iteration has, and [`Facts::steps`] is no longer Linux's count.
    pub summarize_loops: bool,
    /// Registers whose number counts as mattering at an instruction, so that no path that brings another
    /// one there is pruned. This shows an observer what pruning would hide from it.
    pub always_precise: BTreeSet<(Slot, Reg)>,
}

impl Options {
    /// The verdict of `kernel`, and no more facts than it derives itself.
    pub fn for_kernel(kernel: Kernel) -> Self {
        Self {
            kernel,
            exact_verdict: true,
            step_limit: STEP_LIMIT,
            follow_global_calls: false,
            keep_null_tests: false,
            summarize_loops: false,
            always_precise: BTreeSet::new(),
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            exact_verdict: false,
            follow_global_calls: true,
            keep_null_tests: true,
            summarize_loops: true,
            ..Self::for_kernel(Kernel::Latest)
        }
    }
}

/// Verifies `program` as Linux does for a privileged loader.
pub fn verify(program: &Program, options: &Options) -> Result<Facts, Refusal> {
    let verified =
        structure::check(program).and_then(|()| match summarize(program, options, GlobalCalls::Opaque) {
            Some(facts) => Ok(following_global_calls(program, options, facts)),
            None => explore_every_iteration(program, options, &mut |_| {}),
        });
    verified.map_err(|refusal| root_cause(program, refusal))
}

/// [`verify`], calling `observer` where Linux calls an offloading driver: for each instruction that the
/// walk visits, in its order, before the instruction is checked.
///
/// Numbers seen this way do not cover every execution: a pruned path may carry others.
pub fn verify_observed(
    program: &Program,
    options: &Options,
    observer: &mut dyn FnMut(&Visit<'_>),
) -> Result<Facts, Refusal> {
    let verified =
        structure::check(program).and_then(|()| explore_every_iteration(program, options, observer));
    verified.map_err(|refusal| root_cause(program, refusal))
}

/// What is refused in unoptimized code is the compiler's doing, and says nothing to the author.
fn root_cause(program: &Program, refusal: Refusal) -> Refusal {
    if program.is_unoptimized() { Refusal::new(refusal.slot, Reason::Unoptimized) } else { refusal }
}

fn explore_every_iteration(
    program: &Program,
    options: &Options,
    observer: &mut dyn FnMut(&Visit<'_>),
) -> Result<Facts, Refusal> {
    explore(program, options, observer).or_else(|refusal| {
        if !options.keep_null_tests || !program.maps.iter().any(|map| map.kind.is_array()) {
            return Err(refusal);
        }
        explore(program, &Options { keep_null_tests: false, ..options.clone() }, &mut |_| {})
    })
}

fn explore(
    program: &Program,
    options: &Options,
    observer: &mut dyn FnMut(&Visit<'_>),
) -> Result<Facts, Refusal> {
    let facts = walk(program, options, GlobalCalls::Opaque, observer).or_else(|refusal| {
        // How well paths are pruned is partly luck, and knowing more must not lose a program that 6.12 takes.
        if options.kernel == Kernel::Linux6_12 || !refusal.is_out_of_steps() {
            return Err(refusal);
        }
        let older = Options { kernel: Kernel::Linux6_12, ..options.clone() };
        walk(program, &older, GlobalCalls::Opaque, &mut |_| {}).or(Err(refusal))
    })?;
    Ok(following_global_calls(program, options, facts))
}

/// Better facts than the `opaque` ones that the verdict was reached with, if they are wanted and can be had.
fn following_global_calls(program: &Program, options: &Options, opaque: Facts) -> Facts {
    if !options.follow_global_calls || !opaque.has_opaque_calls() {
        return opaque;
    }
    let summary = summarize(program, options, GlobalCalls::Followed);
    match summary.or_else(|| walk(program, options, GlobalCalls::Followed, &mut |_| {}).ok()) {
        Some(mut followed) => {
            followed.steps = opaque.steps;
            followed
        }
        None => opaque,
    }
}
