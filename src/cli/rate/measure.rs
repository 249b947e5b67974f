//! The figures of one program, for each of its three codes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use xdpfit_bpf::Program;
use xdpfit_driver_model::{Assessment, Rule, assess_together};
use xdpfit_nfp::Profile;
use xdpfit_nfp::rate::{Card, Limit, MIN_FRAME, Rate, Traffic, Work};
use xdpfit_nfp_jit::Carrier;
use xdpfit_verifier_sim::Kernel;
use xdpfit_world::Contents;

use crate::cli::apply::rules::RulesOption;
use crate::cli::common::terminal;
use crate::cli::diagnostic::UserLines;
use crate::cli::replay::advise;
use crate::cli::replay::capture::Capture;
use crate::cli::report::batch::Input;
use crate::cli::report::budget::TOO_SLOW;
use crate::cli::report::card_side::{CardSide, maps_of};
use crate::cli::report::problem::Problem;
use crate::cli::report::subject::Subject;
use crate::rate::Code;

/// The lengths of packet, without the check sequence, for which the worst case is worked out. Each also stands for
/// the shorter ones down to the one before.
const LENGTHS: [u32; 12] = [MIN_FRAME, 92, 124, 188, 252, 380, 508, 636, 764, 1020, 1276, LONGEST_FRAME];
pub(super) const LONGEST_FRAME: u32 = 1514;
/// The speeds of Ethernet, in Gbit/s.
pub(super) const LINES: [u32; 3] = [10, 25, 40];

/// Who makes the microcode.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Maker {
    /// The stock driver, of FILE
    #[default]
    Driver,
    /// The stock driver, after `xdpfit opt`
    Opt,
    /// `xdpfit jit`
    Jit,
}

impl Maker {
    const ALL: [Self; 3] = [Self::Driver, Self::Opt, Self::Jit];

    pub(super) fn name(self) -> &'static str {
        ["driver", "driver after opt", "jit"][self as usize]
    }
}

/// What is asked of every program.
pub(super) struct Inputs<'a> {
    pub(super) profile: &'a Profile,
    pub(super) pcap: Option<&'a Path>,
    pub(super) maps: Option<&'a Path>,
    pub(super) rules: &'a RulesOption,
    /// Whether to give each packet's figures.
    pub(super) keeps_packets: bool,
    pub(super) finds_worst_packet: bool,
    /// The least rate that one of the codes must have.
    pub(super) gate: Option<(Maker, f64)>,
}

#[derive(Serialize)]
pub(super) struct Rated {
    #[serde(flatten)]
    pub(super) subject: Subject,
    driver: Option<Rates>,
    opt: Option<Rates>,
    jit: Option<Rates>,
    /// Why figures are missing, or stand for code that no card can run.
    pub(super) caveats: Vec<String>,
    #[serde(skip)]
    pub(super) worst_packet: Option<Vec<u8>>,
}

/// The figures of one code.
#[derive(Serialize)]
pub(super) struct Rates {
    pub(super) words: u32,
    pub(super) worst: Option<Worst>,
    /// The mean over the capture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) traffic: Option<Point<f64>>,
    packets: Vec<Point<u64>>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Point<Cycles> {
    pub(super) cycles: Cycles,
    pub(super) pps: f64,
    #[serde(serialize_with = "as_text")]
    pub(super) limit: Limit,
}

fn as_text<S: serde::Serializer>(limit: &Limit, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(limit)
}

impl<Cycles> Point<Cycles> {
    fn new(cycles: Cycles, rate: Rate) -> Self {
        Self { cycles, pps: rate.packets_per_second, limit: rate.limit }
    }
}

#[derive(Serialize)]
pub(super) struct Worst {
    #[serde(flatten)]
    pub(super) point: Point<u64>,
    helper_calls: u64,
    map_reads: u64,
    atomic_adds: u64,
    /// For each speed of line, the length of packet from which on it is filled.
    pub(super) fills_line_from: BTreeMap<u32, Option<u32>>,
    /// The lines of the path, the costliest first.
    pub(super) path: Vec<PathLine>,
    /// The cycles of the packet that was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) found_cycles: Option<u64>,
    /// The bound for each of [`LENGTHS`].
    #[serde(skip)]
    by_length: [Work; LENGTHS.len()],
}

/// A source line of the worst path, or an instruction that has none.
#[derive(Default, Serialize)]
pub(super) struct PathLine {
    pub(super) file: Option<String>,
    pub(super) line: Option<u32>,
    /// The first of its instructions.
    pub(super) index: u32,
    pub(super) source: String,
    pub(super) executions: u64,
    pub(super) cycles: u64,
}

impl Worst {
    fn new(code: &Code<'_>, file: &str, card: &Card) -> Option<Self> {
        let work = code.worst()?;
        let up_to = |length| if length < code.longest_packet() { code.worst_up_to(length) } else { None };
        let mut worst = Self {
            point: Point::new(work.cycles, card.rate(work, MIN_FRAME as usize)),
            helper_calls: work.helper_calls,
            map_reads: work.map_reads,
            atomic_adds: work.atomic_adds,
            fills_line_from: BTreeMap::new(),
            path: path_lines(code, file),
            found_cycles: None,
            by_length: LENGTHS.map(|length| up_to(length).unwrap_or(work)),
        };
        worst.fills_line_from = LINES.map(|gbps| (gbps, worst.fills_from(card, gbps))).into();
        Some(worst)
    }

