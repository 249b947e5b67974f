//! The BPF stack, as little-endian words that are variables unless they must have an address.

use std::collections::BTreeSet;
use std::ops::Range;

use cranelift_entity::EntityRef;

use super::{FIRST_STACK_VARIABLE, Lifter};
use crate::ir::{Fields, Graph, Node, Op, Value, Variable};

/// With more stack words than this in local memory, values might find no room beside them.
const MAX_UNPROMOTED: usize = 80;

pub(super) struct Stack {
    /// The words that are reached through a computed address, and those that are used at all.
    addressed: BTreeSet<u32>,
    used: BTreeSet<u32>,
    /// How many words the longest key, with its value, needs at the stack base.
    pub(super) key_words: u16,
    /// Stands for the distance from a stack pointer to its word's place in local memory.
    displacement: Value,
}

impl Stack {
    pub(super) fn new(graph: &mut Graph) -> Self {
        let displacement = graph.add(Node::new(Op::Undefined, &[]), Default::default());
        Self { addressed: BTreeSet::new(), used: BTreeSet::new(), key_words: 0, displacement }
    }
}

fn variable(word: u32) -> Variable {
    Variable::new(FIRST_STACK_VARIABLE + word as usize)
}

fn low_bytes(bytes: u32) -> u32 {
    u32::MAX >> (32 - 8 * bytes)
}

/// A stack access: the pointer's low word, and the least and greatest byte at which it may start.
#[derive(Clone, Copy)]
pub(super) struct StackAddress {
    pub(super) pointer: Value,
    pub(super) offset: i32,
    pub(super) first: u32,
    pub(super) last: u32,
    /// Whether it is known to be a multiple of the access's size.
    pub(super) is_aligned: bool,
}

impl Lifter<'_> {
    /// One to four bytes.
    pub(super) fn stack_load(&mut self, at: StackAddress, bytes: u32) -> Value {
        let value = if at.first == at.last {
            let words: Vec<Value> =
                (at.first / 4..(at.first + bytes).div_ceil(4)).map(|word| self.stack_word(word)).collect();
            self.out.word_at(&words, 8 * (at.first % 4) as i32)
        } else if at.is_aligned || bytes == 1 {
            let address = self.local_address(at, bytes);
            let word = self.out.add(Op::IndexedLoad, &[address]);
            match self.bit_in_word(at, bytes) {
                Some(bit) => self.out.add(Op::Shr, &[word, bit]),
                None => word,
            }
        } else {
            let parts = (0..bytes).map(|byte| {
                let at = StackAddress {
                    offset: at.offset + byte as i32,
                    first: at.first + byte,
                    last: at.last + byte,
                    ..at
                };
                Fields::of(self.stack_load(at, 1)).byte(0, 8 * byte)
            });
            let joined = parts.fold(Fields::default(), Fields::join);
            self.out.fields(joined)
        };
        self.out.fields(Fields::of(value).and(low_bytes(bytes)))
    }

    /// One, two or four bytes. The verifier has checked their alignment.
    pub(super) fn stack_store(&mut self, at: StackAddress, bytes: u32, value: Value) {
        if at.first == at.last {
            let (word, bit) = (at.first / 4, 8 * (at.first % 4));
            let kept = if bytes == 4 { Fields::default() } else { Fields::of(self.stack_word(word)) };
            let merged = kept
                .and(!(low_bytes(bytes) << bit))
                .join(Fields::of(value).and(low_bytes(bytes)).shift_left(bit));
            let merged = self.out.fields(merged);
            self.stack.used.insert(word);
            return self.set(variable(word), merged);
        }
        let (address, mut word) = (self.local_address(at, bytes), value);
        if let Some(bit) = self.bit_in_word(at, bytes) {
            let (old, mask) =
                (self.out.add(Op::IndexedLoad, &[address]), self.out.constant(low_bytes(bytes)));
            let [new, mask] = [value, mask].map(|bits| self.out.add(Op::Shl, &[bits, bit]));
            let others = self.out.fields(Fields::of(mask).xor(u32::MAX));
            let parts = [[old, others], [new, mask]].map(|pair| self.out.add(Op::And, &pair));
            word = self.out.add(Op::Or, &parts);
        }
        self.out.add(Op::IndexedStore, &[address, word]);
    }

    fn stack_word(&mut self, word: u32) -> Value {
        self.stack.used.insert(word);
        self.get(variable(word))
    }

    /// Where an access of less than a word starts within its word.
    fn bit_in_word(&mut self, at: StackAddress, bytes: u32) -> Option<Value> {
        (bytes < 4).then(|| {
            let byte = self.out.offset(at.pointer, at.offset as u32);
            self.out.fields(Fields::of(byte).shift_left(3).and(24))
        })
    }

    /// The address in local memory, where every word that it may reach then has to stay.
    pub(super) fn local_address(&mut self, at: StackAddress, bytes: u32) -> Value {
        self.stack.addressed.extend(at.first / 4..(at.last + bytes).div_ceil(4));
        let displacement = self.out.offset(self.stack.displacement, at.offset as u32);
        let parts = [self.out.add(Op::FrameAddress, &[]), self.out.add(Op::Add, &[at.pointer, displacement])];
        self.out.add(Op::Add, &parts)
    }

    /// Puts the words that stay in memory just above the keys, and returns where that is.
    pub(super) fn settle_stack(&mut self) -> Range<u16> {
        let super::stack::Stack { addressed, used, key_words, displacement } = &mut self.stack;
        let span = |words: &BTreeSet<u32>| {
            words.first().zip(words.last()).map_or(0..0, |(&first, &last)| first..last + 1)
        };
        let keeps_all = !self.request.promote_stack && !self.obligations.needs_stack_values();
        if keeps_all && span(&(&*used | &*addressed)).len() <= MAX_UNPROMOTED {
            addressed.append(used);
        }
        let (words, graph) = (span(addressed), &mut *self.out.graph);
        let distance = graph.constant(u32::from(*key_words).wrapping_sub(words.start).wrapping_mul(4));
        graph.replace(*displacement, distance);

        let place = |variable: Variable| {
            let word = variable.index().checked_sub(FIRST_STACK_VARIABLE)? as u32;
            addressed.contains(&word).then(|| *key_words + (word - words.start) as u16)
        };
        for data in graph.blocks.values_mut().filter(|_| !words.is_empty()) {
            data.body.retain(|&value| {
                let node = &mut graph.nodes[value];
                match node.op {
                    Op::Get(variable) if let Some(word) = place(variable) => node.op = Op::LocalLoad(word),
                    Op::Set(variable) if let Some(word) = place(variable) => node.op = Op::LocalStore(word),
                    _ => return true,
                }
                node.args.first() != Some(&Graph::UNDEFINED)
            });
        }
        *key_words..*key_words + words.len() as u16
    }
}
