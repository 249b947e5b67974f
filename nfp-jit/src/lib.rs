//! An optimizing compiler from verified BPF to NFP microcode.
//!
//! The image follows the firmware's ABI. The stock driver runs its own JIT, so it reaches a card only inside
//! its program, as a [`Carrier`], through the driver's addition.
//! `pipeline.rs` lists the passes, and `docs/jit.md` says what each does.
//!
//! ```
//! use xdpfit_nfp_jit::{Options, compile};
//!
//! let program = "r0 = 2\nexit".parse()?;
//! let facts = xdpfit_verifier_sim::verify(&program, &Default::default())?;
//! let compiled = compile(&program, &facts, &Default::default(), &Options::default())?;
//! assert_eq!(compiled.image.words().len(), 2 + xdpfit_nfp::PADDING_WORDS);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod alloc;
mod analysis;
mod carrier;
mod emit;
mod ir;
mod lift;
mod locations;
mod mir;
mod opt;
mod options;
mod pipeline;
mod pointers;
mod select;
mod sink;
#[cfg(test)]
mod testing;

use xdpfit_bpf::{Program, Slot};
use xdpfit_nfp::{Image, Profile};
use xdpfit_verifier_sim::Facts;

pub use carrier::{Carrier, CarrierError};
pub use locations::{Location, Registers};
pub use options::{Options, Pass, ZeroExtension};

/// The most BPF instructions that are compiled, counting each copy of an inlined function.
pub const MAX_EXPANDED_INSNS: usize = 200_000;

/// Compiles a program whose `facts` come from [`xdpfit_verifier_sim::verify`].
///
/// An image that is longer than the profile's code store is still returned, so that its size is known.
pub fn compile(
    program: &Program,
    facts: &Facts,
    profile: &Profile,
    options: &Options,
) -> Result<Compiled, Error> {
    pipeline::compile(program, facts, profile, options)
}

/// The program as instruction selection gets it. The text is for people, and may change.
pub fn ir_text(
    program: &Program,
    facts: &Facts,
    profile: &Profile,
    options: &Options,
) -> Result<String, Error> {
    pipeline::ir_text(program, facts, profile, options)
}

/// A compiled program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// What a card would receive, if it held no maps but the program's.
    pub image: Image,
    /// The same in the form that suits any card.
    pub carrier: Carrier,
    /// Where each word of the image comes from.
    pub origins: Vec<WordOrigin>,
    /// How much of the firmware's stack it uses.
    pub stack_bytes: u32,
}

/// Where a word of the image comes from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WordOrigin {
    /// The BPF instruction that it does all or part of. The code that enters and leaves the program has
    /// none, and a word that several instructions share names one of them.
    pub slot: Option<Slot>,
    /// With [`Options::locate_registers`], for some words: where, just before the word runs, to find
    /// what the registers held just before the latest execution of `slot`.
    pub registers: Option<Box<Registers>>,
}

/// Why a program was not compiled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program does something that the card cannot, or not in a way that is known to be right.
    #[error("cannot compile {what}")]
    #[non_exhaustive]
    Unsupported {
        /// The instruction.
        slot: Slot,
        /// What it does. This may quote names from the object.
        what: String,
    },
    /// The program needs more stack than the firmware gives it.
    #[error("it needs {needed} bytes of stack, and the firmware has {limit}")]
    #[non_exhaustive]
    Stack {
        /// The bytes of keys, addressed stack data and spilled values.
        needed: u32,
        /// The firmware's stack size.
        limit: u32,
    },
    /// The image would reach past the last address that a branch can name.
    #[error("its {words} words are more than a microengine can address")]
    #[non_exhaustive]
    Unaddressable {
        /// The size of the image.
        words: usize,
    },
    /// The program has more than [`MAX_EXPANDED_INSNS`] instructions.
    #[error("with its functions inlined it has more than the limit of {MAX_EXPANDED_INSNS} instructions")]
    TooManyInsns,
    /// One of the compiler's own checks failed. No image is better than a wrong one.
    #[error("this is a bug in the compiler, in {pass}: {problem}")]
    #[non_exhaustive]
    Bug {
        /// Where it was noticed.
        pass: &'static str,
        /// What was wrong.
        problem: String,
    },
}

impl Error {
    fn bug(pass: &'static str, problem: impl ToString) -> Self {
        Self::Bug { pass, problem: problem.to_string() }
    }
}
