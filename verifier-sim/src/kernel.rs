//! The versions of Linux that are modelled.

use std::fmt;
use std::str::FromStr;

/// Which Linux to agree with. Newer ones know more about numbers, and so accept more programs on the whole.
///
/// It is parsed from a release such as `6.12` or `6.12.0-amd64`, or from `latest`, and displayed as `Linux 6.12`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// Linux 6.12, on which the driver's behaviour was observed.
    Linux6_12,
    /// The newest that was compared with: Linux 7.3.
    #[default]
    Latest,
}

impl Kernel {
    /// Its major and minor version, such as `6.12`.
    pub fn version(self) -> &'static str {
        match self {
            Self::Linux6_12 => "6.12",
            Self::Latest => "7.3",
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Linux {}", self.version())
    }
}

/// A name that is not that of a [`Kernel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the kernels that are modelled are `6.12` and `7.3` (or `latest`)")]
#[non_exhaustive]
pub struct UnknownKernel;

impl FromStr for Kernel {
    type Err = UnknownKernel;

    fn from_str(name: &str) -> Result<Self, UnknownKernel> {
        let name = name.trim().to_ascii_lowercase();
        let release = name.trim_start_matches("linux").trim_start_matches([' ', '-', 'v']);
        let is_release_of = |kernel: &Self| {
            release.strip_prefix(kernel.version()).is_some_and(|rest| !rest.starts_with(char::is_numeric))
        };
        match release {
            "latest" | "newest" => Ok(Self::Latest),
            _ => [Self::Linux6_12, Self::Latest].into_iter().find(is_release_of).ok_or(UnknownKernel),
        }
    }
}
