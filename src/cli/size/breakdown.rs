//! Where the driver's words go, by source line or by function.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use xdpfit_bpf::Program;
use xdpfit_offload::DriverSize;

use crate::cli::report::problem::Location;
use crate::cli::report::table::{Column, Table, percent};

pub(super) const FIXED_PART: &str = "(entry, exit and padding)";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum By {
    Line,
    Function,
}

/// What words are counted toward.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(super) enum Owner {
    Line {
        file: String,
        line: u32,
        source: String,
    },
    /// An instruction that has no source line.
    Instruction {
        index: u32,
        instruction: String,
    },
    Function {
        function: String,
    },
    /// The words that the driver adds to every program.
    Fixed,
}

impl Owner {
    /// A short name for it.
    pub(super) fn place(&self) -> String {
        match self {
            Self::Line { file, line, .. } => format!("{}:{line}", file_name(file)),
            Self::Instruction { index, .. } => format!("instruction {index}"),
            Self::Function { function } => function.clone(),
            Self::Fixed => FIXED_PART.to_owned(),
        }
    }

    /// The source or the instruction.
    pub(super) fn text(&self) -> &str {
        match self {
            Self::Line { source: text, .. } | Self::Instruction { instruction: text, .. } => text.trim(),
            Self::Function { .. } | Self::Fixed => "",
        }
    }
}

fn file_name(file: &str) -> &str {
    Path::new(file).file_name().and_then(|name| name.to_str()).unwrap_or(file)
}

#[derive(Serialize)]
pub(super) struct Part {
    #[serde(flatten)]
    pub(super) owner: Owner,
    pub(super) bpf_insns: u32,
    pub(super) driver_insns: u32,
}

/// The parts in the order of the source. Their words add up to the size of the image.
pub(super) fn parts(program: &Program, size: &DriverSize, by: By) -> Vec<Part> {
    let mut totals = BTreeMap::from([(Owner::Fixed, (0, size.fixed_words()))]);
    for (slot, insn) in program.code.iter() {
        let owner = match (by, Location::of(program, slot)) {
            (By::Function, _) => Owner::Function { function: program.function_at(slot).name.clone() },
            (By::Line, Some(Location { file, line, source, .. })) => Owner::Line { file, line, source },
            (By::Line, None) => Owner::Instruction { index: slot.0, instruction: program.describe(insn) },
        };
        let (slots, words) = totals.entry(owner).or_default();
        *slots += insn.slots();
        *words += size.by_slot[slot.index()];
    }
    totals
        .into_iter()
        .map(|(owner, (bpf_insns, driver_insns))| Part { owner, bpf_insns, driver_insns })
        .collect()
}

/// The columns that name a part, to follow those with its figures.
pub(super) fn naming_columns(by: By) -> &'static [Column] {
    match by {
        By::Line => &[Column::Text("Line"), Column::Text("Source")],
        By::Function => &[Column::Text("Function")],
    }
}

pub(super) fn naming_cells(owner: &Owner, by: By) -> impl Iterator<Item = String> {
    [owner.place(), owner.text().to_owned()].into_iter().take(naming_columns(by).len())
}

/// The costliest part comes first.
pub(super) fn table(parts: &[Part], by: By) -> Table {
    let total: u32 = parts.iter().map(|part| part.driver_insns).sum();
    let mut parts = Vec::from_iter(parts);
    parts.sort_by_key(|part| std::cmp::Reverse(part.driver_insns));
    let row = |part: &Part| {
        let figures = [
            part.driver_insns.to_string(),
            percent(part.driver_insns, total as usize),
            part.bpf_insns.to_string(),
        ];
        figures.into_iter().chain(naming_cells(&part.owner, by)).collect()
    };
    let figures = [Column::Number("Words"), Column::Number("Share"), Column::Number("BPF")];
    Table { columns: [&figures, naming_columns(by)].concat(), rows: parts.into_iter().map(row).collect() }
}
