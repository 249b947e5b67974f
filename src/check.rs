//! Whether the stock driver will offload the programs of an object, and in how many words.
//!
//! ```
//! use xdpfit::{ObjectFile, check};
//!
//! let object = ObjectFile::built_in("filter").unwrap();
//! for checked in check::check(&object, &check::Options::default()) {
//!     assert!(checked.passes());
//!     checked.findings().for_each(|finding| println!("{finding}"));
//!     println!("{}: {:?} words", checked.program.name, checked.words());
//! }
//! ```

use std::slice;

use xdpfit_driver_model::{Assessment, Finding, Rule, assess_together, surprises};
use xdpfit_offload::split;
use xdpfit_verifier_sim::{self as verifier, Kernel, verify};

use crate::{ObjectFile, Profile, Program};

/// What to check against.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The card's firmware.
    pub profile: Profile,
    /// The kernel whose verifier the programs must pass. The default is Linux 6.12, on which the driver was observed.
    pub kernel: Kernel,
}

impl Default for Options {
    fn default() -> Self {
        Self { profile: Profile::default(), kernel: Kernel::Linux6_12 }
    }
}

/// What is known of one program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checked {
    /// The program. The card's half of a split one has only the maps that it uses.
    pub program: Program,
    /// Whether it is the host's half of a split program, which has only the verifier to pass.
    pub runs_on_host: bool,
    /// What the kernel and the driver make of it, after the object's earlier programs.
    pub assessment: Assessment,
    /// What loads, but does not do on the card what it does on the host.
    pub surprises: Vec<Finding>,
}

/// The selected programs of `object` that are meant for the card, as the driver meets them, and the host's halves of
/// those that have been split.
pub(crate) fn sides(object: &ObjectFile) -> (Vec<Program>, Vec<Program>) {
    let layout = object.layout().unwrap_or_default();
    let is_half = |program: &Program, side: &str| {
        program.name.strip_suffix(side).is_some_and(|name| layout.splits().iter().any(|split| split == name))
    };
    let (host, card): (Vec<_>, Vec<_>) =
        object.programs().iter().cloned().partition(|program| is_half(program, "_host"));
    let as_met =
        |program: Program| if is_half(&program, "_card") { split::on_card(&program) } else { program };
    (card.into_iter().map(as_met).collect(), host)
}

/// Checks each selected program of `object`. The host's halves come last.
pub fn check(object: &ObjectFile, options: &Options) -> Vec<Checked> {
    let (card, host) = sides(object);
    let on_host = host.into_iter().map(|program| {
        let mut assessment =
            assess_together(slice::from_ref(&program), &options.profile, options.kernel).remove(0);
        (assessment.findings, assessment.size, assessment.stack, assessment.maps, assessment.max_mtu) =
            Default::default();
        Checked { program, runs_on_host: true, assessment, surprises: Vec::new() }
    });
    check_programs(card, options).into_iter().chain(on_host).collect()
}

/// Checks programs that share their maps, as those of one object do.
pub fn check_programs(programs: Vec<Program>, options: &Options) -> Vec<Checked> {
    let assessments = assess_together(&programs, &options.profile, options.kernel);
    programs
        .into_iter()
        .zip(assessments)
        .map(|(program, assessment)| Checked::new(program, assessment, &options.profile))
        .collect()
}

impl Checked {
    pub(crate) fn new(program: Program, assessment: Assessment, profile: &Profile) -> Self {
        let mut surprises = surprises(&program);
        if assessment.refusal.is_none() {
            let mut resizes = xdpfit_offload::equivalence::failing_resizes(&program, profile);
            resizes.retain(|new| surprises.iter().all(|old| (old.rule, old.slot) != (new.rule, new.slot)));
            surprises.append(&mut resizes);
        }
        // A refusal says these things itself.
        let is_repeated = |rule| matches!(rule, Rule::NewerKernelRefuses | Rule::Unoptimized);
        surprises.retain(|finding| assessment.refusal.is_none() || !is_repeated(finding.rule));
        Self { program, runs_on_host: false, assessment, surprises }
    }

    /// Whether it loads and has nothing worse than warnings.
    pub fn passes(&self) -> bool {
        self.assessment.refusal.is_none() && self.findings().all(|finding| finding.rule.is_warning())
    }

    /// Every rule that it breaks. The verifier's refusal, if there is one, is in the assessment.
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.assessment.findings.iter().chain(&self.surprises)
    }

    /// The words of the driver's image, unless something other than its length stops the driver.
    pub fn words(&self) -> Option<u32> {
        self.assessment.image_size().map(|size| size.words)
    }
}

/// The other kernel that is modelled, if it accepts `program` although that of `assessment` does not.
pub fn accepted_by(program: &Program, assessment: &Assessment) -> Option<Kernel> {
    assessment.refusal.as_ref().filter(|refusal| !refusal.is_unsupported())?;
    let other = if assessment.kernel == Kernel::Latest { Kernel::Linux6_12 } else { Kernel::Latest };
    let mut options = verifier::Options::for_kernel(other);
    // Linux 7.3 too takes the iterations of a counted loop at once.
    options.summarize_loops = other == Kernel::Latest;
    verify(program, &options).is_ok().then_some(other)
}
