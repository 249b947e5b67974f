//! `xdpfit asm`.

use std::io::Write;
use std::iter;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Snippet};
use anyhow::{Result, anyhow};
use serde_json::json;
use xdpfit_nfp::asm::{self, Diagnostic, Severity, Source};

use crate::cli::common::input::read_text;
use crate::cli::common::options::{Format, Target};
use crate::cli::common::output::{print_json, spare_inputs, stdout, write_file};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::{self, safe};
use crate::cli::diagnostic::renderer;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  xdpfit asm prog.uc -o prog.bin\n  xdpfit run prog.o --image prog.bin --pcap in.pcap"
)]
pub(crate) struct Args {
    /// The source, in the IXP/NFP assembly language
    source: PathBuf,
    /// Write the image here. Without this the source is only checked
    #[arg(short, long, value_name = "IMAGE")]
    output: Option<PathBuf>,
    /// Look here for `#include` files that are not beside the file that names them
    #[arg(short = 'I', long, value_name = "FOLDER")]
    include: Vec<PathBuf>,
    /// Define a name for the preprocessor, as 1 if there is no value
    #[arg(short = 'D', long, value_name = "NAME[=VALUE]")]
    define: Vec<String>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let profile = args.target.profile()?;
    let source = read_source(&args.source)?;
    spare_inputs(args.output.as_deref(), [&args.source])?;

    let mut failure = Status::Failed;
    let mut include = |name: &str, from: &str| {
        find_included(name, Path::new(from), &args.include).map_err(|error| {
            failure = Status::BadInput;
            format!("{error:#}")
        })
    };
    let assembly = asm::assemble([definitions(&args.define), source], &profile, &mut include);
    for diagnostic in &assembly.diagnostics {
        terminal::show(render(diagnostic));
    }
    if let Some((image, path)) = assembly.image.as_ref().zip(args.output.as_ref()) {
        write_file(path, &image.to_bytes())?;
    }

    let (file, words) = (args.source.display().to_string(), assembly.image.map(|image| image.words().len()));
    match (args.format, words) {
        (Format::Json, _) => {
            let diagnostics: Vec<_> = assembly.diagnostics.iter().map(to_json).collect();
            print_json(&json!({ "file": file, "nfp_insns": words, "diagnostics": diagnostics }))?;
        }
        (Format::Text, Some(words)) => {
            writeln!(stdout(), "{}: {words} of {} words", safe(&file), profile.code_store)?
        }
        (Format::Text, None) => terminal::error(format_args!("{file} was not assembled")),
    }
    Ok(if words.is_some() { Status::Success } else { failure })
}

fn read_source(path: &Path) -> Result<Source> {
    Ok(Source { name: path.display().to_string(), text: read_text(path)? })
}

fn find_included(name: &str, from: &Path, folders: &[PathBuf]) -> Result<Source> {
    let folders = from.parent().into_iter().chain(folders.iter().map(PathBuf::as_path));
    let path = folders.map(|folder| folder.join(name)).find(|path| path.is_file());
    read_source(
        &path.ok_or_else(|| {
            anyhow!("there is no file `{name}` beside this one, or in a folder given with -I")
        })?,
    )
}

fn definitions(arguments: &[String]) -> Source {
    let line = |argument: &String| {
        let (name, value) = argument.split_once('=').unwrap_or((argument, "1"));
        format!("#define {name} {value}\n")
    };
    Source { name: "the command line".to_owned(), text: arguments.iter().map(line).collect() }
}

fn render(diagnostic: &Diagnostic) -> String {
    let kinds = iter::once(AnnotationKind::Primary).chain(iter::repeat(AnnotationKind::Context));
    let snippets = diagnostic.excerpts.iter().zip(kinds).map(|(excerpt, kind)| {
        let [start, end] =
            [excerpt.span.start, excerpt.span.end].map(|offset| safe(&excerpt.text[..offset]).len());
        let label = Some(safe(&excerpt.label)).filter(|label| !label.is_empty());
        let snippet = Snippet::source(safe(&excerpt.text)).path(safe(&excerpt.file)).line_start(excerpt.line);
        snippet.annotation(kind.span(start..end).label(label))
    });
    let level = if diagnostic.severity == Severity::Error { Level::ERROR } else { Level::WARNING };
    let group = Group::with_title(level.primary_title(safe(&diagnostic.message)))
        .elements(snippets)
        .elements(diagnostic.help.iter().map(|help| Level::HELP.message(safe(help))));
    renderer().render(&[group]) + "\n"
}

fn to_json(diagnostic: &Diagnostic) -> serde_json::Value {
    let excerpts = diagnostic.excerpts.iter().map(|excerpt| {
        json!({ "file": excerpt.file, "line": excerpt.line, "text": excerpt.text, "label": excerpt.label })
    });
    json!({
        "severity": if diagnostic.severity == Severity::Error { "error" } else { "warning" },
        "message": diagnostic.message,
        "places": excerpts.collect::<Vec<_>>(),
        "help": diagnostic.help,
    })
}
