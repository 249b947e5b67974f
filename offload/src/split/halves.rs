//! One program on its way to two: the points that the card must not pass, and the halves that follow from them.

use std::collections::BTreeSet;

use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{Helper, Insn, MapDef, MapId, Program, ProgramKind, Slot};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{self as verifier, Kernel, verify};

use super::cut::{self, Barriers, Cut, Gain, Reason};
use super::whole::{Point, Whole};
use super::{bounce, card, guards, host};
use crate::equivalence::failing_resizes;
use crate::faults::Faults;
use crate::ir::{Area, Argument, Body, Inst, Op};
use crate::lift::Verified;
use crate::lower::emit::Emitted;
use crate::pipeline::Pipeline;
use crate::plan::{Pass, Plan};
use crate::ports::Porting;
use crate::ports::host::{Reading, reading};

pub(super) struct Splitter<'a> {
    input: &'a Verified<'a>,
    /// It makes no port of a map, and has the secret's map after the object's own.
    porting: &'a Porting,
    whole: Whole,
    barriers: Barriers,
    shunned: BTreeSet<Point>,
    /// Why the first of those was.
    host_refusal: Option<String>,
    /// The redirects that have become `XDP_TX`.
    pub(super) bounces: Vec<Slot>,
}

pub(super) struct Halves {
    pub(super) cut: Cut,
    pub(super) gain: Gain,
    pub(super) card: Body,
    /// None if the card does it all.
    pub(super) host: Option<Body>,
}

impl<'a> Splitter<'a> {
    pub(super) fn new(
        input: &'a Verified<'a>,
        porting: &'a Porting,
        profile: &Profile,
    ) -> Result<Self, String> {
        if input.program.kind != ProgramKind::Xdp {
            return Err("only an XDP program can be split".to_owned());
        }
        let plan = Plan::USUAL.with(Pass::InlineAll).without([Pass::Bold]);
        let mut pipeline = Pipeline { input, porting, plan, faults: &Faults::default(), observer: None };
        let mut body = pipeline.prepare().map_err(|stuck| stuck.to_string())?.remove(0);
        let bounces = bounce::transmit_instead(&mut body);
        let mut splitter = Self {
            input,
            porting,
            whole: Whole::new(body),
            barriers: Barriers::new(),
            shunned: BTreeSet::new(),
            host_refusal: None,
            bounces,
        };
        // A port would make it a constant, but the host's half may well choose a socket by it.
        let body = splitter.whole.body.clone();
        splitter.bar_each("the card cannot tell the receive queue", |inst| {
            reading(&body, inst) == Some(Reading::Queue)
        });
        for (slot, reason) in hosts_calls(input.program, profile) {
            splitter.bar_instruction(slot, &reason);
        }
        Ok(splitter)
    }

