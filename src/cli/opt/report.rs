//! What `opt` says of one object.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;
use xdpfit_bpf::{MapKind, Slot, SourceLine};
use xdpfit_offload::rewrite::{Comparison, Remedy};
use xdpfit_offload::{Assessment, Rule};

use super::Args;
use super::hand_over::{HandOverRow, Share};
use crate::check::Checked;
use crate::cli::common::options::Format;
use crate::cli::common::output::stdout;
use crate::cli::common::status::{Failure, Status};
use crate::cli::common::terminal::{self, safe};
use crate::cli::report::problem::Problem;
use crate::opt::{self, Change, HostHalf, Outcome, Preview, Rewritten};
use crate::{ObjectFile, Profile, Program};

#[derive(Serialize)]
pub(super) struct Report {
    file: String,
    written: bool,
    programs: Vec<Row>,
    /// The sentences of `ports`.
    changes: Vec<String>,
    ports: Vec<Port>,
    /// For each split program, what the card takes of a capture.
    pub(super) shares: Vec<Share>,
    /// The object's programs that the new one lacks.
    left_out: Vec<String>,
    /// Why something was not ported, and what might help.
    notes: Vec<String>,
    /// The mildest rewrite that would fix all, if this one did not.
    #[serde(skip)]
    remedy: Option<Remedy>,
}

#[derive(Serialize)]
struct Port {
    change: String,
    approximate: bool,
    file: Option<String>,
    line: Option<u32>,
}

#[derive(Serialize)]
struct Row {
    file: String,
    name: String,
    offloadable: bool,
    bpf_insns_before: usize,
    bpf_insns: usize,
    /// None if the driver makes no image.
    driver_insns_before: Option<u32>,
    driver_insns: Option<u32>,
    /// Whether the code differs from the input's. If not, nothing was compared.
    changed: bool,
    packets_compared: usize,
    /// The input's instructions that can run, and those that the compared packets reached.
    insns_live: usize,
    insns_reached: usize,
    unreached: Vec<u32>,
    #[serde(skip)]
    warnings: Vec<String>,
    /// The length of the host's half, if it was split.
    host_insns: Option<usize>,
    hand_overs: Vec<HandOverRow>,
    diagnostics: Vec<Problem>,
    #[serde(skip)]
    result: Rewritten,
}

impl Report {
    pub(super) fn new(file: &ObjectFile, outcome: Outcome, options: &opt::Options) -> Self {
        let Outcome { object, optimized, hosts, left_out, maps_held, .. } = outcome;
        let written = object.is_some();
        let ports = optimized
            .changes
            .iter()
            .zip(&optimized.change_lines)
            .map(|(change, line)| Port::new(change, line.as_ref()));
        let ports = Vec::from_iter(ports.filter(|_| written));

        // Only a bolder rewrite is left to recommend.
        let befores = Vec::from_iter(optimized.programs.iter().map(|result| result.before.clone()));
        let bolder = if options.port { Remedy::Approximate } else { Remedy::Port };
        let may_do_better = !written && !options.approximate;
        let previews =
            may_do_better.then(|| opt::preview_from(bolder, file, &befores, options).ok()).flatten();
        let previews = previews.unwrap_or_else(|| vec![Preview::default(); befores.len()]);
        let refused = previews.iter().zip(&optimized.programs).filter(|(_, result)| !result.before.works());
        let ways_in: Option<Vec<Remedy>> = refused.map(|(preview, _)| Some(preview.way_in?.remedy)).collect();

        let held = maps_held.iter().filter(|_| options.port);
        let mut notes =
            Vec::from_iter(held.map(|map| {
                format!("`{map}` stays as it is, since code that is not being rewritten uses it; `--alone` leaves that out")
            }));
        notes.extend(
            optimized
                .obstacles
                .into_iter()
                .filter(|_| !written || optimized.programs.iter().any(|result| !result.after.works())),
        );
        notes.extend(
            optimized.programs.iter().filter(|_| !written).flat_map(|result| hints(result, file, options)),
        );
        let mut seen = BTreeSet::new();
        notes.retain(|note| seen.insert(note.clone()));

        let row = |(((input, result), preview), host)| {
            Row::new(file.name(), input, result, preview, host, &options.profile)
        };
        Self {
            file: file.name().to_owned(),
            written,
            programs: file
                .programs()
                .iter()
                .zip(optimized.programs)
                .zip(&previews)
                .zip(hosts)
                .map(row)
                .collect(),
            changes: ports.iter().map(|port| port.change.clone()).collect(),
            ports,
            shares: Vec::new(),
            left_out: if written { left_out } else { Vec::new() },
            notes,
            remedy: ways_in.and_then(|remedies| remedies.into_iter().max()),
        }
    }

