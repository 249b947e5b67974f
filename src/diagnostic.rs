//! Messages about a program in the style of rustc: a code, the source line, the reason and a fix.
//!
//! Where the object has no source text, the instruction stands in for the line.

use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Element, Group, Origin, Renderer, Snippet};
use xdpfit_bpf::{Program, Slot, SourceLine};
use xdpfit_verifier_sim::Refusal;

use crate::common::status::Failure;
use crate::common::terminal::{self, safe};

pub(crate) use annotate_snippets::Level;

/// One message. Its strings may hold anything: they are made safe as they are rendered.
#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    pub(crate) level: Level<'static>,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    /// Instructions, each with a remark that may be empty. The first is the one at fault.
    pub(crate) labels: Vec<(Slot, String)>,
    pub(crate) notes: Vec<String>,
    pub(crate) helps: Vec<String>,
}

impl From<&Refusal> for Diagnostic {
    fn from(refusal: &Refusal) -> Self {
        let cause = refusal.cause.map(|(slot, cause)| (slot, cause.to_string()));
        Self {
            level: Level::ERROR,
            code: refusal.reason.category().code(),
            message: refusal.reason.to_string(),
            labels: [(refusal.slot, String::new())].into_iter().chain(cause).collect(),
            notes: Vec::new(),
            helps: refusal.hint().map(str::to_owned).into_iter().collect(),
        }
    }
}

/// Shows why the verifier refused `program` of `file`, and gives the error that sums it up (status 1).
pub(crate) fn refused(file: &Path, program: &Program, refusal: &Refusal) -> anyhow::Error {
    terminal::show(Diagnostic::from(refusal).render(file, program));
    let outcome = if refusal.is_unsupported() { "cannot be verified" } else { "is refused by the verifier" };
    Failure(format!("{}: `{}` {outcome}", file.display(), program.name)).into()
}

impl Diagnostic {
    /// The text for standard error, in colour if that is a terminal.
    pub(crate) fn render(&self, file: &Path, program: &Program) -> String {
        let file = safe(&file.to_string_lossy()).into_owned();
        let mut group = Group::with_title(self.level.clone().primary_title(safe(&self.message)).id(self.code));
        let mut instruction = None;
        if self.labels.is_empty() {
            group = group.element(Origin::path(format!("{file}: {}", safe(&program.name))));
        }
        for (index, (slot, remark)) in self.labels.iter().enumerate() {
            let kind = if index == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
            let remark = Some(safe(remark)).filter(|remark| !remark.is_empty());
            let listing = program.code.get(*slot).map(|insn| safe(&program.describe(insn)).into_owned());
            let listing = listing.unwrap_or_default();
            group = match program.line_at(*slot) {
                Some(line) if !line.text.trim().is_empty() => {
                    instruction.get_or_insert(format!("instruction {slot} of {file}: {listing}"));
                    let (text, span) = highlight(line);
                    let snippet = Snippet::source(text).path(safe(&line.file)).line_start(line.line as usize);
                    group.element(snippet.annotation(kind.span(span).label(remark)))
                }
                line => {
                    let origin = match line {
                        Some(line) => format!("{}:{}", safe(&line.file), line.line),
                        None => format!("{file}: {}", safe(&program.function_at(*slot).name)),
                    };
                    let annotation = kind.span(0..listing.len()).label(remark);
                    let snippet = Snippet::source(listing).line_start(slot.index()).annotation(annotation);
                    group.element(Origin::path(format!("{origin}, instruction {slot}"))).element(snippet)
                }
            };
        }
        let notes = instruction.iter().chain(&self.notes).map(|note| Level::NOTE.message(safe_lines(note)));
        let helps = self.helps.iter().map(|help| Level::HELP.message(safe_lines(help)));
        let group = group.elements(notes.chain(helps).map(Element::from));

        let in_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let renderer = if in_colour { Renderer::styled() } else { Renderer::plain() };
        renderer.render(&[group]) + "\n"
    }
}

fn safe_lines(text: &str) -> String {
    text.lines().map(safe).collect::<Vec<_>>().join("\n")
}

/// The safe text of `line`, and the part to underline: the word at its column, or else all of it.
fn highlight(line: &SourceLine) -> (String, Range<usize>) {
    let text = line.text.trim_end();
    let at_column = (line.column as usize).checked_sub(1).and_then(|column| text.split_at_checked(column));
    let (before, rest, length) = match at_column.filter(|(_, rest)| !rest.is_empty()) {
        Some((before, rest)) => {
            let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
            (before, rest, rest.ceil_char_boundary(word.max(1)))
        }
        None => {
            let (before, rest) = text.split_at(text.len() - text.trim_start().len());
            (before, rest, rest.len())
        }
    };
    let start = safe(before).len();
    (safe(text).into_owned(), start..start + safe(&rest[..length]).len())
}
