//! What the driver refuses on seeing the registers of one path, as the verifier visits an instruction.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};

use xdpfit_bpf::{AluOp, Helper, Insn, MapId, Operand, Program, ProgramKind, Reg, Size, Slot, Width};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{Pointer, Region, Scalar, StackByte, Value, Visit};

use super::maps::{WordUse, WordUses};
use super::{Findings, Rule};
use crate::observe::{Observations, is_map_helper};

const XDP_DATA: i16 = 0;
const XDP_DATA_END: i16 = 4;
const XDP_RX_QUEUE_INDEX: i16 = 16;
const SKB_LEN: i16 = 0;
const SKB_DATA: i16 = 76;
const SKB_DATA_END: i16 = 80;
/// `BPF_F_CURRENT_CPU`.
const CURRENT_CPU: u64 = 0xffff_ffff;

const FOREIGN_MEMORY: &str =
    "the driver cannot tell what kind of memory a global function's argument points to";

/// Applies the rules to each visit in turn.
pub(crate) struct Inspector<'a> {
    program: &'a Program,
    profile: &'a Profile,
    pub(crate) seen: Observations,
    pub(crate) findings: Findings,
    pub(crate) words: WordUses,
    /// What each call of `bpf_perf_event_output` last took its data from: nothing, or a kind of memory.
    event_data: BTreeMap<Slot, Option<Discriminant<Region>>>,
}

impl<'a> Inspector<'a> {
    pub(crate) fn new(program: &'a Program, profile: &'a Profile) -> Self {
        let (findings, words, event_data) = Default::default();
        Self { program, profile, seen: Observations::new(program), findings, words, event_data }
    }

    pub(crate) fn visit(&mut self, visit: &Visit<'_>) {
        let slot = visit.slot();
        let Some(insn) = self.program.code.get(slot) else { return };
        let earlier = self.seen.access(slot).map(|access| access.pointer);
        self.seen.record(insn, visit, self.profile);
        match insn {
            Insn::Alu { op: AluOp::Mul, width, src, .. } => self.multiply(slot, width, src),
            Insn::Alu { op: AluOp::Div | AluOp::SDiv, src, .. } => self.divide(slot, src),
            Insn::Load { base, .. } | Insn::Store { base, .. } | Insn::Atomic { base, .. } => {
                // Anything but a pointer is about to be refused by the verifier.
                if let Some(pointer) = visit.reg(base).pointer() {
                    self.compare_paths(slot, earlier, pointer);
                    self.access(visit, insn, pointer);
                }
            }
            Insn::CallHelper { helper } if is_map_helper(helper) => self.map_call(visit, helper),
            Insn::CallHelper { helper: Helper::PERF_EVENT_OUTPUT } => self.event_output(visit),
            Insn::Exit if self.program.kind == ProgramKind::Tc => self.tc_exit(visit),
            _ => {}
        }
    }

    fn multiply(&mut self, slot: Slot, width: Width, src: Operand) {
        let seen = &self.seen[slot];
        let message = match src {
            Operand::Imm(..0) if width == Width::W64 => "the driver cannot multiply by a negative constant",
            _ if seen.dst.fits_32_bits() && seen.operand(src).fits_32_bits() => return,
            _ => "the verifier cannot tell that both factors fit 32 bits",
        };
        self.findings.at(slot, Rule::WideMultiply, message);
    }

    fn divide(&mut self, slot: Slot, src: Operand) {
        let seen = &self.seen[slot];
        if !seen.dst.fits_32_bits() {
            self.findings.at(
                slot,
                Rule::WideDivide,
                "the verifier cannot tell that the dividend fits 32 bits",
            );
        }
        let (rule, message) = match (src, seen.operand(src).constant()) {
            (Operand::Imm(..0), _) => {
                (Rule::WideDivide, "the driver cannot divide by an immediate with bit 31 set")
            }
            (_, Some(0x1_0000_0000..)) => (Rule::WideDivide, "the divisor does not fit 32 bits"),
            (_, None) => (Rule::VariableDivisor, "the driver can only divide by a constant"),
            (_, Some(_)) => return,
        };
        self.findings.at(slot, rule, message);
    }

