//! Puts the blocks in one line, adds the branches, and fills in addresses.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use xdpfit_nfp::{Address, Condition, Dest, EncodeError, Form, ImmedKind, Insn, Profile, abi};

use super::word::{Op, Storage, Word};
use super::{BlockCode, Code, End, StateId, Target};
use crate::ir::{Block, Site};

/// A word of the image, and where it comes from.
pub(crate) struct Encoded {
    pub(crate) insn: Insn,
    pub(crate) site: Site,
    pub(crate) state: Option<StateId>,
    /// What is no longer as `state` says.
    pub(crate) stale: Storage,
}

/// An address that a word needs.
#[derive(Clone, Copy)]
enum Label {
    Target(Target),
    /// Where a shared subroutine goes on after this call.
    After(Site),
    /// The word after this one.
    Next,
}

/// The words of the image, without padding. Their addresses are still to be filled in.
pub(crate) struct Line {
    words: Vec<(Encoded, Option<Label>)>,
    starts: SecondaryMap<Block, usize>,
    continuations: FxHashMap<Site, Target>,
}

impl Line {
    pub(crate) fn new(code: &Code, order: &[Block]) -> Result<Self, EncodeError> {
        let mut line =
            Self { words: Vec::new(), starts: SecondaryMap::new(), continuations: FxHashMap::default() };
        for (position, &block) in order.iter().enumerate() {
            let data = &code.blocks[block];
            line.starts[block] = line.words.len();
            line.add_words(&data.words)?;
            line.add_end(data, order.get(position + 1).map(|&next| Target::Block(next)))?;
        }
        // The firmware sets index 0 just before it branches here.
        let latency = usize::from(abi::INDEX_LATENCY);
        let uses_stack = |(word, _): &(Encoded, _)| {
            Word::new(Op::Plain(word.insn), word.site).uses_index(abi::STACK_INDEX)
        };
        let nops =
            line.words.iter().take(latency).position(uses_stack).map_or(0, |position| latency - position);
        let nop =
            || (Encoded { insn: Insn::NOP, site: Site::default(), state: None, stale: Storage::NONE }, None);
        line.words.splice(0..0, std::iter::repeat_with(nop).take(nops));
        line.starts.values_mut().for_each(|start| *start += nops);
        Ok(line)
    }

    pub(crate) fn len(&self) -> usize {
        self.words.len()
    }

    fn add(&mut self, insn: Insn, from: &Word, label: Option<Label>) {
        self.words.push((Encoded { insn, site: from.site, state: from.state, stale: from.stale }, label));
    }

    fn add_words(&mut self, words: &[Word]) -> Result<(), EncodeError> {
        let load_address = |dest: Dest| Insn::new(Form::Immed { dest, value: 0, kind: ImmedKind::PLAIN });
        let mut words = words.iter();
        while let Some(word) = words.next() {
            match word.op {
                Op::Plain(insn) => self.add(insn, word, None),
                Op::ReturnAddress { dest, call } => {
                    self.add(load_address(dest)?, word, Some(Label::After(call)))
                }
                Op::Call { helper, has_slot } => {
                    self.add(
                        Insn::branch(Condition::Always, helper)?.with_defer(1 + u8::from(has_slot))?,
                        word,
                        None,
                    );
                    if has_slot {
                        self.add_words(words.next().copied().as_slice())?;
                    }
                    self.add(
                        load_address(abi::RETURN_ADDRESS.into())?,
                        &Word { state: None, ..*word },
                        Some(Label::Next),
                    );
                }
            }
        }
        Ok(())
    }

    fn add_end(&mut self, data: &BlockCode, next: Option<Target>) -> Result<(), EncodeError> {
        let jump = Insn::branch(Condition::Always, Address(0))?;
        let (branch, target, otherwise) = match &data.end {
            End::Jump(target) if Some(*target) == next => return Ok(()),
            End::Jump(target) => (jump, Some(*target), None),
            &End::Branch { insn, targets: [holds, fails] } if Some(holds) == next => {
                (negated(insn)?, Some(fails), None)
            }
            &End::Branch { insn, targets: [holds, fails] } => {
                (insn, Some(holds), Some(fails).filter(|&fails| Some(fails) != next))
            }
            End::Return { address, calls, targets } => {
                self.continuations.extend(calls.iter().copied().zip(targets.iter().copied()));
                (Insn::new(Form::Jump { source: *address, base: Address(0), defer: 0 })?, None, None)
            }
        };
        let origin = Word::new(Op::Plain(branch), data.site);
        self.add(
            branch.with_defer(data.slots.len() as u8)?,
            &Word { state: data.state, ..origin },
            target.map(Label::Target),
        );
        self.add_words(&data.slots)?;
        if let Some(otherwise) = otherwise {
            self.add(jump, &origin, Some(Label::Target(otherwise)));
        }
        Ok(())
    }

    /// Fills in the addresses for an image at `profile.start`, below whose limit it must end.
    pub(crate) fn relocate(self, profile: &Profile) -> Result<Vec<Encoded>, EncodeError> {
        let at = |index: usize| Address(profile.start.0 + index as u16);
        let of_target = |target: Target| target.block().map_or(profile.done, |block| at(self.starts[block]));
        let relocate = |(index, (mut word, label)): (usize, (Encoded, Option<Label>))| {
            let address = match label {
                None => return Ok(word),
                Some(Label::Target(target)) => of_target(target),
                // A call whose subroutine never returns here has nowhere to go on.
                Some(Label::After(call)) => {
                    of_target(self.continuations.get(&call).copied().unwrap_or(Target::Done))
                }
                Some(Label::Next) => at(index + 1),
            };
            word.insn = match word.insn.form() {
                Form::Immed { dest, kind, .. } => Insn::new(Form::Immed { dest, value: address.0, kind })?,
                _ => word.insn.with_target(address)?,
            };
            Ok(word)
        };
        self.words.into_iter().enumerate().map(relocate).collect()
    }
}

fn negated(branch: Insn) -> Result<Insn, EncodeError> {
    let mut form = branch.form();
    match &mut form {
        Form::Branch { condition, .. } => {
            *condition = condition.negated().expect("a conditional branch has an opposite")
        }
        Form::BranchBit { set: sense, .. } | Form::BranchByte { equal: sense, .. } => *sense = !*sense,
        _ => unreachable!("{form:?} is no conditional branch"),
    }
    Insn::new(form)
}
