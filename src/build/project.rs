//! Finding the programs of a project.

use std::fs;
use std::path::{Path, PathBuf};

use cargo_metadata::{DependencyKind, Metadata, MetadataCommand, Package};

use super::{BuildError, Result, in_file};

/// aya's library for programs, under its present and its former name.
const AYA_CRATES: [&str; 2] = ["aya-ebpf", "aya-bpf"];

/// Where C programs are looked for.
const C_FOLDERS: [&str; 4] = ["", "src", "bpf", "src/bpf"];

/// A folder with at least one BPF program.
#[derive(Clone, Debug)]
pub enum Project {
    /// A Cargo workspace.
    Rust {
        /// Its top folder.
        root: PathBuf,
        /// Each binary of each package that depends on aya's library for programs.
        programs: Vec<RustProgram>,
    },
    /// A folder with `*.bpf.c` files, in it or in its `src`, `bpf` or `src/bpf`.
    C {
        /// That folder.
        root: PathBuf,
        /// The files, relative to it.
        sources: Vec<PathBuf>,
    },
}

/// One binary of a Cargo package, and how to build it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RustProgram {
    /// The package's `Cargo.toml`.
    pub manifest: PathBuf,
    /// The binary's name.
    pub binary: String,
    /// Where Cargo keeps its files.
    pub target_folder: PathBuf,
    /// Further arguments for Cargo, such as `--features=log`.
    pub cargo_arguments: Vec<String>,
    /// Flags for rustc in every crate. The environment's are for the host, and are not used.
    pub rustflags: Vec<String>,
    /// Further arguments for bpf-linker.
    pub linker_arguments: Vec<String>,
}

impl Project {
    /// The project that `folder` is in.
    pub fn find(folder: &Path) -> Result<Self> {
        let start = fs::canonicalize(folder).map_err(in_file(folder))?;
        for root in start.ancestors() {
            if let Some(project) = Self::rust(root)?.or_else(|| Self::c(root)) {
                return Ok(project);
            }
        }
        Err(BuildError::NoProject(start))
    }

    /// Its top folder.
    pub fn root(&self) -> &Path {
        let (Self::Rust { root, .. } | Self::C { root, .. }) = self;
        root
    }

    fn rust(folder: &Path) -> Result<Option<Self>> {
        let Some(workspace) = read_workspace(folder)? else { return Ok(None) };
        let (root, mut programs) = (PathBuf::from(&workspace.workspace_root), programs_of(&workspace));
        // Until 2024, aya's template kept `NAME-ebpf` outside the workspace.
        if programs.is_empty() {
            for name in names_in(&root, "-ebpf") {
                programs.extend(read_workspace(&root.join(name))?.iter().flat_map(programs_of));
            }
        }
        Ok((!programs.is_empty()).then_some(Self::Rust { root, programs }))
    }

    fn c(root: &Path) -> Option<Self> {
        let in_folder = |folder| {
            names_in(&root.join(folder), ".bpf.c").into_iter().map(move |name| Path::new(folder).join(name))
        };
        let sources = Vec::from_iter(C_FOLDERS.into_iter().flat_map(in_folder));
        (!sources.is_empty()).then(|| Self::C { root: root.to_owned(), sources })
    }
}

/// The names in `folder` that end in `suffix`, in order, less the hidden ones that editors leave.
fn names_in(folder: &Path, suffix: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| name.ends_with(suffix) && !name.starts_with('.')));
    names.sort();
    names
}

fn read_workspace(folder: &Path) -> Result<Option<Metadata>> {
    let manifest = folder.join("Cargo.toml");
    if !manifest.is_file() {
        return Ok(None);
    }
    MetadataCommand::new().manifest_path(&manifest).no_deps().exec().map(Some).map_err(|error| match error {
        cargo_metadata::Error::Io(cause) => BuildError::Tool(format!("cannot run cargo: {cause}")),
        other => BuildError::Manifest {
            manifest,
            message: Vec::from_iter(other.to_string().split_whitespace()).join(" "),
        },
    })
}

fn programs_of(workspace: &Metadata) -> Vec<RustProgram> {
    let mut programs = Vec::new();
    for package in workspace.packages.iter().filter(|package| uses_aya(package)) {
        programs.extend(package.targets.iter().filter(|target| target.is_bin()).map(|target| RustProgram {
            manifest: package.manifest_path.clone().into(),
            binary: target.name.clone(),
            // A folder of its own, so that these flags and the host's do not rebuild each other's files.
            target_folder: workspace.target_directory.join("ebpf").into(),
            cargo_arguments: Vec::from_iter(
                target.required_features.iter().map(|feature| format!("--features={feature}")),
            ),
            rustflags: Vec::new(),
            linker_arguments: Vec::new(),
        }));
    }
    programs
}

fn uses_aya(package: &Package) -> bool {
    let mut dependencies =
        package.dependencies.iter().filter(|dependency| dependency.kind == DependencyKind::Normal);
    dependencies.any(|dependency| AYA_CRATES.contains(&&*dependency.name))
}
