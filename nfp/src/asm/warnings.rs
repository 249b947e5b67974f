//! Warns of reads that will not find the value which the source seems to expect.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::diagnostic::{Message, SourceMap};
use super::flow::Flow;
use super::instruction::{Draft, request};
use super::lexer::SymbolId;
use super::operand::{Mention, Role, Subject, fixed_gpr};
use super::program::{Class, Program, Symbol};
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

pub(super) fn lost_values(program: &Program, drafts: &[Draft], flow: &Flow, sources: &mut SourceMap) {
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

/// Warns of each name that was written outside a macro, and means a register declared inside it.
pub(super) fn captures(program: &Program, drafts: &[Draft], sources: &mut SourceMap) {
    let mut warned = BTreeSet::new();
    for name in drafts.iter().flat_map(|draft| &draft.mentions).map(|mention| &mention.name) {
        let Some(id) = name.symbol else { continue };
        let declaration = &program.symbol(id).name;
        let Some((call, macro_name)) = sources.enclosing_macro(declaration.home) else { continue };
        if sources.is_within(name.place.expansion, call)
            && !sources.is_within(name.home, call)
            && warned.insert(id)
        {
            let text =
                format!("the local register `{}` of macro `{macro_name}` captures an argument", name.text);
            let message = Message::warning(name.place, text)
                .label(format!("this is the macro's `{}`, not the caller's", name.text))
                .also(declaration.place, "declared here")
                .help("rename one of the two");
            sources.report(message);
        }
    }
}