    pub(super) fn program(&self) -> &'a Program {
        self.input.program
    }

    /// Leaves the chosen instructions to the host. Returns whether that is news.
    fn bar_each(&mut self, message: &str, is_chosen: impl Fn(&Inst) -> bool) -> bool {
        let before = self.barriers.len();
        for point in self.whole.points().filter(|&point| self.whole.inst(point).is_some_and(&is_chosen)) {
            let reason =
                Reason { message: message.to_owned(), slot: self.whole.origin(point), obstacle: None };
            cut::bar(&mut self.barriers, &self.whole, point, &reason);
        }
        self.barriers.len() > before
    }

    pub(super) fn bar_instruction(&mut self, slot: Slot, message: &str) -> bool {
        // What only feeds it, such as the copy of a key, can stay.
        let is_essential = |inst: &Inst| inst.op.accessed().is_none_or(|place| !place.is_in_frame());
        self.bar_each(message, |inst| inst.origin == slot && is_essential(inst))
    }

    pub(super) fn bar_map(&mut self, map: MapId, message: &str) -> bool {
        self.bar_each(message, |inst| {
            let is_passed = matches!(&inst.op, Op::Call(_, arguments) if arguments.iter().any(|&(_, argument)| argument == Argument::Map(map)));
            is_passed || inst.reach.iter().any(|reach| reach.area == Area::Value(map))
        })
    }

    /// Leaves at least this share of the card's instructions to the host.
    pub(super) fn shorten(&mut self, cut: &Cut, share: f64, message: &str) -> bool {
        let Some(point) = cut.point_that_saves(&self.whole, share) else { return false };
        let reason = Reason { message: message.to_owned(), slot: self.whole.origin(point), obstacle: None };
        self.barriers.insert(point, reason).is_none()
    }

    fn secret(&self) -> MapId {
        MapId(self.porting.maps.0.len() as u32 - 1)
    }

    pub(super) fn halves(&self, headroom: u32) -> Result<Halves, String> {
        let cut = Cut::new(&self.whole, &self.barriers, &self.shunned, headroom)
            .ok_or("its host's half does not verify")?;
        let gain = cut.gain(&self.whole);
        if gain == Gain::Nothing {
            let reason = &cut.places[0].reason;
            let line = self
                .program()
                .line_at(reason.slot)
                .map(|at| format!(" ({}:{})", at.file, at.line))
                .unwrap_or_default();
            let later = self
                .host_refusal
                .as_ref()
                .map(|refusal| format!(". From a later place, the host's half fails: {refusal}"));
            return Err(format!(
                "the host would be left with as much work as before: {reason}{line}{}",
                later.unwrap_or_default()
            ));
        }
        let host = (!cut.places.is_empty()).then(|| host::build(&self.whole, &cut, self.secret()));
        Ok(Halves { card: card::build(&self.whole, &cut, self.secret()), host, cut, gain })
    }

    /// The host's half as bytecode. If that does not verify, the places that are to blame are shunned from now on.
    pub(super) fn compile_host(&mut self, halves: &Halves, headroom: u32) -> Option<Emitted> {
        let compiled = self.compile(halves.host.as_ref()?, guards::guard_accesses);
        if let Err(refusal) = &compiled {
            self.host_refusal.get_or_insert_with(|| refusal.clone());
            let fails_alone = |place: &&cut::Place| {
                let only = Barriers::from([(place.point, place.reason.clone())]);
                let cut = Cut::new(&self.whole, &only, &BTreeSet::new(), headroom);
                cut.is_none_or(|cut| {
                    self.compile(&host::build(&self.whole, &cut, self.secret()), guards::guard_accesses)
                        .is_err()
                })
            };
            let places = &halves.cut.places;
            let mut guilty =
                Vec::from_iter(places.iter().filter(|place| places.len() == 1 || fails_alone(place)));
            guilty.extend(places.iter().filter(|_| guilty.is_empty()).collect::<Vec<_>>());
            self.shunned.extend(guilty.into_iter().flat_map(|place| self.whole.stretch_before(place.point)));
        }
        compiled.ok()
    }

    pub(super) fn compile_card(&self, halves: &Halves) -> Option<Emitted> {
        match halves.host.is_none() && self.bounces.is_empty() {
            true => Some(self.with_maps(Emitted::unchanged(self.program()), &self.porting.maps.0)),
            false => self.compile(&halves.card, |_| ()).ok(),
        }
    }

    fn with_maps(&self, mut emitted: Emitted, maps: &[MapDef]) -> Emitted {
        emitted.program.maps = maps.to_vec();
        emitted
    }

    /// Bytecode that each kernel accepts if it accepts the input.
    fn compile(&self, body: &Body, amend: fn(&mut Body)) -> Result<Emitted, String> {
        let with = |plan| {
            let pipeline = Pipeline {
                input: self.input,
                porting: self.porting,
                plan,
                faults: &Faults::default(),
                observer: None,
            };
            let emitted =
                pipeline.compile_for_kernel(body.clone(), amend).map_err(|stuck| stuck.to_string())?;
            for kernel in [Kernel::Linux6_12, Kernel::Latest] {
                let options = verifier::Options::for_kernel(kernel);
                if let Some(refusal) = verify(&emitted.program, &options)
                    .err()
                    .filter(|_| verify(self.program(), &options).is_ok())
                {
                    let line =
                        emitted.program.line_at(refusal.slot).map(|at| format!(" ({}:{})", at.file, at.line));
                    return Err(format!("{refusal}{}", line.unwrap_or_default()));
                }
            }
            Ok(emitted)
        };
        with(Plan::USUAL).or_else(|_| with(Plan::CAUTIOUS.with(Pass::PackFrame).with(Pass::PromoteStack)))
    }
}

/// The calls that only the host can answer, each with the reason.
pub(super) fn hosts_calls(program: &Program, profile: &Profile) -> Vec<(Slot, String)> {
    let lacking = program.code.iter().filter_map(|(slot, insn)| match insn {
        Insn::CallHelper { helper } if needs_host(helper) => {
            Some((slot, format!("the card has no `{helper}`")))
        }
        _ => None,
    });
    let resizes = failing_resizes(program, profile).into_iter();
    lacking.chain(resizes.filter_map(|finding| Some((finding.slot?, finding.message)))).collect()
}

/// Whether the card lacks the helper, and no port replaces it.
fn needs_host(helper: Helper) -> bool {
    helper.card_feature().is_none()
        && matches!(helper.effect(), Effect::Redirects | Effect::ReadsKernel | Effect::Locks | Effect::Other)
}
