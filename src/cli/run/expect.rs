//! Packet tests: `--expect` compares a run with a file, and `--bless` writes that file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xdpfit_bpf::MapDef;
use xdpfit_world::{Entry, Maps, Verdict};

use super::text::counted;
use crate::cli::common::output::{self, FileKind};
use crate::cli::common::status::Status;
use crate::cli::common::{input, terminal};
use crate::entries::{self, Schema};
use crate::packet::{self, Difference};
use crate::run::Outcome;

const VERSION: u32 = 1;

/// As `data`: the packet leaves as it came.
const UNCHANGED: &str = "unchanged";

/// By the time that it is written, a file that was there has been parsed in full.
const PACKET_TEST: FileKind = FileKind { name: "a packet test", matches: |text| text.starts_with('{') };

/// A misspelt field must not turn a check off, so unknown ones are refused.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: u32,
    packets: Vec<Case>,
    #[serde(default)]
    maps: BTreeMap<String, Vec<Value>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Case {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    send: Option<String>,
    verdict: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<String>,
}

/// One way in which a run is not as expected.
#[derive(Clone, Serialize)]
pub(super) struct Mismatch {
    /// Such as `packet 3` or ``map `counts` ``.
    subject: String,
    field: String,
    expected: String,
    found: String,
}

pub(super) struct PacketTest {
    path: PathBuf,
    document: Document,
    is_blessing: bool,
    /// How many packets have run.
    seen: usize,
    mismatches: Vec<Mismatch>,
}

impl PacketTest {
    /// Reads the file, which need not be there yet if it is to be blessed.
    pub(super) fn read(path: &Path, is_blessing: bool) -> Result<Self> {
        ensure!(is_blessing || path.exists(), "there is no {}; write it with --bless", path.display());
        let text = if is_blessing && !path.is_file() { String::new() } else { input::read_text(path)? };
        let document = match text.trim() {
            "" if is_blessing => Document::default(),
            _ => Document::parse(&text, is_blessing).with_context(|| path.display().to_string())?,
        };
        Ok(Self { path: path.to_owned(), document, is_blessing, seen: 0, mismatches: Vec::new() })
    }

    pub(super) fn name(&self) -> String {
        self.path.display().to_string()
    }

    /// The packets that the file sends: one for each case, or none if it goes with a capture.
    pub(super) fn lines(&self) -> Vec<String> {
        self.document.packets.iter().filter_map(|case| case.send.clone()).collect()
    }

    /// Adds packets after the file's own, unless they are those again. Returns them all.
    pub(super) fn send_also(&mut self, lines: &[String]) -> Result<Vec<String>> {
        let (own, name) = (self.lines(), self.name());
        ensure!(!own.is_empty() || !lines.is_empty(), "{name} sends no packets; give --pcap or --send");
        if own.is_empty() && !self.is_blessing {
            return Ok(lines.to_vec());
        }
        if own != lines && !lines.is_empty() {
            ensure!(
                self.is_blessing,
                "{name} has its own packets; leave out --send, or add to them with --bless"
            );
            ensure!(own.len() == self.document.packets.len(), "{name} goes with a capture; give --pcap");
            let case = |line: &String| Case { send: Some(line.clone()), ..Case::default() };
            self.document.packets.extend(lines.iter().map(case));
        }
        Ok(self.lines())
    }

    /// Takes the outcome of the next packet.
    pub(super) fn observe(&mut self, sent: &[u8], outcome: Outcome<'_>) {
        let cases = &mut self.document.packets;
        if self.is_blessing {
            cases.resize_with(cases.len().max(self.seen + 1), Case::default);
            cases[self.seen].bless(sent, outcome);
        } else if let Some(case) = cases.get(self.seen) {
            let name = case.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            let subject = format!("packet {}{name}", self.seen + 1);
            let differences = case.differences(sent, outcome);
            self.mismatches
                .extend(differences.into_iter().map(|difference| Mismatch::new(&subject, difference)));
        }
        self.seen += 1;
    }

