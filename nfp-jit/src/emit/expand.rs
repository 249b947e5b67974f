//! Writes out each allocated instruction as words.

use smallvec::SmallVec;
use xdpfit_nfp::{
    Address, AluOp, Amount, Bank, Command, CommandAddress, Completion, Condition, Csr, Dest, Form, Gpr,
    ImmedKind, Insn, LmIndex, MulWidth, Operand, Operation, Reg, Shift, ShiftOp, abi, count_override,
};

use super::operands::{Arg, Builder, Emitted, Field, SCRATCH};
use super::word::{Op, Storage, Word};
use super::{BlockCode, Code, End, StateId, Target};
use crate::alloc::{Allocation, Moment};
use crate::analysis::Flow;
use crate::ir::{Block, ByteOrder, Helper, MapRef, Site};
use crate::mir::{self, Cell, Input, Inst, Kind, Program, Test};
use crate::select::memory::MAX_COUNT;

const WAIT: Completion = Completion::Wait { signal: abi::SIGNAL, defer: 0 };
/// The index for stack accesses at a computed address.
const COMPUTED_INDEX: LmIndex = LmIndex::I3;

/// `describe` records where the BPF registers of a site are at a moment, if anyone wants to know.
pub(crate) fn run(
    program: &Program,
    flow: &Flow,
    allocation: &Allocation,
    mut describe: impl FnMut(Site, Moment) -> Option<StateId>,
) -> Emitted<Code> {
    let mut expand_block = |block: Block, data: &mir::BlockData| {
        let mut expander = Expander { out: Builder::default(), allocation };
        let mut describe_from = |out: &mut Builder, start: usize, index: usize| {
            let state = describe(out.site, allocation.liveness.moment(block, index));
            match out.words.get_mut(start) {
                Some(first) => std::mem::replace(&mut first.state, state),
                None => state,
            }
        };
        for (index, inst) in data.body.iter().enumerate() {
            let start = expander.out.words.len();
            expander.out.site = inst.site;
            expander.inst(inst)?;
            if !inst.is_constant() {
                describe_from(&mut expander.out, start, index);
            }
        }
        let start = expander.out.words.len();
        expander.out.site = data.site;
        let end = expander.end(&data.end)?;
        let state = describe_from(&mut expander.out, start, data.body.len());
        Ok(BlockCode { state, ..BlockCode::new(expander.out.words, end, data.site) })
    };
    let blocks = program.blocks.iter().map(|(block, data)| match flow.is_reachable(block) {
        true => expand_block(block, data),
        false => Ok(BlockCode::new(Vec::new(), End::Jump(Target::Done), data.site)),
    });
    Ok(Code { blocks: blocks.collect::<Emitted<_>>()? })
}

struct Expander<'a> {
    out: Builder,
    allocation: &'a Allocation,
}