    /// The rate of the slowest packets of `length` bytes, which is at most [`LONGEST_FRAME`].
    pub(super) fn rate_at(&self, card: &Card, length: u32) -> Rate {
        card.rate(self.by_length[LENGTHS.partition_point(|&known| known < length)], length as usize)
    }

    fn fills_from(&self, card: &Card, gbps: u32) -> Option<u32> {
        let mut card = *card;
        card.line_gbps = gbps;
        let lengths = (MIN_FRAME..=LONGEST_FRAME).rev();
        lengths.take_while(|&length| self.rate_at(&card, length).limit == Limit::Line).last()
    }
}

fn path_lines(code: &Code<'_>, file: &str) -> Vec<PathLine> {
    let (program, Some(shares)) = (code.program(), code.worst_path()) else { return Vec::new() };
    let user_lines = UserLines::new(Path::new(file), program);
    let mut lines = BTreeMap::new();
    for (slot, share) in shares {
        let at = user_lines.at(slot).map(|position| position.line);
        let key = at.as_ref().map(|at| (at.file.clone(), at.line)).ok_or(slot);
        let line = lines.entry(key).or_insert_with(|| PathLine {
            file: at.as_ref().map(|at| at.file.to_string()),
            line: at.as_ref().map(|at| at.line),
            index: slot.0,
            source: at
                .as_ref()
                .map_or_else(|| program.describe(program.code[slot]), |at| at.text.trim().to_owned()),
            ..PathLine::default()
        });
        line.executions = line.executions.max(share.executions);
        line.cycles += share.cycles;
    }
    let mut lines = Vec::from_iter(lines.into_values());
    lines.sort_by_key(|line| (Reverse(line.cycles), line.index));
    lines
}

impl Rated {
    /// The codes that exist.
    pub(super) fn codes(&self) -> impl Iterator<Item = (Maker, &Rates)> {
        Maker::ALL.into_iter().filter_map(|maker| Some((maker, self.of(maker)?)))
    }

    pub(super) fn of(&self, maker: Maker) -> Option<&Rates> {
        [&self.driver, &self.opt, &self.jit][maker as usize].as_ref()
    }

    pub(super) fn show_problems(&self) {
        self.subject.problems().for_each(|problem| terminal::show(&problem.rendered));
        for caveat in &self.caveats {
            terminal::warning(format_args!("{}: `{}`: {caveat}", self.subject.file, self.subject.name));
        }
    }
}

impl Inputs<'_> {
    pub(super) fn rate_all(&self, input: &Input<'_>) -> Result<Vec<Rated>> {
        let card = CardSide::new(input, self.rules, self.profile)?;
        let assessments = assess_together(&card.programs, self.profile, Kernel::Linux6_12);
        let entries = card.entries(self.maps)?;
        let rate = |((program, assessment), optimized): (_, Option<Program>)| {
            self.rate(input.file, program, &assessment, optimized.as_ref(), &entries)
        };
        card.programs.iter().zip(assessments).zip(card.optimized(self.profile)).map(rate).collect()
    }

    fn rate(
        &self,
        file: &str,
        program: &Program,
        assessment: &Assessment,
        optimized: Option<&Program>,
        entries: &Contents,
    ) -> Result<Rated> {
        let codes = [
            assessment.image_size().and_then(|_| Code::of_driver(program, self.profile)),
            optimized.and_then(|optimized| Code::of_driver(optimized, self.profile)),
            Code::of_jit(program, self.profile),
        ];
        let worst_packet = match codes.iter().flatten().next().filter(|_| self.finds_worst_packet) {
            Some(code) => self.worst_packet(code, entries)?,
            None => None,
        };
        let measure = |code: &Code<'_>| self.measure(code, file, entries, worst_packet.as_deref());
        let [driver, opt, jit] = codes.each_ref().map(|code| code.as_ref().map(measure).transpose());
        let subject = Subject::new(file, program, assessment);
        let mut rated =
            Rated { subject, driver: driver?, opt: opt?, jit: jit?, caveats: Vec::new(), worst_packet };

        let fits =
            |maker| rated.of(maker).is_some_and(|rates| rates.words as usize <= self.profile.code_store);
        let lacks_code = self.gate.map_or(rated.codes().next().is_none(), |(maker, _)| !fits(maker));
        if lacks_code {
            rated.subject.add(Problem::all(file, program, self.profile, assessment));
        }
        if let Some(shortfall) = self.gate.and_then(|(maker, least)| self.shortfall(&rated, maker, least)) {
            let help = "see which lines the worst path spends its cycles on with `xdpfit rate`, and try `xdpfit opt`";
            let problem = Problem::over_budget(&rated.subject, TOO_SLOW, shortfall, help);
            rated.subject.diagnostics.push(problem);
        }
        rated.caveats = self.caveats(&rated, assessment);
        if Carrier::find(program).is_ok_and(|found| found.is_some()) {
            rated.caveats.push(
                "the jit's figures are those of a plain `xdpfit jit`, not of the embedded image".into(),
            );
        }
        Ok(rated)
    }