    /// Takes the maps after the last packet, and writes the file or returns what differs from it.
    pub(super) fn finish(&mut self, defs: &[MapDef], maps: &Maps) -> Result<Vec<Mismatch>> {
        ensure!(self.seen > 0, "{}: there are no packets to test on", self.name());
        if self.is_blessing {
            self.document.packets.truncate(self.seen);
            self.document.maps = written_entries(defs, maps);
            let text = self.document.to_text()?;
            ensure!(
                text.len() <= input::MAX_TEXT_BYTES,
                "{} would be too large to read; test fewer packets",
                self.name()
            );
            output::update_file(&self.path, text.as_bytes(), &PACKET_TEST)?;
            return Ok(Vec::new());
        }
        if self.seen != self.document.packets.len() {
            let count = Difference::new("packets", self.document.packets.len(), self.seen);
            self.mismatches.push(Mismatch::new("the run", count));
        }
        // Storing the entries checks them, and drops an array's zeros as the run's have been dropped.
        let mut expected = Maps::new(defs)?;
        // The line and column would be those of this copy.
        let without_position = |error: serde_json::Error| {
            let position = format!(" at line {} column {}", error.line(), error.column());
            anyhow!("{}: {}", self.name(), error.to_string().trim_end_matches(&position))
        };
        let contents =
            entries::read(&json!(self.document.maps).to_string(), defs).map_err(without_position)?;
        expected.fill(&contents).with_context(|| self.name())?;
        let (expected, found) = (expected.contents(), maps.contents());
        for def in defs.iter().filter(|def| contents.contains_key(&def.name)) {
            let [expected, found] =
                [&expected, &found].map(|maps| maps.get(&def.name).map_or(&[][..], Vec::as_slice));
            self.mismatches.extend(compare_entries(def, expected, found));
        }
        Ok(self.mismatches.clone())
    }

    /// Says how the test went, listing at most `shown` differences.
    pub(super) fn conclude(self, shown: usize) -> Status {
        let (name, packets) = (self.name(), counted(self.seen as u64, "packet"));
        let maps = counted(self.document.maps.len() as u64, "map");
        if self.mismatches.is_empty() {
            let result = if self.is_blessing { "written" } else { "passed" };
            terminal::note(format_args!("{name}: {result}, with {packets} and {maps}"));
            return Status::Success;
        }
        for Mismatch { subject, field, expected, found } in self.mismatches.iter().take(shown.max(1)) {
            terminal::error(format_args!("{subject}: {field}: expected {expected}, found {found}"));
        }
        let differences = counted(self.mismatches.len() as u64, "difference");
        terminal::error(format_args!(
            "{name}: {differences}\nhelp: if the change is meant, accept it with --bless"
        ));
        Status::Failed
    }
}

impl Document {
    fn parse(text: &str, is_blessing: bool) -> Result<Self> {
        /// Read on its own first, since a later version may lay out the rest differently.
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let advice = "it is not a packet test";
        let Header { version } = serde_json::from_str(text).context(advice)?;
        ensure!(
            version == VERSION,
            "this is a version {version} packet test, and this release reads version {VERSION}"
        );
        let document: Self = serde_json::from_str(text).context(advice)?;
        let sends = document.packets.iter().any(|case| case.send.is_some());
        for (number, case) in (1..).zip(&document.packets) {
            ensure!(case.send.is_some() == sends, "packet {number} has no `send`, as the others do");
            if !is_blessing {
                case.expected(&[]).with_context(|| format!("packet {number}"))?;
            }
        }
        Ok(document)
    }

    /// JSON with a line for each packet and each entry, so that a change makes a short diff.
    fn to_text(&self) -> Result<String> {
        let mut maps = Vec::new();
        for (name, entries) in &self.maps {
            maps.push(format!("\n    {}: {}", serde_json::to_string(name)?, one_to_a_line(entries, "    ")?));
        }
        let (packets, maps) = (one_to_a_line(&self.packets, "  ")?, maps.join(","));
        Ok(format!(
            "{{\n  \"version\": {VERSION},\n  \"packets\": {packets},\n  \"maps\": {{{maps}\n  }}\n}}\n"
        ))
    }
}

fn one_to_a_line(items: &[impl Serialize], indent: &str) -> Result<String> {
    let line = |item| Ok(format!("\n{indent}  {}", serde_json::to_string(item)?));
    let lines = items.iter().map(line).collect::<Result<Vec<_>>>()?.join(",");
    Ok(if items.is_empty() { "[]".to_owned() } else { format!("[{lines}\n{indent}]") })
}

impl Case {
    /// The verdict, and the bytes if they are to be checked.
    fn expected(&self, sent: &[u8]) -> Result<(Verdict, Option<Vec<u8>>)> {
        let verdict =
            self.verdict.as_deref().context("it has no `verdict`; give one, or fill it in with --bless")?;
        Ok((parse_verdict(verdict)?, self.expected_data(sent)?))
    }

    fn expected_data(&self, sent: &[u8]) -> Result<Option<Vec<u8>>> {
        let Some(data) = self.data.as_deref().map(str::trim) else { return Ok(None) };
        Ok(Some(match data {
            _ if data.eq_ignore_ascii_case(UNCHANGED) => sent.to_vec(),
            _ if data.chars().all(|digit| digit.is_ascii_hexdigit()) => {
                hex::decode(data).context("`data`")?
            }
            line => packet::build(line).context("`data`")?,
        }))
    }

