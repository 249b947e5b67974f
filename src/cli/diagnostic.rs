//! Messages about a program in the style of rustc: a code, the source line, the reason and a fix.
//!
//! Where the object has no source text, the instruction stands in for the line.

use std::io::{self, IsTerminal};
use std::iter;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{Annotation, AnnotationKind, Group, Renderer, Snippet};
use xdpfit_bpf::{Program, Slot};
use xdpfit_verifier_sim::Refusal;

use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{self, safe};

pub(crate) use annotate_snippets::Level;

/// One message. Its strings may hold anything: they are made safe as they are rendered.
#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    pub(crate) level: Level<'static>,
    /// What `xdpfit explain` takes, or nothing.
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
        let kinds = [AnnotationKind::Primary].into_iter().chain(iter::repeat(AnnotationKind::Context));
        let labels =
            self.labels.iter().zip(kinds).map(|((slot, remark), kind)| Label { slot: *slot, remark, kind });
        let labels: Vec<_> = labels.collect();
        let source: Option<Vec<_>> = labels.iter().map(|label| label.in_source(program)).collect();

        let file = file.display();
        let place = match labels.first().map(|label| label.slot) {
            None => format!("in `{}` of {file}", program.name),
            Some(slot) if source.is_some() => {
                format!("instruction {slot} of {file}: {}", listing(program, slot))
            }
            Some(slot) => format!("instruction {slot} of {file}, in `{}`", program.function_at(slot).name),
        };
        let notes = [&place].into_iter().chain(&self.notes).map(|note| Level::NOTE.message(safe(note)));
        let helps = self.helps.iter().map(|help| Level::HELP.message(safe_lines(help)));
        let title = self.level.clone().primary_title(safe(&self.message));
        let group = Group::with_title(if self.code.is_empty() { title } else { title.id(self.code) })
            .elements(source.unwrap_or_else(|| vec![in_bytecode(&labels, program)]))
            .elements(notes.chain(helps));

        renderer().render(&[group]) + "\n"
    }
}

/// Draws in colour if standard error is a terminal.
pub(crate) fn renderer() -> Renderer {
    let in_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    if in_colour { Renderer::styled() } else { Renderer::plain() }
}

struct Label<'a> {
    slot: Slot,
    remark: &'a str,
    kind: AnnotationKind,
}

impl<'a> Label<'a> {
    fn annotation(&self, span: Range<usize>) -> Annotation<'a> {
        self.kind.span(span).label(Some(safe(self.remark)).filter(|remark| !remark.is_empty()))
    }

    /// The label on its source line, if the object says which that is.
    fn in_source(&self, program: &'a Program) -> Option<Snippet<'a, Annotation<'a>>> {
        let line = program.line_at(self.slot)?;
        let (text, span) = match line.text.trim_end() {
            "" => highlight(&listing(program, self.slot), 0),
            text => highlight(text, line.column),
        };
        let snippet = Snippet::source(text).path(safe(&line.file)).line_start(line.line as usize);
        Some(snippet.annotation(self.annotation(span)))
    }
}

/// The labels on a listing that is numbered by slot. The renderer folds the lines between them.
fn in_bytecode<'a>(labels: &[Label<'a>], program: &Program) -> Snippet<'a, Annotation<'a>> {
    let slots = labels.iter().map(|label| label.slot.0);
    let (first, last) = (slots.clone().min().unwrap_or(0), slots.max().unwrap_or(0));
    let (mut text, mut annotations) = (String::new(), Vec::new());
    for slot in (first..=last).map(Slot) {
        let start = text.len();
        text += &safe(&listing(program, slot));
        let here = labels.iter().filter(|label| label.slot == slot);
        annotations.extend(here.map(|label| label.annotation(start..text.len())));
        text.push('\n');
    }
    Snippet::source(text).line_start(first as usize).annotations(annotations)
}

fn listing(program: &Program, slot: Slot) -> String {
    program.code.get(slot).map(|insn| program.describe(insn)).unwrap_or_default()
}

fn safe_lines(text: &str) -> String {
    text.lines().map(safe).collect::<Vec<_>>().join("\n")
}

/// `text` made safe, and the part to underline: the word at `column`, or all of it if that is 0.
fn highlight(text: &str, column: u32) -> (String, Range<usize>) {
    let at_column = (column as usize).checked_sub(1).and_then(|column| text.split_at_checked(column));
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
    // The renderer expands tabs itself, and counts each as one column.
    let shown = |text: &str| Vec::from_iter(text.split('\t').map(safe)).join("\t");
    let start = shown(before).len();
    (shown(text), start..start + shown(&rest[..length]).len())
}
