//! The part of a program's result that every format and the budget work on.

use serde::Serialize;
use xdpfit_bpf::{Program, Slot};
use xdpfit_offload::Assessment;

use super::problem::{Kind, Location, Problem};

/// What every report says of a program.
#[derive(Serialize)]
pub(crate) struct Subject {
    pub(crate) file: String,
    pub(crate) name: String,
    /// The words of the driver's image, unless something other than its length stops the driver.
    pub(crate) driver_insns: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) baseline_insns: Option<u32>,
    /// What makes the program fail.
    pub(crate) diagnostics: Vec<Problem>,
    pub(crate) warnings: Vec<Problem>,
    /// Where the program starts in its source.
    #[serde(skip)]
    pub(crate) start: Option<Location>,
}

impl Subject {
    pub(crate) fn new(file: &str, program: &Program, assessment: &Assessment) -> Self {
        Self {
            file: file.to_owned(),
            name: program.name.clone(),
            driver_insns: assessment.image_size().map(|size| size.words),
            baseline_insns: None,
            diagnostics: Vec::new(),
            warnings: Vec::new(),
            start: Location::of(program, Slot(0)),
        }
    }

    /// Sorts `problems` into errors and warnings.
    pub(crate) fn add(&mut self, problems: impl IntoIterator<Item = Problem>) {
        for problem in problems {
            if problem.kind == Kind::Warning { &mut self.warnings } else { &mut self.diagnostics }
                .push(problem);
        }
    }

    /// The errors, then the warnings.
    pub(crate) fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.diagnostics.iter().chain(&self.warnings)
    }
}
