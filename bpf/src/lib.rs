//! The BPF instruction set, objects and reference interpreter.
//!
//! Everything downstream works on a [`Program`]: decoded instructions, linked as libbpf would link
//! them, with the maps, functions and source lines that they refer to.

mod code;
mod encoding;
pub mod helper;
mod insn;
mod interpreter;
mod object;
mod ops;
mod program;
mod section;
mod text;

pub use self::object::{KernelBtf, Object, ObjectEditor, ObjectError, Variable};
pub use code::{Code, CodeError};
pub use helper::Helper;
pub use insn::{Insn, Operand, Reg, Slot};
pub use interpreter::{Fault, FaultKind, Interpreter, interpret};
pub use ops::{AluOp, AtomicOp, ByteOrder, Cond, Size, Width};
pub use program::{Function, Linkage, Origin, Param, Program, SourceLine, Unresolved, UnresolvedKind};
pub use section::{Attach, SectionKind};
pub use text::TextError;
pub use xdpfit_world::{Holds, InvalidMap, MapDef, MapId, MapKind, MapOp, OnCard, ProgramKind, Storage};
