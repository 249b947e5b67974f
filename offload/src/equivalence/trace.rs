//! One watched run: each decision that it takes, and how that depends on the [`Assignment`].
//!
//! An entry is made up at the moment when the program first asks for its key.

use rustc_hash::FxHashMap;
use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{
    AluOp, Cond, Fault, Helper, Insn, Interpreter, MapDef, MapId, Operand, Program, Reg, Size, Slot, Width,
};
use xdpfit_world::{Storage, World};

use super::assignment::{Answer, Assignment, Variable};
use super::decision::{Decision, Question, hash};
use super::expression::{Expr, Expressions, Op};
use super::listing::Listing;
use super::prefixes;
use super::setting::SMALL_TABLE;
use super::shadow::Shadow;
use super::trial::{Trial, is_table};

/// A run that takes longer goes on unwatched.
const MAX_WATCHED_STEPS: usize = 100_000;
const ETHERNET_HEADER: u64 = 14;

pub(super) struct Trace {
    pub(super) trial: Trial,
    pub(super) expressions: Expressions,
    pub(super) decisions: Vec<Decision>,
    /// The instructions that were run, as far as they were watched.
    pub(super) slots: Vec<Slot>,
    pub(super) steps: usize,
    pub(super) fault: Option<Fault>,
}

pub(super) fn trace(listing: &Listing<'_>, world: &mut World, assignment: &Assignment) -> Trace {
    let program = listing.first();
    let trial =
        Trial { packet: assignment.packet(), clock: assignment.get(Variable::Clock), ..Trial::default() };
    trial.prepare(world);
    let machine = Interpreter::new(program, world);
    let mut tracer = Tracer {
        listing,
        program,
        assignment,
        shadow: Shadow::new(&machine),
        machine,
        trial,
        decisions: Vec::new(),
        maps: FxHashMap::default(),
        answers: FxHashMap::default(),
    };
    let (mut slots, mut steps) = (Vec::new(), 0);
    let fault = loop {
        steps += 1;
        let result = if steps <= MAX_WATCHED_STEPS {
            slots.push(listing.position(&tracer.machine));
            tracer.step()
        } else {
            tracer.machine.step()
        };
        if result != Ok(None) {
            break result.err();
        }
    };
    let Tracer { trial, shadow, decisions, .. } = tracer;
    Trace { trial, expressions: shadow.expressions, decisions, slots, steps, fault }
}

struct Tracer<'a> {
    listing: &'a Listing<'a>,
    /// The first program, whose maps are the world's.
    program: &'a Program,
    assignment: &'a Assignment,
    machine: Interpreter<'a>,
    shadow: Shadow,
    trial: Trial,
    decisions: Vec<Decision>,
    /// The maps that the program has loaded, by the interpreter's pointers to them.
    maps: FxHashMap<u64, MapId>,
    /// The keys that each map was asked for, with their ordinals.
    answers: FxHashMap<MapId, FxHashMap<Vec<u8>, u32>>,
}

