//! Where each token came from, and messages that say so.
//!
//! A token's [`Span`] is a span of a file together with the expansion that produced this copy of it.
//! Expansions form a tree, so a message's backtrace is the path to the root.

use std::ops::Range;

/// Of each severity. One mistake in a macro can be expanded thousands of times.
const MAX_DIAGNOSTICS: usize = 20;
/// Of a longer backtrace, only both ends are kept.
const MAX_BACKTRACE: usize = 8;

/// A source file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// What diagnostics call it.
    pub name: String,
    /// Its text.
    pub text: String,
}

/// How much a diagnostic matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// There is no image.
    Error,
    /// The image may not be what was meant.
    Warning,
}

/// A line of source with part of it pointed out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Excerpt {
    /// The file's name.
    pub file: String,
    /// The line's number, from 1.
    pub line: usize,
    /// The whole line.
    pub text: String,
    /// The bytes of `text` in question.
    pub span: Range<usize>,
    /// What to say about them, if anything.
    pub label: String,
}

/// An error or a warning.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// Which of the two.
    pub severity: Severity,
    /// What is wrong.
    pub message: String,
    /// The lines involved, if any are. The first is the main one, and each is followed by the macro calls, loops and
    /// inclusions that led to it, innermost first.
    pub excerpts: Vec<Excerpt>,
    /// What to do about it.
    pub help: Option<String>,
}

/// One use of a macro, iteration of a loop or inclusion of a file. The default is the main file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Expansion(u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) file: u32,
    pub(super) start: u32,
    pub(super) end: u32,
    pub(super) expansion: Expansion,
}

impl Span {
    /// From the start of this to the end of `last`, which is on the same line.
    pub(super) fn to(self, last: Span) -> Span {
        Span { end: last.end.max(self.end), ..self }
    }
}

/// A failure that ends the assembly. Others are reported to [`SourceMap`], and the stage goes on.
pub(super) type Outcome<T> = Result<T, Message>;

/// A diagnostic whose places have not been looked up yet.
#[derive(Clone, Debug)]
pub(super) struct Message {
    severity: Severity,
    text: String,
    places: Vec<(Span, String)>,
    help: Option<String>,
}

impl Message {
    pub(super) fn error(place: Span, text: impl Into<String>) -> Message {
        Message {
            severity: Severity::Error,
            text: text.into(),
            places: vec![(place, String::new())],
            help: None,
        }
    }

    /// An error about the program as a whole.
    pub(super) fn unplaced(text: impl Into<String>) -> Message {
        Message { places: Vec::new(), ..Message::error(Span::default(), text) }
    }

    pub(super) fn warning(place: Span, text: impl Into<String>) -> Message {
        Message { severity: Severity::Warning, ..Message::error(place, text) }
    }

    /// Says something about the main place.
    pub(super) fn label(mut self, label: impl Into<String>) -> Message {
        self.places[0].1 = label.into();
        self
    }

    pub(super) fn also(mut self, place: Span, label: impl Into<String>) -> Message {
        self.places.push((place, label.into()));
        self
    }

    pub(super) fn help(self, help: impl Into<String>) -> Message {
        Message { help: Some(help.into()), ..self }
    }
}

/// What started an expansion.
pub(super) enum Cause {
    Macro(std::rc::Rc<str>),
    Loop,
    Include,
}

/// The files and expansions so far, and the diagnostics.
#[derive(Default)]
pub(super) struct SourceMap {
    files: Vec<Source>,
    /// The site and cause of each expansion but the main file.
    expansions: Vec<(Span, Cause)>,
    diagnostics: Vec<Diagnostic>,
}

impl SourceMap {
    /// Keeps a file, with its line ends made uniform, and gives its number.
    pub(super) fn add(&mut self, Source { name, text }: Source) -> u32 {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        self.files.push(Source { name, text });
        self.files.len() as u32 - 1
    }

    pub(super) fn file(&self, file: u32) -> &Source {
        &self.files[file as usize]
    }

    pub(super) fn expand(&mut self, site: Span, cause: Cause) -> Expansion {
        self.expansions.push((site, cause));
        Expansion(self.expansions.len() as u32)
    }

    /// The expansions that enclose `innermost`, from that one outward, without the main file.
    fn chain(&self, innermost: Expansion) -> impl Iterator<Item = (Expansion, &(Span, Cause))> {
        let entry = |expansion: Expansion| {
            Some((expansion, self.expansions.get(expansion.0.checked_sub(1)? as usize)?))
        };
        std::iter::successors(entry(innermost), move |(_, (site, _))| entry(site.expansion))
    }

    /// The macro uses and loop iterations that enclose `innermost`, then the main file. Each has labels of its own.
    pub(super) fn label_scopes(&self, innermost: Expansion) -> impl Iterator<Item = Expansion> {
        let scopes = self.chain(innermost).filter(|(_, (_, cause))| !matches!(cause, Cause::Include));
        scopes.map(|(expansion, _)| expansion).chain([Expansion::default()])
    }

    /// The innermost use of a macro that encloses `innermost`, with the macro's name.
    pub(super) fn enclosing_macro(&self, innermost: Expansion) -> Option<(Expansion, &str)> {
        self.chain(innermost).find_map(|(expansion, (_, cause))| match cause {
            Cause::Macro(name) => Some((expansion, &**name)),
            _ => None,
        })
    }

    pub(super) fn is_within(&self, inner: Expansion, outer: Expansion) -> bool {
        self.chain(inner).any(|(expansion, _)| expansion == outer)
    }

    pub(super) fn report(&mut self, message: Message) {
        if self.diagnostics.iter().filter(|known| known.severity == message.severity).count()
            >= MAX_DIAGNOSTICS
        {
            return;
        }
        let mut excerpts = Vec::new();
        for (place, label) in message.places {
            excerpts.push(self.excerpt(place, label));
            let backtrace: Vec<_> = self.chain(place.expansion).collect();
            let omitted = MAX_BACKTRACE / 2..backtrace.len().saturating_sub(MAX_BACKTRACE / 2);
            for (_, (_, (site, cause))) in
                backtrace.iter().enumerate().filter(|(depth, _)| !omitted.contains(depth))
            {
                let excerpt = self.excerpt(
                    *site,
                    match cause {
                        Cause::Macro(name) => format!("in this use of macro `{name}`"),
                        Cause::Loop => "in this loop".to_owned(),
                        Cause::Include => "in the file included here".to_owned(),
                    },
                );
                if !excerpts.contains(&excerpt) {
                    excerpts.push(excerpt);
                }
            }
        }
        let diagnostic =
            Diagnostic { severity: message.severity, message: message.text, excerpts, help: message.help };
        if !self.diagnostics.contains(&diagnostic) {
            self.diagnostics.push(diagnostic);
        }
    }

    fn excerpt(&self, place: Span, label: String) -> Excerpt {
        let Source { name, text } = self.file(place.file);
        let (start, end) = (place.start as usize, place.end as usize);
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let line_end = text[start..].find('\n').map_or(text.len(), |newline| start + newline);
        Excerpt {
            file: name.clone(),
            line: 1 + text[..start].matches('\n').count(),
            text: text[line_start..line_end].to_owned(),
            span: start - line_start..end.min(line_end) - line_start,
            label,
        }
    }

    pub(super) fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(|diagnostic| diagnostic.severity == Severity::Error)
    }

    pub(super) fn into_diagnostics(self) -> Vec<Diagnostic> {
        self.diagnostics
    }
}
