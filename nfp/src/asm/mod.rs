//! An assembler for the IXP/NFP assembly language, and the way back from an image to source.
//!
//! [`assemble`] lists the stages. Each statement is one word, so addresses are known before registers
//! are. That lets one parser read every instruction twice: first to learn which registers it mentions,
//! and again, once those have places, to encode it. `docs/assembler.md` describes the language.
//!
//! The modules import in one direction: `diagnostic`, `lexer`, `expr` and `statement` are at the bottom, then
//! `program` and `operand`, then the stages.

mod allocate;
mod banks;
mod builder;
mod diagnostic;
mod expand;
mod expr;
mod flow;
mod instruction;
mod lexer;
mod listing;
mod lower;
mod operand;
mod preprocess;
mod program;
mod statement;
mod structured;
mod transfer;
mod warnings;

use std::collections::BTreeSet;

use banks::Banks;
pub use diagnostic::{Diagnostic, Excerpt, Severity, Source};
use diagnostic::{Message, Outcome, SourceMap};
use instruction::Draft;
use lexer::Line;
use listing::ends_with_padding;
pub use listing::to_source;
pub use preprocess::Include;
use program::Program;
use statement::Statement;

use crate::{Image, Insn, PADDING_WORDS, Profile, Trust, hazard};

/// What came of a source.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Assembly {
    /// The image, unless there were errors.
    pub image: Option<Image>,
    /// The errors and warnings.
    pub diagnostics: Vec<Diagnostic>,
}

/// Assembles `files`, read one after another as one program, for the profile's start address.
///
/// ```
/// use xdpfit_nfp::asm::{Source, assemble};
///
/// let text = "br[firmware_done#], defer[1] \n immed[gprA_0, 0x11, <<16]";
/// let source = Source { name: "pass.uc".to_owned(), text: text.to_owned() };
/// let assembly = assemble([source], &Default::default(), &mut |_, _| Err("no files here".to_owned()));
/// assert_eq!(assembly.image.unwrap().words().len(), 10);
/// ```
pub fn assemble(
    files: impl IntoIterator<Item = Source>,
    profile: &Profile,
    include: &mut Include,
) -> Assembly {
    let mut sources = SourceMap::default();
    let image = stages(files.into_iter().collect(), profile, include, &mut sources)
        .map_err(|error| sources.report(error))
        .ok();
    Assembly { image: image.filter(|_| !sources.has_errors()), diagnostics: sources.into_diagnostics() }
}

fn stages(
    files: Vec<Source>,
    profile: &Profile,
    include: &mut Include,
    sources: &mut SourceMap,
) -> Outcome<Image> {
    let lines = preprocess::run(files, include, sources)?;
    let (program, drafts, banks) = lower(&lines, profile, sources)?;
    let assignment = allocate::run(&program, &drafts, &banks, sources)?;
    let words =
        each_statement(&program, sources, |statement| instruction::encode(&program, statement, &assignment))?;
    let image = pad(words);
    check(&image, &program, sources);
    Ok(image)
}

/// Lowers the lines to statements, and sorts their registers into banks.
///
/// The instructions made for a condition take its registers as they are. If the program's own
/// instructions turn out to forbid that, a second attempt copies one of them.
fn lower<'a>(
    lines: &[Line],
    profile: &'a Profile,
    sources: &mut SourceMap,
) -> Outcome<(Program<'a>, Vec<Draft>, Banks)> {
    let mut copies = BTreeSet::new();
    loop {
        let program = lower::run(lines, profile, sources, &copies)?;
        let drafts = each_statement(&program, sources, |statement| instruction::draft(&program, statement))?;
        warnings::captures(&program, &drafts, sources);
        let (banks, clashes) = banks::assign(&program, &drafts)?;
        if clashes.is_empty() {
            return Ok((program, drafts, banks));
        }
        copies.extend(clashes);
    }
}

/// Reports the error of every statement that has one, rather than only the first.
fn each_statement<T>(
    program: &Program,
    sources: &mut SourceMap,
    read: impl Fn(&Statement) -> Outcome<T>,
) -> Outcome<Vec<T>> {
    let (mut values, mut last_error) = (Vec::new(), None);
    for statement in &program.statements {
        match read(statement) {
            Ok(value) => values.push(value),
            Err(error) => last_error.replace(error).into_iter().for_each(|earlier| sources.report(earlier)),
        }
    }
    last_error.map_or(Ok(values), Err)
}

fn pad(mut words: Vec<u64>) -> Image {
    if !ends_with_padding(&words) {
        words.extend([Insn::NOP.encode(); PADDING_WORDS]);
    }
    Image::from_words(words.into_iter().map(crate::image::with_ecc).collect())
}

/// What would make the instructions misbehave anywhere is an error. What only keeps them from being an
/// offloaded program is a warning, so that fragments and firmware routines can be assembled.
fn check(image: &Image, program: &Program, sources: &mut SourceMap) {
    let mut report = |word: usize, text: String, is_error: bool| {
        let place = program.statements[word.min(program.statements.len() - 1)].place;
        let message = if is_error && !program.unchecked {
            Message::error(place, text)
        } else {
            Message::warning(place, text)
        };
        sources.report(message);
    };
    for violation in hazard::check(image, program.profile, Trust::Settled) {
        report(violation.word, violation.hazard.to_string(), violation.hazard.breaks_the_pipeline());
    }
    let (length, limit) = (image.words().len(), program.profile.code_store);
    if length > limit {
        let text = format!("the image has {length} words with its padding, but the code store holds {limit}");
        report(limit.saturating_sub(PADDING_WORDS), text, true);
    }
}
