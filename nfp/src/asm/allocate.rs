//! Gives each symbol its register or signal.
//!
//! A symbol's *extent* is where its value must be kept, and symbols may share a register if their
//! extents are disjoint. Each takes the first register that is free over its extent, in the order of
//! the program. Registers that the source names, or places a symbol at, are never handed out.

use super::banks::Banks;
use super::diagnostic::{Message, Outcome, SourceMap};
use super::flow::{Flow, Nodes};
use super::instruction::{Draft, request};
use super::lexer::SymbolId;
use super::operand::{Role, Subject, fixed_gpr};
use super::program::{Assignment, Class, Program};
use super::warnings;
use crate::insn::Request;
use crate::{Bank, Completion, Dest, Form, Gpr, Operand, Reg, abi};

/// The statements that touch one symbol.
#[derive(Clone, Default)]
struct Uses {
    writes: Vec<usize>,
    /// The writes that leave nothing of the old value.
    kills: Vec<usize>,
    reads: Vec<usize>,
    in_both_banks: bool,
    /// Whether it may be in use at statements that do not mention it.
    is_always_busy: bool,
}

impl Uses {
    fn first(&self) -> Option<usize> {
        self.writes.iter().chain(&self.reads).copied().min()
    }
}

/// Where each register of one kind is taken.
#[derive(Clone)]
struct File(Vec<Nodes>);

impl File {
    fn is_free(&self, number: u8, extent: &Nodes) -> bool {
        self.0.get(usize::from(number)).is_some_and(|taken| taken.is_disjoint(extent))
    }

    fn take(&mut self, number: u8, extent: &Nodes) {
        self.0[usize::from(number)].union_with(extent);
    }

    fn reserve(&mut self, number: u8) {
        self.0.get_mut(usize::from(number)).into_iter().for_each(|taken| taken.insert_range(..));
    }
}

pub(super) fn run(
    program: &Program,
    drafts: &[Draft],
    banks: &Banks,
    sources: &mut SourceMap,
) -> Outcome<Assignment> {
    let flow = Flow::new(drafts, program.profile, |subject| fixed_gpr(program, subject));
    let file = |count: u8| File(vec![flow.no_nodes(); count.into()]);
    let mut allocator = Allocator {
        program,
        uses: vec![Uses::default(); program.symbols.len()],
        gprs: [file(abi::PROGRAM_GPRS.end), file(abi::PROGRAM_GPRS.end)],
        xfers: file(abi::PROGRAM_XFERS.end),
        signals: file(16),
        assignment: vec![None; program.symbols.len()],
        flow: &flow,
    };
    allocator.survey(drafts)?;
    warnings::lost_values(program, drafts, &flow, sources);

    let mut order: Vec<SymbolId> = (0..program.symbols.len()).map(SymbolId).collect();
    order.retain(|id| allocator.uses[id.0].first().is_some());
    order.sort_by_key(|id| allocator.uses[id.0].first());
    for id in order {
        match program.symbol(id).class {
            _ if allocator.assignment[id.0].is_some() => {}
            Class::Gpr => allocator.place_component(id, banks)?,
            Class::Xfer => allocator.place_xfers(id)?,
            Class::Signal => allocator.place_signal(id)?,
        }
    }
    Ok(Assignment(allocator.assignment.into_iter().map(|place| place.unwrap_or((Bank::A, 0))).collect()))
}

struct Allocator<'a> {
    program: &'a Program<'a>,
    flow: &'a Flow,
    uses: Vec<Uses>,
    gprs: [File; 2],
    xfers: File,
    signals: File,
    assignment: Vec<Option<(Bank, u8)>>,
}

