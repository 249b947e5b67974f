//! A diagnostic that has outlived its program: its fields for other tools, and its text for people.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::slice;

use serde::Serialize;
use xdpfit_bpf::{Code, MapDef, MapId, Program, ProgramKind, Slot, SourceLine, UnresolvedKind};
use xdpfit_nfp::Profile;
use xdpfit_offload::rewrite::{Remedy, remedies};
use xdpfit_offload::{Assessment, Effect, Finding, Guide, Rule};
use xdpfit_verifier_sim::{Kernel, Refusal};

use super::subject::Subject;
use crate::check::{self, Checked};
use crate::cli::diagnostic::{Diagnostic, Level, UserLines, for_language};

/// After this many problems in one program, those with the same message are reported together.
const MOST_PLACES: usize = 1000;

/// What a problem means for the program.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// The kernel's verifier refuses it.
    Unverifiable,
    /// The verdict is unknown.
    NotAnalysed,
    Crash,
    Refused,
    WrongCode,
    OverBudget,
    /// It does not make the check fail.
    Warning,
}

/// A place in the source.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Location {
    pub(crate) file: String,
    pub(crate) line: u32,
    /// In characters from 1, or 0 if unknown.
    pub(crate) column: u32,
    pub(crate) source: String,
}

impl Location {
    pub(crate) fn of(program: &Program, slot: Slot) -> Option<Self> {
        let at = program.line_at(slot)?;
        Some(Self::from(at))
    }
}

impl From<&SourceLine> for Location {
    fn from(at: &SourceLine) -> Self {
        // Compilers count bytes.
        let before = at.text.bytes().take(at.column.saturating_sub(1) as usize);
        let continuations = before.enumerate().filter(|&(index, _)| !at.text.is_char_boundary(index)).count();
        let column = at.column - continuations as u32;
        Self { file: at.file.to_string(), line: at.line, column, source: at.text.to_string() }
    }
}

#[derive(Serialize)]
pub(crate) struct Problem {
    pub(crate) code: &'static str,
    pub(crate) message: String,
    pub(crate) kind: Kind,
    /// The instruction.
    pub(crate) index: Option<u32>,
    /// Other instructions that have the same problem, normally from the same source line.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    other_indices: Vec<u32>,
    #[serde(flatten)]
    pub(crate) location: Option<Location>,
    /// The line of a library that the code is in, if `location` is the call that leads there.
    #[serde(skip_serializing_if = "Option::is_none")]
    library: Option<Location>,
    pub(crate) help: Vec<String>,
    /// The command that would rewrite the object so that the problem is gone.
    mended_by: Option<&'static str>,
    /// The version of a kernel whose verifier does not refuse the program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) accepted_by: Option<&'static str>,
    #[serde(skip)]
    pub(crate) rendered: String,
}

impl Problem {
    fn new(lines: &UserLines<'_>, kind: Kind, diagnostic: Diagnostic) -> Self {
        let slot = diagnostic.labels.first().map(|&(slot, _)| slot);
        let position = slot.and_then(|slot| lines.at(slot));
        Self {
            rendered: diagnostic.render_with(lines),
            code: diagnostic.code,
            message: diagnostic.message,
            kind,
            index: slot.map(|slot| slot.0),
            other_indices: Vec::new(),
            location: position.as_ref().map(|position| Location::from(&position.line)),
            library: position.and_then(|position| position.library).map(Location::from),
            help: diagnostic.helps,
            mended_by: None,
            accepted_by: None,
        }
    }

    /// Every problem that `program` has on the card. Nothing is assumed of the rest of its object.
    pub(crate) fn all(
        file: &str,
        program: &Program,
        profile: &Profile,
        assessment: &Assessment,
    ) -> Vec<Self> {
        let used = BTreeSet::from_iter(program.used_maps());
        let foreign = (0..program.maps.len() as u32).map(MapId).filter(|map| !used.contains(map)).collect();
        let remedies = remedies(slice::from_ref(program), slice::from_ref(assessment), profile, &foreign);
        let mut problems = Self::with_remedies(file, program, assessment, &remedies[0]);
        problems.extend(Self::of_surprises(
            file,
            program,
            &Checked::new(program.clone(), assessment.clone(), profile).surprises,
        ));
        problems
    }

    /// `remedies` has one for each finding, or none at all.
    pub(crate) fn with_remedies(
        file: &str,
        program: &Program,
        assessment: &Assessment,
        remedies: &[Option<Remedy>],
    ) -> Vec<Self> {
        let mut problems = Self::from_findings(file, program, &assessment.findings, remedies);
        problems.extend(
            assessment.refusal.iter().map(|refusal| Self::from_refusal(file, program, assessment, refusal)),
        );
        problems
    }

    /// The warnings of [`surprises`](xdpfit_driver_model::surprises).
    pub(crate) fn of_surprises(file: &str, program: &Program, surprises: &[Finding]) -> Vec<Self> {
        Self::from_findings(file, program, surprises, &[])
    }

