//! Puts the blocks in one line, adds the branches, and fills in addresses and relocations.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use xdpfit_bpf::MapId;
use xdpfit_nfp::profile::Helper;
use xdpfit_nfp::{Address, Condition, Dest, EncodeError, Form, ImmedKind, Insn, Relocation, abi};

use super::word::{Op, Storage, Word};
use super::{BlockCode, Code, End, StateId, Target};
use crate::carrier::MapUse;
use crate::ir::{Block, Site};

/// A word of the image, and where it comes from.
pub(crate) struct Encoded {
    pub(crate) insn: Insn,
    pub(crate) relocation: Option<Relocation>,
    pub(crate) site: Site,
    pub(crate) state: Option<StateId>,
    /// What is no longer as `state` says.
    pub(crate) stale: Storage,
}

/// An address or an id that a word needs.
#[derive(Clone, Copy)]
enum Label {
    Target(Target),
    /// Where a shared subroutine goes on after this call.
    After(Site),
    /// The word after this one.
    Next,
    Helper(Helper),
    Map(MapId),
}

/// The words of the image, without padding. Their addresses are still to be filled in.
pub(crate) struct Line {
    words: Vec<(Encoded, Option<Label>)>,
    starts: SecondaryMap<Block, usize>,
    continuations: FxHashMap<Site, Block>,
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
        let nop = || {
            (
                Encoded {
                    insn: Insn::NOP,
                    relocation: None,
                    site: Site::default(),
                    state: None,
                    stale: Storage::NONE,
                },
                None,
            )
        };
        line.words.splice(0..0, std::iter::repeat_with(nop).take(nops));
        line.starts.values_mut().for_each(|start| *start += nops);
        Ok(line)
    }

    pub(crate) fn len(&self) -> usize {
        self.words.len()
    }

    fn add(&mut self, insn: Insn, from: &Word, label: Option<Label>) {
        self.words.push((
            Encoded { insn, relocation: None, site: from.site, state: from.state, stale: from.stale },
            label,
        ));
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
                Op::MapId { dest, map, is_high } => {
                    let kind = if is_high { ImmedKind::Half(1) } else { ImmedKind::PLAIN };
                    self.add(Insn::new(Form::Immed { dest, value: 0, kind })?, word, Some(Label::Map(map)));
                }
                Op::Call { helper, has_slot } => {
                    let branch =
                        Insn::branch(Condition::Always, Address(0))?.with_defer(1 + u8::from(has_slot))?;
                    self.add(branch, word, Some(Label::Helper(helper)));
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
                let blocks =
                    targets.iter().map(|target| target.block().expect("a return stays in the image"));
                self.continuations.extend(calls.iter().copied().zip(blocks));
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

    /// Fills in addresses from the image's start, and each map's position in `maps`.
    pub(crate) fn resolve(mut self, maps: &[MapUse]) -> Result<Vec<Encoded>, EncodeError> {
        let words = std::mem::take(&mut self.words).into_iter().enumerate();
        let resolved = words.map(|(index, (word, label))| {
            let Some(label) = label else { return Ok(word) };
            let (number, relocation) = self.meaning(label, index, word.insn, maps);
            let insn = match word.insn.form() {
                Form::Immed { dest, kind, .. } => Insn::new(Form::Immed { dest, value: number, kind })?,
                _ => word.insn.with_target(Address(number))?,
            };
            Ok(Encoded { insn, relocation: Some(relocation), ..word })
        });
        resolved.collect()
    }

    /// What `label` stands for in `insn`, the word at `index`.
    fn meaning(&self, label: Label, index: usize, insn: Insn, maps: &[MapUse]) -> (u16, Relocation) {
        let start = |block: Block| self.starts[block] as u16;
        match label {
            Label::Target(Target::Block(block)) => (start(block), Relocation::Branch),
            Label::Target(Target::Done) => (Relocation::placeholder(None).0, Relocation::Done),
            Label::Helper(helper) => (Relocation::placeholder(Some(helper)).0, Relocation::Helper),
            Label::Next => (index as u16 + 1, Relocation::Address),
            // If the subroutine never returns to this call, any address will do.
            Label::After(call) => {
                (self.continuations.get(&call).copied().map_or(0, start), Relocation::Address)
            }
            Label::Map(map) => {
                let position = maps.iter().position(|used| used.map == map).expect("lifting lists every map");
                let is_high = matches!(insn.form(), Form::Immed { kind: ImmedKind::Half(_), .. });
                (position as u16, if is_high { Relocation::MapHigh } else { Relocation::MapLow })
            }
        }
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
