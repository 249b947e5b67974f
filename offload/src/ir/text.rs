//! The IR as text, for `opt --print-ir` and the tests of each pass.
//!
//! ```text
//! block0:
//!     v11 = parameter r1
//!     v12 = load context[v11 + 0; 4]
//!     v13 = pointer.add64 v12, 14
//!     if gt64 v13, v14 goto block2 else block1
//! ```
//!
//! A location is its kind of memory, then its address and its length in bytes.

use std::fmt::{self, Debug, Display, Formatter};

use xdpfit_bpf::Width;

use super::{Argument, Body, Callee, End, Inst, Location, Op, Space, Value, Var};

/// An operation's name with its width, such as `add32`.
fn mnemonic(op: impl Debug, width: Width) -> String {
    format!("{op:?}{}", width.bits()).to_lowercase()
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.reg() {
            Some(reg) => write!(f, "{reg}"),
            None => write!(f, "v{}", self.0),
        }
    }
}

impl Debug for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Var(var) => write!(f, "{var}"),
            Self::Const(value) if (value as i64).unsigned_abs() < 0x1000 => write!(f, "{}", value as i64),
            Self::Const(value) => write!(f, "{value:#x}"),
        }
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.space {
            Space::Stack => f.write_str("stack"),
            Space::Packet => f.write_str("packet"),
            Space::Map(Some(map)) => write!(f, "map{map}"),
            Space::Map(None) => f.write_str("map"),
            Space::Context => f.write_str("context"),
            Space::Unknown => f.write_str("memory"),
        }?;
        let sign = if self.offset < 0 { '-' } else { '+' };
        write!(f, "[{} {sign} {}; {}]", self.base, self.offset.unsigned_abs(), self.bytes)
    }
}

impl Display for Argument {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(value) => write!(f, "{value}"),
            Self::Map(map) => write!(f, "map{map}"),
            Self::Buffer(location) => write!(f, "&{location}"),
        }
    }
}

impl Display for Callee {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Helper(helper) => write!(f, "{helper}"),
            Self::Function(start) => write!(f, "function{start}"),
            Self::Atomic { width, op } => write!(f, "atomic.{}", mnemonic(op, *width)),
            Self::LegacyLoad { size, offset } => write!(f, "legacy_load[{offset}; {}]", size.bytes()),
        }
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Parameter(reg) => write!(f, "parameter {reg}"),
            Self::Phi(incoming) => {
                write!(f, "phi {}", list(incoming.iter().map(|(from, value)| format!("{from}: {value}"))))
            }
            Self::Copy(width, value) => write!(f, "copy{} {value}", width.bits()),
            Self::Alu { width, op, left, right } => write!(f, "{} {left}, {right}", mnemonic(op, *width)),
            Self::Pointer { width, op, left, right } => {
                write!(f, "pointer.{} {left}, {right}", mnemonic(op, *width))
            }
            Self::Swap(size, value) => write!(f, "swap{} {value}", size.bits()),
            Self::Conceal(value) => write!(f, "conceal {value}"),
            Self::FrameAddress(offset) => write!(f, "frame {offset}"),
            Self::Map(map) => write!(f, "map{map}"),
            Self::Data(map, offset) => write!(f, "&map{map} + {offset}"),
            Self::Load(from) => write!(f, "load {from}"),
            Self::Store(to, value) => write!(f, "store {to}, {value}"),
            Self::AtomicAdd(to, value) => write!(f, "atomic_add {to}, {value}"),
            Self::Transfer { from, to } => write!(f, "transfer {to}, {from}"),
            Self::Call(callee, arguments) => {
                write!(f, "call {callee}({})", list(arguments.iter().map(|(_, argument)| argument)))
            }
        }
    }
}

impl Display for Inst {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.dst {
            Some(dst) => write!(f, "{dst} = {}", self.op),
            None => write!(f, "{}", self.op),
        }
    }
}

impl Display for End {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Goto(next) => write!(f, "goto {next}"),
            Self::Branch { test, taken, otherwise } => {
                let cond = mnemonic(test.cond, test.width);
                write!(f, "if {cond} {}, {} goto {taken} else {otherwise}", test.left, test.right)
            }
            Self::Return(Some(value)) => write!(f, "return {value}"),
            Self::Return(None) => f.write_str("return"),
        }
    }
}

impl Display for Body {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for &block in self.graph().order() {
            writeln!(f, "{block}:")?;
            self[block].insts.iter().try_for_each(|inst| writeln!(f, "    {inst}"))?;
            writeln!(f, "    {}", self[block].end)?;
        }
        Ok(())
    }
}
