//! Linking one program out of an object's functions.
//!
//! Slot numbers must match those in the kernel's log and the driver's, so the order is libbpf's: the
//! entry function, then each callee where a depth-first walk of the calls first meets it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::btf::Btf;
use super::btf_ext::BtfExt;
use super::elf::{Elf, Symbol, string_at};
use super::maps::MapTable;
use super::{Object, ObjectError, Result, check_limit, damaged};
use crate::encoding::{
    Fields, OPCODE_CALL, OPCODE_WIDE, PSEUDO_BTF_ID, PSEUDO_CALL, PSEUDO_FUNC, PSEUDO_KFUNC_CALL,
    PSEUDO_MAP_IDX, PSEUDO_MAP_IDX_VALUE,
};
use crate::section::Hook;
use crate::{
    Code, CodeError, Function, Helper, Linkage, Origin, Program, ProgramKind, Slot, Unresolved,
    UnresolvedKind,
};

/// The kernel takes 256 functions in a program. This leaves room for a verifier to say so.
const MAX_FUNCTIONS: usize = 1024;

/// A function as it lies in the file.
#[derive(Clone, Copy)]
pub(super) struct Body<'a> {
    pub(super) symbol: Symbol<'a>,
    pub(super) origin: Origin,
    slots: &'a [[u8; 8]],
}

impl Body<'_> {
    fn place_of(self, index: usize) -> Origin {
        Origin { offset: self.origin.offset + 8 * index as u64, ..self.origin }
    }

    fn places(self) -> Range<Origin> {
        self.origin..self.place_of(self.slots.len())
    }
}

pub(super) struct Linker<'a> {
    elf: &'a Elf<'a>,
    btf: Option<&'a Btf<'a>>,
    ext: &'a BtfExt,
    maps: &'a MapTable,
    bodies: BTreeMap<Origin, Body<'a>>,
}

/// A program while functions are being appended to it.
struct Draft {
    slots: Vec<Fields>,
    starts: BTreeMap<Origin, Slot>,
    program: Program,
}

impl<'a> Linker<'a> {
    pub(super) fn new(
        elf: &'a Elf<'a>,
        btf: Option<&'a Btf<'a>>,
        ext: &'a BtfExt,
        maps: &'a MapTable,
    ) -> Result<Self> {
        let functions =
            elf.defined_symbols().filter(|(symbol, section)| section.is_code && symbol.is_function());
        let symbols: BTreeMap<_, _> = functions.map(|(symbol, _)| (symbol.place(), symbol)).collect();
        let mut bodies = BTreeMap::new();
        for (&origin, &symbol) in &symbols {
            let data = elf.sections[origin.section].data;
            let end = if symbol.size() != 0 {
                origin.offset.saturating_add(symbol.size())
            } else {
                let next = symbols.range(origin..).nth(1).filter(|(next, _)| next.section == origin.section);
                next.map_or(data.len() as u64, |(next, _)| next.offset)
            };
            match data.get(origin.offset as usize..end as usize).map(<[u8]>::as_chunks) {
                Some(([], [])) => {}
                Some((slots, [])) => drop(bodies.insert(origin, Body { symbol, origin, slots })),
                _ => {
                    return Err(damaged(format!(
                        "function `{}` does not fit its section",
                        elf.symbol_name(symbol)?
                    )));
                }
            }
        }
        Ok(Self { elf, btf, ext, maps, bodies })
    }

