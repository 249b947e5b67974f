//! A linked program, with everything that its instructions refer to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::{Code, CodeError, Holds, Insn, MapDef, MapId, Operand, ProgramKind, Reg, SectionKind, Slot};

/// An XDP or TC program: its entry function at slot 0, then the functions that it can reach.
///
/// It has been parsed but not verified.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Program {
    /// The name of the entry function.
    pub name: String,
    /// The hook that it is written for.
    pub kind: ProgramKind,
    /// The ELF section of the entry function, such as `xdp.frags`. Empty if it came from no object.
    pub section: String,
    /// The licence that the kernel is told.
    pub license: String,
    /// The instructions.
    pub code: Code,
    /// The functions in slot order. Together they cover the code.
    pub functions: Vec<Function>,
    /// Every map of the object, used by this program or not: those declared, in order, then global data.
    pub maps: Vec<MapDef>,
    /// The slots at which a source line starts.
    pub lines: BTreeMap<Slot, SourceLine>,
    /// What only a running kernel can complete, in slot order. Nothing exact can be said of a program
    /// that has any.
    pub unresolved: Vec<Unresolved>,
    /// The programs that the [`values`](MapDef::values) of its object's program arrays name. They have none of
    /// their own, and share its maps by name.
    pub tail_callees: Arc<[Program]>,
}

/// A function of a program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Function {
    /// Its symbol or label.
    pub name: String,
    /// The slots that it occupies.
    pub slots: Range<Slot>,
    /// How the kernel verifies calls to it.
    pub linkage: Linkage,
    /// Where it is in its object, if it came from one.
    pub origin: Option<Origin>,
}

/// How the kernel verifies a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Linkage {
    /// Anew at each call, with the caller's values. The entry function also counts as static.
    Static,
    /// Once, knowing only the BTF types of its parameters. Callers learn nothing of its result.
    Global {
        /// The parameters, from R1 up.
        params: Vec<Param>,
        /// Whether it returns an integer or an enum, as the kernel demands.
        returns_scalar: bool,
    },
}

/// The type of a global function's parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Param {
    /// An integer or an enum.
    Scalar,
    /// A pointer to the program's context.
    Context,
    /// A pointer to this many bytes, or null.
    Memory(u32),
    /// Anything else: a struct by value, a pointer to something unsized, or a parameter with an `arg:` tag.
    Other,
}

/// The place of a function in its ELF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    /// The index of the section.
    pub section: usize,
    /// The offset in bytes within the section.
    pub offset: u64,
}

/// A position in the source, from BTF.ext. Its strings come from the object, and may hold anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceLine {
    /// The file's path, as the compiler recorded it.
    pub file: Arc<str>,
    /// The line, from 1; 0 for code that belongs to no line.
    pub line: u32,
    /// The column, from 1; 0 if unknown.
    pub column: u32,
    /// The text of the line; empty if the compiler could not read the file.
    pub text: Arc<str>,
}

/// An instruction that the loader completes from the running kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unresolved {
    /// The instruction.
    pub slot: Slot,
    /// What it needs.
    pub kind: UnresolvedKind,
    /// The function, variable or type that it names.
    pub name: String,
}

/// What an [`Unresolved`] instruction needs from the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnresolvedKind {
    /// A kernel function (kfunc). The instruction is [`Insn::Unknown`].
    KernelFunction,
    /// An `extern` variable, such as a `__kconfig` or `__ksym`. Both slots are [`Insn::Unknown`].
    ExternVariable,
    /// A CO-RE relocation. The instruction is as compiled, which is right only if the kernel's type is
    /// laid out like the object's.
    CoreRelocation,
}

impl fmt::Display for Unresolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            UnresolvedKind::KernelFunction => "a call to the kernel function",
            UnresolvedKind::ExternVariable => "a use of the extern variable",
            UnresolvedKind::CoreRelocation => "a CO-RE relocation against the kernel's type",
        };
        write!(f, "{what} `{}`", self.name)
    }
}

