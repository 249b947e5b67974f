//! The text form of instructions and programs: the C-like syntax of the kernel and LLVM.
//!
//! ```
//! let program: xdpfit_bpf::Program = "
//!     .map counts array key=4 value=8 entries=1
//!         *(u32 *)(r10 - 4) = 0
//!         r2 = r10
//!         r2 += -4
//!         r1 = map[counts]
//!         call bpf_map_lookup_elem
//!         if r0 == 0 goto done    ; the verifier insists
//!         r1 = 1
//!         lock *(u64 *)(r0 + 0) += r1
//!     done:
//!         w0 = 2
//!         exit"
//!     .parse()?;
//! assert_eq!(program.code.len(), 11);
//! # Ok::<(), xdpfit_bpf::TextError>(())
//! ```
//!
//! This file reads labels and directives; `insn` reads one instruction, and `print` writes both.

mod cursor;
mod insn;
mod print;

use std::collections::BTreeMap;
use std::str::FromStr;

use self::cursor::Cursor;
use crate::{Code, CodeError, Insn, Linkage, MapDef, MapKind, Object, Param, Program, ProgramKind, Slot};

/// A mistake in BPF text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
#[non_exhaustive]
pub struct TextError {
    /// The line, from 1.
    pub line: usize,
    /// What is wrong there.
    pub message: String,
}

