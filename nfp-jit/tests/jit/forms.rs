//! The compiler may emit only forms of instruction that are known to run on a card.
//!
//! `forms.txt` lists them, each with its evidence. A word has several forms: its operation, the kind of each
//! operand in its role, its options, and whether it stands in a defer slot. Mnemonics that share a format,
//! such as `alu_shf`, `dbl_shf` and `asr`, share their operand fields, and so the forms of their operands.

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_nfp::{
    Amount, Bank, CommandAddress, Dest, Form, Image, ImmedKind, Insn, LmIndex, Operand, Reg, Shift, gnu,
};
use xdpfit_nfp_jit::Options;
use xdpfit_testkit::{Features, corpus, generate, nfp_ref, skip};

const TABLE: &str = include_str!("../forms.txt");
/// Where the restricted field B is in a word, and the bit that makes it a constant.
const FIELD_B_SHIFT: u32 = 10;
const IS_CONSTANT: u64 = 1 << 5;

/// The driver makes one read and one `write32_swap` of this.
const COPY_OF_WORDS: &str = "
    r2 = *(u32 *)(r1 + 0)
    r3 = *(u32 *)(r1 + 4)
    r4 = r2
    r4 += 48
    if r4 > r3 goto out
    r3 = *(u64 *)(r2 + 0)
    *(u64 *)(r2 + 32) = r3
    r3 = *(u64 *)(r2 + 8)
    *(u64 *)(r2 + 40) = r3
out:
    r0 = 2
    exit";

fn kind_of(operand: impl Into<Operand>) -> &'static str {
    match operand.into() {
        Operand::Imm(_) => "a constant",
        Operand::Reg(Reg::Gpr(_)) => "a register",
        Operand::Reg(Reg::Xfer(_)) => "a transfer register",
        Operand::Reg(Reg::Lm(LmIndex::I0 | LmIndex::I1, _)) => "local memory",
        Operand::Reg(Reg::Lm(..) | Reg::LmStepping(LmIndex::I2 | LmIndex::I3, _)) => {
            "local memory by index 2 or 3"
        }
        Operand::Reg(_) => "another store",
    }
}

fn shift_kind(shift: Shift) -> &'static str {
    match shift {
        Shift::NONE => "unshifted",
        Shift::RotateRight(_) => "rotated",
        Shift::Right(Amount::By(_)) => "shifted right",
        Shift::Left(Amount::By(_)) => "shifted left",
        Shift::Right(Amount::Indirect) => "shifted right indirectly",
        Shift::Left(Amount::Indirect) => "shifted left indirectly",
    }
}

/// The mnemonic, the source operands, and what else sets the word apart.
fn parts(insn: Insn) -> (&'static str, Vec<Operand>, Vec<String>) {
    let text = gnu::disassemble(insn.encode());
    let first_word = |text: &str| text.split([',', '[', ']']).next().unwrap().to_owned();
    let in_brackets = first_word(text.split_once('[').map_or("", |(_, rest)| rest));
    let is_unary = |name: &str| matches!(name, "B" | "~B");
    match insn.form() {
        Form::Alu { left, op, right, .. } => {
            ("alu", if is_unary(op.name()) { vec![right] } else { vec![left, right] }, vec![op.name().into()])
        }
        Form::AluShift { left, op, right, shift, .. } => {
            let sources = if is_unary(op.name()) { vec![right] } else { vec![left, right] };
            ("alu_shf", sources, vec![op.name().into(), shift_kind(shift).into()])
        }
        Form::DoubleShift { high, low, amount, .. } => {
            ("alu_shf", vec![high, low], vec![format!("dbl_shf {}", shift_kind(Shift::Right(amount)))])
        }
        Form::ArithmeticShift { source, amount, .. } => {
            ("alu_shf", vec![source], vec![format!("asr {}", shift_kind(Shift::Right(amount)))])
        }
        Form::Immed { kind: ImmedKind::Load { byte_shift, invert }, .. } => {
            ("immed", vec![], vec![format!("<<{}{}", 8 * byte_shift, if invert { " inverted" } else { "" })])
        }
        Form::Immed { .. } => ("immed", vec![], vec![first_word(&text)]),
        Form::LoadField { source, shift, clear, load_cc, .. } => {
            let options = [shift_kind(shift)].into_iter().chain(load_cc.then_some("load_cc"));
            ("ld_field", vec![source], options.chain(clear.then_some("w_clr")).map(String::from).collect())
        }
        Form::MulStart { left, right } => ("mul_step", vec![left, right], vec![]),
        Form::MulStep { left, right, width, .. } => {
            ("mul_step", vec![left, right], vec![width.name().into()])
        }
        Form::MulResult { width, high, .. } => {
            ("mul_step", vec![], vec![format!("{}_last{}", width.name(), if high { "2" } else { "" })])
        }
        Form::CsrRead { .. } => ("local_csr_rd", vec![], vec![in_brackets]),
        Form::CsrWrite { source, .. } => ("local_csr_wr", vec![source], vec![in_brackets]),
        Form::Branch { condition, .. } => (
            if condition.negated().is_some() { "bcond" } else { "br" },
            vec![],
            vec![condition.name().into()],
        ),
        Form::BranchBit { source, .. } => ("br_bit", vec![source.into()], vec![first_word(&text)]),
        Form::BranchByte { source, .. } => {
            let field = if insn.encode() >> FIELD_B_SHIFT & IS_CONSTANT == 0 { "B" } else { "A" };
            ("br_byte", vec![source.into()], vec![first_word(&text), format!("tests field {field}")])
        }
        Form::Jump { source, .. } => ("rtn", vec![source.into()], vec![first_word(&text)]),
        Form::Command(command) => {
            let mode = match command.address {
                CommandAddress::Sum(..) => "32-bit address",
                CommandAddress::Wide { high: Operand::Reg(Reg::Gpr(gpr)), .. } if gpr.bank == Bank::A => {
                    "40-bit address, high in A"
                }
                CommandAddress::Wide { .. } => "40-bit address",
            };
            let overridden = command.indirect_ref.then(|| "indirect_ref".to_owned());
            let options = [in_brackets, mode.into()].into_iter().chain(overridden);
            ("mem", command.address.operands().into(), options.collect())
        }
        _ => ("other", vec![], vec![first_word(&text)]),
    }
}