impl Program {
    /// A GPL program with no source lines. Each slot that is called starts a static function.
    pub fn new(name: &str, kind: ProgramKind, code: Code, maps: Vec<MapDef>) -> Self {
        let mut starts = BTreeSet::from([Slot(0)]);
        starts.extend(code.iter().filter_map(|(_, insn)| match insn {
            Insn::Call { target } | Insn::LoadFunction { target, .. } => code.get(target).map(|_| target),
            _ => None,
        }));
        let ends = starts.iter().copied().skip(1).chain([code.end()]);
        let functions = starts.iter().zip(ends).map(|(&start, end)| Function {
            name: if start == Slot(0) { name.to_owned() } else { format!("function_{start}") },
            slots: start..end,
            linkage: Linkage::Static,
            origin: None,
        });
        Self {
            name: name.to_owned(),
            kind,
            section: String::new(),
            license: "GPL".to_owned(),
            functions: functions.collect(),
            code,
            maps,
            lines: BTreeMap::new(),
            unresolved: Vec::new(),
            tail_callees: Arc::default(),
        }
    }

    /// Plain XDP bytecode, which has no maps.
    pub fn from_bytecode(name: &str, bytes: &[u8]) -> Result<Self, CodeError> {
        Ok(Self::new(name, ProgramKind::Xdp, Code::decode(bytes)?, Vec::new()))
    }

    /// The position in [`Self::functions`] of the function that holds `slot`.
    pub fn function_index(&self, slot: Slot) -> usize {
        self.functions.partition_point(|function| function.slots.start <= slot).saturating_sub(1)
    }

    /// The function that holds `slot`.
    pub fn function_at(&self, slot: Slot) -> &Function {
        &self.functions[self.function_index(slot)]
    }

    /// The source line of `slot`: the last with a line number that starts at or before it in its function.
    pub fn line_at(&self, slot: Slot) -> Option<&SourceLine> {
        let start = self.function_at(slot).slots.start;
        self.lines.range(start..=slot).rev().map(|(_, line)| line).find(|line| line.line != 0)
    }

    /// The maps that instructions refer to.
    pub fn used_maps(&self) -> BTreeSet<MapId> {
        self.code.iter().filter_map(|(_, insn)| insn.map()).collect()
    }

    /// The maps that a run can reach: those that it uses, those in them, and those of its tail callees.
    pub fn reachable_maps(&self) -> BTreeSet<MapId> {
        let find = |name: &str| self.maps.iter().position(|def| def.name == name).map(|at| MapId(at as u32));
        let (mut pending, mut reached, mut callees) =
            (Vec::from_iter(self.used_maps()), BTreeSet::new(), BTreeSet::new());
        while let Some(map) = pending.pop() {
            let Some(def) = self.maps.get(map.index()).filter(|_| reached.insert(map)) else { continue };
            for name in def.values.values() {
                if def.kind.holds() == Holds::Maps {
                    pending.extend(find(name));
                } else if let Some(callee) = self.tail_callee(name).filter(|_| callees.insert(name)) {
                    let used = callee.used_maps().into_iter();
                    pending.extend(used.filter_map(|map| find(&callee.maps.get(map.index())?.name)));
                }
            }
        }
        reached
    }

    /// The program of this name that a tail call can continue in, which may be this one.
    pub fn tail_callee(&self, name: &str) -> Option<&Program> {
        std::iter::once(self).chain(&*self.tail_callees).find(|program| program.name == name)
    }

    /// What the name of its section says of it.
    pub fn section_kind(&self) -> SectionKind {
        SectionKind::of(&self.section)
    }

    /// Whether it looks as clang's code does at `-O0`: it starts by storing its argument, and either calls a helper
    /// through a register or follows each branch with a jump to the next instruction.
    pub fn is_unoptimized(&self) -> bool {
        const CALL_THROUGH_REGISTER: u8 = 0x8d;
        let insns = || self.code.iter().map(|(_, insn)| insn);
        let stores_argument = insns()
            .take(2)
            .any(|insn| matches!(insn, Insn::Store { base: Reg::R10, src: Operand::Reg(Reg::R1), .. }));
        let calls_through_register =
            insns().any(|insn| matches!(insn, Insn::Unknown { bits } if bits as u8 == CALL_THROUGH_REGISTER));
        let branches = insns().filter(|insn| matches!(insn, Insn::Branch { .. })).count();
        let is_idle = |&(slot, insn): &(Slot, Insn)| matches!(insn, Insn::Jump { target, .. } if target == slot.after(insn));
        let idle_jumps = self.code.iter().filter(is_idle).count();
        stores_argument && (calls_through_register || idle_jumps >= branches.max(1))
    }
}
