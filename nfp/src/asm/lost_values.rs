//! Warns of reads that will not find the value which the source seems to expect.

use rustc_hash::FxHashMap;

use super::allocate::{fixed_gpr, request};
use super::diagnostic::{Message, Sources};
use super::flow::Flow;
use super::instruction::Draft;
use super::operand::{Mention, Role, Subject};
use super::program::{Class, Program, Symbol, SymbolId};
use crate::Gpr;
use crate::insn::Request;

/// The statements that give one symbol a value that can be read, and those that read it.
#[derive(Clone, Default)]
struct Traffic<'a> {
    writes: Vec<usize>,
    /// The writes that leave nothing of the old value.
    kills: Vec<usize>,
    reads: Vec<(usize, &'a Mention)>,
}

pub(super) fn warn(program: &Program, drafts: &[Draft], flow: &Flow, sources: &mut Sources) {
    let all = survey(program, drafts);
    let place = |id: usize| fixed_gpr(program, Subject::Symbol(SymbolId(id)));
    let mut placed: FxHashMap<Gpr, Vec<(usize, &Symbol)>> = FxHashMap::default();
    for (id, gpr) in (0..all.len()).filter_map(|id| Some((id, place(id)?))) {
        let writes = all[id].writes.iter().map(|&position| (position, &program.symbols[id]));
        placed.entry(gpr).or_default().extend(writes);
    }
    for (id, (symbol, traffic)) in program.symbols.iter().zip(&all).enumerate() {
        let Some(&(_, first_read)) = traffic.reads.first().filter(|_| !symbol.is_volatile) else { continue };
        let reads: Vec<usize> = traffic.reads.iter().map(|&(position, _)| position).collect();
        let extent = flow.extent(&traffic.writes, &traffic.kills, &reads);
        let unwritten = traffic.reads.iter().find(|&&(position, _)| !flow.arrives(&extent, position));
        let about = |read: &Mention, problem: &str| {
            Message::warning(read.name.place, format!("`{}` {problem}", read.spelling))
        };
        let warning = match (symbol.class, place(id), unwritten) {
            // The firmware and the helpers write placed registers too.
            (_, Some(gpr), _) => {
                let overwrites = |&&(position, other): &&(usize, &Symbol)| {
                    extent[position] && !std::ptr::eq(other, symbol)
                };
                placed[&gpr].iter().find(overwrites).map(|&(position, other)| {
                    about(
                        first_read,
                        &format!("is overwritten through `{}`, which is also {gpr}", other.name.text),
                    )
                    .also(program.statements[position].place, "overwritten here")
                })
            }
            (Class::Gpr, _, Some((_, read))) => Some(about(read, "is read before anything writes it")),
            (Class::Xfer, _, Some((_, read))) => Some(
                about(read, "is read before any command fills it")
                    .help("what a program writes to a transfer register cannot be read back"),
            ),
            (Class::Xfer, ..) if !extent.is_disjoint(&flow.helper_calls) => Some(
                about(first_read, "is needed after a helper call, which no transfer register survives")
                    .help("copy it to a general-purpose register first"),
            ),
            _ => None,
        };
        warning.into_iter().for_each(|warning| sources.report(warning));
    }
}

fn survey<'a>(program: &Program, drafts: &'a [Draft]) -> Vec<Traffic<'a>> {
    let mut all = vec![Traffic::default(); program.symbols.len()];
    for (position, draft) in drafts.iter().enumerate() {
        for mention in &draft.mentions {
            let Subject::Symbol(id) = mention.subject else { continue };
            let (count, is_whole) = match (program.symbol(id).class, mention.role) {
                (_, Role::Source) => {
                    all[id.0].reads.push((position, mention));
                    continue;
                }
                (Class::Gpr, role) => (1, role != Role::SourceField { merges: true }),
                (Class::Xfer, Role::Lent) => match request(drafts, position) {
                    Some(read @ Request::Read { .. }) => (read.xfers(), true),
                    Some(_) => continue,
                    None => (usize::MAX, true),
                },
                _ => continue,
            };
            for id in std::iter::successors(Some(id), |&id| program.symbol(id).next).take(count) {
                all[id.0].writes.push(position);
                all[id.0].kills.extend(is_whole.then_some(position));
            }
        }
    }
    all
}
