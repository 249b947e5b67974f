//! Messages about a program in the style of rustc: a code, the source line, the reason and a fix.
//!
//! Where the object has no source text, the instruction stands in for the line.

mod user_lines;

use std::io::{self, IsTerminal};
use std::iter;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{Annotation, AnnotationKind, Group, Renderer, Snippet};
use xdpfit_bpf::{Program, Slot, SourceLine};
use xdpfit_driver_model::Guide;
use xdpfit_verifier_sim::{Refusal, advise};

use crate::cli::common::status::Failure;
use crate::cli::common::terminal::{self, safe};

pub(crate) use self::user_lines::{Position, UserLines};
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
        let code = refusal.reason.category().code();
        let usual_fix = || Some(Guide::all().find(|guide| guide.code == code)?.fix.as_str());
        Self {
            level: Level::ERROR,
            code,
            message: refusal.reason.to_string(),
            labels: [(refusal.slot, String::new())].into_iter().chain(cause).collect(),
            notes: Vec::new(),
            helps: refusal.hint().or_else(usual_fix).map(str::to_owned).into_iter().collect(),
        }
    }
}

/// Shows why the verifier refused `program` of `file`, and gives the error that sums it up (status 1).
pub(crate) fn refused(file: &Path, program: &Program, refusal: &Refusal) -> anyhow::Error {
    terminal::show(Diagnostic::of_refusal(program, refusal).render(file, program));
    let outcome = if refusal.is_unsupported() { "cannot be verified" } else { "is refused by the verifier" };
    Failure(format!("{}: `{}` {outcome}", file.display(), program.name)).into()
}

/// The advice for each language that `program` may have been written in.
pub(crate) fn for_language(program: &Program, c: Option<&str>, rust: Option<&str>) -> Vec<String> {
    let source = program.lines.values().next().map_or("", |line| &line.file);
    let languages =
        [("C", c, source.ends_with(".rs")), ("Rust", rust, source.ends_with(".c") || source.ends_with(".h"))];
    let fitting = languages.into_iter().filter(|&(_, _, is_other)| !is_other);
    fitting.filter_map(|(language, advice, _)| Some(format!("in {language}: {}", advice?))).collect()
}

impl Diagnostic {
    /// A refusal of `program`, with the check that did not count and the edit that helps, where those are known.
    pub(crate) fn of_refusal(program: &Program, refusal: &Refusal) -> Self {
        let mut diagnostic = Self::from(refusal);
        if let Some(advice) = advise(program, refusal) {
            let [c, rust] = [&advice.c, &advice.rust].map(|code| format!("`{code}`"));
            diagnostic.labels.splice(1.., advice.labels);
            diagnostic.notes.push(advice.why.to_owned());
            diagnostic.helps =
                [vec![advice.fix.to_owned()], for_language(program, Some(&c), Some(&rust))].concat();
        }
        diagnostic
    }

    /// The text for standard error, in colour if that is a terminal.
    pub(crate) fn render(&self, file: &Path, program: &Program) -> String {
        self.render_with(&UserLines::new(file, program))
    }

    /// The same, for one of many.
    pub(crate) fn render_with(&self, lines: &UserLines<'_>) -> String {
        let (file, program) = (lines.file.display(), lines.program);
        let kinds = [AnnotationKind::Primary].into_iter().chain(iter::repeat(AnnotationKind::Context));
        let labels =
            self.labels.iter().zip(kinds).map(|((slot, remark), kind)| Label { slot: *slot, remark, kind });
        let labels: Vec<_> = labels.collect();
        let source: Option<Vec<_>> = labels.iter().map(|label| label.in_source(lines)).collect();

        let place = match labels.first().map(|label| label.slot) {
            None => format!("in `{}` of {file}", program.name),
            Some(slot) if source.is_some() => {
                format!("instruction {slot} of {file}: {}", listing(program, slot))
            }
            Some(slot) => format!("instruction {slot} of {file}, in `{}`", program.function_at(slot).name),
        };
        let library = labels.first().and_then(|label| library_note(&lines.at(label.slot)?));
        let notes =
            library.iter().chain([&place]).chain(&self.notes).map(|note| Level::NOTE.message(safe(note)));
        let helps = self.helps.iter().map(|help| Level::HELP.message(safe_lines(help)));
        let title = self.level.clone().primary_title(safe(&self.message));
        let group = Group::with_title(if self.code.is_empty() { title } else { title.id(self.code) })
            .elements(source.unwrap_or_else(|| vec![in_bytecode(&labels, program)]))
            .elements(notes.chain(helps));

        renderer().render(&[group]) + "\n"
    }
}

fn library_note(position: &Position<'_>) -> Option<String> {
    let SourceLine { file, line, text, .. } = position.library?;
    let text = if text.trim().is_empty() { String::new() } else { format!(": {}", text.trim()) };
    let doubt = if position.is_guess {
        " (no DWARF says from which call, so the nearest line of yours is shown)"
    } else {
        ""
    };
    Some(format!("the code is a library's{doubt}, at {file}:{line}{text}"))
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
    fn in_source(&self, lines: &UserLines<'_>) -> Option<Snippet<'a, Annotation<'a>>> {
        let (line, program) = (lines.at(self.slot)?.line, lines.program);
        let (text, span) = match line.text.trim_end() {
            "" => highlight(&listing(program, self.slot), 0),
            text => highlight(text, line.column),
        };
        let snippet =
            Snippet::source(text).path(safe(&line.file).into_owned()).line_start(line.line as usize);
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
