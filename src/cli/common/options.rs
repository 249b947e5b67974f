//! The options that several subcommands take, to be flattened into their arguments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use xdpfit_bpf::{Object, ObjectError, Program};
use xdpfit_nfp::{Profile, ProfileError};

use super::input;
use crate::{ObjectFile, ReadError, ReadErrorKind};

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
    /// A FILE argument, with only the chosen programs. There is at least one.
    pub(crate) fn read(&self, path: &Path) -> Result<ObjectFile> {
        self.parse(path, &input::read_object(path)?)
    }

    /// The chosen programs of a FILE argument.
    pub(crate) fn programs(&self, path: &Path) -> Result<Vec<Program>> {
        Ok(self.read(path)?.into_programs())
    }

    /// The one chosen program of a FILE argument.
    pub(crate) fn program(&self, path: &Path) -> Result<Program> {
        self.read(path)?.program().cloned().map_err(with_advice)
    }

    /// As [`Self::read`], for a file that has already been read.
    pub(crate) fn parse(&self, path: &Path, bytes: &[u8]) -> Result<ObjectFile> {
        let (name, is_elf) = (path.display().to_string(), Object::is_elf(bytes));
        let is_text = !is_elf && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("bpf"));
        let file = if self.raw {
            ensure!(!is_elf, "{name}: this is an ELF object, not plain bytecode; leave out --raw");
            ObjectFile::from_bytecode(&name, bytes)
        } else if is_text && !bytes.is_empty() {
            ObjectFile::from_text(&name, input::as_text(bytes).with_context(|| name.clone())?)
        } else {
            ObjectFile::parse(&name, bytes)
        };
        match &self.prog {
            Some(wanted) => file.and_then(|file| file.select(wanted)).map_err(with_advice),
            None => file.map_err(with_advice),
        }
    }
}

/// Names the option that helps.
pub(crate) fn with_advice(error: ReadError) -> anyhow::Error {
    match error.kind {
        ReadErrorKind::Object(ObjectError::NotElf) => anyhow!("{error}; if it is plain bytecode, pass --raw"),
        ReadErrorKind::SeveralPrograms(_) => anyhow!("{error} with --prog"),
        _ => error.into(),
    }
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
    let text = input::read_text(target)?;
    Profile::from_toml(&text).map_err(|error| match error {
        ProfileError::Syntax(error) => input::toml_error(target, &text, &error),
        other => anyhow!("{}: {other}", target.display()),
    })
}
