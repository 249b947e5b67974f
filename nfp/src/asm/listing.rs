//! From an image back to source that assembles to the same bits.
//!
//! Each line starts as GNU's text. What that leaves out is put back, and addresses in the image become
//! labels, so that the source can be edited. Every line is then assembled again, and one that would not
//! give its word is written as `.word`.

use std::collections::BTreeSet;

use super::flow::always_leaves;
use super::program::{Assignment, Program};
use super::statement::Statement;
use super::{instruction, lexer};
use crate::image::with_ecc;
use crate::insn::layout::INSTRUCTION_MASK;
use crate::{Address, Dest, Form, Image, ImmedKind, Insn, PADDING_WORDS, Profile, Trust, gnu, hazard};

/// How many words before a call its return address may be loaded, if a branch leads there as well.
const CALL_SET_UP: usize = 3;

/// Source for `image`, as loaded at the profile's start address.
pub fn to_source(image: &Image, profile: &Profile) -> String {
    // The assembler adds the padding, unless what is left would look padded already.
    let words = image
        .before_padding()
        .filter(|body| !body.is_empty() && !ends_with_padding(body))
        .unwrap_or(image.words());
    let forms: Vec<Option<Form>> = words.iter().map(|&word| Insn::decode(word).map(Insn::form)).collect();
    let labels = Labels::new(&forms, profile);

    let mut lines = vec![format!("; {} words, loaded at address {}", image.words().len(), profile.start.0)];
    let rebuilt = super::pad(words.to_vec());
    if image.words().iter().any(|&word| word != with_ecc(word))
        || rebuilt.words().len() != image.words().len()
    {
        lines.push(
            "; The error-correcting code or the padding was missing or wrong. Assembling supplies both."
                .to_owned(),
        );
    }
    let has_errors = hazard::check(&rebuilt, profile, Trust::Settled)
        .iter()
        .any(|found| found.hazard.breaks_the_pipeline());
    if has_errors || rebuilt.words().len() > profile.code_store {
        lines.push(".unchecked ; it has a hazard, or is longer than the code store".to_owned());
    }

    let (mut slots_left, empty) = (0, Program::empty(profile));
    for (position, (&word, &form)) in words.iter().zip(&forms).enumerate() {
        lines.extend(labels.at(position).map(|label| format!("{label}:")));
        let supplies_amount = matches!(forms.get(position + 1), Some(Some(next)) if next.shifts_indirectly());
        let text = form.map(|form| lossless_text(word, form, supplies_amount));
        let text = match text
            .filter(|text| assemble_line(text, &empty) == Some(word & INSTRUCTION_MASK))
            .zip(form)
        {
            Some((text, form)) => labels.name_addresses(text, form, position),
            None => format!(
                ".word {:#014x} ; {}",
                word & INSTRUCTION_MASK,
                gnu::disassemble(word).replace('\t', "")
            ),
        };
        lines.push(format!("{}{text}", if slots_left > 0 { "        " } else { "    " }));
        slots_left = form.map_or(0, Form::defer).max(slots_left.max(1) - 1);
    }
    lines.join("\n") + "\n"
}

/// GNU's text, with the left operand of `B` and `~B` if it matters.
fn lossless_text(word: u64, form: Form, supplies_amount: bool) -> String {
    let text = gnu::disassemble(word);
    match form {
        Form::Alu { left, right, .. } | Form::AluShift { left, right, .. }
            if supplies_amount || left != right.filler() =>
        {
            text.replacen(", --, B,", &format!(", {left}, B,"), 1).replacen(
                ", --, ~B,",
                &format!(", {left}, ~B,"),
                1,
            )
        }
        Form::MulResult { dest: Dest::Discard, .. } => text.replacen("0x0", "--", 1),
        _ => text,
    }
}

fn assemble_line(text: &str, empty: &Program) -> Option<u64> {
    let statement = Statement::parse(lexer::lex(text, 0).ok()?.first()?).ok()?;
    instruction::encode(empty, &statement, &Assignment::default()).ok()
}

struct Labels<'a> {
    profile: &'a Profile,
    labelled: BTreeSet<usize>,
    /// The positions of the `immed`s that load an address.
    address_loads: BTreeSet<usize>,
}

impl<'a> Labels<'a> {
    fn new(forms: &[Option<Form>], profile: &'a Profile) -> Labels<'a> {
        let position_of =
            |address: Address| address.offset_from(profile.start).filter(|&position| position < forms.len());
        let known = || forms.iter().enumerate().filter_map(|(position, form)| Some((position, (*form)?)));
        let targets: BTreeSet<usize> = known().filter_map(|(_, form)| position_of(form.target()?)).collect();
        let after_a_departure: BTreeSet<usize> = known()
            .filter(|&(_, form)| always_leaves(form))
            .map(|(position, form)| position + 1 + usize::from(form.defer()))
            .collect();

        // Nothing marks a constant as an address. Code after a departure that no branch leads to must be
        // reached through a register, though, and so must the return from a call that is being set up.
        let (mut labelled, mut address_loads) = (targets.clone(), BTreeSet::new());
        for (position, form) in known() {
            let Form::Immed { dest, value, kind: ImmedKind::PLAIN } = form else { continue };
            let Some(word) = position_of(Address(value)).filter(|_| dest != Dest::Discard) else { continue };
            let sets_up_a_call =
                after_a_departure.range(position + 1..=position + 3 + CALL_SET_UP).next().is_some();
            let is_return_address = dest == crate::abi::RETURN_ADDRESS.into() && sets_up_a_call;
            if is_return_address
                || after_a_departure.contains(&word) && (sets_up_a_call || !targets.contains(&word))
            {
                labelled.insert(word);
                address_loads.insert(position);
            }
        }
        Labels { profile, labelled, address_loads }
    }

    fn at(&self, position: usize) -> Option<String> {
        self.labelled
            .contains(&position)
            .then(|| format!("L{}#", usize::from(self.profile.start.0) + position))
    }

    fn name(&self, address: Address) -> Option<String> {
        let helper = self.profile.helpers.at(address).map(|helper| helper.name());
        let entry = helper
            .or((address == self.profile.done).then_some("done"))
            .map(|name| format!("firmware_{name}#"));
        entry.or_else(|| self.at(address.offset_from(self.profile.start)?))
    }

    fn name_addresses(&self, text: String, form: Form, position: usize) -> String {
        let renamed = match form {
            Form::Immed { value, .. } if self.address_loads.contains(&position) => {
                self.name(Address(value)).map(|name| {
                    text.replacen("immed", "load_addr", 1).replacen(
                        &format!("{value:#x}]"),
                        &format!("{name}]"),
                        1,
                    )
                })
            }
            _ => form.target().and_then(|target| {
                Some(text.replacen(&format!("{target}]"), &format!("{}]", self.name(target)?), 1))
            }),
        };
        renamed.unwrap_or(text)
    }
}

/// Whether the words end with padding of their own, as a listing of a whole image does.
pub(super) fn ends_with_padding(words: &[u64]) -> bool {
    let nops = words.iter().rev().take_while(|&&word| Insn::decode(word) == Some(Insn::NOP)).count();
    let body = &words[..words.len() - nops];
    // A branch's defer slots may be nops too.
    let slots_after =
        |(distance, &word)| usize::from(Insn::decode(word)?.form().defer()).checked_sub(distance);
    nops >= PADDING_WORDS + body.iter().rev().take(3).enumerate().filter_map(slots_after).max().unwrap_or(0)
}