impl Allocator<'_> {
    /// Collects the uses of each symbol, and reserves what the source names.
    fn survey(&mut self, drafts: &[Draft]) -> Outcome<()> {
        if !self.flow.helper_calls.is_clear() {
            [abi::STACK_BASE, abi::PACKET_LENGTH].into_iter().for_each(|gpr| self.reserve_gpr(gpr));
        }
        let indexes_xfers = drafts
            .iter()
            .flat_map(|draft| &draft.mentions)
            .any(|mention| matches!(mention.subject, Subject::Fixed(Operand::Reg(Reg::XferIndexed(_)))));
        for (position, draft) in drafts.iter().enumerate() {
            for mention in &draft.mentions {
                let in_both_banks = mention.role.writes() && matches!(draft.form.dest(), Dest::Both(_));
                let count = if mention.role == Role::Lent { xfer_count(drafts, position) } else { Some(1) };
                if let Some(gpr) = fixed_gpr(self.program, mention.subject) {
                    self.reserve_gpr(gpr);
                    self.reserve_gpr(if in_both_banks { gpr.twin() } else { gpr });
                }
                match mention.subject {
                    Subject::Fixed(Operand::Reg(Reg::Xfer(first))) => {
                        (first..first + count.unwrap_or(32)).for_each(|number| self.xfers.reserve(number));
                    }
                    Subject::FixedSignal(signal) => self.signals.reserve(signal),
                    Subject::Fixed(_) => {}
                    Subject::Symbol(id) => {
                        let available = self.run_from(id).count();
                        if let (Class::Xfer, Some(count)) = (self.program.symbol(id).class, count)
                            && usize::from(count) > available
                        {
                            let text = format!(
                                "this command moves {count} transfer registers, but the run from `{}` has {available}",
                                mention.spelling
                            );
                            return Err(mention
                                .name
                                .error(text)
                                .help("list consecutive registers with `.xfer_order`, or declare an array"));
                        }
                        self.uses[id.0].in_both_banks |= in_both_banks;
                        let symbol = self.program.symbol(id);
                        self.uses[id.0].is_always_busy |=
                            symbol.is_volatile || indexes_xfers && symbol.class == Class::Xfer;
                        self.note_use(id, mention.role, position, draft.form, drafts.len());
                    }
                }
            }
        }
        Ok(())
    }

    fn note_use(&mut self, id: SymbolId, role: Role, position: usize, form: Form, length: usize) {
        let uses = &mut self.uses[id.0];
        let (reads, writes) = match (self.program.symbol(id).class, role) {
            // One name is both a read and a write register, so no mention ends the need for it.
            (Class::Xfer, _) | (_, Role::SourceField { merges: true }) => (true, true),
            (_, Role::Source | Role::Awaited) => (true, false),
            _ => (false, true),
        };
        uses.reads.extend(reads.then_some(position));
        uses.writes.extend(writes.then_some(position));
        uses.kills.extend((writes && !reads).then_some(position));
        if let (Role::Lent, Form::Command(command)) = (role, form) {
            match command.completion {
                Completion::Wait { defer, .. } => {
                    uses.writes.extend(position..(position + 1 + usize::from(defer)).min(length))
                }
                _ => uses.is_always_busy |= self.program.symbol(id).class == Class::Xfer,
            }
        }
    }

    fn reserve_gpr(&mut self, gpr: Gpr) {
        self.gprs[gpr.bank as usize].reserve(gpr.number);
    }

    /// `first` and the transfer registers that are ordered after it.
    fn run_from(&self, first: SymbolId) -> impl Iterator<Item = SymbolId> {
        std::iter::successors(Some(first), |&id| self.program.symbol(id).next)
    }

    fn extent(&self, uses: &Uses) -> Nodes {
        let mut extent = self.flow.extent(&uses.writes, &uses.kills, &uses.reads);
        extent.set_range(..if uses.is_always_busy { extent.len() } else { 0 }, true);
        extent
    }

    /// Places the registers whose banks follow from that of `first`, the cheaper way round if both work.
    fn place_component(&mut self, first: SymbolId, banks: &Banks) -> Outcome<()> {
        let mut members: Vec<_> =
            banks.component(first).map(|(id, side)| (id, side, self.extent(&self.uses[id.0]))).collect();
        members.sort_by_key(|(id, ..)| self.uses[id.0].first());
        let first_side = members[0].1;
        let sides = banks.side_of_bank_a(first).map_or(vec![first_side, !first_side], |side| vec![side]);
        let attempts = sides.into_iter().map(|side_of_a| {
            let mut files = self.gprs.clone();
            let place = |(id, side, extent): &(SymbolId, bool, Nodes)| {
                self.place_gpr(*id, if *side == side_of_a { Bank::A } else { Bank::B }, extent, &mut files)
            };
            Ok((members.iter().map(place).collect::<Outcome<Vec<_>>>()?, files))
        });
        let cost = |places: &[(Gpr, usize)]| places.iter().map(|&(_, rank)| rank * rank).sum::<usize>();
        let best = attempts.min_by_key(|attempt: &Outcome<_>| {
            attempt.as_ref().map_or(usize::MAX, |(places, _): &(Vec<_>, _)| cost(places))
        });
        if let Some((places, files)) = best.transpose()? {
            self.gprs = files;
            for ((id, ..), (gpr, _)) in members.iter().zip(places) {
                self.assignment[id.0] = Some((gpr.bank, gpr.number));
            }
        }
        Ok(())
    }

    /// The register, and how many that it would rather have had were taken.
    fn place_gpr(
        &self,
        id: SymbolId,
        bank: Bank,
        extent: &Nodes,
        files: &mut [File; 2],
    ) -> Outcome<(Gpr, usize)> {
        if let Some(gpr) = fixed_gpr(self.program, Subject::Symbol(id)) {
            return Ok((gpr, 0));
        }
        let crosses_a_helper = !extent.is_disjoint(&self.flow.helper_calls);
        let clobbered =
            abi::PROGRAM_GPRS.filter(|number| !crosses_a_helper && !abi::PRESERVED_GPRS.contains(number));
        let banks: &[Bank] = if self.uses[id.0].in_both_banks { &[Bank::A, Bank::B] } else { &[bank] };
        let is_free = |&(_, number): &(usize, u8)| {
            banks.iter().all(|&bank| files[bank as usize].is_free(number, extent))
        };
        let (rank, number) =
            clobbered.chain(abi::PRESERVED_GPRS).enumerate().find(is_free).ok_or_else(|| {
                let limit = match crosses_a_helper {
                    true => "it is kept across a helper call, which only 8 registers of each bank survive",
                    false => "a program has 23 registers in each bank",
                };
                self.exhausted(id, &format!("register in bank {bank}")).help(limit)
            })?;
        banks.iter().for_each(|&bank| files[bank as usize].take(number, extent));
        Ok((Gpr::new(bank, number), rank))
    }

    /// Places the whole ordered run that `member` is in.
    fn place_xfers(&mut self, member: SymbolId) -> Outcome<()> {
        let first = std::iter::successors(Some(member), |&id| self.program.symbol(id).previous)
            .last()
            .unwrap_or(member);
        let run: Vec<SymbolId> = self.run_from(first).collect();
        let mut uses = Uses::default();
        for member in run.iter().map(|id| &self.uses[id.0]) {
            uses.writes.extend(&member.writes);
            uses.reads.extend(&member.reads);
            uses.is_always_busy |= member.is_always_busy;
        }
        let extent = self.extent(&uses);
        let fits = |&base: &u8| (base..).take(run.len()).all(|number| self.xfers.is_free(number, &extent));
        let base = abi::PROGRAM_XFERS.into_iter().find(fits).ok_or_else(|| {
            self.exhausted(member, &format!("run of {} transfer register(s)", run.len()))
                .help("a program has 32")
        })?;
        for (id, number) in run.into_iter().zip(base..) {
            self.xfers.take(number, &extent);
            self.assignment[id.0] = Some((Bank::A, number));
        }
        Ok(())
    }

    fn place_signal(&mut self, id: SymbolId) -> Outcome<()> {
        let extent = self.extent(&self.uses[id.0]);
        let is_free =
            |&signal: &u8| !abi::FIRMWARE_SIGNALS.contains(&signal) && self.signals.is_free(signal, &extent);
        let signal = (abi::SIGNAL..16).find(is_free).ok_or_else(|| self.exhausted(id, "signal"))?;
        self.signals.take(signal, &extent);
        self.assignment[id.0] = Some((Bank::A, signal));
        Ok(())
    }

    fn exhausted(&self, id: SymbolId, what: &str) -> Message {
        let name = &self.program.symbol(id).name;
        let first_use = self.program.statements[self.uses[id.0].first().unwrap_or_default()].place;
        name.error(format!("out of registers: no {what} is free for `{}`", name.text))
            .also(first_use, "first used here")
    }
}

/// How many transfer registers the command at `position` moves, if the source shows that.
fn xfer_count(drafts: &[Draft], position: usize) -> Option<u8> {
    let Form::Command(command) = drafts[position].form else { return Some(1) };
    let is_constant_add = command.operation == crate::Operation::ADD_IMM;
    request(drafts, position).map(Request::xfers).or(is_constant_add.then_some(0)).map(|count| count as u8)
}
