//! Translates verified BPF into the IR, one instruction at a time and with no attempt to be clever.
//!
//! Each half of a register, and each word of the stack, is a variable. The verifier's facts say which
//! instructions can run and which memory each access touches. Pointers become the numbers that
//! `addresses.rs` gives them.
//!
//! ```text
//! r2 = *(u32 *)(r1 + 4)       set r2.low, length
//!                       =>    set r2.high, PACKET
//! r3 += r4                    set r3.low, add(r3.low, r4.low)
//!                             set r3.high, add_high(r3.low, r3.high, r4.low, r4.high)
//! ```

mod addresses;
mod alu;
mod calls;
mod helpers;
mod maps;
mod memory;
mod stack;

use std::collections::BTreeSet;
use std::ops::Range;

use cranelift_entity::{EntityRef, PrimaryMap};
use rustc_hash::FxHashMap;
use xdpfit_bpf::{Insn, Operand, Program, ProgramKind, Reg, Size, Slot, Width};
use xdpfit_nfp::Profile;
use xdpfit_nfp::abi::{self, ExitCode};
use xdpfit_verifier_sim::{Context, Facts, Kinds, Marks, Ranges, SlotFacts};

use crate::carrier::{MapUse, Needs};
use crate::ir::{Block, Cursor, ENTRY, End, Fields, Graph, Op, Pair, Site, Value, Variable};
use crate::opt::promote::OBSERVED;
use crate::pointers::Layout;
use crate::{Error, MAX_EXPANDED_INSNS};
use addresses::Object;
use calls::{CallPlan, Subroutine};
pub(crate) use maps::Obligations;

/// Words of the firmware's packet vector.
pub(crate) const VECTOR_LENGTH: u8 = vector_word(abi::PV_LENGTH);
pub(crate) const VECTOR_DATA: u8 = vector_word(abi::PV_DATA);
pub(crate) const VECTOR_QUEUE: u8 = vector_word(abi::PV_QUEUE);

const fn vector_word(register: xdpfit_nfp::Reg) -> u8 {
    let xdpfit_nfp::Reg::Lm(_, word) = register else { panic!("the packet vector is in local memory") };
    word
}

pub(crate) struct Request<'a> {
    pub(crate) program: &'a Program,
    pub(crate) facts: &'a Facts,
    pub(crate) profile: &'a Profile,
    pub(crate) layout: Layout,
    /// With none, every 32-bit definition is zero-extended.
    pub(crate) marks: Option<&'a Marks>,
    /// With these, 64-bit comparisons of small numbers become 32-bit ones.
    pub(crate) ranges: Option<&'a Ranges>,
    /// Whether stack words may become values.
    pub(crate) promote_stack: bool,
    /// Whether to ask for the BPF registers before each instruction.
    pub(crate) observe: bool,
}

/// What a [`Site`] is a copy of.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// None for the code that enters and leaves the program.
    pub(crate) slot: Option<Slot>,
    /// A bit for each register that surely holds a number.
    pub(crate) numbers: u16,
}

pub(crate) struct Lifted {
    pub(crate) graph: Graph,
    pub(crate) origins: PrimaryMap<Site, Origin>,
    pub(crate) variable_count: usize,
    /// The words of local memory that hold stack data. Keys go below them.
    pub(crate) stack_words: Range<u16>,
    pub(crate) obligations: Obligations,
    pub(crate) maps: Vec<MapUse>,
    pub(crate) needs: Needs,
}

pub(crate) fn run(request: &Request) -> Result<Lifted, Error> {
    let mut graph = Graph::with_capacity(VALUES_PER_INSN * request.program.code.len());
    let plan = CallPlan::new(request.program, request.facts);
    let mut origins = PrimaryMap::new();
    let site = origins.push(Origin { slot: None, numbers: 0 });
    let mut lifter = Lifter {
        stack: stack::Stack::new(&mut graph),
        out: Cursor { graph: &mut graph, block: ENTRY, site },
        request,
        at_hand: [None; OBSERVED],
        origins,
        maps: maps::Usage::new(request.program, request.facts),
        subroutines: FxHashMap::default(),
        variable_count: FIRST_STACK_VARIABLE + plan.stack_words(),
        plan,
        has_fresh_headroom: helpers::adjusts_head_at_most_once(request.program, request.facts),
        slot: Slot(0),
        context: Some(Context::ENTRY),
        obligations: Obligations::default(),
        needs: Needs::default(),
    };
    lifter.program()?;
    let stack_words = lifter.settle_stack();
    let Lifter { origins, variable_count, obligations, maps, needs, .. } = lifter;
    Ok(Lifted {
        graph,
        origins,
        variable_count,
        stack_words,
        obligations,
        maps: maps.into_list(&request.program.maps),
        needs,
    })
}

/// About how many values an instruction becomes.
const VALUES_PER_INSN: usize = 8;