impl Expander<'_> {
    fn source(&self, input: Input) -> Arg {
        match input {
            Input::Const(number) => Arg::Const(number),
            Input::Fixed(place) => Arg::Cell(place),
            Input::Value(value) => {
                Arg::Cell(self.allocation.places[value].expect("a used value has a place"))
            }
        }
    }

    fn sources(&self, inputs: &[Input]) -> SmallVec<[Arg; 4]> {
        inputs.iter().map(|&input| self.source(input)).collect()
    }

    fn inst(&mut self, inst: &Inst) -> Emitted {
        let sources = self.sources(&inst.inputs);
        let wanted =
            sources.iter().enumerate().filter_map(|(at, &source)| Some((inst.input_place(at)?, source)));
        self.out.copy_all(wanted.collect())?;

        let field = field_of(inst.kind);
        let places: SmallVec<[_; 2]> =
            inst.results.iter().map(|&result| self.allocation.places[result]).collect();
        let landing = |at: usize| match (inst.result_place(at), inst.kind, places[at]) {
            (Some(place), ..) | (None, Kind::Move | Kind::LocalLoad(_), Some(place)) => place,
            (None, _, place) => Builder::landing(place.expect("a result has a place"), field, SCRATCH[at]),
        };
        let landings: SmallVec<[Cell; 2]> = (0..places.len()).map(landing).collect();
        match inst.kind {
            Kind::Read { .. } | Kind::Write { .. } | Kind::AtomicAdd | Kind::AtomicAddSmall => {
                self.command(inst, &sources)?
            }
            Kind::Call(helper) => self.call(inst, helper)?,
            kind => self.operation(kind, &sources, &landings)?,
        }
        let results =
            places.iter().zip(landings).filter_map(|(&place, landing)| Some((place?, Arg::Cell(landing))));
        self.out.copy_all(results.collect())
    }

    fn operation(&mut self, kind: Kind, sources: &[Arg], results: &[Cell]) -> Emitted {
        let dest = |at: usize| Builder::dest(results[at]);
        match (kind, sources) {
            (Kind::Move, &[source]) => return self.out.copy(results[0], source),
            (Kind::LocalLoad(word), _) => {
                return self.out.copy(results[0], Arg::Cell(Cell::Local(word)));
            }
            (Kind::LocalStore(word), &[source]) => return self.out.copy(Cell::Local(word), source),
            (Kind::Vector(_), _) => {}
            (Kind::Insert { bytes, shift }, &[into, source]) => {
                self.out.copy(results[0], into)?;
                self.insert(results[0], bytes, source, shift)?;
            }
            (Kind::ShiftBy { left }, &[source, amount]) => {
                let source = self.out.operand(source, Field::Restricted)?;
                let amount = self.amount(amount)?;
                self.out.push(Insn::alu(Dest::Discard, amount, AluOp::Or, Operand::Imm(0))?);
                let shift = if left { Shift::Left(Amount::Indirect) } else { Shift::Right(Amount::Indirect) };
                self.out.push_tied(Insn::shift(dest(0), source, shift)?);
            }
            (Kind::ShiftSigned, &[source, amount]) => self.shift_signed(dest(0), source, amount)?,
            (Kind::Wide { subtract }, _) => self.wide(subtract, sources, [dest(0), dest(1)])?,
            (Kind::Multiply(width), &[a, b]) => self.multiply(width, [a, b], results)?,
            (Kind::ReturnAddress(call), _) => _ = self.out.push_op(Op::ReturnAddress { dest: dest(0), call }),
            (Kind::MapId(MapRef { map, is_wide }), _) => {
                self.out.push_op(Op::MapId { dest: dest(0), map, is_high: false });
                if is_wide {
                    self.out.push_op(Op::MapId { dest: dest(0), map, is_high: true });
                }
            }
            (Kind::Random, _) => {
                self.out.push(Insn::new(Form::CsrRead { csr: Csr::PSEUDO_RANDOM })?);
                self.out.push_tied(Insn::new(Form::Immed {
                    dest: dest(0),
                    value: 0,
                    kind: ImmedKind::PLAIN,
                })?);
            }
            (Kind::AddToVector(word), &[addend]) => {
                let place = Cell::Vector(word);
                let (op, addend) = match addend {
                    Arg::Const(number) if number.wrapping_neg() <= 0xff => {
                        (AluOp::Sub, Arg::Const(number.wrapping_neg()))
                    }
                    _ => (AluOp::Add, addend),
                };
                self.simple(Kind::Alu(op), &[Arg::Cell(place), addend], Builder::dest(place))?;
            }
            (Kind::SelectQueue, &[queue]) => {
                self.out.push(Insn::alu(
                    abi::PV_FLAGS,
                    abi::PV_FLAGS,
                    AluOp::Or,
                    Operand::Imm(abi::QUEUE_CHOSEN as u8),
                )?);
                self.insert(Cell::Vector(crate::lift::VECTOR_QUEUE), 0b0001, queue, Shift::NONE)?;
            }
            (Kind::IndexedLoad, &[address]) => {
                let word = self.indexed(address)?;
                self.out.push(Insn::mov(dest(0), word)?);
            }
            (Kind::IndexedStore, &[address, source]) => {
                let [_, source] =
                    self.out.pair([Arg::Cell(Cell::Both(0)), source], Field::Unrestricted, SCRATCH[1])?;
                let word = self.indexed(address)?;
                self.out.push(Insn::mov(word, source)?);
            }
            _ => self.simple(kind, sources, dest(0))?,
        }
        Ok(())
    }

    /// An instruction of one word. With no destination, it sets the flags.
    fn simple(&mut self, kind: Kind, sources: &[Arg], dest: Dest) -> Emitted {
        let field = field_of(kind);
        let [left, right] = match *sources {
            [left, right] => self.out.pair([left, right], field, SCRATCH[0])?,
            _ => self.out.operand(sources[0], field).map(|right| [right.filler(), right])?,
        };
        self.out.push(Insn::new(match kind {
            Kind::Move => Form::Alu { dest, left, op: AluOp::B, right },
            Kind::Alu(op) => Form::Alu { dest, left, op, right },
            // `alu` is known to invert only its right operand.
            Kind::Logic(ShiftOp::NotAnd, Shift::NONE) => {
                Form::Alu { dest, left: right, op: AluOp::AndNot, right: left }
            }
            Kind::Logic(op, Shift::NONE) => Form::Alu { dest, left, op: unshifted(op), right },
            Kind::Logic(op, shift) => Form::AluShift { dest, left, op, right, shift },
            Kind::Funnel(amount) => {
                Form::DoubleShift { dest, high: left, low: right, amount: Amount::By(amount) }
            }
            Kind::Extract { bytes, shift } => return self.extract(dest, bytes, right, shift),
            _ => unreachable!("{kind:?} is not one word"),
        })?);
        Ok(())
    }

    /// `ld_field` has its destination in an operand field, so it must suit the source.
    fn extract(&mut self, dest: Dest, bytes: u8, mut source: Operand, shift: Shift) -> Emitted {
        // One place cannot be both operands, but it can have zeros merged into it.
        if matches!(dest, Dest::Reg(place @ (Reg::Lm(..) | Reg::Gpr(_))) if source == place.into())
            && shift == Shift::NONE
        {
            return self.merge_bytes(dest, !bytes & 0xf, Operand::Imm(0), shift);
        }
        let free_bank = source.bank().map_or(Bank::A, Bank::other);
        let (dest, load_cc) = match dest {
            Dest::Discard => (Gpr::new(free_bank, SCRATCH[1]).into(), true),
            Dest::Both(gpr) => (Dest::Both(Gpr::new(free_bank, gpr.number)), false),
            Dest::Reg(register) => {
                if !source.pairs_with(register.into()) {
                    let spare = Gpr::new(register.bank().map_or(Bank::A, Bank::other), SCRATCH[1]);
                    self.out.push(Insn::mov(spare, source)?);
                    source = spare.into();
                }
                (dest, false)
            }
        };
        self.out.push(Insn::new(Form::LoadField { dest, bytes, source, shift, clear: true, load_cc })?);
        Ok(())
    }

    fn insert(&mut self, into: Cell, bytes: u8, source: Arg, shift: Shift) -> Emitted {
        let [named, source] = self.out.pair([Arg::Cell(into), source], Field::Restricted, SCRATCH[1])?;
        let dest = match (into, named) {
            (Cell::Both(_), Operand::Reg(Reg::Gpr(gpr))) => Dest::Both(gpr),
            _ => Builder::dest(into),
        };
        self.merge_bytes(dest, bytes, source, shift)
    }

    fn merge_bytes(&mut self, dest: Dest, bytes: u8, source: Operand, shift: Shift) -> Emitted {
        let form = Form::LoadField { dest, bytes, source, shift, clear: false, load_cc: false };
        self.out.push(Insn::new(form)?);
        Ok(())
    }

    /// An indirect shift takes its amount from the A field of the word before it.
    fn amount(&mut self, amount: Arg) -> Emitted<Gpr> {
        if let Arg::Cell(Cell::Both(number)) = amount {
            return Ok(Gpr::a(number));
        }
        let scratch = Gpr::a(SCRATCH[1]);
        self.out.copy(Cell::Single(scratch), amount).map(|()| scratch)
    }

    /// Whether the last word has just computed `source`, and left it in the flags and as the last result.
    fn has_just_computed(&self, source: Arg) -> bool {
        let last = self.out.words.last().and_then(|word| word.form());
        matches!((last, source), (Some(Form::Alu { dest, .. } | Form::AluShift { dest, .. }), Arg::Cell(place @ Cell::Both(_)))
            if dest == Builder::dest(place))
    }

    /// `asr` fills with the top bit of the result before it, not of its own operand.
    fn shift_signed(&mut self, dest: Dest, source: Arg, amount: Arg) -> Emitted {
        let (source, amount) = match amount {
            Arg::Const(amount @ 1..32) => {
                let is_ready = self.has_just_computed(source);
                let source = self.out.operand(source, Field::Restricted)?;
                if !is_ready {
                    self.out.push(Insn::mov(Dest::Discard, source)?);
                }
                (source, Amount::By(amount as u8))
            }
            _ => {
                let amount = Arg::Cell(Cell::Single(self.amount(amount)?));
                let [amount, source] = self.out.pair([amount, source], Field::Restricted, SCRATCH[0])?;
                self.out.push(Insn::alu(Dest::Discard, amount, AluOp::Or, source)?);
                (source, Amount::Indirect)
            }
        };
        self.out.push_tied(Insn::new(Form::ArithmeticShift { dest, source, amount })?);
        Ok(())
    }

    fn wide(&mut self, subtract: bool, sources: &[Arg], dests: [Dest; 2]) -> Emitted {
        let [a_low, b_low] = self.out.pair([sources[0], sources[2]], Field::Unrestricted, SCRATCH[0])?;
        let [a_high, b_high] = self.out.pair([sources[1], sources[3]], Field::Unrestricted, SCRATCH[1])?;
        let (first, second) =
            if subtract { (AluOp::Sub, AluOp::SubCarry) } else { (AluOp::Add, AluOp::AddCarry) };
        self.out.push(Insn::alu(dests[0], a_low, first, b_low)?);
        self.out.push_tied(Insn::alu(dests[1], a_high, second, b_high)?);
        Ok(())
    }

    fn multiply(&mut self, width: MulWidth, sources: [Arg; 2], results: &[Cell]) -> Emitted {
        let [left, right] = self.out.pair(sources, Field::Factor, SCRATCH[0])?;
        self.out.push(Insn::new(Form::MulStart { left, right })?);
        for step in 1..=width.steps() {
            self.out.push_tied(Insn::new(Form::MulStep { left, right, width, step })?);
        }
        for (&result, high) in results.iter().zip([false, true]) {
            self.out.push_tied(Insn::new(Form::MulResult { dest: Builder::dest(result), width, high })?);
        }
        Ok(())
    }

    fn indexed(&mut self, address: Arg) -> Emitted<Reg> {
        let address = self.out.operand(address, Field::Gpr)?;
        self.out.point_at(COMPUTED_INDEX, address)?;
        Ok(Reg::Lm(COMPUTED_INDEX, 0))
    }

    fn command(&mut self, inst: &Inst, sources: &[Arg]) -> Emitted {
        let address = if matches!(inst.kind, Kind::Write { .. }) || sources.len() == 1 {
            let start = Arg::Cell(Cell::Vector(crate::lift::VECTOR_DATA));
            let [start, offset] = self.out.pair([start, sources[0]], Field::Address, SCRATCH[0])?;
            CommandAddress::Sum(start, offset)
        } else {
            let [low, high] = self.out.pair([sources[0], sources[1]], Field::Address, SCRATCH[0])?;
            CommandAddress::Wide { high, low }
        };
        let words = sources.len() as u8;
        let (operation, first, count) = match inst.kind {
            Kind::Read { order, first } => {
                let operation =
                    if order == ByteOrder::Big { Operation::READ32 } else { Operation::READ32_SWAP };
                (operation, first, inst.results.len() as u8)
            }
            Kind::Write { order, bytes, first } => match (order, bytes % 4) {
                (ByteOrder::Big, 0) => (Operation::WRITE32, first, bytes / 4),
                (ByteOrder::Little, 0) => (Operation::WRITE32_SWAP, first, bytes / 4),
                (ByteOrder::Big, _) => (Operation::WRITE8, first, bytes),
                (ByteOrder::Little, _) => (Operation::WRITE8_SWAP, first, bytes),
            },
            Kind::AtomicAdd => (Operation::ADD, 0, if words == 4 { Command::ADD64_COUNT } else { 1 }),
            _ => (Operation::ADD_IMM, 0, 1),
        };
        let mut command =
            Command { operation, xfer: first, address, count, indirect_ref: false, completion: WAIT };
        if inst.kind == Kind::AtomicAddSmall {
            let [base, addend] = self.out.pair([sources[2], sources[3]], Field::Restricted, SCRATCH[1])?;
            self.out.push(Insn::alu_shf(Dest::Discard, base, ShiftOp::Or, addend, Shift::left(16))?);
            (command.indirect_ref, command.completion) = (true, Completion::Unsignalled);
        } else if usize::from(count) > MAX_COUNT {
            self.out.push(Insn::new(Form::Immed {
                dest: Dest::Discard,
                value: count_override(count) as u16,
                kind: ImmedKind::PLAIN,
            })?);
            (command.indirect_ref, command.count) = (true, 1);
        }
        let word = self.out.push(Insn::new(Form::Command(command))?);
        word.is_tied = command.indirect_ref;
        word.reads |= (0..inst.inputs.len()).filter_map(|at| inst.input_place(at)).map(Storage::of).collect();
        word.writes |= Storage::of_transfers(first..first + inst.results.len() as u8, Cell::Read);
        Ok(())
    }

    fn call(&mut self, inst: &Inst, helper: Helper) -> Emitted {
        // Calls that differ only in their keys then end alike.
        let is_table_id = |word: &Word| {
            matches!(word.op, Op::MapId { .. }) && word.writes.holds(Cell::Single(abi::TABLE_ID))
        };
        if let Some(at) = self.out.words.iter().rposition(is_table_id)
            && let [id, later @ ..] = &self.out.words[at..]
            && later.iter().all(|word| word.suits_slot() && !id.writes.meets(word.reads | word.writes))
        {
            self.out.words[at].state = None;
            self.out.words[at..].rotate_left(1);
        }
        if let Helper::Update { key_bytes, .. } = helper {
            self.out.point_at_word(abi::VALUE_INDEX, key_bytes.div_ceil(4).into())?;
        }
        let word = self.out.push_op(Op::Call { helper: helper.routine(), has_slot: false });
        word.reads = (0..inst.inputs.len()).filter_map(|at| inst.input_place(at)).map(Storage::of).collect();
        word.reads |= Storage::VECTOR
            | if helper == (Helper::Event { data_bytes: 0 }) { Storage::LOCALS } else { Storage::NONE };
        word.writes = inst.clobbers().into_iter().chain(SCRATCH.map(Cell::Both)).map(Storage::of).collect();
        self.out.forget_indexes();
        Ok(())
    }

    fn end(&mut self, end: &mir::End) -> Emitted<End> {
        Ok(match end {
            mir::End::Jump { to, moves } => {
                let place = |param| self.allocation.places[param].expect("a parameter has a place");
                let mut copies: Vec<_> =
                    moves.iter().map(|&(param, input)| (place(param), self.source(input))).collect();
                // Constants differ most between paths, and the rest may then be a common tail.
                copies.sort_by_key(|(_, source)| matches!(source, Arg::Cell(_)));
                self.out.copy_all(copies)?;
                End::Jump(Target::Block(*to))
            }
            mir::End::Exit(result) => {
                self.out.copy(Cell::Single(abi::RESULT), Arg::Const(*result))?;
                End::Jump(Target::Done)
            }
            mir::End::Return { address, targets } => End::Return {
                address: self.out.register(self.source(*address), Field::Gpr)?,
                calls: targets.iter().map(|&(call, _)| call).collect(),
                targets: targets.iter().map(|&(_, block)| Target::Block(block)).collect(),
            },
            mir::End::Branch { test, inputs, targets } => {
                let form = self.test(*test, &self.sources(inputs))?;
                End::Branch { insn: Insn::new(form)?, targets: targets.map(Target::Block) }
            }
        })
    }

    /// Sets the flags if need be, and returns the branch that is taken if the test holds.
    fn test(&mut self, test: Test, sources: &[Arg]) -> Emitted<Form> {
        let (target, defer) = (Address(0), 0);
        let condition = match test {
            Test::Byte { index, value } => {
                let source = self.out.register_in_field_b(sources[0])?;
                return Ok(Form::BranchByte { source, byte: index, value, equal: true, target, defer });
            }
            Test::Bit { index, set } => {
                let source = self.out.register(sources[0], Field::Restricted)?;
                return Ok(Form::BranchBit { source, bit: index, set, target, defer });
            }
            Test::Zero(Kind::Move) if self.has_just_computed(sources[0]) => Condition::Equal,
            Test::Zero(kind) => self.simple(kind, sources, Dest::Discard).map(|()| Condition::Equal)?,
            Test::Less { signed } => {
                match sources.len() {
                    2 => self.simple(Kind::Alu(AluOp::Sub), sources, Dest::Discard)?,
                    _ => self.wide(true, sources, [Dest::Discard; 2])?,
                }
                // After a subtraction, the carry is set if there was no borrow.
                if signed { Condition::Less } else { Condition::CarryClear }
            }
        };
        Ok(Form::Branch { condition, target, defer })
    }
}

/// The narrowest field among those that the kind's operands and results go in.
fn field_of(kind: Kind) -> Field {
    match kind {
        Kind::Multiply(_) | Kind::Random | Kind::ReturnAddress(_) | Kind::MapId(_) => Field::Gpr,
        _ if kind.is_restricted() => Field::Restricted,
        _ => Field::Unrestricted,
    }
}

fn unshifted(op: ShiftOp) -> AluOp {
    match op {
        ShiftOp::B => AluOp::B,
        ShiftOp::NotB => AluOp::NotB,
        ShiftOp::And => AluOp::And,
        ShiftOp::NotAnd => AluOp::NotAnd,
        ShiftOp::AndNot => AluOp::AndNot,
        ShiftOp::Or => AluOp::Or,
    }
}
