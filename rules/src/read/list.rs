//! Address lists as they are published: plain lists, Spamhaus DROP in text and in JSON, FireHOL's netsets, and the
//! output of `ipset save`. Each line says what it is, so lists of any kinds may be joined.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::quote;
use crate::address::{AddressRange, Family};
use crate::policy::Policy;
use crate::set::Set;

const BYTE_ORDER_MARK: char = '\u{feff}';

pub(super) fn is_blank(text: &str) -> bool {
    text.chars().all(|c| c.is_whitespace() || c == BYTE_ORDER_MARK)
}

pub(super) fn check_count(count: usize) -> Result<(), String> {
    match count {
        ..=Policy::MAX_ADDRESSES => Ok(()),
        _ => Err(format!("this is one more than the limit of {} addresses", Policy::MAX_ADDRESSES)),
    }
}

/// Reads a list, and adds its length to `count`. An error comes with its line.
pub(super) fn read(text: &str, count: &mut usize) -> Result<Vec<AddressRange>, (usize, String)> {
    let mut list = List::default();
    // A carriage return ends a line even alone, or a first comment would swallow such a file whole.
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        // A byte-order mark is where another file began, even if the one before did not end its last line.
        for part in line.split(BYTE_ORDER_MARK).map(str::trim) {
            let entry = without_comment(part);
            if !entry.is_empty() {
                *count += 1;
                check_count(*count)
                    .and_then(|()| list.add(entry))
                    .map_err(|problem| (number, quote(entry, problem)))?;
            }
        }
    }
    list.plain.extend(list.sets.into_values().flat_map(IpSet::members));
    Ok(list.plain)
}

/// What stands in quotes, as in JSON or in the comment of an `ipset` entry, starts no comment.
fn without_comment(line: &str) -> &str {
    let mut is_quoted = false;
    let starts_comment = |c| {
        is_quoted ^= c == '"';
        !is_quoted && matches!(c, '#' | ';')
    };
    line[..line.find(starts_comment).unwrap_or(line.len())].trim()
}

#[derive(Default)]
struct List<'a> {
    plain: Vec<AddressRange>,
    sets: BTreeMap<&'a str, IpSet>,
}

/// A line of Spamhaus's JSON: a prefix, or the closing `"type": "metadata"`.
#[derive(Deserialize)]
struct JsonLine {
    cidr: Option<String>,
    r#type: Option<String>,
}

impl<'a> List<'a> {
    fn add(&mut self, entry: &'a str) -> Result<(), String> {
        let mut words = entry.split_whitespace();
        match words.next() {
            Some("create") => self.sets.entry(words.next().unwrap_or_default()).or_default().create(words)?,
            Some("add") => self.sets.entry(words.next().unwrap_or_default()).or_default().add(words)?,
            _ if entry.starts_with('{') => match serde_json::from_str(entry) {
                Ok(JsonLine { cidr: Some(prefix), .. }) => self.plain.push(prefix.parse()?),
                Ok(JsonLine { r#type: Some(kind), .. }) if kind == "metadata" => {}
                _ => return Err("a line of JSON must be one object, with a `cidr`".to_owned()),
            },
            _ if entry.contains(char::REPLACEMENT_CHARACTER) => {
                return Err("this is not UTF-8 text; save it as UTF-8".to_owned());
            }
            _ => self.plain.push(entry.parse()?),
        }
        Ok(())
    }
}

#[derive(Default)]
struct IpSet {
    /// The length of the prefix that each entry stands for.
    netmask: Option<u32>,
    entries: Vec<AddressRange>,
    /// Those marked `nomatch`.
    exceptions: Vec<AddressRange>,
}

impl IpSet {
    fn create<'a>(&mut self, mut words: impl Iterator<Item = &'a str>) -> Result<(), String> {
        if !matches!(words.next(), Some("hash:ip" | "hash:net" | "bitmap:ip")) {
            return Err("only a set of type hash:ip, hash:net or bitmap:ip is a list of addresses".to_owned());
        }
        if let Some(option) = words.find(|word| ["netmask", "bitmask"].contains(word)) {
            let length = words.next().and_then(|length| length.parse().ok()).filter(|_| option == "netmask");
            self.netmask = Some(length.ok_or("of the masks of a set, only `netmask LENGTH` is understood")?);
        }
        Ok(())
    }

    fn add<'a>(&mut self, mut words: impl Iterator<Item = &'a str>) -> Result<(), String> {
        let mut entry: AddressRange = words.next().unwrap_or_default().parse()?;
        if let Some((address, length)) = entry.single().zip(self.netmask) {
            entry = AddressRange::prefix(address, length)
                .ok_or("the set's netmask is too long for this address")?;
        }
        // A comment is in quotes, and may have any word.
        let options = Vec::from_iter(words).join(" ");
        let is_exception =
            options.split('"').step_by(2).any(|outside| outside.split(' ').any(|word| word == "nomatch"));
        if is_exception { &mut self.exceptions } else { &mut self.entries }.push(entry);
        Ok(())
    }

    /// The longest prefix decides, so an exception makes a hole in every entry but those inside it.
    fn members(mut self) -> Vec<AddressRange> {
        if self.exceptions.is_empty() {
            return self.entries;
        }
        self.entries.sort_unstable();
        let as_set = |ranges: &mut dyn Iterator<Item = &AddressRange>| -> Set {
            ranges.map(|range| (range.first, range.last)).collect()
        };
        let hole = |exception: &AddressRange| {
            let start = self
                .entries
                .partition_point(|entry| (entry.family, entry.first) < (exception.family, exception.first));
            let from_start = self.entries[start..].iter();
            let near = from_start
                .take_while(|entry| entry.family == exception.family && entry.first <= exception.last);
            let inside = as_set(&mut near.filter(|entry| entry.last <= exception.last));
            Set::range(exception.first, exception.last).without(&inside)
        };
        let mut members = Vec::new();
        for family in Family::BOTH {
            let holes =
                Set::union(self.exceptions.iter().filter(|exception| exception.family == family).map(hole));
            let left =
                as_set(&mut self.entries.iter().filter(|entry| entry.family == family)).without(&holes);
            members.extend(left.ranges().iter().map(|&(first, last)| AddressRange { family, first, last }));
        }
        members
    }
}
