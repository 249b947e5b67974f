//! `xdpfit opt`.

mod settings;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use xdpfit_bpf::{Object, ObjectEditor, Program};
use xdpfit_nfp::Profile;
use xdpfit_offload::rewrite::{self, Optimized, Rewritten};
use xdpfit_offload::{Assessment, Rule};

use self::settings::Setting;
use crate::cli::common::input;
use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output::{print_json, rewrite_file, stdout};
use crate::cli::common::status::{Failure, Status};
use crate::cli::common::terminal::{self, safe};
use crate::cli::report::batch::Input;
use crate::cli::report::problem::Problem;

const EXAMPLES: &str = "\
Examples:
  xdpfit opt prog.o -o small.o                          Same behaviour, fewer words
  xdpfit opt prog.o -o card.o --port                    Also share per-CPU counters, freeze .rodata, ...
  xdpfit opt prog.o -o card.o --port --set limit=1500   ... with a `const volatile` setting changed";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// An object, or the name of a built-in program
    file: PathBuf,
    /// Where to write the result, in the format of FILE
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Also make the changes that user space can notice, and print each
    #[arg(long)]
    port: bool,
    /// Give a `const volatile` variable, or a `variable.member`, this value before it is frozen: a number, true, false, or hex:BYTES
    #[arg(long, value_name = "NAME=VALUE", requires = "port")]
    set: Vec<Setting>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Serialize)]
struct Row<'a> {
    file: &'a str,
    name: &'a str,
    offloadable: bool,
    bpf_insns_before: usize,
    bpf_insns: usize,
    /// None if the driver makes no image.
    driver_insns_before: Option<u32>,
    driver_insns: Option<u32>,
    packets_compared: usize,
    diagnostics: Vec<Problem>,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let (path, profile) = (&args.file, args.target.profile()?);
    let bytes = input::read_object(path)?;
    let inputs = args.selection.programs_in(path, &bytes)?;
    let file = path.display().to_string();
    let input = Input { file: &file, bytes: &bytes, programs: &inputs };
    let job = Job { input, is_raw: args.selection.raw, port: args.port, settings: &args.set };
    let (optimized, output) = job.run(&profile)?;
    if let Some(output) = &output {
        rewrite_file(&args.output, output, path)?;
    }

    let rows = job.rows(&optimized, &profile);
    let changes =
        Vec::from_iter(optimized.changes.iter().filter(|_| output.is_some()).map(ToString::to_string));
    rows.iter().flat_map(|row| &row.diagnostics).for_each(|problem| terminal::show(&problem.rendered));
    match args.format {
        Format::Json => print_json(
            &serde_json::json!({ "programs": rows, "changes": changes, "written": output.is_some() }),
        )?,
        Format::Text if output.is_some() => {
            for line in changes.into_iter().chain(rows.iter().map(Row::summary)) {
                writeln!(stdout(), "{}", safe(&line))?;
            }
        }
        Format::Text => {}
    }
    for map in job.maps_held_by_others(&optimized) {
        terminal::note(format_args!(
            "`{}` stays as it is, since code that is not being rewritten uses it",
            safe(&map)
        ));
    }
    let mut problems = rows.iter().flat_map(|row| &row.diagnostics);
    let unless = if !args.port && problems.all(Problem::has_remedy) { " without `--port`" } else { "" };
    ensure!(
        output.is_some(),
        Failure(format!("{file} cannot be mended{unless}, so {} was not written", args.output.display()))
    );
    Ok(if rows.iter().all(|row| row.offloadable) { Status::Success } else { Status::Failed })
}

/// For `load --opt`: the object with `program` rewritten, and that program. If it cannot be mended, it is an error.
pub(crate) fn on_the_way_in(
    path: &Path,
    bytes: &[u8],
    selection: &Selection,
    program: Program,
    profile: &Profile,
) -> Result<(Vec<u8>, Program)> {
    let file = path.display().to_string();
    let input = Input { file: &file, bytes, programs: &[program] };
    let job = Job { input, is_raw: selection.raw, port: false, settings: &[] };
    let (mut optimized, output) = job.run(profile)?;
    let row = job.rows(&optimized, profile).remove(0);
    let Some(output) = output else {
        row.diagnostics.iter().for_each(|problem| terminal::show(&problem.rendered));
        return Err(Failure(format!("{file} cannot be mended; nothing was loaded")).into());
    };
    terminal::note(row.summary());
    Ok((output, optimized.programs.remove(0).program))
}

