//! Reads a rules file and the address lists that it names. The first fault is reported at its line.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow};
use serde::Deserialize;
use toml::Spanned;
use xdpfit_loader::filter::{Rule, Rules};

use super::addresses::{self, Fault};
use crate::cli::common::input::read_text;

const VERSION: u32 = 1;

const FORM: &str =
    "help: under `[block]`, write lists as `addresses = [\"192.0.2.7\"]`, and start comments with `#`";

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
    addresses: Vec<Spanned<String>>,
    address_files: Vec<Spanned<PathBuf>>,
    ports: Vec<Spanned<String>>,
    signature: Option<Spanned<String>>,
    signature_hex: Option<Spanned<String>>,
}

/// Reads the rules at `path`. `before_reading` is told each file's path, and may refuse it.
pub(super) fn read(path: &Path, before_reading: &mut dyn FnMut(&Path) -> Result<()>) -> Result<Rules> {
    before_reading(path)?;
    let text = read_text(path)?;
    let mut rules = Rules::default();
    let taken =
        addresses::add_start_of_array(&mut rules, &text).map_err(|fault| blame(path, &text, fault))?;
    let rest = [&text[..taken.start], &text[taken.end..]].concat();
    let at = |span: Range<usize>, problem: &dyn Display| {
        let offset = span.start + if span.start < taken.start { 0 } else { taken.len() };
        at_line(path, &text, offset, problem)
    };
    let invalid = |error: toml::de::Error| {
        at(error.span().unwrap_or_default(), &format_args!("{}\n{FORM}", error.message()))
    };
    let Document { version, block } = toml::from_str(&rest).map_err(invalid)?;
    if let Some(version) = version.filter(|version| *version.get_ref() != VERSION) {
        return Err(at(
            version.span(),
            &format_args!("this xdpfit reads only version {VERSION} of the rules"),
        ));
    }
    // An export that failed leaves an empty file, which must not lift every rule.
    let block = block
        .ok_or_else(|| at(0..0, &"there is no [block] table; to block nothing, write `[block]` alone"))?;

    let key = |entry: &Spanned<String>| {
        Rule::address_key(entry.get_ref()).map_err(|error| at(entry.span(), &quote(entry.get_ref(), error)))
    };
    rules.insert_addresses(block.addresses.iter().map(key).collect::<Result<_>>()?).map_err(
        |(index, error)| at(block.addresses[index].span(), &quote(block.addresses[index].get_ref(), error)),
    )?;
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
        let text = read_text(&list).map_err(|error| at(entry.span(), &format_args!("{error:#}")))?;
        addresses::add_list(&mut rules, &text).map_err(|fault| blame(&list, &text, fault))?;
    }
    Ok(rules)
}

fn blame(path: &Path, text: &str, (span, error): Fault) -> Error {
    at_line(path, text, span.start, &quote(text[span].trim(), error))
}

fn at_line(path: &Path, text: &str, offset: usize, problem: &dyn Display) -> Error {
    let before = &text[..text.floor_char_boundary(offset)];
    let line = 1 + before.matches(['\n', '\r']).count() - before.matches("\r\n").count();
    anyhow!("{}:{line}: {problem}", path.display())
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
