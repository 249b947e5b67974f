//! `xdpfit new`: writes the files of `templates/` under a project's name.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cli::common::options::Format;
use crate::cli::common::output::{cannot_write, print_json, stdout, write_file};
use crate::cli::common::status::Status;
use crate::cli::common::terminal::safe;

/// What stands for the project's name in the templates and their paths.
const PLACEHOLDER: &str = "my_project";

/// Cargo has folders of these names beside its binaries.
const RESERVED: [&str; 4] = ["build", "deps", "examples", "incremental"];

/// A path in the project, and its text.
type Template = (&'static str, &'static str);

macro_rules! template {
    ($path:literal, $source:literal) => {
        ($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $source)))
    };
}

const COMMON: &[Template] = &[
    (".gitignore", "/target\n"),
    template!(".github/workflows/offload.yml", "templates/common/offload.yml"),
    template!("README.md", "templates/common/README.md"),
    template!("tests/maps.json", "templates/common/maps.json"),
    template!("tests/packets.json", "templates/common/packets.json"),
];

const RUST: &[Template] = &[
    template!("Cargo.toml", "templates/rust/workspace.toml"),
    template!("app/Cargo.toml", "templates/rust/app.toml"),
    template!("app/src/main.rs", "templates/rust/app.rs"),
    template!("program/Cargo.toml", "templates/rust/program.toml"),
    template!("program/src/main.rs", "templates/rust/program.rs"),
    // A copy, so that the project needs nothing but crates.io.
    template!("xdp-prog/Cargo.toml", "templates/rust/xdp-prog.toml"),
    template!("xdp-prog/src/lib.rs", "xdp-prog/src/lib.rs"),
    template!("xdp-prog/src/counter.rs", "xdp-prog/src/counter.rs"),
    template!("xdp-prog/src/cursor.rs", "xdp-prog/src/cursor.rs"),
];

const C: &[Template] = &[
    template!("Makefile", "templates/c/Makefile"),
    template!("app.c", "templates/c/app.c"),
    template!("my_project.bpf.c", "templates/c/program.c"),
];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  xdpfit new demo && cd demo && xdpfit build")]
pub(crate) struct Args {
    /// A folder that is new or empty; the project is named after it
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The language of the program and of its user-space side
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    lang: Language,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Language {
    /// With aya
    #[default]
    Rust,
    /// With libbpf
    C,
}

impl Language {
    fn templates(self) -> impl Iterator<Item = &'static Template> {
        COMMON.iter().chain(match self {
            Self::Rust => RUST,
            Self::C => C,
        })
    }

    /// The words that differ in the common files.
    fn words(self) -> [(&'static str, &'static str); 5] {
        let either = |mark, rust, c| (mark, if self == Self::Rust { rust } else { c });
        [
            either("@PROGRAM@", "program/src/main.rs", "my_project.bpf.c"),
            either("@APP@", "app/src/main.rs", "app.c"),
            either("@BUILD_APP@", "cargo build", "make"),
            either("@RUN_APP@", "target/debug/my_project-app", "target/my_project-app"),
            either(
                "@INSTALL_TOOLS@",
                "rustup default 1.95.0",
                "sudo apt-get update && sudo apt-get install -y clang libbpf-dev",
            ),
        ]
    }
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let folder = &args.folder;
    let is_new = !folder.exists();
    ensure!(is_new || is_empty(folder)?, "{} is not empty; give a new folder", folder.display());
    fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
    let name = project_name(&fs::canonicalize(folder)?.file_name().unwrap_or_default().to_string_lossy());

    let fill = |text: &str| {
        let text =
            args.lang.words().iter().fold(text.to_owned(), |text, (mark, word)| text.replace(mark, word));
        text.replace(PLACEHOLDER, &name)
    };
    let files = Vec::from_iter(args.lang.templates().map(|(path, text)| (fill(path), fill(text))));
    write_all(folder, &files).inspect_err(|_| remove_all(folder, &files, is_new))?;

    match args.format {
        Format::Json => {
            let paths = Vec::from_iter(files.iter().map(|(path, _)| path));
            print_json(&serde_json::json!({ "name": name, "files": paths }))?;
        }
        Format::Text => {
            let folder = safe(&folder.to_string_lossy()).into_owned();
            writeln!(stdout(), "created `{name}`; next: cd {} && xdpfit build", shlex::try_quote(&folder)?)?;
        }
    }
    Ok(Status::Success)
}

/// A fresh clone of an empty repository counts.
fn is_empty(folder: &Path) -> Result<bool> {
    let mut entries = fs::read_dir(folder).with_context(|| cannot_write(folder))?;
    Ok(entries.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".git")))
}

/// A name that does for a package, a binary and part of an identifier.
fn project_name(folder: &str) -> String {
    let words = folder.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = Vec::from_iter(words).join("_").to_ascii_lowercase();
    let is_usable =
        name.starts_with(|first: char| first.is_ascii_alphabetic()) && !RESERVED.contains(&&*name);
    if is_usable { name } else { format!("filter_{name}").trim_end_matches('_').to_owned() }
}

fn write_all(folder: &Path, files: &[(String, String)]) -> Result<()> {
    for (path, text) in files {
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(folder)).with_context(|| cannot_write(&path))?;
        write_file(&path, text.as_bytes())?;
    }
    Ok(())
}

/// Takes back what has been written. The error that led here is the one worth reporting.
fn remove_all(folder: &Path, files: &[(String, String)], is_new: bool) {
    for top in files.iter().filter_map(|(path, _)| path.split('/').next()).map(|top| folder.join(top)) {
        let _ = fs::remove_file(&top).or_else(|_| fs::remove_dir_all(&top));
    }
    if is_new {
        let _ = fs::remove_dir(folder);
    }
}

#[test]
fn any_folder_gives_a_usable_name() {
    let names = ["My Filter-2", "3com", "build", "防火墙"].map(project_name);
    assert_eq!(names, ["my_filter_2", "filter_3com", "filter_build", "filter"]);
}
