//! The figures of one program. Where one of the two compilers refuses it, those of the other remain.

use serde::Serialize;
use xdpfit_bpf::{Insn, Program, Width};
use xdpfit_nfp::Profile;
use xdpfit_nfp_jit::{Error, Options, ZeroExtension, compile};
use xdpfit_offload::{Assessment, Effect, Rule};
use xdpfit_verifier_sim::{marks, verify};

use super::breakdown::{self, By, Part};
use super::difference::Change;
use crate::cli::report::problem::Problem;
use crate::cli::report::subject::Subject;

#[derive(Serialize)]
pub(super) struct Measured {
    #[serde(flatten)]
    pub(super) subject: Subject,
    pub(super) driver_insns_zext_all: Option<u32>,
    /// The driver's words after `xdpfit opt`.
    pub(super) opt_insns: Option<u32>,
    pub(super) bpf_insns: u32,
    pub(super) alu32: bool,
    #[serde(flatten)]
    pub(super) ours: Compiled,
    /// Why figures are missing, or stand for wrong code.
    pub(super) caveats: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) breakdown: Option<Vec<Part>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) old: Option<Box<Measured>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) change: Option<Change>,
}

/// The figures of xdpfit's own analysis and compiler.
#[derive(Default, Serialize)]
pub(super) struct Compiled {
    /// The 32-bit definitions.
    pub(super) zext_possible: Option<u32>,
    /// Those whose high half is read.
    pub(super) zext_kept: Option<u32>,
    /// `jit -O0 --zext all`.
    pub(super) nfp_insns_zext_all: Option<u32>,
    /// `jit -O0`.
    pub(super) nfp_insns_zext_marked: Option<u32>,
    /// `jit`.
    pub(super) nfp_insns: Option<u32>,
}

impl Measured {
    /// With `needs_driver`, it is a failure if the driver gives no size.
    pub(super) fn new(
        file: &str,
        program: &Program,
        assessment: &Assessment,
        profile: &Profile,
        by: Option<By>,
        needs_driver: bool,
    ) -> Self {
        let mut subject = Subject::new(file, program, assessment);
        let mut caveats = Vec::new();
        let ours = Compiled::of(program, profile, &mut caveats);
        if subject.driver_insns.is_none() && (needs_driver || ours.nfp_insns.is_none()) {
            subject.add(Problem::all(file, program, profile, assessment));
        } else {
            caveats.extend(driver_caveat(assessment));
        }
        let size = assessment.image_size();
        Self {
            subject,
            driver_insns_zext_all: size.map(|size| size.words_zext_all),
            opt_insns: None,
            bpf_insns: program.code.len() as u32,
            alu32: program.code.iter().any(|(_, insn)| is_alu32(insn)),
            ours,
            caveats,
            breakdown: size.zip(by).map(|(size, by)| breakdown::parts(program, size, by)),
            old: None,
            change: None,
        }
    }
}

fn is_alu32(insn: Insn) -> bool {
    matches!(insn, Insn::Alu { width: Width::W32, .. } | Insn::Neg { width: Width::W32, .. })
}

fn driver_caveat(assessment: &Assessment) -> Option<String> {
    let faults = assessment.findings.iter().filter(|finding| finding.rule != Rule::CodeStore);
    let (outcome, reason) = match (&assessment.refusal, faults.min_by_key(|finding| finding.rule.effect())) {
        (Some(refusal), _) => ("gives no size", refusal.to_string()),
        (None, Some(finding)) if finding.rule.effect() == Effect::WrongCode => {
            ("translates it wrongly", finding.to_string())
        }
        (None, finding) => ("refuses it", finding?.to_string()),
    };
    Some(format!("the driver {outcome} ({reason}); see `xdpfit check`"))
}

impl Compiled {
    fn of(program: &Program, profile: &Profile, caveats: &mut Vec<String>) -> Self {
        let Ok(facts) = verify(program, &Default::default()) else { return Self::default() };
        let words = |options: &Options| {
            compile(program, &facts, profile, options).map(|compiled| compiled.image.words().len() as u32)
        };
        let optimized = words(&Options::default());
        caveats.extend(
            optimized.as_ref().err().map(|error| format!("xdpfit's compiler gives no size ({error})")),
        );
        // What is too long to address with the passes is so without them.
        let is_hopeless = matches!(optimized, Err(Error::Unaddressable { .. }));
        let unoptimized = |choice| {
            (!is_hopeless).then(|| words(&Options::unoptimized().with_zero_extension(choice)).ok())?
        };
        let definitions = program.code.iter().filter(|&(slot, _)| facts.is_narrow_definition(slot));
        Self {
            zext_possible: Some(definitions.count() as u32),
            zext_kept: Some(marks(program, &facts).iter().len() as u32),
            nfp_insns_zext_all: unoptimized(ZeroExtension::All),
            nfp_insns_zext_marked: unoptimized(ZeroExtension::Marked),
            nfp_insns: optimized.ok(),
        }
    }
}
