//! The passes, in order.

use xdpfit_bpf::{Insn, Program, Width};
use xdpfit_nfp::{Address, PADDING_WORDS, Profile, Relocatable, Trust, hazard};
use xdpfit_verifier_sim::{Facts, Ranges};

use crate::emit::encode::Line;
use crate::ir::Graph;
use crate::lift::{self, Lifted};
use crate::locations::Tracker;
use crate::opt::sweep::Keep;
use crate::opt::{
    addresses, chains, checks, checksums, divide, masks, promote, reads, remainders, simplify, sweep,
    switches, thread, tidy, unroll, writes,
};
use crate::select::Costs;
use crate::{
    Carrier, Compiled, Error, Options, Pass, WordOrigin, ZeroExtension, alloc, emit, ir, pointers, select,
    sink,
};

/// How often the passes that uncover work for each other may repeat.
const MAX_ROUNDS: usize = 4;

/// Keeping a value for later saves words, but what does not fit the registers goes on the stack. If that
/// overflows, these passes are left out, and then all of them.
const LENGTHEN_LIVES: &[Pass] = &[Pass::Reads, Pass::Writes, Pass::Sink];

pub(crate) fn compile(
    program: &Program,
    facts: &Facts,
    profile: &Profile,
    options: &Options,
) -> Result<Compiled, Error> {
    let overflows = |result: &Result<_, _>| matches!(result, Err(Error::Stack { .. }));
    let result = run_passes(program, facts, profile, options);
    if !overflows(&result) {
        return result;
    }
    let without =
        |without: Vec<Pass>| run_passes(program, facts, profile, &Options { without, ..options.clone() });
    let fallbacks = [
        [&options.without, LENGTHEN_LIVES].concat(),
        Pass::ALL.to_vec(),
        // A frame that stays in memory takes room for its gaps too.
        Pass::ALL.iter().copied().filter(|&pass| pass != Pass::Stack).collect(),
    ];
    fallbacks.into_iter().map(without).find(|result| !overflows(result)).unwrap_or(result)
}

fn run_passes(
    program: &Program,
    facts: &Facts,
    profile: &Profile,
    options: &Options,
) -> Result<Compiled, Error> {
    let (mut lifted, mut tracker) = lift_to_ssa(program, facts, profile, options)?;
    let graph = &mut lifted.graph;
    optimize(graph, options)?;

    let (mut machine, exact) = select::run(graph, lifted.stack_words, options.runs(Pass::Select));
    if options.runs(Pass::Sink) {
        sink::run(&mut machine);
    }
    let flow = machine.flow();
    let allocation = alloc::run(&mut machine, &flow, options.runs(Pass::InPlace));
    alloc::check::run(&machine, &flow, &allocation.places)
        .map_err(|problem| Error::bug("allocation", problem))?;
    let stack_bytes = 4 * u32::from(allocation.local_words);
    if stack_bytes > profile.stack_size {
        return Err(Error::Stack { needed: stack_bytes, limit: profile.stack_size });
    }

    let describe = |site, moment| tracker.record(graph, &exact, &allocation, site, moment);
    let mut code = emit::expand::run(&machine, &flow, &allocation, describe).map_err(encoding_bug)?;
    let executions = |site| options.executions.get(lifted.origins[site].slot?.index()).copied();
    let order = arrange(&mut code, options, &executions);
    let line = Line::new(&code, &order).map_err(encoding_bug)?;
    let size = line.len() + PADDING_WORDS;
    if usize::from(profile.start.0) + size > Address::LIMIT.into() {
        return Err(Error::Unaddressable { words: size });
    }
    let words = line.resolve(&lifted.maps).map_err(encoding_bug)?;
    let relocatable =
        Relocatable::new(words.iter().map(|word| (word.insn, word.relocation)), lifted.maps.len());
    let carrier = Carrier {
        image: relocatable.map_err(|problem| Error::bug("encoding", problem))?,
        maps: lifted.maps,
        stack_bytes: stack_bytes as u16,
        needs: lifted.needs,
        head_limits: lifted.needs.head_limits(profile.adjust_head),
    };
    let image = carrier.link(&program.maps, profile).map_err(|problem| Error::bug("linking", problem))?;
    if let Some(violation) = hazard::check(&image, profile, Trust::Settled).first() {
        return Err(Error::bug("scheduling", violation));
    }
    let origin = |word: &emit::encode::Encoded| WordOrigin {
        slot: lifted.origins[word.site].slot,
        registers: tracker.registers(word).map(Box::new),
    };
    let origins =
        words.iter().map(origin).chain(std::iter::repeat_n(WordOrigin::default(), PADDING_WORDS)).collect();
    Ok(Compiled { image, carrier, origins, stack_bytes })
}

pub(crate) fn ir_text(
    program: &Program,
    facts: &Facts,
    profile: &Profile,
    options: &Options,
) -> Result<String, Error> {
    let (mut lifted, _) = lift_to_ssa(program, facts, profile, options)?;
    optimize(&mut lifted.graph, options)?;
    Ok(lifted.graph.to_string())
}