fn forms_of(insn: Insn, is_in_slot: bool) -> Vec<String> {
    let (mnemonic, sources, mut details) = parts(insn);
    let kinds: Vec<&str> = sources.into_iter().map(kind_of).collect();
    details.extend(kinds.iter().map(|kind| format!("from {kind}")));
    details.extend(match insn.form().dest() {
        Dest::Discard => None,
        Dest::Both(_) => Some("to both banks".to_owned()),
        Dest::Reg(reg) => Some(format!("to {}", kind_of(reg))),
    });
    details.extend((insn.form().defer() > 0).then(|| format!("defer[{}]", insn.form().defer())));
    details.extend(is_in_slot.then(|| "in a defer slot".to_owned()));
    let mut forms: Vec<String> = details.iter().map(|detail| format!("{mnemonic} {detail}")).collect();
    if let [one, other] = kinds[..] {
        forms.push(format!("{} beside {}", one.min(other), one.max(other)));
    }
    forms
}

/// Each form in the images, with the text of a word that has it.
fn forms_in(images: impl IntoIterator<Item = Image>) -> BTreeMap<String, String> {
    let mut words = BTreeSet::new();
    for image in images {
        let mut slots = 0u8;
        for insn in image.words().iter().map(|&word| Insn::decode(word).unwrap()) {
            words.insert((insn.encode(), slots > 0));
            slots = slots.saturating_sub(1).max(insn.form().defer());
        }
    }
    let with_example = |(word, is_in_slot)| {
        forms_of(Insn::decode(word).unwrap(), is_in_slot)
            .into_iter()
            .map(move |form| (form, gnu::disassemble(word)))
    };
    words.into_iter().flat_map(with_example).collect()
}

/// Each form of the table, with its evidence.
fn table() -> BTreeMap<&'static str, &'static str> {
    let rows = TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    rows.map(|row| row.split_once('|').map(|(form, evidence)| (form.trim(), evidence.trim())).unwrap())
        .collect()
}

#[test]
fn every_form_that_is_emitted_has_evidence() {
    let generated = (0..300).map(|seed| generate(seed, Features::JIT).program);
    let programs = corpus::all().into_iter().map(|entry| entry.program()).chain(generated);
    let images = programs.zip(0..).flat_map(|(program, index)| {
        let levels = [Options::default()].into_iter().chain((index % 4 == 0).then(Options::unoptimized));
        levels.map(move |options| crate::compile(&program, &options).unwrap().image)
    });
    let (mut emitted, table) = (forms_in(images), table());
    assert!(emitted.len() > 100);
    emitted.retain(|form, _| !table.contains_key(form.as_str()));
    assert!(emitted.is_empty(), "these forms are not in forms.txt: {emitted:#?}");
}

#[test]
fn the_driver_emits_what_the_table_credits_it_with() {
    if skip::without_nfp_ref() {
        return;
    }
    let generated = (0..40).map(|seed| generate(seed, Features::DRIVER).program);
    let programs: Vec<_> = generated.chain([COPY_OF_WORDS.parse().unwrap()]).collect();
    let offloads = corpus::accepted()
        .into_iter()
        .map(|entry| entry.driver())
        .chain(nfp_ref::offload_programs(&programs, false));
    let seen =
        forms_in(offloads.filter(|offload| offload.accepted).map(|offload| Image::from_words(offload.image)));
    let mut unseen = table();
    unseen.retain(|form, evidence| *evidence == "driver" && !seen.contains_key(*form));
    assert!(unseen.is_empty(), "{unseen:#?}");
}