    fn from_refusal(file: &str, program: &Program, assessment: &Assessment, refusal: &Refusal) -> Self {
        let kind = if refusal.is_unsupported() { Kind::NotAnalysed } else { Kind::Unverifiable };
        let mut diagnostic = Diagnostic::of_refusal(program, refusal);
        if program.unresolved.iter().any(|unresolved| unresolved.kind == UnresolvedKind::CoreRelocation) {
            let guide = Guide::all().find(|guide| guide.code == diagnostic.code && kind == Kind::NotAnalysed);
            diagnostic.helps.extend(guide.and_then(|guide| guide.c.clone()));
        }
        let (kernel, accepted_by) = (assessment.kernel, check::accepted_by(program, assessment));
        diagnostic.notes.extend((kind == Kind::Unverifiable).then(|| match accepted_by {
            Some(other) => format!(
                "{kernel} refuses this, but {other} accepts the program: check for that with `--kernel {}`",
                other.version()
            ),
            None => format!("this is the verdict of {kernel}'s verifier, for the host as well as the card"),
        }));
        Self {
            accepted_by: accepted_by.map(Kernel::version),
            ..Self::new(&UserLines::new(Path::new(file), program), kind, diagnostic)
        }
    }

    /// One problem for each rule and source line, so that an unrolled loop is reported once.
    fn from_findings(
        file: &str,
        program: &Program,
        findings: &[Finding],
        remedies: &[Option<Remedy>],
    ) -> Vec<Self> {
        if findings.is_empty() {
            return Vec::new();
        }
        let lines = UserLines::new(Path::new(file), program);
        let (mut groups, mut positions) = (Vec::<((&Finding, _), Vec<u32>)>::new(), HashMap::new());
        for (index, finding) in findings.iter().enumerate() {
            let mended_by = remedies.get(index).copied().flatten().map(Remedy::command);
            let line = finding.slot.and_then(|slot| lines.at(slot)).map(|at| (at.line.file, at.line.line));
            let place = (groups.len() < MOST_PLACES).then(|| line.ok_or(finding.slot));
            let key = (finding.rule, &finding.message, place, mended_by);
            match positions.get(&key).and_then(|&position: &usize| groups.get_mut(position)) {
                Some((_, others)) => others.extend(finding.slot.map(|slot| slot.0)),
                None => {
                    positions.insert(key, groups.len());
                    groups.push(((finding, mended_by), Vec::new()));
                }
            }
        }
        let problem = |((finding, mended_by), other_indices): (_, Vec<u32>)| {
            let (kind, diagnostic) = describe(program, finding, other_indices.len(), mended_by);
            Self { other_indices, mended_by, ..Self::new(&lines, kind, diagnostic) }
        };
        groups.into_iter().map(problem).collect()
    }

    pub(crate) fn over_budget(subject: &Subject, code: &'static str, message: String, help: &str) -> Self {
        // The program has been dropped by now, and a diagnostic with no label needs only its name.
        let named = Program::new(&subject.name, ProgramKind::default(), Code::default(), Vec::new());
        let (labels, notes, helps) = (Vec::new(), Vec::new(), vec![help.to_owned()]);
        let diagnostic = Diagnostic { level: Level::ERROR, code, message, labels, notes, helps };
        Self::new(&UserLines::new(Path::new(&subject.file), &named), Kind::OverBudget, diagnostic)
    }
}

fn describe(
    program: &Program,
    finding: &Finding,
    others: usize,
    mended_by: Option<&str>,
) -> (Kind, Diagnostic) {
    let (kind, consequence) = match finding.rule.effect() {
        _ if finding.rule.is_warning() => (Kind::Warning, None),
        Effect::WrongCode => {
            (Kind::WrongCode, Some("the driver accepts this, and the card may compute a wrong result"))
        }
        Effect::Crash => (Kind::Crash, Some("do not load this program in offload mode")),
        _ if finding.slot.is_none() && finding.map.is_some() => (
            Kind::Refused,
            Some("this program does not use the map, but loaders create all of an object's maps"),
        ),
        _ => (Kind::Refused, None),
    };
    let repeats = (others > 0).then(|| {
        format!("the same goes for {others} more instruction{}", if others == 1 { "" } else { "s" })
    });

    let guide = finding.rule.guide();
    let map = finding.map.and_then(|map| program.maps.get(map.index()));
    let fix = match map.map(MapDef::check_creation) {
        Some(Err(invalid)) if finding.rule == Rule::InvalidMap => invalid.fix,
        _ => finding.fix(program).to_owned(),
    };
    // The general advice for a language may not suit a helper or a map that has a fix of its own.
    let mut for_language = for_language(program, guide.c.as_deref(), guide.rust.as_deref());
    for_language.retain(|_| fix == guide.fix);
    let rewrite = mended_by.map(|command| format!("`{command}` would fix this"));
    let diagnostic = Diagnostic {
        level: if kind == Kind::Warning { Level::WARNING } else { Level::ERROR },
        code: finding.rule.code(),
        message: finding.message.clone(),
        labels: Vec::from_iter(finding.slot.map(|slot| (slot, String::new()))),
        notes: repeats.into_iter().chain(consequence.map(str::to_owned)).collect(),
        helps: [fix].into_iter().chain(for_language).chain(rewrite).collect(),
    };
    (kind, diagnostic)
}

#[cfg(test)]
mod tests {
    use super::{Location, SourceLine};

    #[test]
    fn a_column_counts_characters() {
        let text = "größe = länge % 7;";
        let column = text.find('%').unwrap() as u32 + 1;
        let line = SourceLine { file: "a.c".into(), line: 1, column, text: text.into() };
        assert_eq!(Location::from(&line).column, 15);
    }
}
