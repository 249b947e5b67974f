//! The driver's addition for precompiled images: whether it is there, and which code it has loaded.

use std::{fs, io};

use xdpfit_nfp::Relocatable;

use crate::{Attachment, Error, Mode, sys};

const PARAMETER: &str = "/sys/module/nfp/parameters/precompiled";
/// The tag of a branch to the driver's own exit code. Its every image has one, and no precompiled image may.
const DRIVERS_EXIT: u64 = 2;

/// Whether the running `nfp` driver takes precompiled images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addition {
    /// It is the stock driver, or none is loaded.
    Missing,
    /// It has the addition, but the module parameter is off.
    Off,
    /// It does.
    On,
}

impl Addition {
    /// Asks the running kernel.
    pub fn probe() -> Result<Self, Error> {
        match fs::read_to_string(PARAMETER) {
            Ok(value) => Ok(if value.trim() == "Y" { Self::On } else { Self::Off }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Missing),
            Err(error) => Err(Error::system(format_args!("read {PARAMETER}"), error)),
        }
    }
}

/// The microcode of an offloaded program, as the driver keeps it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CardCode {
    /// The words, with their relocation tags.
    pub words: Vec<u64>,
    /// Whether the program brought them along. If not, the driver's own JIT made them.
    pub is_precompiled: bool,
}

impl Attachment {
    /// Reads its microcode back from the driver, if it is on a card.
    pub fn card_code(&self) -> Result<Option<CardCode>, Error> {
        if self.mode != Mode::Offload {
            return Ok(None);
        }
        let words =
            sys::jited_words(self.fd()).map_err(|cause| Error::system("read the program back", cause))?;
        let is_precompiled = words.iter().all(|word| word >> 56 != DRIVERS_EXIT);
        // The kernel shows a caller without CAP_BPF no code.
        Ok(Some(CardCode { words, is_precompiled }).filter(|code| !code.words.is_empty()))
    }

    /// Fails unless the driver holds `image` for it.
    pub(crate) fn require_code(&self, image: &Relocatable) -> Result<(), Error> {
        let problem = match self.card_code()? {
            None => "the driver does not show the program's code".to_owned(),
            Some(code) if !code.is_precompiled => {
                "the driver has ignored the image, and compiled the program itself".to_owned()
            }
            Some(code) => match image.first_difference(&code.words) {
                Some(word) => format!("what the driver holds differs from the image at word {word}"),
                None => return Ok(()),
            },
        };
        Err(Error::Unsupported(format!("{problem}, so the program was not attached")))
    }
}
