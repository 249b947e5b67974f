//! Firewall rules: reading them, and compiling the filter for them.
//!
//! ```
//! use xdpfit::loader::Build;
//! use xdpfit::{Profile, rules};
//!
//! let policy = rules::read("tests/cli/device/fixtures/rules-v2.toml")?;
//! for hidden in policy.hidden_rules() {
//!     println!("warning: {hidden}");
//! }
//! assert_eq!(policy.rules()[0].name(), "office");
//!
//! let (program, entries) = rules::filter(&policy, Build::V3, &Profile::default())?;
//! assert!(xdpfit::driver_model::assess(&program, &Profile::default()).works() && !entries.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`crate::loader::filter::apply`] puts rules in force on an interface.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use xdpfit_loader::{Build, BuiltIn};
use xdpfit_offload::rewrite::{self, Mismatch, Rewritten};
pub use xdpfit_rules::*;
use xdpfit_world::Contents;

use crate::{Profile, Program};

/// The most that a file of rules, or an address list, may have.
pub const MAX_FILE_BYTES: usize = 64 << 20;

/// Why there is no filter for a file of rules.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FilterError {
    /// The file cannot be read. The message names it.
    #[error("{0}")]
    Unreadable(String),
    /// The file is at fault.
    #[error(transparent)]
    Invalid(#[from] Error),
    /// The rules are too many or too varied for the filter.
    #[error(transparent)]
    Limit(#[from] Limit),
    /// The filter is too much for the card. These are the limits that it meets.
    #[error("the rules do not fit the card: {}", .0.join("; "))]
    DoesNotFit(Vec<String>),
    /// The built-in program cannot be read.
    #[error(transparent)]
    Program(#[from] xdpfit_loader::Error),
    /// Folding the settings into the program has changed what it does.
    #[error("{0}; this is a fault in xdpfit")]
    Mismatch(Box<Mismatch>),
}

/// Reads a file of rules, and the address lists that it names.
pub fn read(path: impl AsRef<Path>) -> Result<Policy, FilterError> {
    let path = path.as_ref();
    let text = read_file(path).and_then(|bytes| {
        String::from_utf8(bytes).map_err(|_| format!("{}: it is not UTF-8 text", path.display()))
    });
    Ok(Policy::parse(&text.map_err(FilterError::Unreadable)?, path, &mut read_file)?)
}

fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| {
        match file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)? {
            ..=MAX_FILE_BYTES => Ok(()),
            _ => {
                Err(io::Error::other(format!("it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20)))
            }
        }
    });
    read.map(|()| bytes).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// The filter as a card would be given it for `policy`, and the entries of its maps. It need not fit the card.
pub fn filter(policy: &Policy, build: Build, profile: &Profile) -> Result<(Program, Contents), FilterError> {
    let compiled = compile(policy, &Counters::new(policy))?;
    let program = compiled.specialize(BuiltIn::filter().compiled_form(build)?, Side::default());
    Ok((fold_settings(program, profile)?.program, compiled.contents()))
}

/// Makes a filter whose settings are frozen fit for a card, which has no global data. It is what
/// [`ApplyRequest::prepare`](crate::loader::filter::ApplyRequest::prepare) is for.
pub fn for_card(program: Program, profile: &Profile) -> Result<Program, FilterError> {
    let Rewritten { program, after, .. } = fold_settings(program, profile)?;
    if after.works() {
        return Ok(program);
    }
    let refusal = after.refusal.iter().map(ToString::to_string);
    Err(FilterError::DoesNotFit(refusal.chain(after.findings.iter().map(ToString::to_string)).collect()))
}

/// The code of each field that the rules do not use goes with the test of its setting.
fn fold_settings(program: Program, profile: &Profile) -> Result<Rewritten, FilterError> {
    let mut options = rewrite::Options::default();
    options.freeze = true;
    let optimized = rewrite::optimize(&[program], profile, &options);
    Ok(optimized.map_err(|mismatch| FilterError::Mismatch(mismatch.into()))?.programs.remove(0))
}
