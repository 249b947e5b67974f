//! What of a file goes to the card, for the commands that measure it.

use std::path::Path;

use anyhow::Result;
use xdpfit_bpf::Program;
use xdpfit_nfp::Profile;
use xdpfit_world::{Contents, Maps};

use super::batch::Input;
use crate::cli::apply::rules::RulesOption;
use crate::cli::replay::{advise, read_entries};
use crate::run::Deployment;
use crate::{check, opt};

pub(crate) struct CardSide<'a> {
    input: &'a Input<'a>,
    /// Those of the file, less the host's halves; or the filter as it is compiled for `--rules`.
    pub(crate) programs: Vec<Program>,
    /// The entries that the rules need.
    rules: Option<Contents>,
}

impl<'a> CardSide<'a> {
    pub(crate) fn new(input: &'a Input<'a>, rules: &RulesOption, profile: &Profile) -> Result<Self> {
        Ok(match rules.compile(Path::new(input.file), profile)? {
            Some(filter) => Self { input, programs: vec![filter.program], rules: Some(filter.contents) },
            None => Self { input, programs: check::sides(input.object).0, rules: None },
        })
    }

    /// What plain `xdpfit opt` makes of each program, unless it gives up on the file.
    pub(crate) fn optimized(&self, profile: &Profile) -> Vec<Option<Program>> {
        if self.rules.is_some() || self.programs != self.input.programs {
            // These have been through it.
            return self.programs.iter().cloned().map(Some).collect();
        }
        match opt::optimize(
            self.input.object,
            &opt::Options { profile: profile.clone(), ..Default::default() },
        ) {
            Ok(outcome) => {
                outcome.optimized.programs.into_iter().map(|result| Some(result.program)).collect()
            }
            Err(_) => vec![None; self.programs.len()],
        }
    }

    /// The entries that the maps start with, as they lie on the card. Those in `file` are in the original's terms.
    pub(crate) fn entries(&self, file: Option<&Path>) -> Result<Contents> {
        let Some(first) = self.input.programs.first().filter(|_| self.rules.is_none()) else {
            let mut entries = self.rules.clone().unwrap_or_default();
            for (map, more) in read_entries(file, &self.programs[0].maps)? {
                entries.entry(map).or_default().extend(more);
            }
            return Ok(entries);
        };
        let deployment =
            Deployment { layout: self.input.object.layout()?, ..Deployment::from(first.clone()) };
        let entries = read_entries(file, &deployment.original_maps())?;
        Ok(if deployment.layout.is_empty() {
            entries
        } else {
            deployment.initial_maps(&entries).map_err(advise)?.contents()
        })
    }
}

/// The maps of `program`, with those of the `entries` that belong to them.
pub(crate) fn maps_of(program: &Program, entries: &Contents) -> Result<Maps> {
    let (mut maps, mut entries) = (Maps::new(&program.maps)?, entries.clone());
    entries.retain(|name, _| maps.find(name).is_some());
    maps.fill(&entries)?;
    Ok(maps)
}
