//! Putting a program through what the kernel and the driver do on loading it, without stopping at a fault.

use xdpfit_bpf::{Attach, Program, Unresolved, UnresolvedKind};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{Kernel, Options, Reason, Refusal, verify, verify_observed};

use crate::observe::Observations;
use crate::plan::Plan;
use crate::rules::maps::LoadedUses;
use crate::rules::visits::Inspector;
use crate::rules::{Findings, instructions, maps, translation, wrong_code};
use crate::{DriverSize, Effect, Finding, MapUse, Rule, frames};

/// What the driver makes of a program.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assessment {
    /// Every rule that it breaks: those of the whole program first, then by slot.
    pub findings: Vec<Finding>,
    /// Why the kernel's verifier refuses it, or why it could not be analysed. The findings are then only
    /// those that were in sight.
    pub refusal: Option<Refusal>,
    /// The kernel whose verifier that is.
    pub kernel: Kernel,
    /// Its size, if it verifies. Instructions that the driver refuses count as nothing.
    pub size: Option<DriverSize>,
    /// The bytes of stack that its deepest chain of calls takes on the card, if it verifies.
    pub stack: Option<u32>,
    /// What the maps of its object take.
    pub maps: MapUse,
    /// The largest MTU with which it can be attached, if it may reach past the bytes that the firmware keeps
    /// at hand.
    pub max_mtu: Option<u32>,
    /// The steps of the verifier that it took to find all this out.
    #[doc(hidden)]
    pub steps: u32,
}

impl Assessment {
    /// The driver's own verdict: whether the program loads.
    pub fn offloadable(&self) -> bool {
        self.refusal.is_none()
            && self.findings.iter().all(|finding| finding.rule.effect() == Effect::WrongCode)
    }

    /// Whether the program loads, and is translated correctly.
    pub fn works(&self) -> bool {
        self.refusal.is_none() && self.findings.is_empty()
    }

    /// The size of the image that the driver makes, or would make if the code store were long enough.
    pub fn image_size(&self) -> Option<&DriverSize> {
        let is_harmless =
            |finding: &Finding| finding.rule == Rule::CodeStore || finding.rule.effect() == Effect::WrongCode;
        self.size.as_ref().filter(|_| self.findings.iter().all(is_harmless))
    }
}

/// Works out what the driver of Linux 6.12 does with `program`, loaded alone, on a card with this firmware.
pub fn assess(program: &Program, profile: &Profile) -> Assessment {
    assess_after(program, profile, Kernel::Linux6_12, &mut LoadedUses::default())
}

/// Works out what the driver does with the programs of one object, loaded in order under the verifier of `kernel`.
///
/// They share their maps, which are matched by name, and the driver remembers how each word of those is used. Of
/// two programs whose uses clash, it refuses the later.
pub fn assess_together(programs: &[Program], profile: &Profile, kernel: Kernel) -> Vec<Assessment> {
    let mut loaded = LoadedUses::default();
    programs.iter().map(|program| assess_after(program, profile, kernel, &mut loaded)).collect()
}