/// The variables of R0 to R9 come first, then the packet's length and address, then the words of the stack.
const LENGTH_VARIABLE: usize = OBSERVED;
const START_VARIABLE: usize = LENGTH_VARIABLE + 1;
const FIRST_STACK_VARIABLE: usize = START_VARIABLE + 1;

struct Lifter<'a> {
    request: &'a Request<'a>,
    out: Cursor<'a>,
    /// The value of each half of a register at the end of some block, which saves fetching it there again.
    at_hand: [Option<(Block, Value)>; OBSERVED],
    origins: PrimaryMap<Site, Origin>,
    plan: CallPlan,
    subroutines: FxHashMap<Slot, Subroutine>,
    stack: stack::Stack,
    maps: maps::Usage,
    needs: Needs,
    obligations: Obligations,
    variable_count: usize,
    has_fresh_headroom: bool,
    /// The instruction at hand. Code that is shared between calls has no one context.
    slot: Slot,
    context: Option<Context>,
}

impl<'a> Lifter<'a> {
    fn program(&mut self) -> Result<(), Error> {
        let word = self.out.add(Op::Vector(VECTOR_LENGTH), &[]);
        let length = self.out.fields(Fields::of(word).and(abi::PACKET_LENGTH_MASK));
        self.set(Variable::new(LENGTH_VARIABLE), length);
        self.place_packet();
        let context = self.pointer(Object::Context, 0);
        self.write(Reg::R1, context);
        self.function(Slot(0), Some(Context::ENTRY))?;
        self.finish_subroutines();

        // Threading takes each constant verdict straight to its exit.
        self.out.site = Site::default();
        let [verdict, _] = self.read_whole(Reg::R0);
        let (code_for, verdicts): (fn(u32) -> ExitCode, &[u32]) = match self.request.program.kind {
            ProgramKind::Xdp => (ExitCode::for_xdp, &[2, 1, 3]),
            _ => (ExitCode::for_tc, &[2, 7, 4, 5]),
        };
        let mut exits: FxHashMap<ExitCode, Block> = FxHashMap::default();
        for &number in verdicts {
            let exit = *exits.entry(code_for(number)).or_insert_with(|| self.out.new_block());
            self.out.graph.blocks[exit].end = End::Exit(code_for(number).result());
            let test = self.out.test(Op::Equal, verdict, number);
            self.out.leave_if(test, true, exit, &[]);
        }
        self.out.end(End::Exit(code_for(0).result()));
        Ok(())
    }

    /// Lifts one copy of a function from the current block, and goes on where it returns.
    fn function(&mut self, start: Slot, context: Option<Context>) -> Result<(), Error> {
        let program = self.request.program;
        let code = program.code.range(program.function_at(start).slots.clone());
        let outer = (self.slot, self.context, self.out.site);
        self.context = context;
        let reachable: Vec<(Slot, Insn)> = code.filter(|&(slot, _)| self.facts_at(slot).is_some()).collect();
        let mut leaders = BTreeSet::from([start]);
        for &(slot, insn) in &reachable {
            match insn {
                Insn::Jump { target, .. } => leaders.extend([target]),
                Insn::Branch { target, .. } => leaders.extend([target, slot.after(insn)]),
                _ => {}
            }
        }
        let blocks: FxHashMap<Slot, Block> =
            leaders.into_iter().map(|slot| (slot, self.out.new_block())).collect();
        let exit = self.out.new_block();

        let mut is_open = true;
        for (slot, insn) in reachable {
            if let Some(&block) = blocks.get(&slot) {
                if is_open {
                    self.out.jump(block, &[]);
                }
                self.out.block = block;
            }
            self.begin(slot)?;
            match insn {
                Insn::Jump { target, .. } => self.out.jump(blocks[&target], &[]),
                Insn::Branch { width, cond, left, right, target } => {
                    self.branch(
                        width,
                        cond,
                        left,
                        right,
                        [target, slot.after(insn)].map(|slot| blocks[&slot]),
                    );
                }
                Insn::Exit => self.out.jump(exit, &[]),
                _ => self.instruction(insn, exit)?,
            }
            is_open = insn.falls_through() && !matches!(insn, Insn::Branch { .. });
        }
        (self.slot, self.context, self.out.site) = outer;
        self.out.block = exit;
        Ok(())
    }

    fn begin(&mut self, slot: Slot) -> Result<(), Error> {
        if self.origins.len() > MAX_EXPANDED_INSNS {
            return Err(Error::TooManyInsns);
        }
        self.slot = slot;
        let is_number = |reg: &&Reg| self.facts().kinds(**reg) == Kinds::SCALAR;
        let numbers = Reg::ALL.iter().filter(is_number).map(|reg| 1 << reg.index()).sum();
        self.out.site = self.origins.push(Origin { slot: Some(slot), numbers });
        if self.request.observe {
            self.out.add(Op::Observe, &[]);
        }
        Ok(())
    }

