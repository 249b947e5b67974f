//! From bytes to fields.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use serde::{Serialize, Serializer};

use super::format::{Form, Format};
use super::parse::HEX_PREFIX;
use super::path;

/// A key or a value by its fields. It is displayed as [`Format::parse`] reads it, and serialized as
/// [`read`](super::read) does. Its names come from an object, and may hold anything.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shown {
    /// An integer.
    Number(i128),
    /// A truth value.
    Bool(bool),
    /// An address, a prefix, the name of an enum's value, a string, or hex.
    Text(String),
    /// An array.
    List(Vec<Shown>),
    /// A struct or a union.
    Record(Vec<(String, Shown)>),
}

pub(super) fn number(bytes: &[u8], is_signed: bool, is_big_endian: bool) -> i128 {
    let append = |number: i128, &byte: &u8| number << 8 | i128::from(byte);
    let unsigned =
        if is_big_endian { bytes.iter().fold(0, append) } else { bytes.iter().rev().fold(0, append) };
    let unused = 128 - 8 * bytes.len();
    if is_signed { unsigned << unused >> unused } else { unsigned }
}

fn address(bytes: &[u8]) -> String {
    match (<[u8; 4]>::try_from(bytes), <[u8; 16]>::try_from(bytes)) {
        (Ok(octets), _) => IpAddr::from(octets).to_string(),
        (_, Ok(octets)) => IpAddr::from(octets).to_string(),
        _ => Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(":"),
    }
}

/// The string in `bytes`, if it can be typed and only zeros follow it.
fn plain_text(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok()?.trim_end_matches('\0');
    let is_plain = |c: char| (c.is_ascii_graphic() || c == ' ') && c != '"';
    (text.chars().all(is_plain) && !text.starts_with(HEX_PREFIX)).then_some(text)
}

impl Format {
    /// The fields of `bytes`.
    pub fn show(&self, bytes: &[u8]) -> Shown {
        let marked_hex = || Shown::Text(format!("{HEX_PREFIX}{}", hex::encode(bytes)));
        match &self.form {
            _ if bytes.len() != self.size => marked_hex(),
            &Form::Number { is_signed, is_big_endian } => {
                Shown::Number(number(bytes, is_signed, is_big_endian))
            }
            Form::Bool => match number(bytes, false, false) {
                truth @ (0 | 1) => Shown::Bool(truth == 1),
                other => Shown::Number(other),
            },
            Form::Enum(variants) => {
                let is_it = |(_, value): &&(String, i64)| value.to_le_bytes().starts_with(bytes);
                let name = variants.iter().find(is_it).map(|(name, _)| Shown::Text(name.clone()));
                name.unwrap_or(Shown::Number(number(bytes, false, false)))
            }
            Form::Address => Shown::Text(address(bytes)),
            Form::Prefix(_) => {
                Shown::Text(format!("{}/{}", address(&bytes[4..]), number(&bytes[..4], false, false)))
            }
            Form::Text => plain_text(bytes).map_or_else(marked_hex, |text| Shown::Text(text.to_owned())),
            Form::Hex => Shown::Text(hex::encode(bytes)),
            Form::List(element) => {
                Shown::List(bytes.chunks(element.size).map(|bytes| element.show(bytes)).collect())
            }
            Form::Record(members) => Shown::Record(
                members
                    .iter()
                    .map(|member| (member.name.clone(), member.format.show(&member.read(bytes))))
                    .collect(),
            ),
        }
    }

    /// The fields, each with a word for what it takes in place of a value. A list has that and its length.
    pub fn outline(&self) -> Shown {
        Shown::Text(match (&self.form, self.size) {
            (Form::Record(members), _) => {
                return Shown::Record(
                    members.iter().map(|it| (it.name.clone(), it.format.outline())).collect(),
                );
            }
            (Form::List(element), size) => {
                return Shown::List(vec![
                    element.outline(),
                    Shown::Text(format!("x{}", size / element.size)),
                ]);
            }
            (Form::Number { is_big_endian: true, .. }, size) => format!("be{}", 8 * size),
            (&Form::Number { is_signed, .. }, size) => {
                format!("{}{}", if is_signed { 's' } else { 'u' }, 8 * size)
            }
            (Form::Bool, _) => "bool".to_owned(),
            (Form::Enum(_), _) => "enum".to_owned(),
            (Form::Address, 4) => "IPv4".to_owned(),
            (Form::Address, 16) => "IPv6".to_owned(),
            (Form::Address, _) => "MAC".to_owned(),
            (Form::Prefix(_), size) => format!("IPv{}/LENGTH", if size == 8 { 4 } else { 6 }),
            (Form::Text, size) => format!("text({size})"),
            (Form::Hex, size) => format!("hex({size})"),
        })
    }

