//! An image before it has been given its place on a card.
//!
//! This is the form in which the Linux driver keeps a program. Addresses count from the image's first word,
//! there is no error-correcting code, and a word that loading must complete has a tag in its top byte.

use crate::insn::layout::INSTRUCTION_MASK;
use crate::profile::Helper;
use crate::{Address, Form, Image, ImmedKind, Insn, PADDING_WORDS, Profile};

const TAG_SHIFT: u32 = 56;
/// The target that a branch to the firmware has until it is loaded. A helper's number is added.
const FIRMWARE_TARGET: u16 = 15_000;

/// What loading must fill in. The numbers are the tags; the driver's own compiler has 1 to 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Relocation {
    /// A branch to a word of the image.
    Branch = 1,
    /// A branch to the firmware, with the verdict.
    Done = 6,
    /// A branch to a helper.
    Helper = 7,
    /// An `immed` of the address of a word of the image.
    Address = 8,
    /// An `immed` of the low half of a map's id. Until then it holds the map's index.
    MapLow = 9,
    /// An `immed_w1` of the high half.
    MapHigh = 10,
}

impl Relocation {
    const ALL: [Self; 6] =
        [Self::Branch, Self::Done, Self::Helper, Self::Address, Self::MapLow, Self::MapHigh];

    /// The target to give a branch that is tagged [`Self::Done`], or [`Self::Helper`] if it has a helper.
    pub fn placeholder(helper: Option<Helper>) -> Address {
        let number = match helper {
            None => 0,
            Some(Helper::Lookup) => 1,
            Some(Helper::Update) => 2,
            Some(Helper::Delete) => 3,
            Some(Helper::EventOutput) => 25,
        };
        Address(FIRMWARE_TARGET + number)
    }
}

/// Why a word cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("word {word} of the image {problem}")]
#[non_exhaustive]
pub struct RelocationError {
    /// Its position.
    pub word: usize,
    problem: &'static str,
}

/// Words with their relocations, padding included. Every branch has one, and every target is in range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relocatable {
    words: Vec<(Insn, Option<Relocation>)>,
}

impl Relocatable {
    /// Adds the padding to `code`, which names `maps` maps.
    pub fn new(
        code: impl IntoIterator<Item = (Insn, Option<Relocation>)>,
        maps: usize,
    ) -> Result<Self, RelocationError> {
        let mut words: Vec<_> = code.into_iter().collect();
        for (word, &(insn, relocation)) in words.iter().enumerate() {
            check(insn, relocation, words.len(), maps)
                .map_err(|problem| RelocationError { word, problem })?;
        }
        words.extend([(Insn::NOP, None); PADDING_WORDS]);
        Ok(Self { words })
    }

    /// Reads what [`Self::to_words`] gives.
    pub fn from_words(words: &[u64], maps: usize) -> Result<Self, RelocationError> {
        let code = words.strip_suffix(&[Insn::NOP.encode(); PADDING_WORDS]).filter(|code| !code.is_empty());
        let last = words.len().saturating_sub(1);
        let code =
            code.ok_or(RelocationError { word: last, problem: "is not the last of 8 nops after the code" })?;
        let decoded = code.iter().enumerate().map(|(word, &bits)| {
            decode(bits).ok_or(RelocationError { word, problem: "is no instruction, or has an unknown tag" })
        });
        Self::new(decoded.collect::<Result<Vec<_>, _>>()?, maps)
    }

    /// The words with their tags.
    pub fn to_words(&self) -> Vec<u64> {
        let tag = |relocation: Option<Relocation>| relocation.map_or(0, |tag| tag as u64) << TAG_SHIFT;
        self.words.iter().map(|&(insn, relocation)| insn.encode() | tag(relocation)).collect()
    }

    /// The image for a card with this firmware, on which the maps have these `ids`.
    pub fn link(&self, profile: &Profile, ids: &[u32]) -> Result<Image, RelocationError> {
        let code = self.words[..self.words.len() - PADDING_WORDS].iter().enumerate();
        let linked = code.map(|(word, &(insn, relocation))| {
            let Some(relocation) = relocation else { return Ok(insn) };
            let filled = self.resolve(operand(insn), relocation, profile, ids);
            let insn = filled.and_then(|number| with_operand(insn, number).ok_or("is past the last address"));
            insn.map_err(|problem| RelocationError { word, problem })
        });
        Ok(Image::new(linked.collect::<Result<Vec<_>, _>>()?))
    }