    fn instruction(&mut self, insn: Insn, exit: Block) -> Result<(), Error> {
        match insn {
            Insn::Alu { width, op, dst, src } => self.alu(width, op, dst, src),
            Insn::Neg { width, dst } => self.negate(width, dst),
            Insn::MovSx { width, from, dst, src } => {
                let [low, _] = self.read(src);
                let extended = self.sign_extended(low, from);
                self.write_sized(width.size(), dst, extended);
            }
            Insn::Swap { order, size, dst } => self.swap(order, size, dst),
            Insn::LoadImm64 { dst, value } => {
                let value = self.out.constant_pair(value);
                self.write(dst, value);
            }
            Insn::LoadMap { dst, map } => {
                let map = self.pointer(Object::Map(map), 0);
                self.write(dst, map);
            }
            Insn::LoadMapValue { dst, map, offset } => {
                let address = self.pointer(Object::Constants(map), offset);
                self.write(dst, address);
            }
            Insn::Load { size, signed, dst, base, offset } => self.load(size, signed, dst, base, offset)?,
            Insn::Store { size, base, offset, src } => {
                let value = self.operand(src);
                self.store_value(size, base, offset.into(), value)?;
            }
            Insn::Atomic { width, op, base, offset, src } => self.atomic(width, op, base, offset, src)?,
            Insn::LoadPacket { size, index, offset } => self.load_packet(size, index, offset, exit),
            Insn::Call { target } => self.call(target)?,
            Insn::CallHelper { helper } => self.helper(helper)?,
            _ => return Err(self.unsupported("this instruction")),
        }
        if insn.clobbers_arguments() {
            Reg::ARGUMENTS.into_iter().for_each(|reg| self.write(reg, [Graph::UNDEFINED; 2]));
        }
        Ok(())
    }

    fn facts_at(&self, slot: Slot) -> Option<&'a SlotFacts> {
        let facts = self.request.facts;
        self.context.map_or_else(|| facts.joined(slot), |context| facts.at(context, slot))
    }

    fn facts(&self) -> &'a SlotFacts {
        self.facts_at(self.slot).expect("only reachable instructions are lifted")
    }

    fn unsupported(&self, what: impl Into<String>) -> Error {
        Error::Unsupported { slot: self.slot, what: what.into() }
    }

    fn new_variable(&mut self) -> Variable {
        self.variable_count += 1;
        Variable::new(self.variable_count - 1)
    }

    fn get(&mut self, variable: Variable) -> Value {
        let Some(at_hand) = self.at_hand.get_mut(variable.index()) else {
            return self.out.add(Op::Get(variable), &[]);
        };
        let block = self.out.block;
        at_hand.take_if(|(known, _)| *known != block);
        at_hand.get_or_insert_with(|| (block, self.out.add(Op::Get(variable), &[]))).1
    }

    fn set(&mut self, variable: Variable, value: Value) {
        self.out.add(Op::Set(variable), &[value]);
        if let Some(at_hand) = self.at_hand.get_mut(variable.index()) {
            // Seeing that a register holds a constant is the optimizer's job.
            *at_hand = self.out.graph.as_constant(value).is_none().then_some((self.out.block, value));
        }
    }

    fn packet_length(&mut self) -> Value {
        self.get(Variable::new(LENGTH_VARIABLE))
    }

    fn read_whole(&mut self, reg: Reg) -> Pair {
        [0, 1].map(|half| self.get(Variable::new(2 * reg.index() + half)))
    }

    /// An operand of the instruction at hand.
    fn read(&mut self, reg: Reg) -> Pair {
        if reg == Reg::R10 {
            let function = self.request.program.function_at(self.slot).slots.start;
            return self.pointer(Object::Frame(function), self.plan.frame_top(function));
        }
        let [low, high] = self.read_whole(reg);
        [low, self.known_high_word(reg).unwrap_or(high)]
    }

    fn operand(&mut self, operand: Operand) -> Pair {
        match operand {
            Operand::Reg(reg) => self.read(reg),
            Operand::Imm(number) => self.out.constant_pair(i64::from(number) as u64),
        }
    }

    fn write(&mut self, reg: Reg, value: Pair) {
        for (half, value) in value.into_iter().enumerate() {
            self.set(Variable::new(2 * reg.index() + half), value);
        }
    }

    /// A 32-bit definition. Its zero-extension is an instruction, and only if something reads it.
    fn write_narrow(&mut self, reg: Reg, low: Value) {
        let zero = self.out.constant(0);
        let is_marked = !self.request.facts.is_narrow_definition(self.slot)
            || self.request.marks.is_none_or(|marks| marks.contains(self.slot));
        let high = if is_marked { self.out.add(Op::Copy, &[zero]) } else { Graph::UNDEFINED };
        self.write(reg, [low, high]);
    }

    fn write_sized(&mut self, size: Size, reg: Reg, value: Pair) {
        if size == Width::W64.size() { self.write(reg, value) } else { self.write_narrow(reg, value[0]) }
    }
}
