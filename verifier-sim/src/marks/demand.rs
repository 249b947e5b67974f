//! The bits of each register and stack slot that can still affect what the program does, and how each
//! instruction passes a demand for its result back to its operands.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use xdpfit_bpf::helper::Arg;
use xdpfit_bpf::{AluOp, Cond, Insn, Operand, Program, Reg, Size, Slot, Width};

use crate::graph::{Block, Edge, Graph};
use crate::location::Location;
use crate::structure::{STACK_LIMIT, calls_back};
use crate::walk::{slot_of, slots_of};
use crate::{Context, Facts, SlotFacts};

const ALL: u64 = u64::MAX;
const LOW_HALF: u64 = u32::MAX as u64;

#[derive(Clone, Copy, Debug, Default)]
struct Demand {
    bits: u64,
    /// An instruction that reads some of the high half, if `bits` has any of that.
    high_half_reader: Option<Slot>,
}

/// What is demanded at one point. Locations of which nothing is are left out.
#[derive(Clone, Debug, Default)]
pub(super) struct Demands(BTreeMap<Location, Demand>);

/// Finds the demands of the whole program, and shows `visit` those after each instruction. An instruction in a
/// loop is shown again as they grow.
pub(super) fn solve(program: &Program, facts: &Facts, mut visit: impl FnMut(&Demands, &Block, Slot, Insn)) {
    let Graph { blocks, .. } = Graph::new(program, facts);
    let mut predecessors = vec![Vec::new(); blocks.len()];
    for (index, block) in blocks.iter().enumerate() {
        for &(_, next) in &block.successors {
            predecessors[next].push(index);
        }
    }

    let mut at_start = vec![Demands::default(); blocks.len()];
    let mut work: BTreeSet<usize> = (0..blocks.len()).collect();
    while let Some(index) = work.pop_last() {
        let block = &blocks[index];
        let mut demands = Demands::default();
        for &(edge, next) in &block.successors {
            demands.join(&at_start[next]);
            match edge {
                Edge::Call => demands.leave_frame(block.depth + 1),
                // The helper reads its callback's result.
                Edge::Return if calls_back(program.code[blocks[next].slots.start]) => {
                    let result = Demand { bits: ALL, high_half_reader: Some(block.last) };
                    demands.0.insert(Location::reg(block.depth, Reg::R0), result);
                }
                _ => {}
            }
        }
        for (slot, insn) in program.code.range(block.slots.clone()).rev() {
            visit(&demands, block, slot, insn);
            demands.step_back(facts, block, slot, insn);
        }
        if at_start[index].join(&demands) {
            work.extend(&predecessors[index]);
        }
    }
}

impl Demands {
    /// Adds the demands of `other`, and says whether any was new.
    fn join(&mut self, other: &Self) -> bool {
        let mut grew = false;
        for (&location, more) in &other.0 {
            let demand = self.0.entry(location).or_default();
            grew |= more.bits & !demand.bits != 0;
            demand.bits |= more.bits;
            demand.high_half_reader = demand.high_half_reader.or(more.high_half_reader);
        }
        grew
    }

    /// Drops what a callee at `depth` demands of its own frame on entry, which no instruction defines.
    fn leave_frame(&mut self, depth: u8) {
        self.0.retain(|location, _| location.depth() < depth);
    }

    pub(super) fn high_half_reader(&self, depth: u8, reg: Reg) -> Option<Slot> {
        self.0.get(&Location::reg(depth, reg))?.high_half_reader
    }

    /// Whether any bit of these bytes is demanded.
    pub(super) fn includes_stack(&self, (depth, offsets): StackBytes) -> bool {
        let in_frame = offsets.start.max(-i64::from(STACK_LIMIT))..offsets.end.min(0);
        let demanded = |slot| self.0.get(&Location::spill(depth, slot)).map_or(0, |demand| demand.bits);
        !in_frame.is_empty() && bits_by_slot(in_frame).any(|(slot, bits)| demanded(slot) & bits != 0)
    }

    /// Turns the demands after the instruction at `slot` into those before it.
    fn step_back(&mut self, facts: &Facts, block: &Block, slot: Slot, insn: Insn) {
        let (context, depth) = (block.context, block.depth);
        let result = insn.defines().and_then(|reg| self.0.remove(&Location::reg(depth, reg)));
        Step { demands: self, facts, context, depth, slot }
            .demand_operands(insn, result.unwrap_or_default().bits);
    }
}