    /// The functions that are programs, each with its kind unless it is for another hook.
    ///
    /// They are the global functions outside `.text`. Where a section's name tells no kind, one that takes an
    /// `xdp_md` is XDP. An object with no XDP or TC program by those rules is one for `ip link ... section`,
    /// so then any function that could be a program is taken, in `.text` too.
    pub(super) fn entry_points(&self) -> Result<Vec<(Body<'a>, Option<ProgramKind>)>> {
        let (mut entries, mut candidates) = (Vec::new(), Vec::new());
        for &body in self.bodies.values().filter(|body| !body.symbol.is_local()) {
            let section = &self.elf.sections[body.origin.section].name;
            let function = self.btf.zip(self.ext.functions.get(&body.origin));
            let context = function.map(|(btf, &id)| btf.context_of(id)).transpose()?.flatten();
            match (Hook::of(section), context.as_deref(), section == ".text") {
                (Hook::Network(kind), ..) => entries.push((body, Some(kind))),
                (Hook::Unknown, Some("xdp_md"), false) => entries.push((body, Some(ProgramKind::Xdp))),
                (Hook::Unknown, Some("xdp_md") | None, _) => candidates.push((body, ProgramKind::Xdp)),
                (Hook::Unknown, Some("__sk_buff"), _) => candidates.push((body, ProgramKind::Tc)),
                (.., false) => entries.push((body, None)),
                (.., true) => {}
            }
        }
        let in_text = |body: &Body<'_>| self.elf.sections[body.origin.section].name == ".text";
        let takes_candidates = entries.iter().all(|(_, kind)| kind.is_none());
        let takes_text = entries.is_empty() && candidates.iter().all(|(body, _)| in_text(body));
        let called = if takes_text { self.called() } else { BTreeSet::new() };
        for (body, kind) in candidates {
            if !in_text(&body) || (takes_text && !body.symbol.is_hidden() && !called.contains(&body.origin)) {
                entries.push((body, takes_candidates.then_some(kind)));
            }
        }
        entries.sort_by_key(|(body, _)| body.origin);
        Ok(entries)
    }

    /// Where the calls of all functions lead.
    fn called(&self) -> BTreeSet<Origin> {
        let slots =
            self.bodies.values().flat_map(|body| (0..).map(|index| body.place_of(index)).zip(body.slots));
        let calls = slots.take(Object::MAX_TOTAL_SLOTS).filter_map(|(place, &bytes)| {
            let fields = Fields::from_bits(u64::from_le_bytes(bytes));
            let from = self.elf.relocations.get(&place).map_or(place, |symbol| symbol.place());
            let offset = from.offset.wrapping_add_signed(8 * (i64::from(fields.imm) + 1));
            (fields.opcode == OPCODE_CALL && fields.src == PSEUDO_CALL).then_some(Origin { offset, ..from })
        });
        calls.collect()
    }

    pub(super) fn link(&self, entry: Body<'a>, kind: ProgramKind) -> Result<Program> {
        let mut program =
            Program::new(&self.elf.symbol_name(entry.symbol)?, kind, Code::default(), self.maps.defs.clone());
        program.section = self.elf.sections[entry.origin.section].name.to_string();
        let license = self.elf.section_named("license").map(|section| section.data).unwrap_or_default();
        program.license = string_at(license, 0)?.into_owned();
        program.functions.clear();

        let mut draft = Draft { slots: Vec::new(), starts: BTreeMap::new(), program };
        // Each function that is being scanned, with its start and the indices still to look at.
        let mut walk = vec![(entry, self.append(&mut draft, entry)?, 0..entry.slots.len())];
        while let Some((body, start, remaining)) = walk.last_mut() {
            let Some(index) = remaining.next() else {
                walk.pop();
                continue;
            };
            let slot = Slot(start.0 + index as u32);
            let Some(callee) = self.relocate(&mut draft, *body, index, slot)? else { continue };
            if !draft.starts.contains_key(&callee.origin) {
                walk.push((callee, self.append(&mut draft, callee)?, 0..callee.slots.len()));
            }
            draft.slots[slot.index()].imm = slot.distance_to(draft.starts[&callee.origin]);
        }

        let Draft { slots, mut program, .. } = draft;
        let bytes: Vec<u8> = slots.iter().flat_map(|fields| fields.bits().to_le_bytes()).collect();
        program.code = Code::decode(&bytes)?;
        if let Some(split) =
            program.functions.iter().find(|function| program.code.get(function.slots.start).is_none())
        {
            return Err(damaged(format!("the function before `{}` ends within an instruction", split.name)));
        }
        program.unresolved.sort_by_key(|unresolved| unresolved.slot);
        Ok(program)
    }