fn lift_to_ssa(
    program: &Program,
    facts: &Facts,
    profile: &Profile,
    options: &Options,
) -> Result<(Lifted, Tracker), Error> {
    let marks =
        (options.zero_extension == ZeroExtension::Marked).then(|| xdpfit_verifier_sim::marks(program, facts));
    // Without alu32, an `int` is compared in 64 bits. The bounds of the later passes are unsigned, and so
    // cannot tell that its high half is only a sign.
    let compares_signed =
        |insn| matches!(insn, Insn::Branch { width: Width::W64, cond, .. } if cond.is_signed());
    let needs_ranges =
        options.runs(Pass::Simplify) && program.code.iter().any(|(_, insn)| compares_signed(insn));
    let ranges = needs_ranges.then(|| Ranges::new(program, facts));
    let pointers = pointers::analyse(program, facts);
    let pointers::Pointers { layout, disguised } = pointers.clone().unwrap_or_default();
    let mut lifted = lift::run(&lift::Request {
        layout,
        program,
        facts,
        profile,
        marks: marks.as_ref(),
        ranges: ranges.as_ref(),
        promote_stack: options.runs(Pass::Stack),
        observe: options.locate_registers,
    })?;
    // What the card cannot do at all is the more useful refusal, so that comes first.
    pointers?;
    for origin in lifted.origins.values_mut() {
        origin.numbers &= !origin.slot.and_then(|slot| disguised.get(&slot).copied()).unwrap_or(0);
    }
    if options.unroll > 0 {
        unroll::run(&mut lifted.graph, &mut lifted.origins, options.unroll);
    }
    let observations = promote::run(&mut lifted.graph, lifted.variable_count);
    let tracker = Tracker::new(&lifted.graph, observations, &lifted.origins);
    sweep::run(&mut lifted.graph, Keep::Instructions);
    lifted.obligations.check(&lifted.graph)?;
    Ok((lifted, tracker))
}

fn optimize(graph: &mut Graph, options: &Options) -> Result<(), Error> {
    let costs = &Costs::default();
    let mut passes = Passes { graph, options, costs, is_swept: false };
    passes.run("lifting", |_| {})?;
    passes.simplify()?;
    if passes.run("division", divide::run)? {
        passes.simplify()?;
    }
    passes.run("gathering writes", |graph| writes::gather(graph, options.runs(Pass::Writes)))?;
    passes.run("merging reads", |graph| reads::run(graph, costs, options.runs(Pass::Reads)))?;
    passes.simplify_values()?;
    if options.runs(Pass::Simplify) && passes.run("folding checksums", checksums::run)? {
        passes.simplify_values()?;
    }
    let has_split =
        options.runs(Pass::Writes) && passes.run("splitting writes", |graph| writes::split(graph, costs))?;
    if passes.run("forming addresses", addresses::run)? || has_split {
        passes.simplify_values()?;
    }
    if options.runs(Pass::Sink) {
        passes.run("chaining", chains::run)?;
    }
    if options.runs(Pass::Branches) {
        passes.run("sharing remainders", remainders::run)?;
        passes.run("unmasking", masks::run)?;
        passes.sweep()?;
    }
    Ok(())
}

/// Everything that happens to words before they get addresses. Returns the order of the blocks.
fn arrange(
    code: &mut emit::Code,
    options: &Options,
    executions: &dyn Fn(ir::Site) -> Option<u64>,
) -> Vec<ir::Block> {
    if options.runs(Pass::InPlace) {
        emit::remove_repeated_copies(code);
    }
    code.skip_empty_blocks();
    if options.runs(Pass::Tails) {
        emit::tails::run(code);
    }
    emit::cover_index_writes(code);
    if options.runs(Pass::Slots) {
        emit::slots::absorb_short_sides(code);
    }
    let order = if options.runs(Pass::Layout) {
        emit::layout::run(code, executions)
    } else {
        emit::layout::in_source_order(code)
    };
    if options.runs(Pass::Slots) {
        emit::upward::read_first(code);
        emit::slots::fill(code, &order);
        emit::upward::fill(code);
    }
    order
}

struct Passes<'a> {
    graph: &'a mut Graph,
    options: &'a Options,
    costs: &'a Costs,
    /// Whether nothing has changed since the last sweep.
    is_swept: bool,
}

impl Passes<'_> {
    /// Runs a pass and, in builds with debug assertions, the validator.
    fn run<T>(&mut self, name: &'static str, pass: impl FnOnce(&mut Graph) -> T) -> Result<T, Error> {
        let outcome = pass(self.graph);
        self.is_swept = false;
        if cfg!(debug_assertions) {
            ir::validate(self.graph).map_err(|problem| Error::bug(name, problem))?;
        }
        Ok(outcome)
    }

    fn sweep(&mut self) -> Result<(), Error> {
        let keep = if self.options.runs(Pass::Simplify) { Keep::Effects } else { Keep::Instructions };
        if !self.is_swept {
            self.run("sweeping", |graph| sweep::run(graph, keep))?;
            self.run("renumbering", Graph::renumber_if_sparse)?;
        }
        self.is_swept = true;
        Ok(())
    }

    fn simplify_values(&mut self) -> Result<bool, Error> {
        if !self.options.runs(Pass::Simplify) {
            return Ok(false);
        }
        self.sweep()?;
        let costs = self.costs;
        let changed = self.run("simplifying", |graph| simplify::run(graph, costs))?;
        self.is_swept = !changed;
        self.sweep().map(|()| changed)
    }

    fn simplify(&mut self) -> Result<(), Error> {
        for _ in 0..MAX_ROUNDS {
            let mut changed = self.simplify_values()?;
            if self.options.runs(Pass::Branches) {
                self.run("tidying", tidy::run)?;
                if self.run("flattening switches", switches::run)? {
                    self.sweep()?;
                    self.run("tidying", tidy::run)?;
                }
                self.run("merging checks", checks::run)?;
                changed |= self.run("threading", thread::run)?;
                self.sweep()?;
            }
            if !changed {
                break;
            }
        }
        Ok(())
    }
}

fn encoding_bug(error: xdpfit_nfp::EncodeError) -> Error {
    Error::bug("encoding", error)
}
