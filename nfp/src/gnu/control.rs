//! GNU's text for branches, context swaps and commands.

use super::{Printer, Raw};
use crate::insn::layout::{Field, branch, command, context_swap, restricted};
use crate::insn::operand::FieldContext;
use crate::insn::operand::FieldKind::{Restricted, Unrestricted};
use crate::{Condition, Operation, Reg, StateTest};

impl Printer {
    fn defer(&mut self, count: u8) {
        if count != 0 {
            self.put(format_args!(", defer[{count}]"));
        }
    }

    fn target_and_defer(&mut self) {
        self.put(format_args!(".{}]", branch::target(self.word)));
        self.defer(branch::DEFER.byte(self.word));
    }

    pub(super) fn branch(&mut self) {
        let code = branch::CONDITION.byte(self.word);
        match (Condition::from_code(code), StateTest::from_code(code)) {
            (Some(condition), _) => self.put(format_args!("{}[", condition.name())),
            (_, Some(test)) => {
                self.put(format_args!(
                    "{}[{}, ",
                    test.name(),
                    test.selector_name(branch::SELECTOR.byte(self.word))
                ));
            }
            _ => self.fail("<invalid branch>["),
        }
        self.target_and_defer();
    }

    pub(super) fn branch_bit(&mut self) {
        let [a, b] = self.fields(Restricted).map(without_top_bit);
        let (source, rotation) = if a.constant().is_some() { (b, a) } else { (a, b) };
        let bit = rotation.constant().unwrap_or(u8::MAX).wrapping_sub(1) % 32;
        self.put(if branch::BIT_SET.is_set(self.word) { "br_bset[" } else { "br_bclr[" });
        self.operand(source, &format!(", {bit}, "));
        self.target_and_defer();
    }

    pub(super) fn branch_byte(&mut self) {
        let [a, b] = self.fields(Restricted);
        let (source, value) = if a.constant().is_some() { (b, a) } else { (a, b) };
        self.put(if branch::BYTE_EQUAL.is_set(self.word) { "br=byte[" } else { "br!=byte[" });
        self.operand(source, &format!(", {}, ", branch::BYTE.get(self.word)));
        self.operand(value, ", ");
        self.target_and_defer();
    }

    pub(super) fn jump(&mut self) {
        let [a, b] = self.fields(Unrestricted);
        let (source, low) = if a.constant().is_some() { (b, a) } else { (a, b) };
        let high = i32::from(branch::JUMP_BASE_HIGH.get(self.word));
        match low.constant().map_or(-1, |low| high << 8 | i32::from(low)) {
            0 => {
                self.put("rtn[");
                self.operand(source, "]");
            }
            base => {
                self.put("jump[");
                self.operand(source, &format!(", .{base}]"));
            }
        }
        self.defer(branch::DEFER.byte(self.word));
    }

    pub(super) fn context_swap(&mut self) {
        let signals = context_swap::SIGNALS.get(self.word);
        let wake = match signals {
            _ if context_swap::BREAKPOINT.is_set(self.word) => "bpt".to_owned(),
            0 if context_swap::NO_LOAD.is_set(self.word) => "--".to_owned(),
            0 => "kill".to_owned(),
            1 => "voluntary".to_owned(),
            _ => {
                let named =
                    (1..16).filter(|signal| signals >> signal & 1 != 0).map(|signal| format!("sig{signal}"));
                named.collect::<Vec<_>>().join(", ")
            }
        };
        self.put(format_args!("ctx_arb[{wake}]"));
        if wake != "kill" {
            self.put_if(context_swap::ANY, ", any");
        }
        self.put_if(context_swap::RESUME, &format!(", br[.{}]", branch::target(self.word)));
        self.defer(branch::DEFER.byte(self.word));
    }

    pub(super) fn command(&mut self) {
        let word = self.word;
        let mode = command::MODE.byte(word);
        // This mode keeps its data where the others have a token and a signal.
        let field = |field: Field| {
            if mode == MODE_IMMEDIATE_BOTH { 0 } else { field.byte(word) }
        };
        let operation = Operation { action: command::ACTION.byte(word), token: field(command::TOKEN) };
        let count = command::LENGTH.byte(word) + 1;

        let unit = operation.unit();
        let numbers = format!("{}:{}:{}", unit.bus_id, operation.action - unit.first_action, operation.token);
        match (unit.name, operation.name(count)) {
            (None, _) => return self.fail(format_args!("<invalid cmd target {numbers}>[]")),
            (Some(unit), None) => return self.fail(format_args!("{unit}[<invalid cmd action {numbers}>[]")),
            (Some(unit), Some(name)) => self.put(format_args!("{unit}[{name}, ")),
        }
        self.command_operands(mode, count);
        if !THIRD_PARTY_MODES.contains(&mode) {
            self.put_if(command::INDIRECT_REF, ", indirect_ref");
        }
        match (command::SYNC.byte(word), field(command::SIGNAL)) {
            (command::SYNC_NO_SWAP, 0) => {}
            (command::SYNC_NO_SWAP, signal) => self.put(format_args!(", sig_done[sig{signal}]")),
            (defer, signal) => {
                self.put(if signal == 0 {
                    ", ctx_swap[--]".to_owned()
                } else {
                    format!(", ctx_swap[sig{signal}]")
                });
                self.defer(defer);
            }
        }
    }

    fn command_operands(&mut self, mode: u8, count: u8) {
        let word = self.word;
        let xfer = command::xfer(word);
        let constant = u32::from(restricted::B.get(word)) << 8 | u32::from(restricted::A.get(word));
        let [a, b] = self.fields(Restricted).map(without_top_bit).map(Raw::lower_lm);
        match mode {
            0 | 1 | command::MODE_SUM | 5 => self.put(format_args!("{}, ", Reg::Xfer(xfer))),
            2 | 3 => self.put(format_args!("{:#x}, ", command::INDIRECT_REF.byte(word) << 6 | xfer)),
            MODE_IMMEDIATE_BOTH => {
                return self.put(format_args!("{constant:#x}, {:#x}]", word >> 18 & 0x3fff));
            }
            _ => self.put(format_args!("{:#x}, --, ", u32::from(xfer) << 16 | constant)),
        }
        match mode {
            0..=command::MODE_SUM => {
                let (first, second) = if mode % 2 == 1 { (b, a) } else { (a, b) };
                self.operand(first, if mode == command::MODE_SUM { ", " } else { ", <<8, " });
                self.operand(second, ", ");
            }
            5 => self.put(format_args!("{constant:#x}, ")),
            _ => {}
        }
        self.put(format_args!("{count}]"));
    }
}

/// The address modes that name another core's register, and take the `indirect_ref` bit to do so.
const THIRD_PARTY_MODES: [u8; 2] = [2, 3];
/// The address mode whose address and data are both constants.
const MODE_IMMEDIATE_BOTH: u8 = 6;

fn without_top_bit(raw: Raw) -> Raw {
    Raw { context: FieldContext { immediate_top_bit: false, ..raw.context }, ..raw }
}
