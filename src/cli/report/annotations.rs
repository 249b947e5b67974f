//! Diagnostics as other programs take them: SARIF 2.1.0, GitHub's workflow commands, and Markdown.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::batch::Unreadable;
use super::problem::{Kind, Location, Problem};
use super::subject::Subject;
use super::table::markdown;
use crate::cli::common::terminal::safe;
use crate::cli::explain::Topic;

const ESCAPED_IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'_').remove(b'-');

fn problems<'a>(subjects: &[&'a Subject]) -> impl Iterator<Item = (&'a Subject, &'a Problem)> {
    subjects.iter().flat_map(|&subject| subject.problems().map(move |problem| (subject, problem)))
}

/// The same word in SARIF and in GitHub's commands.
fn level(problem: &Problem) -> &'static str {
    if problem.kind == Kind::Warning { "warning" } else { "error" }
}

/// An annotation needs a place, so a problem of the whole program is put on its first line.
fn place<'a>(subject: &'a Subject, problem: &'a Problem) -> Option<&'a Location> {
    problem.location.as_ref().or(subject.start.as_ref())
}

/// Code hosts match paths against the repository, which is normally the working folder.
fn relative(file: &str) -> &str {
    let inside =
        std::env::current_dir().ok().and_then(|folder| Path::new(file).strip_prefix(folder).ok()?.to_str());
    inside.unwrap_or(file).trim_start_matches("./")
}

fn full_text(subject: &Subject, problem: &Problem) -> Vec<String> {
    let instruction = problem.index.map_or_else(String::new, |index| format!(", instruction {index}"));
    let first = format!("{} (`{}` of {}{instruction})", problem.message, subject.name, subject.file);
    [first].into_iter().chain(problem.help.iter().map(|help| format!("help: {help}"))).collect()
}

pub(crate) fn sarif(subjects: &[&Subject], unreadable: &[Unreadable]) -> Value {
    let artifact = |file| json!({"uri": utf8_percent_encode(relative(file), ESCAPED_IN_URI).to_string()});
    let results = problems(subjects).map(|(subject, problem)| {
        let physical = match place(subject, problem) {
            Some(at) => json!({
                "artifactLocation": artifact(&at.file),
                "region": {"startLine": at.line, "startColumn": at.column.max(1), "snippet": {"text": at.source}},
            }),
            None => json!({"artifactLocation": artifact(&subject.file)}),
        };
        json!({
            "ruleId": problem.code,
            "level": level(problem),
            "message": {"text": full_text(subject, problem).join("\n")},
            "locations": [{"physicalLocation": physical, "logicalLocations": [{"name": subject.name, "kind": "function"}]}],
        })
    });
    let codes = BTreeSet::from_iter(problems(subjects).map(|(_, problem)| problem.code));
    let rules = Topic::all().filter(|topic| codes.contains(topic.code)).map(|topic| {
        json!({
            "id": topic.code,
            "shortDescription": {"text": topic.summary},
            "fullDescription": {"text": topic.why},
            "help": {"text": topic.fix},
        })
    });
    let notifications = unreadable.iter().map(|Unreadable { file, message }| {
        json!({"level": "error", "message": {"text": message}, "locations": [{"physicalLocation": {"artifactLocation": artifact(file)}}]})
    });
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "xdpfit", "version": env!("CARGO_PKG_VERSION"), "rules": Vec::from_iter(rules)}},
            "invocations": [{"executionSuccessful": unreadable.is_empty(), "toolExecutionNotifications": Vec::from_iter(notifications)}],
            "columnKind": "unicodeCodePoints",
            "results": Vec::from_iter(results),
        }],
    })
}

pub(crate) fn github(
    out: &mut impl Write,
    subjects: &[&Subject],
    unreadable: &[Unreadable],
) -> io::Result<()> {
    let data = |text: &str| safe(text).replace('%', "%25");
    let path = |file| data(relative(file)).replace(':', "%3A").replace(',', "%2C");
    for Unreadable { file, message } in unreadable {
        writeln!(out, "::error file={}::{}", path(file), data(message))?;
    }
    for (subject, problem) in problems(subjects) {
        let position = match place(subject, problem) {
            Some(at) => format!("{},line={},col={}", path(&at.file), at.line, at.column.max(1)),
            None => path(&subject.file),
        };
        let text = Vec::from_iter(full_text(subject, problem).iter().map(|line| data(line))).join("%0A");
        writeln!(out, "::{} file={position},title={}::{text}", level(problem), problem.code)?;
    }
    for Subject { file, name, driver_insns, .. } in
        subjects.iter().filter(|subject| subject.diagnostics.is_empty())
    {
        if let Some(words) = driver_insns {
            writeln!(
                out,
                "::notice title=xdpfit::{}",
                data(&format!("`{name}` of {file} takes {words} words"))
            )?;
        }
    }
    Ok(())
}

/// A section for each program that has problems, to follow a table.
pub(crate) fn markdown_sections(
    out: &mut impl Write,
    subjects: &[&Subject],
    unreadable: &[Unreadable],
) -> io::Result<()> {
    for subject in subjects.iter().filter(|subject| subject.problems().next().is_some()) {
        writeln!(out, "\n### {} ({})\n", markdown(&subject.name), markdown(&subject.file))?;
        for problem in subject.problems() {
            let position = match (&problem.location, problem.index) {
                (Some(at), _) => format!(" at {}:{}", markdown(relative(&at.file)), at.line),
                (None, Some(index)) => format!(" at instruction {index}"),
                (None, None) => String::new(),
            };
            writeln!(out, "- **{}**{position}: {}", problem.code, markdown(&problem.message))?;
            // The help is xdpfit's own text, and has its code in backticks.
            problem.help.iter().try_for_each(|help| writeln!(out, "  - {help}"))?;
        }
    }
    if !unreadable.is_empty() {
        writeln!(out, "\n### Unreadable files\n")?;
    }
    unreadable.iter().try_for_each(|file| writeln!(out, "- {}", markdown(&file.message)))
}
