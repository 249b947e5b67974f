//! From fields to bytes.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Map, Value};

use super::format::{Form, Format, Member};
use super::{FieldError, syntax};

/// Marks the bytes themselves, where a field is expected.
pub(super) const HEX_PREFIX: &str = "hex:";

type Parsed<T = ()> = Result<T, FieldError>;

impl Format {
    /// The bytes for a line such as `address=192.0.2.1 port=80`. Fields that it leaves out are as in `base`,
    /// or else zero.
    pub fn parse(&self, text: &str, base: Option<&[u8]>) -> Parsed<Vec<u8>> {
        self.encode(&syntax::parse(text)?, base)
    }

    pub(super) fn encode(&self, value: &Value, base: Option<&[u8]>) -> Parsed<Vec<u8>> {
        let mut bytes = base.unwrap_or_default().to_vec();
        bytes.resize(self.size, 0);
        self.write(value, &mut bytes)?;
        Ok(bytes)
    }

    fn write(&self, value: &Value, bytes: &mut [u8]) -> Parsed {
        if let Some(digits) = value.as_str().and_then(|text| text.strip_prefix(HEX_PREFIX)) {
            return write_hex(digits, bytes);
        }
        match (&self.form, value) {
            (Form::Record(members), Value::Object(fields)) => write_fields(members, fields, bytes),
            (Form::Record(members), _) if members.len() == 1 => members[0].assign(value, bytes),
            (Form::Record(members), _) => {
                Err(FieldError::new(format!("expected its fields: {}", names(members))))
            }
            (Form::List(element), Value::Array(items)) => write_items(element, items, bytes),
            (Form::List(element), Value::Object(fields)) => write_by_index(element, fields, bytes),
            (Form::Hex | Form::Text | Form::Address, Value::Array(items)) => {
                let byte = Format { size: 1, form: Form::Number { is_signed: false, is_big_endian: false } };
                write_items(&byte, items, bytes)
            }
            (Form::Prefix(_), Value::String(text)) => write_prefix(text.trim(), bytes),
            (Form::Prefix(other), _) => other.write(value, bytes),
            (Form::Text, Value::String(text)) => write_text(text, bytes),
            (_, Value::String(text)) => self.write_word(text.trim(), bytes),
            (_, Value::Number(_) | Value::Bool(_)) if !matches!(self.form, Form::Text | Form::Hex) => {
                self.write_word(&value.to_string(), bytes)
            }
            _ => Err(FieldError::new(format!("expected {}", self.description()))),
        }
    }

    fn write_word(&self, word: &str, bytes: &mut [u8]) -> Parsed {
        let unexpected = || FieldError::new(format!("expected {}, found `{word}`", self.description()));
        if let Some(address) = address(word) {
            let is_possible =
                address.len() == bytes.len() && !matches!(self.form, Form::Bool | Form::Enum(_));
            return is_possible.then(|| bytes.copy_from_slice(&address)).ok_or_else(unexpected);
        }
        let (is_signed, is_big_endian, named) = match &self.form {
            &Form::Number { is_signed, is_big_endian } => (is_signed, is_big_endian, None),
            Form::Address if self.size == 4 => (false, false, None),
            Form::Bool => (false, false, word.to_ascii_lowercase().parse::<bool>().ok().map(i64::from)),
            Form::Enum(variants) => {
                (false, false, by_name(variants, word, |(name, _)| name).map(|&(_, value)| value))
            }
            Form::Hex if word.chars().all(|c| c.is_ascii_hexdigit()) => return write_hex(word, bytes),
            _ => return Err(unexpected()),
        };
        if let Some(value) = named {
            bytes.copy_from_slice(&value.to_le_bytes()[..self.size]);
            return Ok(());
        }
        let swapped = argument_of("htons", word).or_else(|| argument_of("htonl", word));
        let number = integer(swapped.unwrap_or(word)).ok_or_else(unexpected)?;
        let bits = 8 * self.size;
        let range = if is_signed { -(1 << (bits - 1))..1 << (bits - 1) } else { 0..1i128 << bits };
        if !range.contains(&number) {
            return Err(FieldError::new(format!(
                "{number} is not between {} and {}",
                range.start,
                range.end - 1
            )));
        }
        bytes.copy_from_slice(&number.to_le_bytes()[..self.size]);
        if is_big_endian || swapped.is_some() {
            bytes.reverse();
        }
        Ok(())
    }

