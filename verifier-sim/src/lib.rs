//! Kernel-style BPF verification, and what follows from it.
//!
//! [`verify`] walks every path of a program with abstract values, as Linux does for a privileged loader,
//! and gives either a [`Refusal`] or [`Facts`] that hold on every execution. Two analyses build on those:
//! [`marks`] finds the 32-bit results whose high half matters, and [`Ranges`] bounds every number.
#![allow(dead_code)]

mod facts;
mod refusal;
mod scalar;
mod value;

use std::collections::BTreeMap;

use xdpfit_bpf::{Program, Reg, Slot};

pub use facts::{Context, Facts, Kinds, SlotFacts, Target};
pub use refusal::{Cause, Reason, Refusal};
pub use scalar::{KnownBits, Scalar};
pub use value::{Pointer, Region, SocketKind, StackByte, Value};

/// The most instructions that the walk may visit, as in Linux.
pub const STEP_LIMIT: u32 = 1_000_000;

/// Which Linux to agree with. Newer ones know more about numbers, and so accept more programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// Linux 6.12, on which the driver's behaviour was observed.
    Linux6_12,
    /// The newest that was compared with.
    #[default]
    Latest,
}

/// How to verify.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Which Linux to agree with.
    pub kernel: Kernel,
}

impl Options {
    /// The defaults, for `kernel`.
    pub fn for_kernel(kernel: Kernel) -> Self {
        Self { kernel }
    }
}

/// Verifies `program` as Linux does for a privileged loader.
pub fn verify(program: &Program, options: &Options) -> Result<Facts, Refusal> {
    verify_observed(program, options, &mut |_| {})
}

/// [`verify`], calling `observer` where Linux calls an offloading driver: for each instruction that the
/// walk visits, in its order, before the instruction is checked.
///
/// Numbers seen this way do not cover every execution: a pruned path may carry others.
pub fn verify_observed(
    _program: &Program,
    _options: &Options,
    _observer: &mut dyn FnMut(&Visit<'_>),
) -> Result<Facts, Refusal> {
    Err(Refusal::new(Slot(0), Reason::Unsupported("any program yet".into())))
}

/// The state of one path, just before an instruction.
pub struct Visit<'a>(&'a Value);

impl Visit<'_> {
    /// The instruction.
    pub fn slot(&self) -> Slot {
        Slot(0)
    }

    /// How many calls deep the path is: 0 in the entry function, and in a global function.
    pub fn depth(&self) -> u8 {
        0
    }

    /// What `reg` holds.
    pub fn reg(&self, _reg: Reg) -> &Value {
        self.0
    }

    /// What is known of the byte at `offset` from the frame pointer of the frame at `depth`.
    pub fn stack_byte(&self, _depth: u8, _offset: i64) -> StackByte {
        StackByte::Unwritten
    }
}

/// The 32-bit definitions whose high half must be cleared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marks(BTreeMap<Slot, Slot>);

impl Marks {
    /// Whether the high half of the result at `slot` must be cleared.
    pub fn contains(&self, slot: Slot) -> bool {
        self.0.contains_key(&slot)
    }

    /// Each marked definition, in order, with an instruction that reads its high half.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Slot, Slot)> {
        self.0.iter().map(|(&definition, &reader)| (definition, reader))
    }
}

/// Finds the 32-bit definitions whose high half must be cleared.
pub fn marks(_program: &Program, _facts: &Facts) -> Marks {
    Marks::default()
}

/// Bounds on every register that hold on every execution.
pub struct Ranges;

impl Ranges {
    /// Analyses a verified program.
    pub fn new(_program: &Program, _facts: &Facts) -> Self {
        Self
    }

    /// What `reg` may hold before the instruction at `slot`. A pointer may be any number.
    pub fn before(&self, _slot: Slot, _reg: Reg) -> Scalar {
        Scalar::UNKNOWN
    }
}
