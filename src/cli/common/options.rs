//! The options that several subcommands take, to be flattened into their arguments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xdpfit_bpf::{Object, ObjectError, Program};
use xdpfit_nfp::Profile;

use super::input;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

// Which programs of a file are meant. (A doc comment here would become the subcommand's help.)
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct Selection {
    /// Take only the program with this function or section name
    #[arg(long, value_name = "NAME")]
    pub(crate) prog: Option<String>,
    /// Read FILE as plain XDP bytecode
    #[arg(long)]
    pub(crate) raw: bool,
}

impl Selection {
    /// The chosen programs of a FILE argument. There is at least one.
    pub(crate) fn programs(&self, path: &Path) -> Result<Vec<Program>> {
        self.programs_in(path, &input::read_object(path)?)
    }

    /// As [`Self::programs`], for a file that has already been read.
    pub(crate) fn programs_in(&self, path: &Path, bytes: &[u8]) -> Result<Vec<Program>> {
        let programs = self.parse(path, bytes).and_then(|programs| self.choose(programs));
        programs.with_context(|| path.display().to_string())
    }

    /// The one chosen program of a FILE argument.
    pub(crate) fn program(&self, path: &Path) -> Result<Program> {
        let mut programs = self.programs(path)?;
        ensure!(
            programs.len() == 1,
            "{}: there are several programs; choose one of {} with --prog",
            path.display(),
            names(&programs)
        );
        Ok(programs.remove(0))
    }

    fn parse(&self, path: &Path, bytes: &[u8]) -> Result<Vec<Program>> {
        if self.raw {
            ensure!(!Object::is_elf(bytes), "this is an ELF object, not plain bytecode; leave out --raw");
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            return Ok(vec![Program::from_bytecode(&name, bytes)?]);
        }
        let object = match Object::parse(bytes) {
            Err(ObjectError::NotElf)
                if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("bpf")) =>
            {
                return Ok(vec![input::as_text(bytes)?.parse()?]);
            }
            Err(error @ ObjectError::NotElf) => bail!("{error}; if it is plain bytecode, pass --raw"),
            other => other?,
        };
        if object.programs.is_empty() {
            match object.other_programs.first() {
                Some((name, section)) => {
                    bail!("there is no XDP or TC program; `{name}` is in section `{section}`")
                }
                None => {
                    bail!("there is no XDP or TC program; put the entry function in a section such as `xdp`")
                }
            }
        }
        Ok(object.programs)
    }

    fn choose(&self, mut programs: Vec<Program>) -> Result<Vec<Program>> {
        let Some(wanted) = &self.prog else { return Ok(programs) };
        let known = names(&programs);
        let by_name = programs.iter().any(|program| program.name == *wanted);
        programs.retain(|program| *wanted == *if by_name { &program.name } else { &program.section });
        ensure!(!programs.is_empty(), "there is no XDP or TC program `{wanted}`, only {known}");
        Ok(programs)
    }
}

fn names(programs: &[Program]) -> String {
    programs.iter().map(|program| format!("`{}`", program.name)).collect::<Vec<_>>().join(", ")
}

// Which firmware is meant.
#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct Target {
    /// The firmware profile: default, corenic, or a TOML file
    #[arg(long, value_name = "NAME|FILE")]
    target: Option<PathBuf>,
    /// Override the length of the profile's code store
    #[arg(long, value_name = "WORDS", value_parser = clap::value_parser!(u32).range(1..))]
    code_store: Option<u32>,
}

impl Target {
    pub(crate) fn profile(&self) -> Result<Profile> {
        let mut profile = self.target.as_deref().map_or_else(|| Ok(Profile::default()), read_profile)?;
        if let Some(words) = self.code_store {
            profile.code_store = words as usize;
        }
        Ok(profile)
    }
}

fn read_profile(target: &Path) -> Result<Profile> {
    if let Some(profile) = target.to_str().and_then(Profile::built_in) {
        return Ok(profile);
    }
    ensure!(target.exists(), "the target `{}` is not `default`, `corenic` or a file", target.display());
    Profile::from_toml(&input::read_text(target)?).with_context(|| target.display().to_string())
}