    /// The slower of the packet that a search finds and the slowest of the capture.
    fn worst_packet(&self, code: &Code<'_>, entries: &Contents) -> Result<Option<Vec<u8>>> {
        let maps = maps_of(code.program(), entries)?;
        let (found, mut meter) = (code.worst_packet(&maps), code.meter(maps).map_err(advise)?);
        let mut timed = |packet: &[u8]| Some((meter.run(packet).ok()?.cycles, packet.to_vec()));
        let mut worst = found.and_then(|packet| timed(&packet));
        if let Some(mut capture) = self.pcap.map(Capture::open).transpose()? {
            while let Some(packet) = capture.next_packet()? {
                worst = worst.max(timed(packet.data));
            }
        }
        Ok(worst.map(|(_, packet)| packet))
    }

    fn measure(
        &self,
        code: &Code<'_>,
        file: &str,
        entries: &Contents,
        worst_packet: Option<&[u8]>,
    ) -> Result<Rates> {
        let card = &self.profile.rate;
        let mut rates = Rates {
            words: code.words(),
            worst: Worst::new(code, file, card),
            traffic: None,
            packets: Vec::new(),
        };
        let meter = || code.meter(maps_of(code.program(), entries)?).map_err(advise);
        if let Some((worst, packet)) = rates.worst.as_mut().zip(worst_packet) {
            worst.found_cycles = meter()?.run(packet).ok().map(|work| work.cycles);
        }
        let Some(path) = self.pcap else { return Ok(rates) };

        let (mut capture, mut meter, mut traffic) = (Capture::open(path)?, meter()?, Traffic::default());
        while let Some(packet) = capture.next_packet()? {
            let work = meter.run(packet.data).map_err(advise);
            let work = work.with_context(|| format!("{}: packet {}", path.display(), packet.number))?;
            traffic.add(work, packet.data.len());
            if self.keeps_packets {
                rates.packets.push(Point::new(work.cycles, card.rate(work, packet.data.len())));
            }
        }
        rates.traffic = traffic.mean_cycles().map(|cycles| Point::new(cycles, card.rate_of(&traffic)));
        ensure!(rates.traffic.is_some(), "{}: there are no packets in it", path.display());
        Ok(rates)
    }

    /// Why a code does not pass `--min-rate`, if it does not.
    fn shortfall(&self, rated: &Rated, maker: Maker, least: f64) -> Option<String> {
        let (name, demand) = (maker.name(), format!("--min-rate asks for {:.3} Mpps", least / 1e6));
        let Some(rates) = rated.of(maker).filter(|rates| rates.words as usize <= self.profile.code_store)
        else {
            return Some(format!("the {name} has no code that a card can run, and {demand}"));
        };
        let (pps, limit, when) = match (&rates.traffic, &rates.worst) {
            (Some(traffic), _) => (traffic.pps, traffic.limit, "on this traffic"),
            (None, Some(worst)) => (worst.point.pps, worst.point.limit, "at worst"),
            (None, None) => return Some(format!("the {name}'s code has no known worst case, and {demand}")),
        };
        (pps < least).then(|| {
            format!(
                "the {name}'s code carries {:.3} Mpps {when}, limited by the {limit}, and {demand}",
                pps / 1e6
            )
        })
    }

    fn caveats(&self, rated: &Rated, assessment: &Assessment) -> Vec<String> {
        let mut caveats = Vec::new();
        let blocker = assessment
            .findings
            .iter()
            .find(|finding| finding.rule != Rule::CodeStore && !finding.rule.is_warning());
        let reason =
            assessment.refusal.as_ref().map(ToString::to_string).or(blocker.map(ToString::to_string));
        if let Some(reason) = reason.filter(|_| rated.subject.diagnostics.is_empty()) {
            let outcome = if rated.driver.is_some() { "translates it wrongly" } else { "refuses it" };
            caveats.push(format!("the driver {outcome} ({reason}); see `xdpfit check`"));
        }
        for (maker, rates) in rated.codes() {
            let (name, words, room) = (maker.name(), rates.words, self.profile.code_store);
            caveats.extend(
                (words as usize > room)
                    .then(|| format!("the {name} needs {words} words, and the code store has {room}")),
            );
            caveats
                .extend(rates.worst.is_none().then(|| format!("no bound on the {name}'s cycles was found")));
        }
        caveats
    }
}