    /// One sequence of words has to serve every path through an access.
    fn compare_paths(&mut self, slot: Slot, earlier: Option<Pointer>, now: &Pointer) {
        let Some(earlier) = earlier else { return };
        if discriminant(&earlier.region) != discriminant(&now.region) {
            let message =
                format_args!("this reaches {} on one path and {} on another", earlier.region, now.region);
            self.findings.at(slot, Rule::MixedPointers, message);
        } else if let (Region::Stack { .. }, Some(one), Some(other)) =
            (now.region, earlier.exact_offset(), now.exact_offset())
            && one % 4 != other % 4
        {
            let message =
                format_args!("this reaches the stack at {one} and at {other}, which differ modulo 4");
            self.findings.at(slot, Rule::MixedStackAlignment, message);
        }
    }

    fn access(&mut self, visit: &Visit<'_>, insn: Insn, pointer: &Pointer) {
        let slot = visit.slot();
        if let Insn::Atomic { src, .. } = insn
            && visit.reg(src).pointer().is_some()
        {
            self.findings.at(slot, Rule::AtomicOperation, "the driver cannot add a pointer atomically");
        }
        match (pointer.region, insn) {
            (Region::MapValue(map), _) => self.map_value(slot, insn, map, pointer),
            (region, Insn::Atomic { .. }) => {
                let message = format_args!("this atomic operation is on {region}, not on a map value");
                self.findings.at(slot, Rule::AtomicOutsideMap, message);
            }
            (Region::Context, Insn::Load { size, offset, .. }) => self.context_load(slot, size, offset),
            (Region::Context, Insn::Store { offset, .. }) => self.context_store(slot, offset),
            (Region::Stack { .. }, _) if pointer.exact_offset().is_none() => {
                self.findings.at(
                    slot,
                    Rule::VariableStackOffset,
                    "the offset into the stack is not a constant",
                );
            }
            (Region::Memory(_), _) => self.findings.at(slot, Rule::ForeignMemory, FOREIGN_MEMORY),
            // Any other memory comes from a helper, a map or a context field that is reported itself.
            _ => {}
        }
    }

    fn context_load(&mut self, slot: Slot, size: Size, offset: i16) {
        let (fields, names): (&[i16], _) = match self.program.kind {
            ProgramKind::Xdp => (&[XDP_DATA, XDP_DATA_END], "`data` and `data_end`"),
            ProgramKind::Tc => (&[SKB_LEN, SKB_DATA, SKB_DATA_END], "`len`, `data` and `data_end`"),
        };
        if size != Size::Word || !fields.contains(&offset) {
            let message = format_args!("of the context, only the whole of {names} can be read on the card");
            self.findings.at(slot, Rule::ContextField, message);
        }
    }

    fn context_store(&mut self, slot: Slot, offset: i16) {
        if self.program.kind != ProgramKind::Xdp || offset != XDP_RX_QUEUE_INDEX {
            self.findings.at(slot, Rule::ContextStore, "the context cannot be written on the card");
        } else if !self.profile.capabilities.queue_select {
            let message = format_args!("the firmware `{}` lacks queue selection", self.profile.name);
            self.findings.at(slot, Rule::MissingInFirmware, message);
        }
    }

    fn map_value(&mut self, slot: Slot, insn: Insn, map: MapId, pointer: &Pointer) {
        let definition = &self.program.maps[map.index()];
        // Global data is refused as a whole, and how it is used then makes no difference.
        if definition.is_global_data() {
            return;
        }
        let name = &definition.name;
        let word_use = match insn {
            Insn::Load { size, offset, .. } => Some((WordUse::Read, size, offset)),
            Insn::Atomic { width, offset, .. } => Some((WordUse::Add, width.size(), offset)),
            _ => {
                let message = format_args!("a value of `{name}` is written through its pointer");
                self.findings.add(Some(slot), Rule::MapValueStore, Some(map), message);
                None
            }
        };
        match (pointer.exact_offset(), word_use) {
            (None, _) => {
                let message = format_args!("the offset into the value of `{name}` is not a constant");
                self.findings.add(Some(slot), Rule::VariableMapOffset, Some(map), message);
            }
            (Some(base), Some((word_use, size, offset))) => {
                let start = base + i64::from(offset);
                (start..start + i64::from(size.bytes()))
                    .for_each(|byte| self.words.note(map, byte, word_use, slot));
            }
            (Some(_), None) => {}
        }
    }

