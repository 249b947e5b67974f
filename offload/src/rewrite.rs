//! BPF-to-BPF rewrites that get a program past the driver, and into fewer of its words.
//!
//! Each function is lifted into an IR, ported, legalized, shrunk and given registers again. Several sets of
//! passes are tried, and the best result is kept. The input itself is one of the candidates, so a program that
//! works never grows. Last, the winner and the input are run side by side in the interpreter.

use std::iter::zip;

use xdpfit_bpf::{Program, SourceLine};
use xdpfit_driver_model::assess_together;
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::Kernel;

pub use crate::equivalence::{Comparison, Mismatch};
pub use crate::options::Options;
pub use crate::plan::Pass;
pub use crate::ports::Change;
pub use crate::ports::layout::Layout;
pub use crate::ports::store::{Store, StoreError};
use crate::search::object::{Results, rewrite_all};
pub use crate::search::preview::*;
use crate::search::program::Goal;
pub use crate::search::program::{Candidate, Stage};
use crate::{Assessment, Rule, equivalence};

/// What became of the programs of one object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Optimized {
    /// One for each input, in order.
    pub programs: Vec<Rewritten>,
    /// What user space can notice.
    pub changes: Vec<Change>,
    /// For each change, the line of source that calls for it.
    pub change_lines: Vec<Option<SourceLine>>,
    /// How the original maps now lie.
    pub layout: Layout,
    /// Why ports that apply were not made, in a sentence each.
    pub obstacles: Vec<String>,
}

/// What became of one program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rewritten {
    /// The best program that was found. Its maps are those that remain of the object's, and new ones.
    pub program: Program,
    /// What the driver makes of the input.
    pub before: Assessment,
    /// What the driver makes of the result. Its findings are what could not be fixed.
    pub after: Assessment,
    /// On how many packets the two were compared in the interpreter.
    pub packets_compared: usize,
    /// How much of the input those packets reached.
    pub comparison: Comparison,
    /// Each result that was tried, in order.
    pub candidates: Vec<Candidate>,
    /// How the best of them was made, if [`Options::keep_ir`] asks for that.
    pub stages: Vec<Stage>,
}

impl Rewritten {
    /// Whether nothing is left to fix, but perhaps its length.
    pub fn is_fixed(&self) -> bool {
        let is_tolerable = |rule: Rule| rule == Rule::CodeStore || rule.is_warning();
        self.after.refusal.is_none() && self.after.findings.iter().all(|finding| is_tolerable(finding.rule))
    }
}

/// Rewrites programs of one object. The same input always gives the same result.
///
/// # Errors
/// If a result behaves differently from its input: a fault here, or a program that reads uninitialized
/// stack or uses the value of a pointer. Also if all are fixed, and one could be compared on no packet.
pub fn optimize(programs: &[Program], profile: &Profile, options: &Options) -> Result<Optimized, Mismatch> {
    let works = |optimized: &Optimized| optimized.programs.iter().all(|result| result.after.works());
    let optimized = optimize_as_asked(programs, profile, options)?;
    let Some(options) = options.without_log(programs).filter(|_| !works(&optimized)) else {
        return Ok(optimized);
    };
    let silent = optimize_as_asked(programs, profile, &options)?;
    Ok(if works(&silent) { silent } else { optimized })
}

fn optimize_as_asked(
    programs: &[Program],
    profile: &Profile,
    options: &Options,
) -> Result<Optimized, Mismatch> {
    let befores = assess_together(programs, profile, Kernel::Linux6_12);
    let Results { found, mut porting, obstacles } =
        rewrite_all(programs, &befores, profile, options, Goal::Smallest);
    let mut results = Vec::from_iter(found.iter().map(|found| found.emitted.program.clone()));
    let mut comparisons = Vec::new();
    for (input, result) in programs.iter().zip(&results) {
        comparisons.push(equivalence::compare_ported(input, result, &porting.layout, options)?);
    }
    porting.remove_unused(programs, &mut results, options);

    let afters = assess_together(&results, profile, Kernel::Linux6_12);
    let mut rewritten = Vec::new();
    for ((program, found), (comparison, (before, after))) in
        zip(zip(results, found), zip(comparisons, zip(befores, afters)))
    {
        let (packets_compared, candidates, stages) = (comparison.packets, found.candidates, found.stages);
        rewritten.push(Rewritten {
            program,
            before,
            after,
            packets_compared,
            comparison,
            candidates,
            stages,
        });
    }
    if rewritten.iter().all(Rewritten::is_fixed) {
        rewritten.iter().try_for_each(|result| result.comparison.require_packets(&result.program.name))?;
    }
    let (changes, change_lines) = porting.changes.0.into_iter().unzip();
    Ok(Optimized { programs: rewritten, changes, change_lines, layout: porting.layout, obstacles })
}
