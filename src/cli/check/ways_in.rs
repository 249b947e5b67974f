//! What would get a program onto the card that does not work there as it is, found by trying.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use xdpfit_nfp::Profile;
use xdpfit_nfp_jit::Carrier;

use crate::ObjectFile;
use crate::check::Checked;
use crate::cli::opt::{HandOverRow, Share, shares};
use crate::compile::outlasts_jit;
use crate::opt::{self, Preview};
use crate::rate::Code;

/// A longer program takes too long to compile on the chance that it helps.
const MAX_SLOTS: usize = 8192;
/// The same for a split, which takes several rewrites.
const MAX_SLOTS_TO_SPLIT: usize = 4096;

#[derive(Default, Serialize)]
pub(super) struct WaysIn {
    way_in: Option<Rewrite>,
    /// The words of `jit`'s image, if only the driver's own translation is in the way.
    jit_insns: Option<u32>,
    split: Option<Split>,
    #[serde(skip_serializing_if = "Option::is_none")]
    embedded: Option<Embedded>,
}

/// The image that `jit --embed` has put in a program.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Embedded {
    Words(usize),
    Damaged(String),
}

impl Embedded {
    fn of(checked: &Checked) -> Option<Self> {
        Some(match Carrier::find(&checked.program).transpose()? {
            Ok(carrier) => Self::Words(carrier.image().to_words().len()),
            Err(error) => Self::Damaged(error.to_string()),
        })
    }
}

/// The mildest command after which a program works, and the driver's words then.
#[derive(Serialize)]
struct Rewrite {
    command: &'static str,
    driver_insns: u32,
}

/// The mildest command that leaves a part of it to the host.
#[derive(Serialize)]
struct Split {
    command: &'static str,
    hand_overs: Vec<HandOverRow>,
    /// On the capture, if there is one.
    share: Option<Share>,
}

/// A capture to try a split on, and the entries of the maps.
pub(super) type Sample<'a> = (&'a Path, Option<&'a Path>);

/// For each of the `checked` programs of `object`, the remedies for its findings and its ways in.
pub(super) fn find(
    object: &ObjectFile,
    checked: &[Checked],
    options: &opt::Options,
    sample: Option<Sample<'_>>,
) -> Result<Vec<(Preview, WaysIn)>> {
    let assessments = Vec::from_iter(checked.iter().map(|checked| checked.assessment.clone()));
    // An object that cannot be edited has no remedy, and one that is split has had them all.
    let is_worth_trying = assessments.iter().any(|assessment| !assessment.works())
        && object.layout().is_ok_and(|layout| layout.splits().is_empty());
    let previews = is_worth_trying.then(|| opt::preview(object, &assessments, options).ok()).flatten();
    let previews = previews.unwrap_or_else(|| vec![Preview::default(); checked.len()]);

    let is_stuck = |(checked, preview): (&Checked, &Preview)| {
        let is_refused_by_driver = !checked.assessment.offloadable() && checked.assessment.refusal.is_none();
        is_refused_by_driver && preview.way_in.is_none() && checked.program.code.len() <= MAX_SLOTS_TO_SPLIT
    };
    let splits = match is_worth_trying && checked.iter().zip(&previews).any(is_stuck) {
        true => splits(object, options, sample)?,
        false => Vec::new(),
    };
    let mut splits = splits.into_iter();
    let ways = |(checked, preview): (&Checked, Preview)| {
        let way_in =
            preview.way_in.map(|way| Rewrite { command: way.remedy.command(), driver_insns: way.words });
        let (jit_insns, split) = (jit_words(checked, &options.profile), splits.next().flatten());
        (preview, WaysIn { way_in, jit_insns, split, embedded: Embedded::of(checked) })
    };
    Ok(checked.iter().zip(previews).map(ways).collect())
}

fn jit_words(checked: &Checked, profile: &Profile) -> Option<u32> {
    let Checked { program, assessment, .. } = checked;
    if checked.passes()
        || program.code.len() > MAX_SLOTS
        || assessment.refusal.is_some()
        || checked.findings().any(|finding| outlasts_jit(finding.rule))
    {
        return None;
    }
    Some(Code::of_jit(program, profile)?.words()).filter(|&words| words as usize <= profile.code_store)
}

fn splits(
    object: &ObjectFile,
    options: &opt::Options,
    sample: Option<Sample<'_>>,
) -> Result<Vec<Option<Split>>> {
    let Some((command, hand_overs)) = opt::preview_split(object, options) else { return Ok(Vec::new()) };
    let is_ported = command.contains("--port");
    let options = opt::Options { split: true, port: is_ported, approximate: is_ported, ..options.clone() };
    let halves = sample.and_then(|_| opt::optimize(object, &options).ok()?.object);
    let measure =
        |(halves, (pcap, maps)): (ObjectFile, Sample<'_>)| shares(&halves, &halves.layout()?, pcap, maps);
    // There is one for each program that is split, in order.
    let mut shares = halves.zip(sample).map(measure).transpose()?.unwrap_or_default().into_iter();
    let split = |hand_overs: &Vec<opt::HandOver>| {
        let hand_overs = Vec::from_iter(hand_overs.iter().map(HandOverRow::new));
        (!hand_overs.is_empty()).then(|| Split { command, hand_overs, share: shares.next() })
    };
    Ok(hand_overs.iter().map(split).collect())
}

impl WaysIn {
    /// A line for each, about the program that is called `subject`.
    pub(super) fn lines(&self, subject: &str, escape: fn(&str) -> String) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(Rewrite { command, driver_insns }) = &self.way_in {
            lines.push(format!("After `{command}`, {subject} offloads in {driver_insns} words."));
        }
        if let Some(words) = self.jit_insns {
            lines.push(format!("With `xdpfit load --mode offload --jit`, {subject} takes {words} words. That needs xdpfit's addition to the \
                 driver, which is untried on hardware."));
        }
        if let Some(Split { command, hand_overs, share }) = &self.split {
            lines.push(format!(
                "After `{command}`, {subject} runs on the card, and leaves a part to the host:"
            ));
            let details = hand_overs.iter().map(HandOverRow::text).chain(share.iter().map(Share::text));
            lines.extend(details.map(|detail| format!("- {}", escape(&detail))));
        }
        lines.extend(self.embedded.as_ref().map(|embedded| match embedded {
            Embedded::Words(words) => format!(
                "{subject} carries an image of {words} words, which a driver with xdpfit's addition runs. \
                 The verdict is the stock driver's."
            ),
            Embedded::Damaged(why) => {
                format!("The image that {subject} carries is damaged: {}.", escape(why))
            }
        }));
        lines
    }
}