    fn map_call(&mut self, visit: &Visit<'_>, helper: Helper) {
        self.stack_argument(visit, Reg::R2, "key");
        if helper != Helper::MAP_UPDATE_ELEM {
            return;
        }
        let value = self.stack_argument(visit, Reg::R3, "value");
        let (Some((depth, start)), Some(Region::Map(map))) = (value, region(visit.reg(Reg::R1))) else {
            return;
        };
        // A value that is longer than the stack is about to be refused by the verifier.
        for byte in 0..i64::from(self.program.maps[map.index()].value_size).min(-start) {
            if visit.stack_byte(depth, start + byte) != StackByte::Zero {
                self.words.note(map, byte, WordUse::Set, visit.slot());
            }
        }
    }

    /// The frame and the offset of a helper's argument, if the driver can pass it on.
    fn stack_argument(&mut self, visit: &Visit<'_>, reg: Reg, what: &str) -> Option<(u8, i64)> {
        let pointer = visit.reg(reg).pointer()?;
        let (rule, fault) = match (pointer.region, pointer.exact_offset()) {
            (Region::Stack { depth, .. }, Some(offset)) if offset % 4 == 0 => return Some((depth, offset)),
            (Region::Stack { .. }, Some(_)) => {
                (Rule::ArgumentMisplaced, "is not aligned to 4 bytes".to_owned())
            }
            (Region::Stack { .. }, None) => (Rule::ArgumentMisplaced, "is at a variable offset".to_owned()),
            (region, _) => (Rule::ArgumentNotOnStack, format!("is in {region}, not on the stack")),
        };
        self.findings.at(visit.slot(), rule, format_args!("the {what} {fault}"));
        None
    }

    fn event_output(&mut self, visit: &Visit<'_>) {
        let slot = visit.slot();
        if visit.reg(Reg::R3).scalar().is_none_or(|flags| flags.bits().ones() & CURRENT_CPU != CURRENT_CPU) {
            self.findings.at(
                slot,
                Rule::EventCpu,
                "the low 32 bits of the flags are not `BPF_F_CURRENT_CPU`",
            );
        }
        let data = region(visit.reg(Reg::R4));
        match data {
            Some(Region::Stack { .. }) => drop(self.stack_argument(visit, Reg::R4, "event's data")),
            Some(Region::Memory(_)) => self.findings.at(slot, Rule::ForeignMemory, FOREIGN_MEMORY),
            _ => {}
        }
        let kind = data.as_ref().map(discriminant);
        if self.event_data.insert(slot, kind).is_some_and(|earlier| earlier != kind) {
            self.findings.at(
                slot,
                Rule::MixedPointers,
                "the event's data is in different kinds of memory on different paths",
            );
        }
    }

    fn tc_exit(&mut self, visit: &Visit<'_>) {
        let result = match visit.reg(Reg::R0).scalar().and_then(Scalar::as_constant) {
            None => "a value that is not a constant",
            Some(0) => "0 (`TC_ACT_OK`)",
            Some(1) => "1 (`TC_ACT_RECLASSIFY`)",
            Some(3) => "3 (`TC_ACT_PIPE`)",
            Some(6) => "6 (`TC_ACT_REPEAT`)",
            Some(7) => "7 (`TC_ACT_REDIRECT`)",
            Some(_) => return,
        };
        let who = if self.program.function_index(visit.slot()) == 0 {
            "a TC program"
        } else {
            "any function of a TC program"
        };
        self.findings.at(
            visit.slot(),
            Rule::TcAction,
            format_args!("on the card, {who} cannot return {result}"),
        );
    }
}

fn region(value: &Value) -> Option<Region> {
    value.pointer().map(|pointer| pointer.region)
}
