//! The NFP-4000/6000 microengine, as an offloaded BPF program sees it.
//!
//! [`Insn`] is one instruction, [`Image`] a program as a card receives it, and [`Profile`] what one
//! firmware offers. [`abi`] holds what every firmware has in common. `docs/hardware.md` lists the
//! facts that this crate relies on, and how well each is known.

pub mod abi;
pub mod asm;
pub mod gnu;
pub mod hazard;
mod image;
mod insn;
pub mod profile;
pub mod rate;
mod relocatable;
pub mod sim;

pub use hazard::{Hazard, Trust, Violation};
pub use image::{Image, ImageError, PADDING_WORDS};
pub use insn::*;
pub use profile::{Profile, ProfileError};
pub use relocatable::{Relocatable, Relocation, RelocationError};
pub use sim::Simulator;
