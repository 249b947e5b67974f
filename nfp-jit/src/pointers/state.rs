//! The meanings of all registers and stack slots at one point of a program.

use std::collections::BTreeMap;
use std::ops::Range;

use xdpfit_bpf::Reg;
use xdpfit_verifier_sim::{Kinds, SlotFacts};

use super::meaning::{Base, Meaning, Regions};

/// The most bytes that one store writes.
const WIDEST: i64 = 8;

/// Stack bytes that one store wrote: the frame's depth, their offset, and their number.
type Cell = (u8, i64, i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct State {
    pub(super) regs: [Meaning; 11],
    /// R6 to R9 of each caller.
    saved: Vec<[Meaning; 4]>,
    /// What is left out is a number. Cells from different paths may overlap.
    stack: BTreeMap<Cell, Meaning>,
    /// How many [`Base::Anonymous`] have been given out.
    objects: u32,
}

impl State {
    pub(super) fn on_entry(facts: &SlotFacts) -> Self {
        let mut state =
            Self { regs: [Meaning::NOTHING; 11], saved: Vec::new(), stack: BTreeMap::new(), objects: 0 };
        for reg in Reg::ARGUMENTS {
            state.regs[reg.index()] = match facts.kinds(reg) {
                Kinds::CONTEXT => Meaning::CONTEXT,
                kinds if kinds.may_be_pointer() => state.new_object().or_null(),
                _ => Meaning::NUMBER,
            };
        }
        state
    }

    pub(super) fn depth(&self) -> u8 {
        self.saved.len() as u8
    }

    /// A pointer that the compiler does not place, into an object that no other is known to share.
    pub(super) fn new_object(&mut self) -> Meaning {
        Meaning::pointer(self.new_base(), Regions::VALUE)
    }

    fn new_base(&mut self) -> Base {
        self.objects += 1;
        Base::Anonymous(self.objects - 1)
    }

    pub(super) fn enter_call(&mut self) {
        let take = |reg: Reg| std::mem::replace(&mut self.regs[reg.index()], Meaning::NOTHING);
        let saved = Reg::CALLEE_SAVED.map(take);
        self.saved.push(saved);
    }

    pub(super) fn leave_call(&mut self) {
        self.stack.split_off(&(self.depth(), i64::MIN, 0));
        for (reg, meaning) in Reg::CALLEE_SAVED.into_iter().zip(self.saved.pop().into_iter().flatten()) {
            self.regs[reg.index()] = meaning;
        }
        self.finish_call(self.regs[Reg::R0.index()]);
    }

    pub(super) fn finish_call(&mut self, result: Meaning) {
        Reg::ARGUMENTS.into_iter().for_each(|reg| self.regs[reg.index()] = Meaning::NOTHING);
        self.regs[Reg::R0.index()] = result;
    }

    /// The verifier takes all pointers to the packet for numbers after a helper that may move it.
    pub(super) fn invalidate_packet_pointers(&mut self, start_moves: bool) {
        let old_start = if start_moves { self.new_base() } else { Base::Packet };
        let all = self.regs.iter_mut().chain(self.saved.iter_mut().flatten()).chain(self.stack.values_mut());
        for address in all.filter_map(|meaning| meaning.address.as_mut()) {
            address.is_lost |= address.regions.meets(Regions::PACKET);
            if address.base == Base::Packet {
                address.base = old_start;
            }
        }
    }

    fn overlapping(&self, depth: u8, bytes: &Range<i64>) -> impl Iterator<Item = (Cell, Meaning)> {
        let (start, end) = (bytes.start, bytes.end.max(bytes.start));
        let nearby = self.stack.range((depth, start.saturating_sub(WIDEST), 0)..(depth, end, 0));
        nearby
            .map(|(&cell, &meaning)| (cell, meaning))
            .filter(move |((_, offset, length), _)| offset + length > start)
    }

    pub(super) fn holds_only_numbers(&self, depth: u8, bytes: &Range<i64>) -> bool {
        self.overlapping(depth, bytes).all(|(_, meaning)| meaning.is_number())
    }

    pub(super) fn load(&self, depth: u8, bytes: &Range<i64>) -> Meaning {
        let (start, length) = (bytes.start, bytes.end - bytes.start);
        match self.overlapping(depth, bytes).collect::<Vec<_>>()[..] {
            [(cell, meaning)] if cell == (depth, start, length) => meaning,
            [(cell, meaning)] if cell == (depth, start, WIDEST) && length == 4 => meaning.low_half(),
            _ if self.holds_only_numbers(depth, bytes) => Meaning::NUMBER,
            _ => Meaning::UNKNOWABLE,
        }
    }

    pub(super) fn store(&mut self, depth: u8, bytes: &Range<i64>, value: Meaning) {
        for (cell @ (_, offset, length), old) in self.overlapping(depth, bytes).collect::<Vec<_>>() {
            self.stack.remove(&cell);
            let remains = (offset..offset + length).filter(|byte| !old.is_number() && !bytes.contains(byte));
            self.stack.extend(remains.map(|byte| ((depth, byte, 1), Meaning::UNKNOWABLE)));
        }
        // A null that is spilled may meet a pointer later. Other numbers need no record.
        let length = bytes.end - bytes.start;
        if !value.is_number() || (length == WIDEST && value != Meaning::NUMBER) {
            self.stack.insert((depth, bytes.start, length), value);
        }
    }

    /// A store to some of these bytes.
    pub(super) fn store_somewhere(&mut self, depth: u8, bytes: &Range<i64>, value: Meaning) {
        for (cell, old) in self.overlapping(depth, bytes).collect::<Vec<_>>() {
            self.stack.insert(cell, old.scrambled());
        }
        if !value.is_number() {
            self.stack.extend(bytes.clone().map(|byte| ((depth, byte, 1), Meaning::UNKNOWABLE)));
        }
    }

    /// What holds on either of two paths. Two addresses keep a common base only if they have one on both.
    pub(super) fn join(&self, other: &Self) -> Self {
        let mut pairs: Vec<[Option<Base>; 2]> = Vec::new();
        let mut rename = |pair: [Option<Base>; 2]| match pair {
            [Some(base), None] | [None, Some(base)] if !matches!(base, Base::Anonymous(_)) => base,
            [Some(base), Some(other)] if base == other && !matches!(base, Base::Anonymous(_)) => base,
            _ => {
                let known = pairs.iter().position(|&known| known == pair);
                pairs.extend(known.is_none().then_some(pair));
                Base::Anonymous(known.unwrap_or(pairs.len() - 1) as u32)
            }
        };
        let mut joined = self.clone();
        let in_registers = joined.regs.iter_mut().chain(joined.saved.iter_mut().flatten());
        for (own, &theirs) in in_registers.zip(other.regs.iter().chain(other.saved.iter().flatten())) {
            *own = own.join(theirs, &mut rename);
        }
        for &cell in other.stack.keys() {
            joined.stack.entry(cell).or_insert(Meaning::NUMBER);
        }
        joined.stack.retain(|cell, own| {
            *own = own.join(other.stack.get(cell).copied().unwrap_or(Meaning::NUMBER), &mut rename);
            *own != Meaning::NUMBER
        });
        Self { objects: pairs.len() as u32, ..joined }
    }
}