    fn description(&self) -> String {
        match (&self.form, self.size) {
            (Form::Number { .. }, _) => "a number".to_owned(),
            (Form::Bool, _) => "`true` or `false`".to_owned(),
            (Form::Enum(variants), _) => {
                format!("a number or one of {}", listed(variants.iter().map(|(name, _)| name)))
            }
            (Form::Address, 4) => "an IPv4 address".to_owned(),
            (Form::Address, 16) => "an IPv6 address".to_owned(),
            (Form::Address, _) => "a MAC address".to_owned(),
            (Form::Text, _) => "a string".to_owned(),
            (Form::List(element), size) => format!("a list of up to {} values", size / element.size),
            (_, size) => format!("{size} bytes in hex"),
        }
    }
}

impl Member {
    fn assign(&self, value: &Value, record: &mut [u8]) -> Parsed {
        let bytes =
            self.format.encode(value, Some(&self.read(record))).map_err(|error| error.within(&self.name))?;
        self.write(&bytes, record);
        match self.bit_width {
            Some(width) if self.read(record) != bytes => {
                Err(FieldError::new(format!("it has only {width} bits")).within(&self.name))
            }
            _ => Ok(()),
        }
    }
}

/// The one with exactly this name, or else in another letter case.
fn by_name<'a, T>(things: &'a [T], wanted: &str, name: impl Fn(&T) -> &String) -> Option<&'a T> {
    let exact = things.iter().find(|thing| name(thing) == wanted);
    exact.or_else(|| things.iter().find(|thing| name(thing).eq_ignore_ascii_case(wanted)))
}

fn listed<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(names.take(40).map(|name| format!("`{name}`"))).join(", ")
}

fn names(members: &[Member]) -> String {
    listed(members.iter().map(|member| &member.name))
}

/// For the path `a.b`, the name `a` and the value `{b: value}`.
fn nested<'a>(path: &'a str, value: &Value) -> (&'a str, Value) {
    match path.split_once('.') {
        Some((name, rest)) => (name, Map::from_iter([(rest.to_owned(), value.clone())]).into()),
        None => (path, value.clone()),
    }
}

fn write_fields(members: &[Member], fields: &Map<String, Value>, bytes: &mut [u8]) -> Parsed {
    let find = |name: &str| by_name(members, name, |member| &member.name);
    let mut given = Vec::new();
    for (path, value) in fields {
        // The name of a function's static variable has a dot of its own.
        let (name, value) = if find(path).is_some() { (&**path, value.clone()) } else { nested(path, value) };
        let unknown = || FieldError::new(format!("there is no field `{name}`; there are {}", names(members)));
        given.push((find(name).ok_or_else(unknown)?, value));
    }
    given.iter().try_for_each(|(member, value)| member.assign(value, bytes))?;
    // The members of a union overlap, and a later one must not undo an earlier.
    let written = bytes.to_vec();
    for (member, value) in &given {
        member.assign(value, bytes)?;
        if *bytes != written {
            let problem =
                "another member of its union gives the same bytes another value; give only one of them";
            return Err(FieldError::new(problem).within(&member.name));
        }
    }
    Ok(())
}

fn write_items(element: &Format, items: &[Value], bytes: &mut [u8]) -> Parsed {
    let room = bytes.len() / element.size;
    if items.len() > room {
        return Err(FieldError::new(format!("it has room for {room} values, not {}", items.len())));
    }
    let mut places = items.iter().zip(bytes.chunks_mut(element.size)).enumerate();
    places.try_for_each(|(index, (item, place))| {
        element.write(item, place).map_err(|error| error.within(&index.to_string()))
    })
}