    /// The values of several CPUs as one: each unsigned number is their sum, and the rest is that of the first
    /// CPU that has anything there.
    pub fn total(&self, values: &[&[u8]]) -> Vec<u8> {
        let used = values.iter().find(|value| value.iter().any(|&byte| byte != 0));
        let mut total = used.map_or_else(|| vec![0; self.size], |value| value.to_vec());
        match &self.form {
            Form::Number { is_big_endian: false, .. } => {
                let sum: i128 = values.iter().map(|value| number(value, false, false)).sum();
                total.copy_from_slice(&sum.to_le_bytes()[..self.size]);
            }
            Form::List(element) => {
                for (index, place) in total.chunks_mut(element.size).enumerate() {
                    let parts = values.iter().map(|value| &value[index * element.size..][..element.size]);
                    place.copy_from_slice(&element.total(&Vec::from_iter(parts)));
                }
            }
            Form::Record(members) => {
                for member in members.iter().filter(|member| member.bit_width.is_none()) {
                    let parts = Vec::from_iter(values.iter().map(|value| member.read(value)));
                    member.write(
                        &member.format.total(&Vec::from_iter(parts.iter().map(Vec::as_slice))),
                        &mut total,
                    );
                }
            }
            _ => {}
        }
        total
    }
}

impl Shown {
    /// Each field in which `other` is not the same: its path, this value and the other.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<(String, &'a Self, &'a Self)> {
        let parts = |whole: &'a Self| match whole {
            Self::List(items) => {
                Vec::from_iter(items.iter().enumerate().map(|(at, item)| (at.to_string(), item)))
            }
            Self::Record(fields) => Vec::from_iter(fields.iter().map(|(name, value)| (name.clone(), value))),
            _ => Vec::new(),
        };
        let (ours, theirs) = (parts(self), parts(other));
        if ours.is_empty() || theirs.is_empty() {
            return Vec::from_iter((self != other).then(|| (String::new(), self, other)));
        }
        let within = |((name, ours), (_, theirs)): ((String, &'a Self), (String, &'a Self))| {
            ours.differences(theirs)
                .into_iter()
                .map(move |(inner, ours, theirs)| (path(&name, &inner), ours, theirs))
        };
        ours.into_iter().zip(theirs).flat_map(within).collect()
    }

    fn write(&self, f: &mut Formatter<'_>, is_nested: bool) -> fmt::Result {
        let separator = |index| if index == 0 { "" } else { " " };
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Bool(truth) => truth.fmt(f),
            Self::Text(text) if text.is_empty() || text.contains(super::syntax::is_separator) => {
                write!(f, "\"{text}\"")
            }
            Self::Text(text) => f.write_str(text),
            Self::List(items) => {
                f.write_str("[")?;
                for (index, item) in items.iter().enumerate() {
                    f.write_str(separator(index))?;
                    item.write(f, true)?;
                }
                f.write_str("]")
            }
            Self::Record(fields) => {
                let has_braces = is_nested || fields.is_empty();
                f.write_str(if has_braces { "{" } else { "" })?;
                for (index, (name, value)) in fields.iter().enumerate() {
                    write!(f, "{}{name}=", separator(index))?;
                    value.write(f, true)?;
                }
                f.write_str(if has_braces { "}" } else { "" })
            }
        }
    }
}

impl Display for Shown {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write(f, false)
    }
}

impl Serialize for Shown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            &Self::Number(number) if number < 0 => serializer.serialize_i64(number as i64),
            &Self::Number(number) => serializer.serialize_u64(number as u64),
            Self::Bool(truth) => truth.serialize(serializer),
            Self::Text(text) => text.serialize(serializer),
            Self::List(items) => items.serialize(serializer),
            Self::Record(fields) => serializer.collect_map(fields.iter().map(|(name, value)| (name, value))),
        }
    }
}