    fn differences(&self, sent: &[u8], outcome: Outcome<'_>) -> Vec<Difference> {
        let (verdict, data) = self.expected(sent).expect("it was checked as the file was read");
        let mut differences = Vec::new();
        if !is_same_verdict(verdict, outcome.verdict) {
            differences.push(Difference::new("verdict", verdict, outcome.verdict));
        }
        differences.extend(data.iter().flat_map(|data| packet::differences(data, outcome.data)));
        differences
    }

    /// Keeps a `data` that still holds as its author wrote it.
    fn bless(&mut self, sent: &[u8], outcome: Outcome<'_>) {
        self.verdict = Some(outcome.verdict.to_string());
        if !self.expected_data(sent).is_ok_and(|data| data.as_deref() == Some(outcome.data)) {
            let data = if sent == outcome.data { UNCHANGED.to_owned() } else { hex::encode(outcome.data) };
            self.data = outcome.verdict.forwards().then_some(data);
        }
    }
}

fn parse_verdict(text: &str) -> Result<Verdict> {
    let name = text.trim().to_ascii_uppercase();
    let with_prefix = |prefix| serde_json::from_value(format!("{prefix}{name}").into()).ok();
    let verdict = ["", "XDP_", "TC_ACT_"].into_iter().find_map(with_prefix);
    verdict.ok_or_else(|| anyhow!("`{text}` is not a verdict such as XDP_PASS or TC_ACT_SHOT"))
}

/// A card has one verdict for several of TC's that mean the same. Its abort in place of a redirect is a real change.
fn is_same_verdict(expected: Verdict, found: Verdict) -> bool {
    let is_merged = |host: Verdict, card| host != Verdict::XdpRedirect && host.on_card() == card;
    expected == found || is_merged(expected, found) || is_merged(found, expected)
}

/// Each entry by its fields, or in hex where those would not give the same bytes back, as with padding that is not zero.
fn written_entries(defs: &[MapDef], maps: &Maps) -> BTreeMap<String, Vec<Value>> {
    let write = |name: &str, entry: entries::NamedEntry| {
        let named = json!({ "fields": entry.fields });
        let read_back = entries::read(&json!({ name: [named] }).to_string(), defs);
        let is_exact = read_back.is_ok_and(|contents| contents[name] == std::slice::from_ref(&entry.bytes));
        if is_exact { named } else { json!(entry.bytes) }
    };
    let write_all = |(name, entries): (String, Vec<_>)| {
        let entries = entries.into_iter().map(|entry| write(&name, entry)).collect();
        (name, entries)
    };
    entries::name_all(maps.contents(), defs).into_iter().map(write_all).collect()
}

fn compare_entries(def: &MapDef, expected: &[Entry], found: &[Entry]) -> Vec<Mismatch> {
    let [expected, found] = [expected, found]
        .map(|entries| BTreeMap::from_iter(entries.iter().map(|entry| (&entry.key[..], &entry.value[..]))));
    let (schema, mut mismatches) = (Schema::of(def), Vec::new());
    for &key in BTreeSet::from_iter(expected.keys().chain(found.keys())) {
        // An array lists no value that is all zero.
        let zeros = def.kind.is_array().then(|| vec![0; def.value_size as usize]);
        let [expected, found] =
            [&expected, &found].map(|entries| entries.get(key).copied().or(zeros.as_deref()));
        if expected != found {
            let subject = format!("map `{}`, key {}", def.name, schema.key.show(key));
            let differences = compare_values(&schema, expected, found);
            mismatches.extend(differences.into_iter().map(|difference| Mismatch::new(&subject, difference)));
        }
    }
    mismatches
}

fn compare_values(schema: &Schema, expected: Option<&[u8]>, found: Option<&[u8]>) -> Vec<Difference> {
    let Some((expected, found)) = expected.zip(found) else {
        let show = |value: Option<&[u8]>| {
            value.map_or("no entry".to_owned(), |value| schema.value.show(value).to_string())
        };
        return vec![Difference::new("value", show(expected), show(found))];
    };
    let [expected_fields, found_fields] = [expected, found].map(|value| schema.value.show(value));
    let fields = expected_fields.differences(&found_fields);
    if fields.is_empty() {
        return vec![Difference::new("padding", hex::encode(expected), hex::encode(found))];
    }
    let name = |path: String| if path.is_empty() { "value".to_owned() } else { path };
    fields.into_iter().map(|(path, expected, found)| Difference::new(name(path), expected, found)).collect()
}

impl Mismatch {
    fn new(subject: &str, Difference { field, expected, found }: Difference) -> Self {
        Self { subject: subject.to_owned(), field, expected, found }
    }
}