fn write_by_index(element: &Format, fields: &Map<String, Value>, bytes: &mut [u8]) -> Parsed {
    let room = bytes.len() / element.size;
    for (path, value) in fields {
        let (index, value) = nested(path, value);
        let place = index.parse().ok().and_then(|index| bytes.chunks_mut(element.size).nth(index));
        let place =
            place.ok_or_else(|| FieldError::new(format!("`{index}` is not an index below {room}")))?;
        element.write(&value, place).map_err(|error| error.within(index))?;
    }
    Ok(())
}

fn write_hex(digits: &str, bytes: &mut [u8]) -> Parsed {
    let size = bytes.len();
    hex::decode_to_slice(digits, bytes)
        .map_err(|_| FieldError::new(format!("expected {size} bytes, as {} hex digits", 2 * size)))
}

fn write_text(text: &str, bytes: &mut [u8]) -> Parsed {
    let (size, length) = (bytes.len(), text.len());
    bytes.fill(0);
    let place = bytes
        .get_mut(..length)
        .ok_or_else(|| FieldError::new(format!("it has room for {size} bytes, not {length}")))?;
    place.copy_from_slice(text.as_bytes());
    Ok(())
}

/// An address alone is a prefix of its whole length.
fn write_prefix(text: &str, bytes: &mut [u8]) -> Parsed {
    let (length_bytes, data) = bytes.split_at_mut(4);
    let (most, family) = (8 * data.len() as u32, if data.len() == 4 { "IPv4" } else { "IPv6" });
    let (start, length) =
        text.split_once('/').map_or((text, Some(most)), |(start, length)| (start, length.parse().ok()));
    let parsed = address(start)
        .filter(|address| address.len() == data.len())
        .zip(length.filter(|&length| length <= most));
    let (start, length) =
        parsed.ok_or_else(|| FieldError::new(format!("expected an {family} prefix, found `{text}`")))?;
    length_bytes.copy_from_slice(&length.to_le_bytes());
    data.copy_from_slice(&start);
    Ok(())
}

/// `X` in `function(X)`.
fn argument_of<'a>(function: &str, word: &'a str) -> Option<&'a str> {
    let (name, rest) = word.split_once('(')?;
    rest.strip_suffix(')').filter(|_| name.eq_ignore_ascii_case(function))
}

/// The bytes of an address, in network order. `ntohl(ADDRESS)` is in the host's.
fn address(word: &str) -> Option<Vec<u8>> {
    if let Some(inner) = argument_of("ntohl", word) {
        return Some(inner.parse::<Ipv4Addr>().ok()?.to_bits().to_le_bytes().to_vec());
    }
    match word.parse() {
        Ok(IpAddr::V4(address)) => Some(address.octets().to_vec()),
        Ok(IpAddr::V6(address)) => Some(address.octets().to_vec()),
        Err(_) => {
            let octet = |digits: &str| {
                hex::decode(digits).ok().filter(|bytes| bytes.len() == 1).map(|bytes| bytes[0])
            };
            word.split([':', '-']).map(octet).collect::<Option<Vec<_>>>().filter(|octets| octets.len() == 6)
        }
    }
}

/// Decimal, or hexadecimal after `0x`. Digits with a zero in front are more likely meant as bytes.
fn integer(word: &str) -> Option<i128> {
    let (sign, digits) = word.strip_prefix('-').map_or((1, word), |digits| (-1, digits));
    let magnitude = match digits.strip_prefix("0x").or_else(|| digits.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok()?,
        None if digits.len() > 1 && digits.starts_with('0') => return None,
        None => digits.parse().ok()?,
    };
    Some(sign * i128::from(magnitude))
}