impl Tracer<'_> {
    fn step(&mut self) -> Result<Option<u64>, Fault> {
        let Some(insn) = self.machine.program().code.get(self.machine.slot()) else {
            return self.machine.step();
        };
        let (result, answer) = match insn {
            Insn::CallHelper { helper } => (None, self.before_helper(helper)),
            Insn::LoadMapValue { map, .. } => (None, self.make_up_entry(map, vec![0; 4])),
            _ => (self.follow(insn), None),
        };
        let end = self.machine.step()?;
        self.shadow.follow_calls(self.machine.call_sites().len());
        if let Some(dst) = insn.defines() {
            let result = result.or_else(|| self.result_from_outside(insn, dst));
            self.shadow.set(dst, result);
            self.note_pointer(insn, self.machine.reg(dst), answer);
        }
        Ok(end)
    }

    /// Does to expressions what `insn` is about to do to values. Returns its result.
    fn follow(&mut self, insn: Insn) -> Option<Expr> {
        let (machine, shadow) = (&self.machine, &mut self.shadow);
        match insn {
            Insn::Alu { width, op: AluOp::Mov, src, .. } => {
                let moved = shadow.get(machine, src.reg()?)?;
                Some(shadow.expressions.truncate(moved, width.size()))
            }
            Insn::Alu { width, op, dst, src } => {
                let [left, right] = shadow.operands(machine, dst, src)?;
                Some(shadow.expressions.add(Op::Alu(width, op, left, right)))
            }
            Insn::Neg { width, dst } => {
                let [negated, zero] = shadow.operands(machine, dst, Operand::Imm(0))?;
                Some(shadow.expressions.add(Op::Alu(width, AluOp::Sub, zero, negated)))
            }
            Insn::MovSx { width, from, src, .. } => {
                let extended = shadow.expressions.sign_extend(shadow.get(machine, src)?, from);
                Some(shadow.expressions.truncate(extended, width.size()))
            }
            Insn::Swap { order, size, dst } => {
                Some(shadow.expressions.add(Op::Swap(order, size, shadow.get(machine, dst)?)))
            }
            Insn::Load { size, signed, base, offset, .. } => {
                let address = self.address(base, offset);
                let loaded = self.shadow.load(&self.machine, address, size)?;
                Some(if signed { self.shadow.expressions.sign_extend(loaded, size) } else { loaded })
            }
            Insn::Store { size, base, offset, src } => {
                let stored = src.reg().and_then(|reg| shadow.get(machine, reg));
                let address = self.address(base, offset);
                self.shadow.store(address, size, stored);
                None
            }
            Insn::Atomic { width, op, base, offset, src } => {
                let (operand, address) =
                    (shadow.operand(machine, Operand::Reg(src)), self.address(base, offset));
                let old = self.shadow.load(&self.machine, address, width.size())?;
                let new = self.shadow.expressions.add(Op::Alu(width, op.alu_op(), old, operand));
                self.shadow.store(address, width.size(), Some(new));
                Some(old)
            }
            Insn::LoadPacket { size, index, offset } => {
                let start = offset.wrapping_add(index.map_or(0, |index| machine.reg(index) as i32));
                self.packet_field(start.try_into().ok()?, size)
            }
            Insn::Branch { width, cond, left, right, .. } => {
                let operands = shadow.operands(machine, left, right);
                let test =
                    operands.map(|[left, right]| shadow.expressions.add(Op::Test(width, cond, left, right)));
                let right = match right {
                    Operand::Reg(reg) => machine.reg(reg),
                    Operand::Imm(imm) => imm as u64,
                };
                self.decide(Question::Branch, cond.holds(width, machine.reg(left), right), test);
                None
            }
            _ => None,
        }
    }

    fn decide(&mut self, question: Question, outcome: bool, test: Option<Expr>) {
        let callers = self.machine.call_sites().fold(0, |outer, call| hash((outer, call)));
        self.decisions.push(Decision {
            slot: self.listing.position(&self.machine),
            question,
            outcome,
            test,
            callers,
        });
    }

    /// Records the decision `left cond limit`, and returns its outcome.
    fn decide_by(&mut self, question: Question, left: Expr, cond: Cond, limit: u64) -> bool {
        let expressions = &mut self.shadow.expressions;
        let limit = expressions.constant(limit);
        let test = expressions.add(Op::Test(Width::W64, cond, left, limit));
        let (outcome, is_variable) = (expressions[test].value != 0, expressions[test].depth > 0);
        self.decide(question, outcome, is_variable.then_some(test));
        outcome
    }

    fn decide_by_flag(&mut self, question: Question, flag: Variable) -> bool {
        let flag = self.variable(flag);
        self.decide_by(question, flag, Cond::Eq, 1)
    }

    fn variable(&mut self, variable: Variable) -> Expr {
        self.shadow.expressions.variable(variable, self.assignment.get(variable))
    }

    fn address(&mut self, base: Reg, offset: i16) -> u64 {
        let pointer = self.machine.reg(base);
        if let Some(expr) = self.shadow.get(&self.machine, base) {
            self.decide_by(Question::Address, expr, Cond::Eq, pointer);
        }
        pointer.wrapping_add_signed(offset.into())
    }

    /// The big-endian field that `LD_ABS` reads.
    fn packet_field(&mut self, start: u32, size: Size) -> Option<Expr> {
        let length = self.variable(Variable::Length);
        self.decide_by(Question::Finds, length, Cond::Ge, u64::from(start) + u64::from(size.bytes()));
        let expressions = &mut self.shadow.expressions;
        let mut field = expressions.constant(0);
        for offset in start..start + size.bytes() {
            let value = *self.trial.packet.get(offset as usize)?;
            let byte = expressions.variable(Variable::PacketByte(offset), value.into());
            let raised = expressions.with_constant(field, AluOp::Lsh, 8);
            field = expressions.add(Op::Alu(Width::W64, AluOp::Or, raised, byte));
        }
        Some(field)
    }

    /// `value`, which grows with the length of the packet.
    fn like_length(&mut self, value: u64) -> Expr {
        let length = self.variable(Variable::Length);
        let excess = value.wrapping_sub(self.shadow.expressions[length].value);
        self.shadow.expressions.with_constant(length, AluOp::Add, excess)
    }

    fn current_length(&self) -> u64 {
        self.machine.world().packet.bytes().len() as u64
    }

    /// The expression for what the context or a helper has just put in `dst`.
    fn result_from_outside(&mut self, insn: Insn, dst: Reg) -> Option<Expr> {
        let value = self.machine.reg(dst);
        let variable = match insn {
            Insn::CallHelper { helper: Helper::XDP_GET_BUFF_LEN } => return Some(self.like_length(value)),
            Insn::CallHelper { helper: Helper::GET_PRANDOM_U32 } => {
                let variable = Variable::Random(self.trial.random.len() as u32);
                self.trial.random.push(self.assignment.get(variable) as u32);
                self.machine.set_reg(dst, self.assignment.get(variable));
                variable
            }
            Insn::CallHelper { helper } if helper.effect() == Effect::ReadsClock => Variable::Clock,
            Insn::Load { size: Size::Word, .. } => {
                // Only the context gives a pointer in a 32-bit load. A TC program's also has the length.
                let length = self.machine.packet_offset(value).map_or(value, |offset| offset as u64);
                return (length == self.current_length()).then(|| self.like_length(value));
            }
            _ => return None,
        };
        Some(self.variable(variable))
    }

    /// Learns from `pointer`, which `insn` has just given, where a map, a value or the packet is.
    fn note_pointer(&mut self, insn: Insn, pointer: u64, answer: Option<Answer>) {
        let value = match insn {
            Insn::LoadMap { map, .. } => {
                self.maps.insert(pointer, map);
                return;
            }
            Insn::LoadMapValue { offset, .. } => pointer - u64::from(offset),
            Insn::CallHelper { helper: Helper::MAP_LOOKUP_ELEM } => pointer,
            _ => return,
        };
        if let Some(answer) = answer.filter(|_| value != 0) {
            let size = self.program.maps[answer.map.index()].value_size;
            self.shadow.values.push((value..value + u64::from(size), answer));
        }
    }

    /// Records what decides whether `helper` succeeds. Returns the entry that was made up for it.
    fn before_helper(&mut self, helper: Helper) -> Option<Answer> {
        let [r1, r2, r3, r4, _] = Reg::ARGUMENTS.map(|reg| self.machine.reg(reg));
        match helper {
            Helper::MAP_LOOKUP_ELEM | Helper::MAP_UPDATE_ELEM | Helper::MAP_DELETE_ELEM => {
                let map = *self.maps.get(&r1)?;
                let def = &self.program.maps[map.index()];
                let key = self.machine.read(r2, def.key_size as usize)?.to_vec();
                if def.kind.is_array() {
                    let index = self.shadow.load(&self.machine, r2, Size::Word);
                    index.map(|index| {
                        self.decide_by(Question::Finds, index, Cond::Lt, def.max_entries.into())
                    });
                }
                let answer = self.make_up_entry(map, key);
                if helper == Helper::MAP_UPDATE_ELEM && def.kind.is_hash() && def.max_entries <= SMALL_TABLE {
                    self.decide_by_flag(Question::Full, Variable::IsFull(map)).then(|| self.fill(map, def));
                }
                return answer;
            }
            Helper::REDIRECT_MAP => {
                return self.make_up_entry(*self.maps.get(&r1)?, (r2 as u32).to_le_bytes().into());
            }
            Helper::TAIL_CALL => self.choose_callee(*self.maps.get(&r2)?),
            Helper::LOOP => self.count_iterations(Reg::R1),
            Helper::ITER_NUM_NEW => self.count_iterations(Reg::R3),
            Helper::XDP_ADJUST_HEAD => self.require_length(AluOp::Sub, &[Reg::R2], ETHERNET_HEADER),
            Helper::XDP_ADJUST_TAIL => self.require_length(AluOp::Add, &[Reg::R2], ETHERNET_HEADER),
            Helper::XDP_STORE_BYTES => self.require_length(AluOp::Sub, &[Reg::R2, Reg::R4], 0),
            Helper::XDP_LOAD_BYTES => {
                self.require_length(AluOp::Sub, &[Reg::R2, Reg::R4], 0);
                self.address(Reg::R2, 0);
                let from = self.machine.packet_pointer().wrapping_add(r2);
                self.shadow.copy(&self.machine, from, r3, r4 as usize);
            }
            _ => {}
        }
        None
    }

    /// Records a tail call as a test of its index against that of each callee.
    fn choose_callee(&mut self, map: MapId) {
        let index = self.shadow.operand(&self.machine, Operand::Reg(Reg::R3));
        for &case in self.program.maps[map.index()].values.keys() {
            if self.decide_by(Question::Callee(case), index, Cond::Eq, case.into()) {
                break;
            }
        }
    }

    /// Records whether a loop that a helper runs, up to the number in `reg`, has no iterations, or several.
    fn count_iterations(&mut self, reg: Reg) {
        let end = self.shadow.operand(&self.machine, Operand::Reg(reg));
        for least in [1, 4, 32] {
            self.decide_by(Question::Iterates(least), end, Cond::Ge, least.into());
        }
    }

    /// Records the decision whether the packet's length, changed by `amounts`, is at least `least`.
    fn require_length(&mut self, op: AluOp, amounts: &[Reg], least: u64) {
        let mut left = self.like_length(self.current_length());
        for &reg in amounts {
            let amount = self.shadow.operand(&self.machine, Operand::Reg(reg));
            left = self.shadow.expressions.add(Op::Alu(Width::W32, op, left, amount));
        }
        let left = self.shadow.expressions.sign_extend(left, Size::Word);
        self.decide_by(Question::Finds, left, Cond::SGe, least);
    }

    /// If this run has not used `key` before, gives it the entry that the assignment has for it.
    fn make_up_entry(&mut self, map: MapId, key: Vec<u8>) -> Option<Answer> {
        let def = &self.program.maps[map.index()];
        let answers = self.answers.entry(map).or_default();
        if !def.kind.holds_bytes() || def.constant_data().is_some() || answers.contains_key(&key) {
            return None;
        }
        let answer = Answer { map, ordinal: answers.len() as u32 };
        answers.insert(key.clone(), answer.ordinal);
        let presence = Variable::IsPresent(answer);
        let is_present = !is_table(def) || self.decide_by_flag(Question::Finds, presence);
        let value = self.assignment.value(answer, def.value_size);
        if def.kind.storage() == Storage::Trie {
            for (key, value) in prefixes::around(&key, is_present, value, &mut self.assignment.rng(presence))
            {
                self.insert(map, key, value);
            }
        } else if is_present {
            self.insert(map, key, value);
        }
        is_present.then_some(answer)
    }

    fn insert(&mut self, map: MapId, key: Vec<u8>, value: Vec<u8>) {
        if self.machine.world_mut().maps.update(map, &key, &value, 0).is_ok() {
            self.trial.entries.push((map, key, value));
        }
    }

    fn fill(&mut self, map: MapId, def: &MapDef) {
        let mut rng = self.assignment.rng(Variable::IsFull(map));
        for _ in 0..2 * def.max_entries {
            let key = (0..def.key_size).map(|_| rng.u8(..)).collect();
            self.insert(map, key, vec![0; def.value_size as usize]);
        }
    }
}
