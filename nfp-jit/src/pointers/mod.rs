//! Finds where a program uses a pointer as a number, and whether the result can be known.
//!
//! The verifier lets a privileged program do nearly anything with a pointer's bits. Most results depend on
//! where the host happens to put things, and no image could match them. Some do not:
//!
//! ```text
//! w3 -= w2            the distance between two places in one object
//! if w2 == 0          a pointer is not null, nor any other small number
//! if r2 == r10        pointers into different objects differ
//! ```
//!
//! This analysis gives each register and stack slot a [`Meaning`]: a number, or a number plus a multiple of
//! some object's unknown address. A program is refused where an unknown address could reach a branch, a
//! store, a helper or the verdict. Otherwise any addresses will do, and it says which [`Layout`] is enough.

mod meaning;
mod state;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;
use xdpfit_bpf::helper::{Arg, Returns};
use xdpfit_bpf::{AluOp, ByteOrder, Helper, Insn, Operand, Program, Reg, Size, Slot, Width};
use xdpfit_verifier_sim::{Context, Facts, Kinds, Region, SlotFacts};

use crate::Error;
use meaning::{Base, Meaning, Regions};
use state::State;

/// How the compiler places the objects that pointers point into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layout {
    /// A pointer's low word is its offset, which makes the best code. The packet starts at 0 even after
    /// `bpf_xdp_adjust_head`.
    #[default]
    Overlaid,
    /// Each object has an address of its own, and the packet's bytes keep theirs when its start moves.
    Apart,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Pointers {
    pub(crate) layout: Layout,
    /// Before each slot, a bit for each register that is a number to the verifier, but may depend on an address.
    pub(crate) disguised: FxHashMap<Slot, u16>,
}

pub(crate) fn analyse(program: &Program, facts: &Facts) -> Result<Pointers, Error> {
    let mut analysis = Analysis {
        program,
        facts,
        jump_targets: program.code.iter().filter_map(|(_, insn)| insn.target()).collect(),
        states: FxHashMap::default(),
        pending: BTreeSet::new(),
        layout: Layout::Overlaid,
        disguised: FxHashMap::default(),
    };
    for context in facts.contexts().filter(|&context| facts.call_site(context).is_none()) {
        let start = facts.function(context);
        if let Some(on_entry) = facts.at(context, start) {
            analysis.arrive(context, start, State::on_entry(on_entry));
        }
    }
    while let Some((_, context, slot)) = analysis.pending.pop_first() {
        analysis.follow(context, slot)?;
    }
    Ok(Pointers { layout: analysis.layout, disguised: analysis.disguised })
}

struct Analysis<'a> {
    program: &'a Program,
    facts: &'a Facts,
    jump_targets: BTreeSet<Slot>,
    /// What may hold where paths meet.
    states: FxHashMap<(Context, Slot), State>,
    /// The places whose state has grown. Callees come before their callers go on.
    pending: BTreeSet<(Reverse<u8>, Context, Slot)>,
    layout: Layout,
    disguised: FxHashMap<Slot, u16>,
}

impl Analysis<'_> {
    fn arrive(&mut self, context: Context, slot: Slot, state: State) {
        let known = self.states.get(&(context, slot));
        let joined = known.unwrap_or(&state).join(&state);
        if known != Some(&joined) {
            self.pending.insert((Reverse(joined.depth()), context, slot));
            self.states.insert((context, slot), joined);
        }
    }

    /// Goes on from `slot` to the next place where paths meet.
    fn follow(&mut self, context: Context, mut slot: Slot) -> Result<(), Error> {
        let mut state = self.states[&(context, slot)].clone();
        while let Some(facts) = self.facts.at(context, slot) {
            let insn = self.program.code[slot];
            let is_narrow_definition = self.facts.is_narrow_definition(slot);
            let mut step = Step { state: &mut state, facts, slot, is_narrow_definition };
            for reg in Reg::ALL.into_iter().filter(|&reg| step.is_disguised(reg)) {
                *self.disguised.entry(slot).or_default() |= 1 << reg.index();
            }
            match insn {
                Insn::Jump { target, .. } => self.arrive(context, target, state.clone()),
                Insn::Branch { width, cond, left, right, target } => {
                    if facts.may_jump() && facts.may_fall_through() {
                        let needed = meaning::compare(width, cond, step.read(left), step.operand(right));
                        self.layout = self.layout.max(needed.ok_or_else(|| step.refusal("a comparison"))?);
                    }
                    if facts.may_jump() {
                        self.arrive(context, target, state.clone());
                    }
                    if !facts.may_fall_through() {
                        break;
                    }
                }
                Insn::Call { target } => match self.followed_callee(context, slot) {
                    Some(callee) => {
                        state.enter_call();
                        self.arrive(callee, target, state);
                        break;
                    }
                    None => step.call_unfollowed()?,
                },
                Insn::Exit if self.facts.call_site(context).is_none() => {
                    step.require_number(step.read(Reg::R0).low_half(), "a verdict")?;
                }
                Insn::Exit => self.return_from(context, state.clone()),
                Insn::LoadPacket { index, .. } => {
                    let index = index.map_or(Meaning::NUMBER, |index| step.read(index).low_half());
                    step.require_number(index, "an offset")?;
                    state.finish_call(Meaning::NUMBER);
                    self.return_from(context, state.clone());
                }
                _ => self.layout = self.layout.max(step.execute(insn)?),
            }
            slot = slot.after(insn);
            if !insn.falls_through() {
                break;
            }
            if self.jump_targets.contains(&slot) {
                self.arrive(context, slot, state);
                break;
            }
        }
        Ok(())
    }

    /// The context that a call enters, unless that is a global function's, which all its callers share.
    fn followed_callee(&self, context: Context, slot: Slot) -> Option<Context> {
        self.facts.callee(context, slot).filter(|&callee| self.facts.call_site(callee).is_some())
    }

    fn return_from(&mut self, context: Context, mut state: State) {
        if let Some((caller, call)) = self.facts.call_site(context) {
            state.leave_call();
            self.arrive(caller, call.after(self.program.code[call]), state);
        }
    }
}