fn assess_after(program: &Program, profile: &Profile, kernel: Kernel, loaded: &mut LoadedUses) -> Assessment {
    let options = Options::for_kernel(kernel);
    if let Some(as_compiled) = without_core_relocations(program) {
        // The verdict is for the running kernel to give, but its types will hardly remove a blocker.
        return Assessment {
            refusal: verify(program, &options).err(),
            size: None,
            ..assess_after(&as_compiled, profile, kernel, loaded)
        };
    }
    let mut inspector = Inspector::new(program, profile);
    let verified = verify_observed(program, &options, &mut |visit| inspector.visit(visit));
    let Inspector { seen, mut findings, words, .. } = inspector;

    // Where the walk ended early, any instruction may be one that the driver would come to see.
    for (slot, insn) in program.code.iter().filter(|&(slot, _)| verified.is_err() || seen.get(slot).is_some())
    {
        instructions::check(slot, insn, profile, &mut findings);
    }
    words.check(program, loaded, &mut findings);
    loaded.add(program, &words);
    let maps = maps::check(program, profile, &mut findings);
    check_section(program, &mut findings);
    if verified.as_ref().is_err_and(|refusal| refusal.reason == Reason::Unoptimized) {
        // They are of code that an optimizing compiler does not emit.
        findings = Findings::default();
    }

    let (mut size, mut stack, mut steps) = (None, None, seen.steps());
    if let Ok(facts) = &verified {
        let plan = Plan::new(program, facts, &seen);
        translation::check(&plan, &mut findings);
        let actual = observe_unpruned(&plan, profile, options);
        let actual = actual.as_ref().unwrap_or(&seen);
        steps = actual.steps();
        wrong_code::check(&plan, facts, actual, &mut findings);
        stack = Some(check_stack(&plan, profile, &mut findings));
        size = Some(check_length(DriverSize::of(&plan, facts), profile, &mut findings));
    }
    let max_mtu = (seen.packet_reach > profile.inline_mtu).then_some(profile.inline_mtu);
    Assessment {
        findings: findings.into_sorted(),
        refusal: verified.err(),
        kernel,
        size,
        stack,
        maps,
        max_mtu,
        steps,
    }
}

fn check_section(program: &Program, findings: &mut Findings) {
    let (section, name) = (program.section_kind(), &program.section);
    if section.takes_fragments {
        findings.add(None, Rule::MultiBuffer, None, "the kernel does not offload multi-buffer programs");
    }
    if section.attach != Attach::Device {
        let message = format_args!("the kernel does not attach a program of section `{name}` to a device");
        findings.add(None, Rule::NotForDevice, None, message);
    }
}

/// The program as it was compiled, if it has CO-RE relocations.
fn without_core_relocations(program: &Program) -> Option<Program> {
    let is_core = |unresolved: &Unresolved| unresolved.kind == UnresolvedKind::CoreRelocation;
    program.unresolved.iter().any(is_core).then(|| {
        let mut program = program.clone();
        program.unresolved.retain(|unresolved| !is_core(unresolved));
        program
    })
}

/// Walks the program again, pruning no path that brings new values to an operand that code is picked by.
///
/// Such a walk may run into the step limit. What it saw until then can still occur.
fn observe_unpruned(plan: &Plan<'_>, profile: &Profile, mut options: Options) -> Option<Observations> {
    let operands = |(slot, insn)| wrong_code::decisive_operands(insn).map(move |reg| (slot, reg));
    options.always_precise = plan.live().flat_map(operands).collect();
    if options.always_precise.is_empty() {
        return None;
    }
    let mut actual = plan.seen.clone();
    let _ = verify_observed(plan.program, &options, &mut |visit| {
        actual.record(plan.program.code[visit.slot()], visit, profile);
    });
    Some(actual)
}

fn check_stack(plan: &Plan<'_>, profile: &Profile, findings: &mut Findings) -> u32 {
    let (chain, bytes) = frames::deepest_chain(plan.program, &plan.frames);
    if bytes > profile.stack_size {
        let describe = |&function: &usize| {
            format!("`{}` takes {}", plan.program.functions[function].name, plan.frames[function].stride())
        };
        let chain = Vec::from_iter(chain.iter().map(describe)).join(", ");
        let message = format_args!(
            "{bytes} bytes of stack are needed, and the card has {}: {chain}",
            profile.stack_size
        );
        findings.add(None, Rule::StackSize, None, message);
    }
    bytes
}

fn check_length(size: DriverSize, profile: &Profile, findings: &mut Findings) -> DriverSize {
    if size.words as usize > profile.code_store {
        let message = format_args!(
            "the driver needs {} words, and the code store has {}",
            size.words, profile.code_store
        );
        findings.add(None, Rule::CodeStore, None, message);
    }
    size
}
