//! Limits on the driver's size of each program: a fixed number of words, or what a baseline recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::problem::Problem;
use super::subject::Subject;
use crate::cli::common::output::{self, FileKind};
use crate::cli::common::{input, terminal};

const BASELINE_VERSION: u32 = 1;

const BASELINE: FileKind = FileKind { name: "a baseline", matches: |text| Baseline::parse(text).is_ok() };

pub(crate) const OVER_LIMIT: &str = "E0801";
pub(crate) const GREW: &str = "E0802";
pub(crate) const TOO_SLOW: &str = "E0803";

// The options. (A doc comment here would become the subcommand's help.)
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Size budget")]
pub(crate) struct BudgetOptions {
    /// Fail if the driver needs more than N words for a program
    #[arg(long, value_name = "N")]
    max_insns: Option<u32>,
    /// Record the driver's size of each program in FILE
    #[arg(long, value_name = "FILE")]
    save_baseline: Option<PathBuf>,
    /// Fail if a program has grown since FILE was saved
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Allow growth of up to P percent
    #[arg(long, value_name = "P", requires = "baseline", value_parser = parse_percentage)]
    tolerance: Option<f64>,
}

fn parse_percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim_end().parse::<f64>().ok();
    number
        .filter(|number| number.is_finite() && *number >= 0.0)
        .ok_or("expected a percentage, such as 5 or 2.5")
}

#[derive(Serialize, Deserialize)]
struct Baseline {
    version: u32,
    programs: Vec<Recorded>,
}

#[derive(Serialize, Deserialize)]
struct Recorded {
    file: String,
    name: String,
    driver_insns: u32,
}

impl Baseline {
    fn read(path: &Path) -> Result<Vec<Recorded>> {
        Ok(Self::parse(&input::read_text(path)?).with_context(|| path.display().to_string())?.programs)
    }

    fn parse(text: &str) -> Result<Self> {
        /// Read on its own first, since a later version may lay out the rest differently.
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let advice = "it is not a baseline; make one with --save-baseline";
        let Header { version } = serde_json::from_str(text).context(advice)?;
        ensure!(
            version == BASELINE_VERSION,
            "this is a version {version} baseline, and this release reads version {BASELINE_VERSION}"
        );
        serde_json::from_str(text).context(advice)
    }
}

pub(crate) struct Budget {
    options: BudgetOptions,
    recorded: Option<Vec<Recorded>>,
}

impl BudgetOptions {
    /// Reads the baseline, so that a bad one is reported before any work is done.
    pub(crate) fn read(self) -> Result<Budget> {
        self.save_baseline.iter().try_for_each(|path| output::require_kind(path, &BASELINE))?;
        let recorded = self.baseline.as_deref().map(Baseline::read).transpose()?;
        Ok(Budget { options: self, recorded })
    }
}

impl Budget {
    /// Whether the programs are held to a size, which they then must have.
    pub(crate) fn is_set(&self) -> bool {
        self.options.max_insns.is_some() || self.recorded.is_some()
    }

    /// Adds a diagnostic to each program that is over budget.
    pub(crate) fn enforce(&self, mut subjects: Vec<&mut Subject>) {
        if let Some(recorded) = &self.recorded {
            let partners = find_records(subjects.iter().map(|subject| &**subject), recorded);
            for (subject, partner) in subjects.iter_mut().zip(partners) {
                subject.baseline_insns = partner.map(|index| recorded[index].driver_insns);
                if partner.is_none() && subject.driver_insns.is_some() {
                    terminal::warning(format_args!(
                        "`{}` of {} is not in the baseline",
                        subject.name, subject.file
                    ));
                }
            }
        }
        subjects.into_iter().for_each(|subject| self.compare(subject));
    }

    fn compare(&self, subject: &mut Subject) {
        let Some(words) = subject.driver_insns else { return };
        let tolerance = self.options.tolerance.unwrap_or(0.0);
        if let Some(limit) = self.options.max_insns.filter(|&limit| words > limit) {
            let message = format!("the driver needs {words} words, and --max-insns allows {limit}");
            let help =
                "see where they go with `xdpfit size --by line`, and shrink the object with `xdpfit opt`";
            subject.diagnostics.push(Problem::over_budget(subject, OVER_LIMIT, message, help));
        }
        if let Some(before) = subject.baseline_insns {
            let growth = 100.0 * (f64::from(words) - f64::from(before)) / f64::from(before);
            if growth > tolerance {
                let message = format!(
                    "it has grown from {before} to {words} words, by {growth:.1}%, and the tolerance is {tolerance}%"
                );
                let help = "see what grew with `xdpfit size --by line NEW -- OLD`, or accept it with --save-baseline";
                subject.diagnostics.push(Problem::over_budget(subject, GREW, message, help));
            }
        }
    }