/// A program's text as far as it has been read. Labels are looked up at the end.
#[derive(Default)]
struct Draft<'a> {
    /// The name of a tail callee.
    name: Option<&'a str>,
    kind: ProgramKind,
    section: &'a str,
    code: Code,
    maps: Vec<MapDef>,
    labels: BTreeMap<&'a str, Slot>,
    /// The line, the instruction and the label that it names.
    references: Vec<(usize, Slot, &'a str)>,
    globals: Vec<(usize, &'a str, Linkage)>,
}

impl<'a> Draft<'a> {
    /// Returns the next program, if the line starts one.
    fn read_line(&mut self, number: usize, line: &'a str) -> Result<Option<Self>, String> {
        let end = [";", "#", "//"].iter().filter_map(|start| line.find(start)).min();
        let mut cursor = Cursor::new(&line[..end.unwrap_or(line.len())]);
        while let Some(label) = cursor.label_definition() {
            if self.labels.insert(label, self.code.end()).is_some() {
                return Err(format!("the label `{label}` is defined twice"));
            }
        }
        if cursor.keyword(".program") {
            let (name, maps) = (Some(cursor.name()?), self.maps.clone());
            return cursor.finish().map(|()| Some(Self { name, kind: self.kind, maps, ..Self::default() }));
        } else if cursor.keyword(".kind") {
            self.kind =
                cursor.one_of([("xdp", ProgramKind::Xdp), ("tc", ProgramKind::Tc)], "`xdp` or `tc`")?;
        } else if cursor.keyword(".section") {
            self.section = cursor.take_rest();
        } else if cursor.keyword(".map") {
            self.declare(declared_map(&mut cursor)?)?;
        } else if cursor.keyword(".data") {
            self.declare(global_data(&mut cursor, false)?)?;
        } else if cursor.keyword(".rodata") {
            self.declare(global_data(&mut cursor, true)?)?;
        } else if cursor.keyword(".global") {
            self.globals.push((number, cursor.name()?, global_linkage(&mut cursor)?));
        } else if !cursor.is_empty() {
            let (insn, label) = insn::parse(&mut cursor, self.code.end(), &self.maps)?;
            let slot = self.code.push(insn);
            self.references.extend(label.map(|label| (number, slot, label)));
        }
        if self.code.len() > Code::MAX_SLOTS {
            return Err(CodeError::TooLong.to_string());
        }
        cursor.finish().map(|()| None)
    }

    fn declare(&mut self, def: MapDef) -> Result<(), String> {
        if self.name.is_some() {
            return Err("maps are declared before the first `.program`".to_owned());
        }
        if self.maps.iter().any(|earlier| earlier.name == def.name) {
            return Err(format!("the map `{}` is declared twice", def.name));
        }
        if self.maps.len() == Object::MAX_MAPS {
            return Err(format!("there are more than the limit of {} maps", Object::MAX_MAPS));
        }
        self.maps.push(def);
        Ok(())
    }

    fn finish(mut self) -> Result<Program, TextError> {
        let find = |line, label| {
            let missing = || TextError { line, message: format!("there is no label `{label}`") };
            self.labels.get(label).copied().ok_or_else(missing)
        };
        for &(line, slot, label) in &self.references {
            let mut insn = self.code[slot];
            *insn.target_mut().expect("only an instruction with a target names a label") = find(line, label)?;
            self.code.replace(slot, insn);
        }
        let mut program = Program::new("main", self.kind, self.code, self.maps);
        // A function is named by the label that calls use; the entry function by any label that it has.
        let called = self.references.iter().filter(|&&(_, slot, _)| {
            matches!(program.code[slot], Insn::Call { .. } | Insn::LoadFunction { .. })
        });
        let mut names: BTreeMap<Slot, &str> =
            called.map(|&(_, _, label)| (self.labels[label], label)).collect();
        names.extend(
            self.labels.iter().find(|(_, slot)| **slot == Slot(0)).map(|(&label, &slot)| (slot, label)),
        );
        names.extend(self.name.map(|name| (Slot(0), name)));
        for function in &mut program.functions {
            if let Some(&name) = names.get(&function.slots.start) {
                function.name = name.to_owned();
            }
        }
        program.section = self.section.to_owned();
        program.name = program.functions[0].name.clone();
        for (line, label, linkage) in self.globals {
            let start = find(line, label)?;
            let index = program.function_index(start);
            if index == 0 || program.functions[index].slots.start != start {
                return Err(TextError { line, message: format!("`{label}` is never called") });
            }
            program.functions[index].linkage = linkage;
        }
        Ok(program)
    }
}

/// `NAME SHAPE [inner=(SHAPE)] [values=(KEY=NAME...)] [pinned]`
fn declared_map(cursor: &mut Cursor<'_>) -> Result<MapDef, String> {
    let name = cursor.name()?;
    let mut def = map_shape(cursor, name)?;
    if cursor.keyword("inner") {
        cursor.expect("=")?;
        cursor.expect("(")?;
        def.inner = Some(map_shape(cursor, &format!("{name}.inner"))?.into());
        cursor.expect(")")?;
    }
    if cursor.keyword("values") {
        cursor.expect("=")?;
        cursor.expect("(")?;
        while !cursor.eat(")") {
            let key = cursor.number()?;
            cursor.expect("=")?;
            def.values.insert(key, cursor.name()?.to_owned());
        }
    }
    def.pinned = cursor.keyword("pinned");
    Ok(def)
}

/// `TYPE key=N value=N entries=N [flags=N] [lock=OFFSET] [timer=OFFSET]`
fn map_shape(cursor: &mut Cursor<'_>, name: &str) -> Result<MapDef, String> {
    let kind = if cursor.at_number() {
        MapKind(cursor.number()?)
    } else {
        let kind = cursor.name()?;
        MapKind::from_name(kind).ok_or_else(|| format!("`{kind}` is not a type of map"))?
    };
    let mut def =
        MapDef::new(name, kind, cursor.setting("key")?, cursor.setting("value")?, cursor.setting("entries")?);
    def.flags = cursor.optional_setting("flags")?.unwrap_or(0);
    def.spin_lock = cursor.optional_setting("lock")?;
    def.timer = cursor.optional_setting("timer")?;
    Ok(def)
}

/// `NAME size=N [HEX]`
fn global_data(cursor: &mut Cursor<'_>, read_only: bool) -> Result<MapDef, String> {
    let (name, size) = (cursor.name()?, cursor.setting("size")?);
    let digits: String = cursor.take_rest().split_whitespace().collect();
    let mut bytes =
        hex::decode(digits).map_err(|error| format!("the bytes of `{name}` are not hex: {error}"))?;
    if bytes.len() > size as usize {
        return Err(format!("`{name}` has {} bytes, but a size of {size}", bytes.len()));
    }
    if size as usize > Object::MAX_BYTES {
        return Err(format!("`{name}` is larger than the limit of {} MiB", Object::MAX_BYTES >> 20));
    }
    if read_only {
        bytes.resize(size as usize, 0);
    }
    Ok(MapDef::global_data(name, &bytes, size, read_only))
}

/// `[scalar|context|memory=N|other]... [void]`
fn global_linkage(cursor: &mut Cursor<'_>) -> Result<Linkage, String> {
    let mut params = Vec::new();
    while !cursor.is_empty() {
        if cursor.keyword("void") {
            return Ok(Linkage::Global { params, returns_scalar: false });
        }
        let plain = [("scalar", Param::Scalar), ("context", Param::Context), ("other", Param::Other)];
        params.push(if let Some(size) = cursor.optional_setting("memory")? {
            Param::Memory(size)
        } else {
            cursor.one_of(plain, "`scalar`, `context`, `memory=SIZE`, `other` or `void`")?
        });
    }
    Ok(Linkage::Global { params, returns_scalar: true })
}

impl FromStr for Program {
    type Err = TextError;

    fn from_str(text: &str) -> Result<Self, TextError> {
        // The programs after the first are its tail callees.
        let mut drafts = vec![(1, Draft::default())];
        for (line, content) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let (_, draft) = drafts.last_mut().expect("there is a first program");
            if let Some(next) =
                draft.read_line(line, content).map_err(|message| TextError { line, message })?
            {
                drafts.push((line, next));
            }
            if drafts.len() > Object::MAX_PROGRAMS {
                let message = format!("there are more than the limit of {} programs", Object::MAX_PROGRAMS);
                return Err(TextError { line, message });
            }
        }
        let mut programs = drafts.into_iter().map(|(line, draft)| match draft.code.is_empty() {
            true => Err(TextError { line, message: "there are no instructions".to_owned() }),
            false => draft.finish(),
        });
        let mut first = programs.next().expect("there is a first program")?;
        first.tail_callees = programs.collect::<Result<_, _>>()?;
        Ok(first)
    }
}

/// Reads what `Display` writes: maps by index, and targets as `@slot`.
impl FromStr for Insn {
    type Err = TextError;

    fn from_str(text: &str) -> Result<Self, TextError> {
        Ok(text.parse::<Program>()?.code[Slot(0)])
    }
}
