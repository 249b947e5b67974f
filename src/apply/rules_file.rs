//! Reads a rules file and the address lists that it names. The first fault is reported at its line.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow};
use rayon::prelude::*;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue, Deserializer};
use xdpfit_loader::filter::{Rule, Rules};

use crate::common::input::read_text;

const VERSION: u32 = 1;

/// How many addresses are parsed at once, and so how far past its first fault a long file is read.
const PARSE_BATCH: usize = 1 << 17;

/// How many characters of a faulty entry are quoted.
const MAX_QUOTED: usize = 60;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: Option<Spanned<u32>>,
    block: Option<Block>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Block {
    /// Only checked here; see [`take_addresses`].
    #[serde(rename = "addresses")]
    _addresses: Vec<String>,
    address_files: Vec<Spanned<PathBuf>>,
    ports: Vec<Spanned<String>>,
    signature: Option<Spanned<String>>,
    signature_hex: Option<Spanned<String>>,
}

/// Reads the rules at `path`. `before_reading` is told each file's path, and may refuse it.
pub(super) fn read(path: &Path, before_reading: &mut dyn FnMut(&Path) -> Result<()>) -> Result<Rules> {
    before_reading(path)?;
    let text = read_text(path)?;
    let at = |span: Range<usize>, problem: &dyn Display| {
        let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        anyhow!("{}:{line}: {problem}", path.display())
    };
    let invalid = |error: toml::de::Error| at(error.span().unwrap_or_default(), &error.message());
    let mut table = DeTable::parse(&text).map_err(invalid)?;
    let addresses = take_addresses(table.get_mut());
    let Document { version, block } = Document::deserialize(Deserializer::from(table)).map_err(invalid)?;
    if let Some(version) = version.filter(|version| *version.get_ref() != VERSION) {
        return Err(at(
            version.span(),
            &format_args!("this xdpfit reads only version {VERSION} of the rules"),
        ));
    }
    // An export that failed leaves an empty file, which must not lift every rule.
    let block = block
        .ok_or_else(|| at(0..0, &"there is no [block] table; to block nothing, write `[block]` alone"))?;

    let mut rules = Rules::default();
    let addresses =
        addresses.iter().map(|entry| (entry.span(), entry.get_ref().as_str().unwrap_or_default()));
    add_addresses(&mut rules, addresses).map_err(|(span, error)| at(span, &error))?;
    let mut add = |entries: &[Spanned<String>], parse: fn(&str) -> Result<Rule>| {
        entries.iter().try_for_each(|entry| {
            let added = parse(entry.get_ref()).and_then(|rule| Ok(rules.insert(rule)?));
            added.map_err(|error| at(entry.span(), &quote(entry.get_ref(), error)))
        })
    };
    add(&block.ports, |text| Ok(Rule::port(text)?))?;
    add(block.signature.as_slice(), |text| Ok(Rule::signature(text.as_bytes())?))?;
    add(block.signature_hex.as_slice(), hex_signature)?;

    for entry in &block.address_files {
        let list = path.parent().unwrap_or(path).join(entry.get_ref());
        before_reading(&list)?;
        let addresses = read_text(&list).map_err(|error| at(entry.span(), &format_args!("{error:#}")))?;
        add_list(&mut rules, &addresses)
            .map_err(|(line, error)| anyhow!("{}:{line}: {error}", list.display()))?;
    }
    Ok(rules)
}

/// Takes out the addresses, if they are all strings. There may be very many, and serde would copy each.
fn take_addresses<'a>(document: &mut DeTable<'a>) -> DeArray<'a> {
    if let Some(DeValue::Table(block)) = document.get_mut("block").map(Spanned::get_mut)
        && let Some(DeValue::Array(addresses)) = block.get_mut("addresses").map(Spanned::get_mut)
        && addresses.iter().all(|entry| entry.get_ref().is_str())
    {
        return std::mem::replace(addresses, DeArray::new());
    }
    DeArray::new()
}

/// Adds one address a line. `#` or `;` starts a comment. An error comes with its line's number.
fn add_list(rules: &mut Rules, text: &str) -> Result<(), (usize, Error)> {
    // A carriage return ends a line even alone, or a first comment would swallow such a file whole.
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let entries = lines
        .map(|line| line[..line.bytes().position(|byte| b"#;".contains(&byte)).unwrap_or(line.len())].trim());
    add_addresses(rules, (1..).zip(entries).filter(|(_, entry)| !entry.is_empty()))
}

/// Adds addresses that each have a place in a file. An error comes with the place of the first fault.
fn add_addresses<'a, Place: Sync>(
    rules: &mut Rules,
    mut entries: impl Iterator<Item = (Place, &'a str)>,
) -> Result<(), (Place, Error)> {
    loop {
        let batch: Vec<_> = entries.by_ref().take(PARSE_BATCH).collect();
        if batch.is_empty() {
            return Ok(());
        }
        let parsed: Vec<_> =
            batch.par_iter().with_min_len(4096).map(|(_, entry)| Rule::address(entry)).collect();
        rules.reserve(batch.len());
        for ((place, entry), rule) in batch.into_iter().zip(parsed) {
            rule.and_then(|rule| rules.insert(rule)).map_err(|error| (place, quote(entry, error)))?;
        }
    }
}

fn hex_signature(text: &str) -> Result<Rule> {
    let digits: String = text.split([' ', ':']).map(|group| group.trim_start_matches("0x")).collect();
    let bytes = hex::decode(digits).map_err(|_| anyhow!("write each byte as two hexadecimal digits"))?;
    Ok(Rule::signature(&bytes)?)
}

fn quote(entry: &str, problem: impl Display) -> Error {
    let start: String = entry.chars().take(MAX_QUOTED).collect();
    anyhow!("{start:?}{}: {problem}", if start.len() < entry.len() { "..." } else { "" })
}