    fn resolve(
        &self,
        operand: u16,
        relocation: Relocation,
        profile: &Profile,
        ids: &[u32],
    ) -> Result<u16, &'static str> {
        let id = || ids.get(usize::from(operand)).copied().ok_or("names a map that has no id");
        match relocation {
            Relocation::Branch | Relocation::Address => profile
                .start
                .checked_add(operand.into())
                .map(|address| address.0)
                .ok_or("is past the last address"),
            Relocation::Done => Ok(profile.done.0),
            Relocation::Helper => {
                let address = helper_at(operand).and_then(|helper| profile.helpers.address(helper));
                address.map(|address| address.0).ok_or("calls a helper that this firmware does not have")
            }
            Relocation::MapLow if self.has_high_half(operand) => Ok(id()? as u16),
            Relocation::MapLow => id()?.try_into().map_err(|_| "has room for only 16 bits of its map's id"),
            Relocation::MapHigh => Ok((id()? >> 16) as u16),
        }
    }

    fn has_high_half(&self, map: u16) -> bool {
        self.words.iter().any(|&(insn, tag)| tag == Some(Relocation::MapHigh) && operand(insn) == map)
    }

    /// The position of the first word in which `kept` differs, if it does. `kept` is what the driver gives
    /// back of a loaded program: it has filled in the maps' ids, whatever they are, and nothing else.
    pub fn first_difference(&self, kept: &[u64]) -> Option<usize> {
        let mut halves = rustc_hash::FxHashMap::default();
        let mut agrees =
            |(insn, relocation): (Insn, Option<Relocation>), bits: u64| match (relocation, decode(bits)) {
                (Some(half @ (Relocation::MapLow | Relocation::MapHigh)), Some((found, None))) => {
                    let id = *halves.entry((half, operand(insn))).or_insert(operand(found));
                    with_operand(insn, id) == Some(found)
                }
                (_, found) => found == Some((insn, relocation)),
            };
        let differing = self.words.iter().zip(kept).position(|(&word, &bits)| !agrees(word, bits));
        differing.or((kept.len() != self.words.len()).then(|| kept.len().min(self.words.len())))
    }
}

fn decode(bits: u64) -> Option<(Insn, Option<Relocation>)> {
    let extra = bits & !INSTRUCTION_MASK;
    let relocation = Relocation::ALL.into_iter().find(|&tag| (tag as u64) << TAG_SHIFT == extra);
    Insn::decode(bits).filter(|_| extra == 0 || relocation.is_some()).map(|insn| (insn, relocation))
}

/// The number that a relocation replaces: a branch's target, or the value of an `immed`.
fn operand(insn: Insn) -> u16 {
    match insn.form() {
        Form::Immed { value, .. } => value,
        form => form.target().unwrap_or_default().0,
    }
}

fn with_operand(insn: Insn, number: u16) -> Option<Insn> {
    match insn.form() {
        Form::Immed { dest, kind, .. } => Insn::new(Form::Immed { dest, value: number, kind }).ok(),
        _ => insn.with_target(Address(number)).ok(),
    }
}

fn helper_at(target: u16) -> Option<Helper> {
    Helper::ALL.into_iter().find(|&helper| Relocation::placeholder(Some(helper)).0 == target)
}

/// `length` is that of the code, without the padding.
fn check(insn: Insn, relocation: Option<Relocation>, length: usize, maps: usize) -> Result<(), &'static str> {
    use Relocation::*;
    let form = insn.form();
    let is_branch = matches!(form, Form::Branch { .. } | Form::BranchBit { .. } | Form::BranchByte { .. });
    let is_immed = |wanted| matches!(form, Form::Immed { kind, .. } if kind == wanted);
    let suits = match relocation {
        None => form.target().is_none(),
        Some(Branch | Done | Helper) => is_branch,
        Some(Address | MapLow) => is_immed(ImmedKind::PLAIN),
        Some(MapHigh) => is_immed(ImmedKind::Half(1)),
    };
    let number = operand(insn);
    match relocation {
        _ if !suits => Err("lacks the tag that its instruction needs"),
        Some(Branch | Address) if usize::from(number) >= length => Err("names an address outside it"),
        Some(Helper) if helper_at(number).is_none() => Err("calls an unknown helper"),
        Some(MapLow | MapHigh) if usize::from(number) >= maps => Err("names a map that is not listed"),
        _ => Ok(()),
    }
}
