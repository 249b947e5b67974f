//! Runs a verified program in the interpreter, and checks every claim about it against what happens.

use xdpfit_bpf::{Fault, Insn, Interpreter, Program, Reg, Size, Slot};
use xdpfit_testkit::{Case, Outcome};
use xdpfit_verifier_sim::{Context, Facts, Kinds, Ranges, Region, marks};
use xdpfit_world::{Room, Verdict};

/// Runs `case`, calling `before` and `after` around each instruction.
fn run(
    case: &Case,
    mut before: impl FnMut(&Interpreter<'_>) -> Result<(), String>,
    mut after: impl FnMut(Slot, &mut Interpreter<'_>),
) -> Result<Outcome, String> {
    case.replay(Room::KERNEL, |world| -> Result<Verdict, String> {
        let mut interpreter = Interpreter::new(&case.program, world);
        loop {
            let slot = interpreter.slot();
            before(&interpreter).map_err(|error| format!("instruction {slot}: {error}"))?;
            if let Some(result) = interpreter.step().map_err(|fault: Fault| fault.to_string())? {
                return Ok(Verdict::new(case.program.kind, result as u32));
            }
            after(slot, &mut interpreter);
        }
    })
}

/// Runs `case` with junk in the high half of each 32-bit result that `is_kept` does not protect.
pub(crate) fn run_poisoned(
    case: &Case,
    facts: &Facts,
    is_kept: impl Fn(Slot) -> bool,
) -> Result<Outcome, String> {
    let mut rng = fastrand::Rng::with_seed(0);
    let poison = |slot, interpreter: &mut Interpreter<'_>| {
        let defined = case.program.code[slot].defines();
        if let Some(reg) = defined.filter(|_| facts.is_narrow_definition(slot) && !is_kept(slot)) {
            interpreter.set_reg(reg, interpreter.reg(reg) | u64::from(rng.u32(1..)) << 32);
        }
    };
    run(case, |_| Ok(()), poison)
}

/// Checks that the marks are enough, both as they are and as explicit instructions.
pub(crate) fn check_marks(case: &Case, facts: &Facts) -> Result<(), String> {
    let expected = case.interpret(Room::KERNEL)?;
    let marks = marks(&case.program, facts);
    run_poisoned(case, facts, |slot| marks.contains(slot))?.check(&expected)?;

    let program = marks.patch(&case.program).map_err(|error| error.to_string())?;
    let inserted: Vec<Slot> = marks.inserted().collect();
    let patched_facts = xdpfit_verifier_sim::verify(&program, &Default::default());
    let patched_facts =
        patched_facts.map_err(|refusal| format!("the patched program is refused: {refusal}"))?;
    run_poisoned(&Case { program, ..case.clone() }, &patched_facts, |slot| inserted.contains(&slot))?
        .check(&expected)
}

/// Checks that the program cannot fault, and that the facts and ranges cover every step.
pub(crate) fn check_facts(case: &Case, facts: &Facts) -> Result<(), String> {
    let ranges = Ranges::new(&case.program, facts);
    let mut frame_pointers = Vec::new();
    let check = |interpreter: &Interpreter<'_>| {
        frame_pointers.truncate(interpreter.call_sites().len());
        frame_pointers.push(interpreter.reg(Reg::R10));
        check_step(&case.program, facts, &ranges, &frame_pointers, interpreter)
    };
    run(case, check, |_, _| {}).map(drop)
}

fn check_step(
    program: &Program,
    facts: &Facts,
    ranges: &Ranges,
    frame_pointers: &[u64],
    interpreter: &Interpreter<'_>,
) -> Result<(), String> {
    let (slot, insn) = (interpreter.slot(), program.code[interpreter.slot()]);
    let context =
        interpreter.call_sites().try_fold(Context::ENTRY, |context, call| facts.callee(context, call));
    let known = context.and_then(|context| facts.at(context, slot)).ok_or("it was said to be unreachable")?;

    for reg in Reg::ALL {
        let (value, range) = (interpreter.reg(reg), ranges.before(slot, reg));
        if !range.contains(value) {
            return Err(format!("{reg} is {value:#x}, which is not in {range:x?}"));
        }
    }
    if let Insn::Branch { width, cond, left, right, .. } = insn {
        let right = match right {
            xdpfit_bpf::Operand::Reg(reg) => interpreter.reg(reg),
            xdpfit_bpf::Operand::Imm(imm) => Size::Word.sign_extend(imm as u64) as u64,
        };
        let jumps = cond.holds(width, interpreter.reg(left), right);
        if !if jumps { known.may_jump() } else { known.may_fall_through() } {
            return Err("it goes the way that was ruled out".to_owned());
        }
    }
    for reg in insn.uses().filter(|&reg| known.kinds(reg) == Kinds::STACK) {
        let is_covered = known.targets(reg).any(|target| {
            let Region::Stack { depth, .. } = target.region else { return false };
            let offset = interpreter.reg(reg).wrapping_sub(frame_pointers[usize::from(depth)]);
            (target.min..=target.max).contains(&(offset as i64)) && target.bits.contains(offset)
        });
        if !is_covered {
            return Err(format!("{reg} points outside its targets"));
        }
    }
    Ok(())
}