    /// What has changed, if anything was written.
    pub(super) fn lines(&self) -> Vec<String> {
        let left_out = self.left_out.iter().map(|name| format!("program `{name}` is left out"));
        let summaries = self
            .programs
            .iter()
            .filter(|_| self.written)
            .flat_map(|row| row.hand_overs.iter().map(HandOverRow::text).chain([row.summary()]));
        let lines = self
            .ports
            .iter()
            .map(Port::text)
            .chain(left_out)
            .chain(summaries)
            .chain(self.shares.iter().map(Share::text));
        lines.map(|line| safe(&line).to_string()).collect()
    }

    pub(super) fn show_warnings(&self) {
        let warnings = self.programs.iter().filter(|_| self.written).flat_map(|row| &row.warnings);
        warnings.for_each(|warning| terminal::warning(safe(warning)));
    }

    pub(super) fn show_problems(&self) {
        self.programs
            .iter()
            .flat_map(|row| &row.diagnostics)
            .for_each(|problem| terminal::show(&problem.rendered));
        self.show_warnings();
        self.notes.iter().for_each(|note| terminal::note(safe(note)));
    }

    pub(super) fn show(&self, args: &Args) -> Result<()> {
        for Row { name, result, .. } in &self.programs {
            for stage in &result.stages {
                terminal::show(format!("; {} after {}\n{}", safe(&stage.function), stage.step, stage.ir));
            }
            for candidate in result.candidates.iter().filter(|_| args.verbose) {
                terminal::note(format_args!("{}: {}", safe(name), safe(&candidate.to_string())));
            }
        }
        self.show_problems();
        let prefix = if args.file.is_dir() { format!("{}: ", safe(&self.file)) } else { String::new() };
        for line in self.lines().iter().filter(|_| args.format == Format::Text) {
            writeln!(stdout(), "{prefix}{line}")?;
        }
        Ok(())
    }

    pub(super) fn why_not_fixed(&self) -> String {
        let flags = self.remedy.and_then(|remedy| remedy.command().strip_prefix("xdpfit opt "));
        format!(
            "{} cannot be fixed{}",
            self.file,
            flags.map(|flags| format!(" without `{flags}`")).unwrap_or_default()
        )
    }

    pub(super) fn status(&self, output: &Path) -> Result<Status> {
        ensure!(
            self.written,
            Failure(format!("{}, so {} was not written", self.why_not_fixed(), output.display()))
        );
        Ok(if self.programs.iter().all(|row| row.offloadable) { Status::Success } else { Status::Failed })
    }
}

/// The options that may help with a program of an object that was not written.
fn hints(result: &Rewritten, file: &ObjectFile, options: &opt::Options) -> Vec<String> {
    let breaks = |rule| options.port && result.after.findings.iter().any(|finding| finding.rule == rule);
    let used = result.program.used_maps();
    let has_array = used.iter().any(|map| result.program.maps[map.index()].kind == MapKind::PROG_ARRAY);
    let only_siblings_maps_at_fault = result.after.refusal.is_none()
        && result.after.findings.iter().all(|finding| finding.map.is_some_and(|map| !used.contains(&map)));
    let hints = [
        (
            (result.is_fixed() || only_siblings_maps_at_fault) && file.programs().len() > 1,
            format!("`--prog {}` writes that program alone", result.program.name),
        ),
        (
            !options.split && !result.is_fixed() && result.after.refusal.is_none(),
            "`--split` leaves to the host what the card cannot do".to_owned(),
        ),
        (
            options.split && !result.is_fixed() && file.programs().len() > 1,
            "`--prog NAME` splits one program, and leaves out the others".to_owned(),
        ),
        (breaks(Rule::MapCapacity), "`--max-entries MAP=ENTRIES` makes a map smaller".to_owned()),
        (
            options.port && has_array,
            "`--tail-call MAP[INDEX]=PROGRAM` says which program a tail call enters".to_owned(),
        ),
    ];
    hints.into_iter().filter_map(|(applies, hint)| applies.then_some(hint)).collect()
}

impl Port {
    fn new(change: &Change, line: Option<&SourceLine>) -> Self {
        Self {
            change: change.to_string(),
            approximate: matches!(change, Change::Approximate { .. }),
            file: line.map(|at| at.file.to_string()),
            line: line.map(|at| at.line),
        }
    }