impl<'a> Row<'a> {
    fn new(file: &'a str, input: &'a Program, result: &Rewritten, problems: Vec<Problem>) -> Self {
        let words = |assessment: &Assessment| assessment.image_size().map(|size| size.words);
        Self {
            file,
            name: &input.name,
            offloadable: result.after.works(),
            bpf_insns_before: input.code.len(),
            bpf_insns: result.program.code.len(),
            driver_insns_before: words(&result.before),
            driver_insns: words(&result.after),
            packets_compared: result.packets_compared,
            diagnostics: problems_left(file, result, problems),
        }
    }

    fn summary(&self) -> String {
        let [before, after] = [self.driver_insns_before, self.driver_insns]
            .map(|words| words.map_or("refused".to_owned(), |words| words.to_string()));
        format!(
            "{}: {before} -> {after} words ({} -> {} BPF instructions)",
            self.name, self.bpf_insns_before, self.bpf_insns
        )
    }
}

/// What was not mended, shown at the input's instructions wherever the input has the same problem.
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

struct Job<'a> {
    input: Input<'a>,
    is_raw: bool,
    port: bool,
    settings: &'a [Setting],
}

impl<'a> Job<'a> {
    /// What became of the programs and, if each is mended, the new file.
    fn run(&self, profile: &Profile) -> Result<(Optimized, Option<Vec<u8>>)> {
        self.try_run(profile).with_context(|| self.input.file.to_owned())
    }

    fn rows(&self, optimized: &Optimized, profile: &Profile) -> Vec<Row<'a>> {
        let before = Vec::from_iter(optimized.programs.iter().map(|result| result.before.clone()));
        let Input { file, programs, .. } = self.input;
        // The only remedy that is left to recommend is `--port`.
        let problems = if self.port || optimized.programs.iter().all(|result| result.after.works()) {
            let plain = |(program, before)| Problem::with_remedies(file, program, before, &[]);
            programs.iter().zip(&before).map(plain).collect()
        } else {
            Problem::of_each(&self.input, profile, &before)
        };
        let row = |((input, result), problems)| Row::new(file, input, result, problems);
        programs.iter().zip(&optimized.programs).zip(problems).map(row).collect()
    }

    /// The maps that are still at fault, and that porting had to leave to the object's other code.
    fn maps_held_by_others(&self, optimized: &Optimized) -> BTreeSet<String> {
        let foreign = self.input.foreign_maps().unwrap_or_default();
        let held = Vec::from_iter(foreign.iter().map(|map| &self.input.programs[0].maps[map.index()].name));
        let at_fault = optimized.programs.iter().flat_map(|result| {
            result
                .after
                .findings
                .iter()
                .filter_map(|finding| Some(&result.program.maps[finding.map?.index()].name))
        });
        at_fault.filter(|name| self.port && held.contains(name)).cloned().collect()
    }

    fn try_run(&self, profile: &Profile) -> Result<(Optimized, Option<Vec<u8>>)> {
        let (bytes, mut programs) = (self.input.bytes, self.input.programs.to_vec());
        let editor = Object::is_elf(bytes).then(|| ObjectEditor::new(bytes)).transpose()?;
        let mut options = rewrite::Options::default();
        options.port = self.port;
        options.foreign_maps = self.input.foreign_maps()?;
        let variables = editor.as_ref().map(ObjectEditor::variables).transpose()?.unwrap_or_default();
        settings::apply(self.settings, &variables, &mut programs)?;

        let optimized = rewrite::optimize(&programs, profile, &options).map_err(|mismatch| {
            Failure(format!(
                "{mismatch}, so nothing was written. Unless it reads uninitialized stack or uses a pointer as a number, \
                 this is a fault in xdpfit. The packet was {}",
                hex::encode(&mismatch.packet)
            ))
        })?;
        let is_mended = |after: &Assessment| {
            after.refusal.is_none() && after.findings.iter().all(|finding| finding.rule == Rule::CodeStore)
        };
        if !optimized.programs.iter().all(|result| is_mended(&result.after)) {
            return Ok((optimized, None));
        }
        let results = Vec::from_iter(optimized.programs.iter().map(|result| result.program.clone()));
        let output = match editor {
            Some(editor) => checked(editor.write(&results, &results[0].maps)?, &results)?,
            None if self.is_raw => results[0].code.encode()?,
            None => results[0].to_string().into_bytes(),
        };
        Ok((optimized, Some(output)))
    }
}

/// Links the new object as a loader will, to be sure that it holds the programs that were verified.
fn checked(bytes: Vec<u8>, programs: &[Program]) -> Result<Vec<u8>> {
    let object = Object::parse(&bytes).context("the new object cannot be read back")?;
    for program in programs {
        let is_same = |linked: &Program| {
            (&linked.name, &linked.code, &linked.maps) == (&program.name, &program.code, &program.maps)
        };
        ensure!(object.programs.iter().any(is_same), "`{}` does not link as it was written", program.name);
    }
    Ok(bytes)
}