    /// Copies a function and its debug information to the end of the program, and returns its start.
    fn append(&self, draft: &mut Draft, body: Body<'a>) -> Result<Slot> {
        let Draft { slots, starts, program } = draft;
        if slots.len() + body.slots.len() > Code::MAX_SLOTS {
            return Err(CodeError::TooLong.into());
        }
        let start = Slot(slots.len() as u32);
        slots.extend(body.slots.iter().map(|&bytes| Fields::from_bits(u64::from_le_bytes(bytes))));
        starts.insert(body.origin, start);
        check_limit(starts.len(), MAX_FUNCTIONS, "functions in a program")?;

        let slot_of = |place: &Origin| Slot(start.0 + ((place.offset - body.origin.offset) / 8) as u32);
        program
            .lines
            .extend(self.ext.lines.range(body.places()).map(|(place, line)| (slot_of(place), line.clone())));
        let mut linkage = Linkage::Static;
        if let Some(btf) = self.btf {
            for (place, &id) in self.ext.core_relocations.range(body.places()) {
                let (kind, name) = (UnresolvedKind::CoreRelocation, btf.name_of(id)?.into_owned());
                program.unresolved.push(Unresolved { slot: slot_of(place), kind, name });
            }
            // Loaders tell the kernel that a hidden function is static.
            if let Some(&id) =
                self.ext.functions.get(&body.origin).filter(|_| start != Slot(0) && !body.symbol.is_hidden())
            {
                linkage = btf.linkage(id, program.kind)?;
            }
        }
        program.functions.push(Function {
            name: self.elf.symbol_name(body.symbol)?.into_owned(),
            slots: start..Slot(slots.len() as u32),
            linkage,
            origin: Some(body.origin),
        });
        Ok(start)
    }

    /// Completes one instruction. If it refers to a function, that is returned for the caller to place.
    fn relocate(
        &self,
        draft: &mut Draft,
        body: Body<'a>,
        index: usize,
        slot: Slot,
    ) -> Result<Option<Body<'a>>> {
        let place = body.place_of(index);
        let fields = &mut draft.slots[slot.index()];
        let is_call = fields.opcode == OPCODE_CALL && fields.src == PSEUDO_CALL;
        let is_wide = fields.opcode == OPCODE_WIDE && index + 1 < body.slots.len();
        let displaced =
            |from: Origin, bytes: i64| Origin { offset: from.offset.wrapping_add_signed(bytes), ..from };
        let call_distance = 8 * (i64::from(fields.imm) + 1);
        let invalid = |what: &str| damaged(format!("instruction {slot} of `{}` {what}", draft.program.name));
        let function_at =
            |target| self.bodies.get(&target).copied().ok_or_else(|| invalid("refers to no function"));

        let Some(&symbol) = self.elf.relocations.get(&place) else {
            return is_call.then(|| function_at(displaced(place, call_distance))).transpose();
        };
        if !is_call && !is_wide {
            return Err(invalid("cannot be relocated"));
        }
        if symbol.is_undefined() {
            let name = self.elf.symbol_name(symbol)?.into_owned();
            if let Some(helper) =
                Helper::from_name(&name).filter(|helper| is_call && helper.is_kernel_function())
            {
                (fields.src, fields.imm) = (PSEUDO_KFUNC_CALL, helper.0 as i32);
                return Ok(None);
            }
            let kind;
            (kind, fields.src) = if is_call {
                (UnresolvedKind::KernelFunction, PSEUDO_KFUNC_CALL)
            } else {
                (UnresolvedKind::ExternVariable, PSEUDO_BTF_ID)
            };
            draft.program.unresolved.push(Unresolved { slot, kind, name });
            return Ok(None);
        }
        if is_call {
            return function_at(displaced(symbol.place(), call_distance)).map(Some);
        }

        let target = displaced(symbol.place(), fields.imm.into());
        let section = self.elf.sections.get(target.section).ok_or_else(|| invalid("refers to no section"))?;
        if section.is_code {
            fields.src = PSEUDO_FUNC;
            return function_at(target).map(Some);
        } else if let Some(map) = self.maps.declared_at.get(&target) {
            (fields.src, fields.imm) = (PSEUDO_MAP_IDX, map.0 as i32);
        } else if let Some(map) = self.maps.data_in_section.get(&target.section) {
            (fields.src, fields.imm) = (PSEUDO_MAP_IDX_VALUE, map.0 as i32);
            draft.slots[slot.index() + 1].imm = target.offset as i32;
        } else {
            let (program, section) = (&draft.program.name, &section.name);
            let message = format!(
                "`{program}` refers to section `{section}`, at a place that is no map or global data"
            );
            return Err(ObjectError::Unlinkable(message));
        }
        Ok(None)
    }
}
