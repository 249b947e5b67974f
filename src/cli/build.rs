//! `xdpfit build`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use xdpfit_bpf::Object;
use xdpfit_loader::Build;

use crate::build::{BuildError, Clang, Project, Toolchain};
use crate::cli::common::options::Format;
use crate::cli::common::output::{cannot_write, print_json, stdout, write_file};
use crate::cli::common::status::{Failure, Status};
use crate::cli::common::{input, terminal};

/// Where the objects go, under the project's top folder.
const OBJECTS: &str = "target/xdpfit";

const EXAMPLES: &str = "\
Examples:
  xdpfit build                     Build the project that this folder is in
  xdpfit build && xdpfit check target/xdpfit";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A folder of the project
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Build only this program: a Cargo binary, or the C file NAME.bpf.c
    #[arg(long, value_name = "NAME")]
    bin: Option<String>,
    /// Cargo features to turn on
    #[arg(long, value_name = "FEATURE,...")]
    features: Vec<String>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Serialize)]
struct Built {
    name: String,
    alu32: bool,
    path: PathBuf,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let project = Project::find(&args.folder).map_err(advise)?;
    let objects = match &project {
        Project::Rust { root, programs } => {
            let chosen = args.choose(programs, |program| program.binary.clone())?;
            let toolchain = Toolchain::fetch(root, &|step| terminal::note(step)).map_err(advise)?;
            build_each(root, &chosen, |&program, build| {
                let mut program = program.clone();
                program.cargo_arguments.extend(args.features.iter().map(|list| format!("--features={list}")));
                input::read_bytes(&toolchain.compile(&program, build).map_err(advise)?, Object::MAX_BYTES)
            })?
        }
        Project::C { root, sources } => {
            ensure!(args.features.is_empty(), "--features is for Rust; give clang its flags in BPF_CFLAGS");
            let (chosen, clang) = (args.choose(sources, |source| c_name(source))?, Clang::find()?);
            build_each(root, &chosen, |source, build| clang.compile(root, source, build).map_err(advise))?
        }
    };
    match args.format {
        Format::Json => {
            let first = objects.iter().find(|object| object.alu32).map(|object| &object.path);
            print_json(&serde_json::json!({ "object": first, "objects": objects }))?;
        }
        Format::Text => print_paths(&objects)?,
    }
    Ok(Status::Success)
}

impl Args {
    /// The programs to build, each with its name.
    fn choose<'a, P>(&self, programs: &'a [P], name: impl Fn(&P) -> String) -> Result<Vec<(String, &'a P)>> {
        let mut named = Vec::from_iter(programs.iter().map(|program| (name(program), program)));
        if let Some(wanted) = &self.bin {
            let known = Vec::from_iter(named.iter().map(|(name, _)| format!("`{name}`"))).join(", ");
            named.retain(|(name, _)| name == wanted);
            ensure!(!named.is_empty(), "there is no program `{wanted}`, only {known}");
        }
        let mut seen = BTreeSet::new();
        for (name, _) in &named {
            ensure!(seen.insert(name), "two programs are called `{name}`; rename one");
        }
        Ok(named)
    }
}

fn c_name(source: &Path) -> String {
    source.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".bpf.c").to_owned()
}

/// Writes no object until all have compiled, so the folder never mixes two versions of the source.
fn build_each<P>(
    root: &Path,
    programs: &[(String, P)],
    compile: impl Fn(&P, Build) -> Result<Vec<u8>>,
) -> Result<Vec<Built>> {
    let (folder, mut objects) = (root.join(OBJECTS), Vec::new());
    for (name, program) in programs {
        for build in Build::BOTH {
            let object = Built {
                name: name.clone(),
                alu32: build == Build::V3,
                path: folder.join(format!("{name}.{build}.o")),
            };
            terminal::note(format_args!("building {name} {}", object.variant()));
            objects.push((object, compile(program, build)?));
        }
    }
    fs::create_dir_all(&folder).with_context(|| cannot_write(&folder))?;
    objects.into_iter().map(|(object, bytes)| write_file(&object.path, &bytes).map(|()| object)).collect()
}

impl Built {
    fn variant(&self) -> &'static str {
        if self.alu32 { "with alu32" } else { "without alu32" }
    }
}

fn print_paths(objects: &[Built]) -> Result<()> {
    let here = std::env::current_dir()?;
    for object in objects {
        let path = object.path.strip_prefix(&here).unwrap_or(&object.path).to_string_lossy();
        writeln!(stdout(), "{}, {}", terminal::safe(&path), object.variant())?;
    }
    Ok(())
}

fn advise(error: BuildError) -> anyhow::Error {
    match error {
        BuildError::NotCompiled(_) => Failure(error.to_string()).into(),
        BuildError::NoProject(_) => anyhow::anyhow!("{error}\nhelp: start a project with `xdpfit new DIR`"),
        other => other.into(),
    }
}