    /// Saves the baseline, if that was asked for. One that left out an unreadable file would hide its growth.
    ///
    /// A program that has no size now keeps the one that it had, so that it is held to that once it is fixed.
    pub(crate) fn save<'a>(
        &self,
        subjects: impl Iterator<Item = &'a Subject>,
        is_complete: bool,
    ) -> Result<()> {
        let Some(path) = &self.options.save_baseline else { return Ok(()) };
        ensure!(is_complete, "{} was not written, since not every file could be read", path.display());
        let is_saved = path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        let earlier = if is_saved { Baseline::read(path).unwrap_or_default() } else { Vec::new() };
        let subjects = Vec::from_iter(subjects);
        let record = |(subject, partner): (&&Subject, Option<usize>)| {
            let driver_insns = subject.driver_insns.or(partner.map(|index| earlier[index].driver_insns))?;
            Some(Recorded { file: subject.file.clone(), name: subject.name.clone(), driver_insns })
        };
        let programs =
            subjects.iter().zip(find_records(subjects.iter().copied(), &earlier)).filter_map(record);
        let baseline = Baseline { version: BASELINE_VERSION, programs: programs.collect() };
        output::update_file(path, (serde_json::to_string_pretty(&baseline)? + "\n").as_bytes(), &BASELINE)
    }
}

/// The position of each subject among the `recorded` programs.
fn find_records<'a>(
    subjects: impl Iterator<Item = &'a Subject>,
    recorded: &[Recorded],
) -> Vec<Option<usize>> {
    let new = Vec::from_iter(subjects.map(|subject| (&*subject.file, &*subject.name)));
    pair_up(&new, &Vec::from_iter(recorded.iter().map(|entry| (&*entry.file, &*entry.name))))
}

/// For each new program, given by file and name, the position of its old version.
///
/// Folders and files get renamed between builds. So programs of one name are paired by the whole path first,
/// then by ever shorter ends of it, wherever that leaves exactly one on each side.
pub(crate) fn pair_up(new: &[(&str, &str)], old: &[(&str, &str)]) -> Vec<Option<usize>> {
    fn components_from_end(file: &str) -> impl Iterator<Item = Component<'_>> {
        Path::new(file).components().rev().filter(|part| *part != Component::CurDir)
    }
    let longest = new.iter().chain(old).map(|(file, _)| components_from_end(file).count()).max().unwrap_or(0);
    let (mut partners, mut taken) = (vec![None; new.len()], BTreeSet::new());
    for length in (0..=longest).rev() {
        let mut groups = BTreeMap::<_, [Vec<usize>; 2]>::new();
        let free_new =
            (0..new.len()).filter(|&index| partners[index].is_none()).map(|index| (0, index, new[index]));
        let free_old =
            (0..old.len()).filter(|index| !taken.contains(index)).map(|index| (1, index, old[index]));
        for (side, index, (file, name)) in free_new.chain(free_old) {
            groups.entry((name, Vec::from_iter(components_from_end(file).take(length)))).or_default()[side]
                .push(index);
        }
        // At full length, a group of several is one file that was named twice.
        for [new, old] in
            groups.into_values().filter(|[new, old]| length == longest || new.len() == 1 && old.len() == 1)
        {
            new.iter().for_each(|&index| partners[index] = old.first().copied());
            taken.extend(old.into_iter().filter(|_| !new.is_empty()));
        }
    }
    partners
}

#[cfg(test)]
mod tests {
    use super::pair_up;

    #[test]
    fn programs_are_paired_across_renamed_folders_and_files() {
        let new = [("./new/b.o", "main"), ("new/a.o", "main"), ("new/nat.v3.o", "nat"), ("new/c.o", "main")];
        let old = [("/old/a.o", "main"), ("/old/b.o", "main"), ("/old/nat.v2.o", "nat")];
        assert_eq!(pair_up(&new, &old), [Some(1), Some(0), Some(2), None]);
    }

    #[test]
    fn an_ambiguous_name_is_not_paired() {
        assert_eq!(pair_up(&[("c.o", "main")], &[("a.o", "main"), ("b.o", "main")]), [None]);
    }
}
