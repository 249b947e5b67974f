//! Keeps three cycles between the write of a local-memory index and its use.
//!
//! The hardware has no interlock, and would use the old index. A write moves up past other words where
//! it can, and nops make up the rest. This runs after every pass that removes words.
//!
//! ```text
//! alu[a, a, +, 1]                         local_csr_wr[ActLMAddr3, p]
//! local_csr_wr[ActLMAddr3, p]       =>    alu[a, a, +, 1]
//! alu[b, --, B, *l$index3]                nop; nop
//!                                         alu[b, --, B, *l$index3]
//! ```

use xdpfit_nfp::{Form, Insn, LmIndex, abi};

use super::Code;
use super::word::{Op, Word, groups};

const LATENCY: usize = abi::INDEX_LATENCY as usize;

fn written_index(word: &Word) -> Option<LmIndex> {
    match word.form()? {
        Form::CsrWrite { csr, .. } => csr.lm_index(),
        _ => None,
    }
}

pub(crate) fn run(code: &mut Code) {
    for data in
        code.blocks.values_mut().filter(|data| data.words.iter().any(|word| written_index(word).is_some()))
    {
        data.words = padded(&hoisted(&data.words));
    }
}

fn hoisted(words: &[Word]) -> Vec<Word> {
    let mut result: Vec<Word> = Vec::with_capacity(words.len());
    for group in groups(words) {
        let mut position = result.len();
        if let Some(index) = group.iter().find_map(written_index) {
            let can_pass = |other: &Word| {
                let conflicts = |word: &Word| {
                    other.writes.meets(word.reads | word.writes) || other.reads.meets(word.writes)
                };
                let waits = matches!(other.form(), None | Some(Form::Command(_)));
                !(waits
                    || other.uses_index(index)
                    || written_index(other).is_some()
                    || group.iter().any(conflicts))
            };
            for earlier in groups(&result).rev().take_while(|earlier| earlier.iter().all(can_pass)) {
                if result.len() - position < LATENCY {
                    position -= earlier.len();
                }
            }
        }
        result.splice(
            position..position,
            group.iter().map(|&word| Word {
                state: word.state.filter(|_| group.iter().all(|word| written_index(word).is_none())),
                ..word
            }),
        );
    }
    result
}

fn padded(words: &[Word]) -> Vec<Word> {
    let pad = |result: &mut Vec<Word>, is_used: &dyn Fn(LmIndex) -> bool| {
        // The branch to a helper and its slots cover the wait for the index that it takes.
        let mut recent =
            result.iter().rev().take(LATENCY).take_while(|word| !matches!(word.op, Op::Call { .. }));
        if let Some(distance) = recent.position(|word| written_index(word).is_some_and(is_used)) {
            let nop = Word::new(Op::Plain(Insn::NOP), result[result.len() - 1].site);
            result.extend(std::iter::repeat_n(nop, LATENCY - distance));
        }
    };
    let mut result: Vec<Word> = Vec::with_capacity(words.len());
    for group in groups(words) {
        pad(&mut result, &|index| group.iter().any(|word| word.uses_index(index)));
        result.extend(group);
    }
    // Tail merging may have moved a use into the next block.
    pad(&mut result, &|_| true);
    result
}
