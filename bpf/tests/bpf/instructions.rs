use std::collections::HashSet;
use std::process::Command;

use xdpfit_bpf::{Code, CodeError, Insn, Program, Slot};
use xdpfit_testkit::{corpus, skip};

/// Every opcode, with fields that make each of its forms valid and others that do not.
fn slots() -> impl Iterator<Item = [u64; 2]> {
    let registers = [0x00, 0x01, 0x10, 0x21, 0x41, 0x51, 0x61, 0xa9, 0x0b];
    let offsets = [0, 1, 8, 16, 32, 0xfff8];
    let immediates = [0, 1, 16, 32, 64, 0x40, 0x41, 0x50, 0x51, 0xa0, 0xa1, 0xe1, 0xf1, 0x8000_0000];
    let fields = registers.into_iter().flat_map(move |registers: u64| {
        offsets
            .into_iter()
            .flat_map(move |offset: u64| immediates.map(|imm: u64| imm << 32 | offset << 16 | registers << 8))
    });
    fields.flat_map(|fields| (0..256).map(move |opcode| [fields | opcode, (fields & 0x100) << 24]))
}

fn decode([first, second]: [u64; 2]) -> Insn {
    Insn::decode(Slot(0), first, Some(second))
}

#[test]
fn exactly_the_opcodes_of_the_rfc_decode() {
    let valid = slots().filter(|&bits| !matches!(decode(bits), Insn::Unknown { .. }));
    let opcodes: HashSet<_> = valid.map(|[bits, _]| bits as u8).collect();
    let arithmetic = 2 * (12 * 2 + 1) + 3;
    let jumps = 2 * (11 * 2 + 1) + 2;
    let memory = 1 + 6 + 7 + 4 + 4 + 2;
    assert_eq!(opcodes.len(), arithmetic + jumps + memory);
}

#[test]
fn every_instruction_survives_its_text() {
    let insns: HashSet<_> =
        slots().map(decode).filter(|insn| !matches!(insn, Insn::Unknown { .. })).collect();
    for insn in insns.into_iter().chain([Insn::Unknown { bits: 0xe5 }]) {
        assert_eq!(insn.to_string().parse(), Ok(insn), "{insn}");
    }
}

#[test]
fn llvm_assembles_the_text_to_the_same_bits() {
    if skip::without_tool("llvm-mc-19") {
        return;
    }
    // LLVM has no syntax for maps, and names targets and helpers differently.
    let is_comparable = |insn: &Insn| match insn {
        Insn::Unknown { .. } | Insn::CallHelper { .. } | Insn::LoadPacket { index: Some(_), .. } => false,
        _ => insn.map().is_none() && insn.target().is_none(),
    };
    let insns: HashSet<_> = slots().map(decode).filter(is_comparable).collect();
    let code: Code = insns.into_iter().collect();
    let folder = tempfile::tempdir().unwrap();
    let (source, object) = (folder.path().join("all.s"), folder.path().join("all.o"));
    let lines: Vec<_> = code.iter().map(|(_, insn)| insn.to_string()).collect();
    std::fs::write(&source, format!(".section xdp,\"ax\"\n.globl all\nall:\n{}\n", lines.join("\n")))
        .unwrap();
    let mut llvm = Command::new("llvm-mc-19");
    llvm.args(["-triple=bpfel", "-mcpu=v4", "-filetype=obj", "-o"]).args([&object, &source]);
    assert!(llvm.status().unwrap().success());
    assert_eq!(corpus::first_program(&object).code, code);
}

#[test]
fn programs_survive_their_text() {
    let fixtures = xdpfit_bpf::Object::parse(&crate::fixture("linking")).unwrap().programs;
    for program in corpus::all().iter().map(corpus::Entry::program).chain(fixtures) {
        let again: Program = program.to_string().parse().unwrap();
        assert_eq!((&again.code, &again.maps, again.kind), (&program.code, &program.maps, program.kind));
        let functions = |program: &Program| {
            Vec::from_iter(program.functions.iter().map(|it| (it.name.clone(), it.linkage.clone())))
        };
        assert_eq!(functions(&again), functions(&program));
    }
}

#[test]
fn spacing_case_and_comments_do_not_matter() {
    let clean: Program =
        "top:\nw1 = *(u16 *)(r2 - 8)\nif r1 s>= -1 goto top\nr0 = 0xff ll\nexit".parse().unwrap();
    let untidy = "\r\n top :R1=*(U16*)( r2+-8 ) // load\r\n\tIF r1 S>= - 1 GOTO pc-2 # loop\r\nr0 = 0XFF LL;\r\nEXIT \r\n";
    assert_eq!(untidy.parse(), Ok(clean));
}

#[test]
fn mistakes_in_text_name_their_line() {
    for (text, message) in [
        ("", "line 1: there are no instructions"),
        ("exit\ngoto nowhere", "line 2: there is no label `nowhere`"),
        ("a:\na: exit", "line 2: the label `a` is defined twice"),
        ("w1 += r2", "line 1: expected a 32-bit register, found `r2`"),
        ("r11 = 0", "line 1: expected an instruction, found `r11 = 0`"),
        ("r1 = map[m]", "line 1: no map `m` is declared above"),
        ("r1 = *(u8 *)(r2 + 40000)", "line 1: 40000 is out of range here"),
        ("r1 = -r2", "line 1: this instruction works in place, on one register"),
        ("exit now", "line 1: expected the end of the line, found `now`"),
        (".map m hash key=4", "line 1: expected `value=` at the end of the line"),
        (
            "r1 &= 0xffffffff",
            "line 1: 4294967295 does not fit a sign-extended 32-bit immediate; load it with `rN = 4294967295 ll`",
        ),
    ] {
        assert_eq!(text.parse::<Program>().unwrap_err().to_string(), message);
    }
}

#[test]
fn bytecode_has_limits() {
    assert_eq!(Code::decode(&[]), Err(CodeError::Empty));
    assert_eq!(Code::decode(&[0; 12]), Err(CodeError::Ragged(12)));
    assert_eq!(Code::decode(&vec![0; 8 * (Code::MAX_SLOTS + 1)]), Err(CodeError::TooLong));
    let far = Code::from_iter([Insn::Jump { target: Slot(40_000), long: false }]);
    assert_eq!(far.encode(), Err(CodeError::JumpTooFar(Slot(0))));
}
