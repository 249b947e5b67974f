//! Finding the best rewrite. Neither the verifier's verdict nor the driver's count can be foreseen exactly, so
//! nothing is assumed of a result: several are made, and each is verified and assessed.

pub(crate) mod object;
pub(crate) mod preview;
pub(crate) mod program;