/// One instruction's effect on the state.
struct Step<'a> {
    state: &'a mut State,
    facts: &'a SlotFacts,
    slot: Slot,
    is_narrow_definition: bool,
}

impl Step<'_> {
    /// Executes an instruction that goes straight on, and says which layout that needs.
    fn execute(&mut self, insn: Insn) -> Result<Layout, Error> {
        let mut layout = Layout::Overlaid;
        let result = match insn {
            Insn::Alu { width, op: AluOp::Mov, src, .. } => self.operand(src).at_width(width),
            Insn::Alu { width, op, dst, src } => {
                self.check_offset(width, dst, src)?;
                meaning::apply(op, width, self.read(dst), self.operand(src), src, &mut layout)
            }
            Insn::Neg { width, dst } => self.read(dst).negated().at_width(width),
            Insn::MovSx { width, from: Size::Word, src, .. } => {
                self.read(src).sign_extended().at_width(width)
            }
            Insn::MovSx { src, .. } => self.read(src).low_half().scrambled(),
            Insn::Swap { order: ByteOrder::Little, size: Size::Double, dst } => self.read(dst).lost(),
            Insn::Swap { order: ByteOrder::Little, size: Size::Word, dst } => self.read(dst).low_half(),
            Insn::Swap { size: Size::Double, dst, .. } => self.read(dst).scrambled(),
            Insn::Swap { dst, .. } => self.read(dst).low_half().scrambled(),
            Insn::LoadImm64 { value, .. } => Meaning::constant(value as i64),
            Insn::LoadMap { map, .. } => Meaning::pointer(Base::Map(map), Regions::MAP),
            Insn::LoadMapValue { map, .. } => Meaning::pointer(Base::Data(map), Regions::DATA),
            Insn::Load { size, signed, base, offset, .. } => self.load(size, signed, base, offset),
            Insn::Store { size, base, offset, src } => {
                self.store(size, base, offset, self.operand(src))?;
                Meaning::NUMBER
            }
            Insn::Atomic { width, base, offset, .. } => {
                let old = self.load(width.size(), false, base, offset);
                let operands = insn.uses().skip(1).map(|reg| self.read(reg).at_width(width));
                let new = operands.fold(old.scrambled(), |all, operand| all.mixed_with(operand));
                self.store(width.size(), base, offset, new)?;
                old.lost()
            }
            Insn::CallHelper { helper } => return self.call_helper(helper).map(|()| layout),
            _ => Meaning::NUMBER,
        };
        if let Some(dst) = insn.defines() {
            self.state.regs[dst.index()] = result;
        }
        Ok(layout)
    }

    /// What `reg` means here. The verifier tells paths apart, so it knows better which are possible.
    fn read(&self, reg: Reg) -> Meaning {
        let (meaning, kinds) = (self.state.regs[reg.index()], self.facts.kinds(reg));
        let meaning = if kinds.may_be_pointer() { meaning } else { meaning.without_pointer() };
        match self.facts.target(reg).map(|target| target.region) {
            _ if kinds.may_be(Kinds::SCALAR) => meaning,
            _ if kinds == Kinds::PACKET => Meaning::PACKET,
            _ if kinds == Kinds::CONTEXT => Meaning::CONTEXT,
            Some(Region::Stack { depth, .. }) => Meaning::pointer(Base::Frame(depth), Regions::STACK),
            _ => meaning.only_pointer(),
        }
    }

    fn is_disguised(&self, reg: Reg) -> bool {
        self.facts.kinds(reg) == Kinds::SCALAR && !self.read(reg).is_number()
    }

    fn operand(&self, operand: Operand) -> Meaning {
        match operand {
            Operand::Reg(reg) => self.read(reg),
            Operand::Imm(number) => Meaning::constant(number.into()),
        }
    }

    /// A pointer that has been moved is still trusted as a pointer, so what moves it must be a number.
    fn check_offset(&self, width: Width, dst: Reg, src: Operand) -> Result<(), Error> {
        let (Width::W64, Operand::Reg(src)) = (width, src) else { return Ok(()) };
        match [dst, src].map(|reg| self.facts.kinds(reg).may_be_pointer()) {
            [true, false] => self.require_number(self.read(src), "an offset"),
            [false, true] => self.require_number(self.read(dst), "an offset"),
            _ => Ok(()),
        }
    }

    /// For each frame that an access may touch: its depth, and the bytes.
    fn stack_bytes(&self, base: Reg, offset: i16, length: u32) -> Vec<(u8, Range<i64>)> {
        let in_frames = self.facts.targets(base).filter_map(|target| {
            let Region::Stack { depth, .. } = target.region else { return None };
            let [first, last] = [target.min, target.max].map(|start| start.saturating_add(offset.into()));
            Some((depth, first..last.saturating_add(length.into()).min(0)))
        });
        in_frames.collect()
    }

    fn load(&self, size: Size, signed: bool, base: Reg, offset: i16) -> Meaning {
        // The context's pointers to the packet are 32 bits wide in name only.
        if self.facts.kinds(base) == Kinds::CONTEXT && size == Size::Word && !self.is_narrow_definition {
            return Meaning::PACKET;
        }
        let loaded = match &self.stack_bytes(base, offset, size.bytes())[..] {
            [(depth, bytes)] if bytes.end - bytes.start == size.bytes().into() => {
                self.state.load(*depth, bytes)
            }
            all => self.blend(all),
        };
        match size {
            Size::Word if signed => loaded.sign_extended(),
            _ => loaded,
        }
    }

    /// What comes of reading any part of these bytes.
    fn blend(&self, all: &[(u8, Range<i64>)]) -> Meaning {
        let is_plain = all.iter().all(|(depth, bytes)| self.state.holds_only_numbers(*depth, bytes));
        if is_plain { Meaning::NUMBER } else { Meaning::UNKNOWABLE }
    }

    fn store(&mut self, size: Size, base: Reg, offset: i16, value: Meaning) -> Result<(), Error> {
        let value = match size {
            Size::Double => value,
            Size::Word => value.low_half(),
            _ => value.low_half().scrambled(),
        };
        match &self.stack_bytes(base, offset, size.bytes())[..] {
            [] => self.require_number(value, "stored data")?,
            [(depth, bytes)] if bytes.end - bytes.start == size.bytes().into() => {
                self.state.store(*depth, bytes, value)
            }
            all => all.iter().for_each(|(depth, bytes)| self.state.store_somewhere(*depth, bytes, value)),
        }
        Ok(())
    }

    fn call_helper(&mut self, helper: Helper) -> Result<(), Error> {
        let Some(signature) = helper.signature() else {
            self.state.finish_call(Meaning::NUMBER);
            return Ok(());
        };
        for (reg, arg) in signature.registers() {
            let passed = match self.facts.size(reg) {
                Some(size) if self.facts.kinds(reg).may_be_pointer() => {
                    self.blend(&self.stack_bytes(reg, 0, *size.end()))
                }
                _ if arg == Arg::Int => self.read(reg).low_half(),
                _ if arg == Arg::Any => self.read(reg),
                _ => Meaning::NUMBER,
            };
            self.require_number(passed, "a helper's argument")?;
        }
        if signature.moves_packet() {
            self.state.invalidate_packet_pointers(helper != Helper::XDP_ADJUST_TAIL);
        }
        let result = match signature.returns {
            Returns::MapValue => self.state.new_object().or_null(),
            _ => Meaning::NUMBER,
        };
        self.state.finish_call(result);
        Ok(())
    }

    /// A global function that takes pointers to memory is analysed apart from its callers. So the numbers
    /// that it takes must be plain ones, and it may have moved the packet.
    fn call_unfollowed(&mut self) -> Result<(), Error> {
        for reg in Reg::ARGUMENTS.into_iter().filter(|&reg| self.facts.kinds(reg) == Kinds::SCALAR) {
            self.require_number(self.read(reg), "a global function's argument")?;
        }
        self.state.invalidate_packet_pointers(true);
        self.state.finish_call(Meaning::NUMBER);
        Ok(())
    }

    fn require_number(&self, meaning: Meaning, what: &str) -> Result<(), Error> {
        if meaning.is_number() { Ok(()) } else { Err(self.refusal(what)) }
    }

    fn refusal(&self, what: &str) -> Error {
        let what = format!("{what} that depends on a pointer's address, which is different on the card");
        Error::Unsupported { slot: self.slot, what }
    }
}
