//! Drops each copy or constant load whose destination is known to hold that already.
//!
//! A program that looks up a key again with one field changed then stores only that field.
//!
//! ```text
//! immed[*l$index0, 7]             immed[*l$index0, 7]
//! br[lookup#]               =>    br[lookup#]
//! immed[*l$index0, 7]             br[lookup#]
//! br[lookup#]
//! ```

use cranelift_entity::SecondaryMap;
use xdpfit_nfp::{AluOp, Form, ImmedKind};

use super::Code;
use super::word::Word;
use crate::ir::Block;

/// How many copies are remembered at once: more than the longest key and value have words.
const MAX_KNOWN: usize = 24;

fn is_copy(word: &Word) -> bool {
    let is_plain = matches!(
        word.form(),
        Some(Form::Alu { op: AluOp::B, .. } | Form::Immed { kind: ImmedKind::Load { .. }, .. })
    );
    is_plain && !word.is_tied && !word.is_pinned() && !word.reads.meets(word.writes)
}

pub(crate) fn run(code: &mut Code) {
    let flow = code.flow();
    // The copies that would change nothing if they ran again at the end of each block.
    let mut known_after: SecondaryMap<Block, Vec<Word>> = SecondaryMap::new();
    for &block in flow.order() {
        let mut known = match flow.predecessors(block) {
            [first, others @ ..] if !flow.is_cycle_entry(block) => {
                let is_shared = |word: &&Word| {
                    others.iter().all(|&from| known_after[from].iter().any(|other| other.op == word.op))
                };
                known_after[*first].iter().filter(is_shared).copied().collect()
            }
            _ => Vec::new(),
        };
        let data = &mut code.blocks[block];
        let words = std::mem::take(&mut data.words);
        for (index, word) in words.iter().enumerate() {
            let feeds_next = words.get(index + 1).map_or(data.end.tests_flags(), |next| next.is_tied);
            if is_copy(word) && !feeds_next && known.iter().any(|other| other.op == word.op) {
                continue;
            }
            known.retain(|other| !word.writes.meets(other.reads | other.writes));
            if is_copy(word) {
                known.drain(..known.len().saturating_sub(MAX_KNOWN - 1));
                known.push(*word);
            }
            data.words.push(*word);
        }
        known_after[block] = known;
    }
}
