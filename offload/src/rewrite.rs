//! BPF-to-BPF rewrites that get a program past the driver, and into fewer of its words.
//!
//! Each function is lifted into an editable form, mended, shrunk and given registers again. Neither the
//! verifier's verdict nor the driver's count can be foreseen exactly, so nothing is assumed of a result:
//! several sets of passes are tried, each result is verified and assessed, and the best is kept. The input
//! itself is one of the candidates, so a program that works never grows. Last, the winner and the input
//! are run side by side in the interpreter.

use std::collections::BTreeSet;

use xdpfit_bpf::{MapId, Program};
use xdpfit_nfp::Profile;

pub use crate::equivalence::Mismatch;
pub use crate::ports::Change;
pub use crate::search::preview::{Remedy, remedies};

use crate::search::{self, Goal};
use crate::{Assessment, assess};
use crate::{equivalence, ports};

/// How to rewrite.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Also make the [`Change`]s that user space can notice.
    pub port: bool,
    /// The maps that must stay as they are, because code that is not being rewritten uses them.
    pub foreign_maps: BTreeSet<MapId>,
}

/// What became of the programs of one object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Optimized {
    /// One for each input, in order.
    pub programs: Vec<Rewritten>,
    /// What user space can notice.
    pub changes: Vec<Change>,
}

/// What became of one program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rewritten {
    /// The best program that was found. Its maps are those that remain of the object's.
    pub program: Program,
    /// What the driver makes of the input.
    pub before: Assessment,
    /// What the driver makes of the result. Its findings are what could not be mended.
    pub after: Assessment,
    /// On how many packets the two were compared in the interpreter.
    pub packets_compared: usize,
}

/// Rewrites programs of one object. The same input always gives the same result.
///
/// # Errors
/// If a result behaves differently from its input: a fault here, or a program that reads uninitialized
/// stack or uses the value of a pointer.
pub fn optimize(programs: &[Program], profile: &Profile, options: &Options) -> Result<Optimized, Mismatch> {
    let (mut results, mut reports) = (Vec::new(), Vec::new());
    for input in programs {
        let before = assess(input, profile);
        let result = search::best(input, &before, profile, options.port, Goal::Smallest).program;
        reports.push((before, equivalence::compare(input, &result)?));
        results.push(result);
    }
    let changes = ports::adapt_maps(programs, &mut results, options);
    let report = |(program, (before, packets_compared)): (Program, _)| Rewritten {
        after: assess(&program, profile),
        program,
        before,
        packets_compared,
    };
    Ok(Optimized { programs: results.into_iter().zip(reports).map(report).collect(), changes })
}