    fn text(&self) -> String {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{file}:{line}: {}", self.change),
            _ => self.change.clone(),
        }
    }
}

impl Row {
    fn new(
        file: &str,
        input: &Program,
        result: Rewritten,
        preview: &Preview,
        host: Option<HostHalf>,
        profile: &Profile,
    ) -> Self {
        let words = |assessment: &Assessment| assessment.image_size().map(|size| size.words);
        let problems = Problem::with_remedies(file, input, &result.before, &preview.remedies);
        let mut diagnostics = problems_left(file, &result, problems);
        if result.is_fixed() {
            let mut surprises = Checked::new(result.program.clone(), result.after.clone(), profile).surprises;
            surprises.retain(|finding| matches!(finding.rule, Rule::Redirect | Rule::Resize));
            diagnostics.extend(Problem::of_surprises(file, &result.program, &surprises));
        }
        let no_relief = host.as_ref().filter(|host| !host.has_less_work).map(|_| {
            format!(
                "`{}` is so short that taking a hand-over may cost the host more than the card saves it",
                input.name
            )
        });
        Self {
            file: file.to_owned(),
            name: input.name.clone(),
            offloadable: result.is_fixed()
                && result.after.findings.iter().all(|finding| finding.rule != Rule::CodeStore),
            bpf_insns_before: input.code.len(),
            bpf_insns: result.program.code.len(),
            driver_insns_before: words(&result.before),
            driver_insns: words(&result.after),
            changed: result.comparison.is_changed,
            packets_compared: result.packets_compared,
            insns_live: result.comparison.instructions,
            insns_reached: result.comparison.reached(),
            unreached: result.comparison.unreached.iter().map(|slot| slot.0).collect(),
            warnings: untested_code(input, &result.comparison).into_iter().chain(no_relief).collect(),
            host_insns: host.as_ref().map(|host| host.program.code.len()),
            hand_overs: host.iter().flat_map(|host| &host.hand_overs).map(HandOverRow::new).collect(),
            diagnostics,
            result,
        }
    }

    fn summary(&self) -> String {
        let [before, after] = [self.driver_insns_before, self.driver_insns]
            .map(|words| words.map_or("refused".to_owned(), |words| words.to_string()));
        let comparison = match self.changed {
            true => format!(
                "{} packets compared, reaching {} of {}",
                self.packets_compared, self.insns_reached, self.insns_live
            ),
            false => "the code is unchanged".to_owned(),
        };
        let on_host =
            self.host_insns.map(|count| format!(" on the card, and {count} on the host")).unwrap_or_default();
        let Self { name, bpf_insns_before, bpf_insns, .. } = self;
        format!(
            "{name}: {before} -> {after} words ({bpf_insns_before} -> {bpf_insns} BPF instructions{on_host}); {comparison}"
        )
    }
}

/// The warning for rewritten code that no compared packet has run.
fn untested_code(input: &Program, comparison: &Comparison) -> Option<String> {
    const MOST_PLACES: usize = 5;
    let place = |&slot: &Slot| {
        input.line_at(slot).map_or(format!("instruction {slot}"), |at| format!("{}:{}", at.file, at.line))
    };
    let in_callees = comparison
        .unreached_in_callees
        .iter()
        .map(|(callee, slot)| format!("instruction {slot} of `{callee}`"));
    let mut places = Vec::from_iter(comparison.unreached.iter().map(place).chain(in_callees));
    places.dedup();
    let more = if places.len() > MOST_PLACES { ", ..." } else { "" };
    places.truncate(MOST_PLACES);
    let fault = comparison
        .fault
        .as_ref()
        .map(|fault| format!("; the interpreter stopped: {fault}"))
        .unwrap_or_default();
    let (count, name) = (comparison.instructions - comparison.reached(), &input.name);
    (count > 0).then(|| {
        format!("no compared packet reached {count} of the instructions of `{name}`, so their rewrite is untested: {}{more}{fault}", places.join(", "))
    })
}

/// What was not fixed, shown at the input's instructions wherever the input has the same problem.
fn problems_left(file: &str, result: &Rewritten, mut problems: Vec<Problem>) -> Vec<Problem> {
    let mut left = Problem::with_remedies(file, &result.program, &result.after, &[]);
    let is_among = |problem: &Problem, others: &[Problem]| {
        others.iter().any(|other| (other.code, &other.message) == (problem.code, &problem.message))
    };
    problems.retain(|problem| is_among(problem, &left));
    left.retain(|problem| !is_among(problem, &problems));
    problems.append(&mut left);
    problems
}