struct Step<'a> {
    demands: &'a mut Demands,
    facts: &'a Facts,
    context: Context,
    depth: u8,
    slot: Slot,
}

/// Some bytes of the frame at a depth.
type StackBytes = (u8, Range<i64>);

impl<'a> Step<'a> {
    fn demand_operands(&mut self, insn: Insn, result: u64) {
        match insn {
            Insn::Alu { width, op, dst, src } => {
                let [left, right] = operand_bits(op, width, src, width.size().truncate(result));
                self.demand(dst, left);
                self.demand_operand(src, right);
            }
            Insn::Neg { width, dst } => self.demand(dst, up_to_highest(width.size().truncate(result))),
            Insn::MovSx { width, from, src, .. } => {
                self.demand(src, before_sign_extension(from, width.size().truncate(result)));
            }
            Insn::Swap { order, size, dst } => self.demand(dst, order.apply(size, result)),
            Insn::Load { size, signed, base, offset, .. } => {
                self.load(
                    size,
                    base,
                    offset,
                    if signed { before_sign_extension(size, result) } else { size.truncate(result) },
                );
            }
            Insn::Store { size, base, offset, src } => {
                let stored = self.store(size, base, offset);
                self.demand_operand(src, stored);
            }
            Insn::Atomic { width, base, offset, .. } => {
                let operand = width.size().truncate(ALL);
                self.load(width.size(), base, offset, operand);
                insn.uses().for_each(|reg| self.demand(reg, operand));
            }
            Insn::LoadPacket { .. } => insn.uses().for_each(|reg| self.demand(reg, ALL)),
            Insn::Branch { width, cond: Cond::Set, left, right: Operand::Imm(mask), .. } => {
                self.demand(left, width.size().truncate(i64::from(mask) as u64));
            }
            Insn::Branch { width, .. } => {
                insn.uses().for_each(|reg| self.demand(reg, width.size().truncate(ALL)))
            }
            Insn::CallHelper { helper } => {
                let args = helper.signature().map_or(&[][..], |signature| signature.args);
                for (reg, arg) in Reg::ARGUMENTS.into_iter().zip(args) {
                    self.pass(reg, if *arg == Arg::Int { LOW_HALF } else { ALL });
                }
            }
            Insn::Call { .. } if self.facts.followed_callee(self.context, self.slot).is_none() => {
                Reg::ARGUMENTS.into_iter().for_each(|reg| self.pass(reg, ALL));
            }
            // A verdict has 32 bits, but the unknown callers of a global function may read all of its result.
            Insn::Exit if self.depth == 0 => {
                self.demand(Reg::R0, if self.context == Context::ENTRY { LOW_HALF } else { ALL })
            }
            _ => {}
        }
    }

    fn demand(&mut self, reg: Reg, bits: u64) {
        if reg != Reg::R10 {
            self.demand_location(Location::reg(self.depth, reg), bits);
        }
    }

    fn demand_operand(&mut self, operand: Operand, bits: u64) {
        if let Operand::Reg(reg) = operand {
            self.demand(reg, bits);
        }
    }

    fn demand_location(&mut self, location: Location, bits: u64) {
        if bits != 0 {
            let demand = self.demands.0.entry(location).or_default();
            demand.bits |= bits;
            if bits & !LOW_HALF != 0 {
                demand.high_half_reader = Some(self.slot);
            }
        }
    }

    fn demand_stack(&mut self, (depth, offsets): StackBytes) {
        for (slot, bits) in bits_by_slot(offsets) {
            self.demand_location(Location::spill(depth, slot), bits);
        }
    }

    fn slot_facts(&self) -> Option<&'a SlotFacts> {
        self.facts.at(self.context, self.slot)
    }

    /// The bytes of each frame that an access of `length` at `base + offset` may touch.
    fn stack_bytes(&self, base: Reg, offset: i16, length: u32) -> impl Iterator<Item = StackBytes> + use<'a> {
        let facts = self.slot_facts();
        facts.into_iter().flat_map(move |facts| facts.stack_bytes(base, offset, length))
    }

    /// The slot that an access always goes to, and the position in it of the first bit.
    fn only_slot(&self, base: Reg, offset: i16) -> Option<(Location, u32)> {
        let (depth, offset) = self.slot_facts()?.exact_stack_address(base, offset)?;
        Some((Location::spill(depth, slot_of(offset)), offset.rem_euclid(8) as u32 * 8))
    }

    fn load(&mut self, size: Size, base: Reg, offset: i16, bits: u64) {
        self.demand(base, ALL);
        match self.only_slot(base, offset) {
            Some((location, shift)) => self.demand_location(location, bits << shift),
            None if bits == 0 => {}
            None => self.stack_bytes(base, offset, size.bytes()).for_each(|bytes| self.demand_stack(bytes)),
        }
    }

    /// Gives the bits of the stored value that are demanded.
    fn store(&mut self, size: Size, base: Reg, offset: i16) -> u64 {
        self.demand(base, ALL);
        let Some((location, shift)) = self.only_slot(base, offset) else { return size.truncate(ALL) };
        let demanded = self.demands.0.remove(&location).unwrap_or_default().bits;
        self.demand_location(location, demanded & !(size.truncate(ALL) << shift));
        size.truncate(demanded >> shift)
    }

    /// Passes `bits` of `reg` to code that is not analysed, along with whatever it points to.
    fn pass(&mut self, reg: Reg, bits: u64) {
        self.demand(reg, bits);
        let length =
            self.slot_facts().and_then(|facts| facts.size(reg)).map_or(STACK_LIMIT, |size| *size.end());
        self.stack_bytes(reg, 0, length).for_each(|bytes| self.demand_stack(bytes));
    }
}

/// The slots that `offsets` overlap, each with the bits that they cover.
fn bits_by_slot(offsets: Range<i64>) -> impl Iterator<Item = (usize, u64)> {
    slots_of(&offsets).map(move |slot| {
        let covers = |byte: i64| offsets.contains(&(byte - 8 * (slot as i64 + 1)));
        (slot, (0..8).filter(|&byte| covers(byte)).fold(0, |bits, byte| bits | 0xff << (8 * byte)))
    })
}

/// The bits of the destination and of the source that decide `result`, which lies within `width`.
fn operand_bits(op: AluOp, width: Width, src: Operand, result: u64) -> [u64; 2] {
    let size = width.size();
    let amount = u64::from(width.bits() - 1);
    match (op, src) {
        // A divider that branches on its operands needs them defined, even for a result that nothing uses.
        _ if op.is_division() => [size.truncate(ALL); 2],
        // So does a shift of two words that branches on whether it moves a whole one.
        (_, Operand::Reg(_)) if result == 0 && op.is_shift() && width == Width::W64 => [0, 32],
        _ if result == 0 => [0, 0],
        (AluOp::Mov, _) => [0, result],
        (AluOp::And, Operand::Imm(mask)) => [result & i64::from(mask) as u64, 0],
        (AluOp::Or, Operand::Imm(mask)) => [result & !(i64::from(mask) as u64), 0],
        (AluOp::And | AluOp::Or | AluOp::Xor, _) => [result; 2],
        (AluOp::Lsh, Operand::Imm(count)) => [result >> count, 0],
        (AluOp::Rsh, Operand::Imm(count)) => [size.truncate(result << count), 0],
        (AluOp::Arsh, Operand::Imm(count)) => {
            let sign = u64::from(result >> (amount - count as u64) != 0) << amount;
            [size.truncate(result << count) | sign, 0]
        }
        (AluOp::Lsh, _) => [up_to_highest(result), amount],
        (AluOp::Rsh | AluOp::Arsh, _) => [size.truncate(ALL << result.trailing_zeros()), amount],
        _ => [up_to_highest(result); 2],
    }
}

/// A carry moves only upwards, so a bit of a sum or product depends on that bit and the ones below it.
fn up_to_highest(bits: u64) -> u64 {
    ALL.checked_shr(bits.leading_zeros()).unwrap_or(0)
}

fn before_sign_extension(from: Size, result: u64) -> u64 {
    from.truncate(result) | u64::from(from.truncate(result) != result) << (from.bits() - 1)
}
