//! Choosing how to write each part of a key or a value.
//!
//! BTF tells sizes and names, but seldom that something is an address. So names are taken as hints too. A
//! wrong guess changes only what is shown: every form reads back as the same bytes, and a field of an
//! address's size takes an address whatever it is shown as.

use xdpfit_world::{DataType, Field, MapDef, Shape, Storage};

/// The words of a name that speak for an address, besides any with `addr` in it.
#[rustfmt::skip]
const ADDRESS_WORDS: [&str; 22] = [
    "ip", "ips", "ipv4", "ip4", "ipv6", "ip6", "v4", "v6", "vip", "vips", "sip", "dip", "src", "dst", "source",
    "dest", "destination", "gateway", "gw", "nexthop", "network", "netmask",
];

/// Those that speak against one, and win.
#[rustfmt::skip]
const NUMBER_WORDS: [&str; 26] = [
    "count", "cnt", "len", "length", "port", "ports", "id", "idx", "index", "ifindex", "packets", "pkts", "bytes",
    "proto", "protocol", "flags", "seq", "ack", "cookie", "spi", "teid", "vni", "label", "hash", "csum", "type",
];

/// How some bytes are written.
#[derive(Clone, Debug)]
pub struct Format {
    pub(super) size: usize,
    pub(super) form: Form,
}

#[derive(Clone, Debug)]
pub(super) enum Form {
    /// Of at most eight bytes.
    Number {
        is_signed: bool,
        is_big_endian: bool,
    },
    Bool,
    Enum(Vec<(String, i64)>),
    /// IPv4, IPv6 or Ethernet, by its size.
    Address,
    /// A trie's key as `ADDRESS/LENGTH`. It can also be given in this other form.
    Prefix(Box<Format>),
    Text,
    Hex,
    List(Box<Format>),
    /// The members of a struct or a union, with those of its anonymous members.
    Record(Vec<Member>),
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub(super) name: String,
    pub(super) bit_offset: usize,
    /// The width, if it is a bit field.
    pub(super) bit_width: Option<usize>,
    pub(super) format: Format,
}

const UNSIGNED: Form = Form::Number { is_signed: false, is_big_endian: false };

/// What the name of a field, or of the map, suggests.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hint {
    Address,
    Number,
    None,
}

impl Hint {
    fn of(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let words = || name.split(|c: char| !c.is_ascii_alphanumeric());
        if words().any(|word| NUMBER_WORDS.contains(&word)) {
            Self::Number
        } else if name.contains("addr") || words().any(|word| ADDRESS_WORDS.contains(&word)) {
            Self::Address
        } else {
            Self::None
        }
    }
}

fn is_big_endian(data_type: &DataType) -> bool {
    matches!(data_type.name.trim_start_matches('_'), "be16" | "be32" | "be64" | "in_addr_t" | "in_port_t")
}

impl Format {
    pub(super) fn of_key(def: &MapDef) -> Self {
        let is_indexed = matches!(def.kind.storage(), Storage::Array | Storage::Slots);
        let declared = def.key_type();
        // A key of four or sixteen plain bytes is seldom anything but an address.
        let hint = match declared.map(|key| &key.shape) {
            _ if is_indexed => Hint::Number,
            Some(Shape::Array(element)) if element.size == 1 => Hint::Address,
            _ if declared.is_some_and(is_big_endian) => Hint::None,
            _ => Hint::of(&def.name),
        };
        let format = declared.map_or_else(|| Self::untyped(def.key_size), |key| Self::new(key, hint));
        let has_only_address = !matches!(&format.form, Form::Record(members) if members.len() > 2);
        if def.kind.storage() == Storage::Trie && matches!(def.key_size, 8 | 20) && has_only_address {
            return Self { size: format.size, form: Form::Prefix(format.into()) };
        }
        format
    }

    pub(super) fn of_value(def: &MapDef) -> Self {
        def.value_type().map_or_else(|| Self::untyped(def.value_size), |value| Self::new(value, Hint::None))
    }

    fn untyped(size: u32) -> Self {
        Self { size: size as usize, form: if matches!(size, 1 | 2 | 4 | 8) { UNSIGNED } else { Form::Hex } }
    }

    fn new(data_type: &DataType, hint: Hint) -> Self {
        let DataType { name, size, shape, .. } = data_type;
        let fits_number = (1..=8).contains(size);
        let form = match shape {
            _ if is_address(data_type, hint) => Form::Address,
            Shape::Unsigned | Shape::Signed if fits_number => {
                Form::Number { is_signed: *shape == Shape::Signed, is_big_endian: is_big_endian(data_type) }
            }
            Shape::Bool if fits_number => Form::Bool,
            Shape::Enum(variants) if fits_number => Form::Enum(variants.clone()),
            Shape::Array(element) if element.name == "char" && element.size == 1 => Form::Text,
            Shape::Array(element) if element.size > 1 && size % element.size == 0 => {
                Form::List(Self::new(element, hint).into())
            }
            Shape::Struct(fields) | Shape::Union(fields) => match &fields[..] {
                // Rust wraps one value in a tuple struct or a cell.
                [only]
                    if only.data_type.size == *size
                        && (only.name == "__0" || name.contains("UnsafeCell")) =>
                {
                    return Self::new(&only.data_type, hint);
                }
                [] => Form::Hex,
                _ => Form::Record(members(fields, *size as usize)),
            },
            _ => Form::Hex,
        };
        Self { size: *size as usize, form }
    }
}

fn is_address(data_type: &DataType, hint: Hint) -> bool {
    match (&data_type.shape, data_type.size, &*data_type.name) {
        (_, 4, "in_addr" | "Ipv4Addr") | (_, 16, "in6_addr" | "Ipv6Addr") | (_, 6, "ether_addr") => true,
        (Shape::Unsigned, 4, _) if is_big_endian(data_type) => hint != Hint::Number,
        // Rust programs keep an address in a `u32` in either byte order.
        (Shape::Unsigned, 4 | 16, name) => hint == Hint::Address && !matches!(name, "u32" | "u128"),
        (Shape::Array(element), 6, _) => {
            element.size == 1 && (element.name != "char" || hint == Hint::Address)
        }
        (Shape::Array(element), 4 | 16, _) if matches!(element.shape, Shape::Unsigned) => {
            element.name != "char"
                && (hint == Hint::Address || (hint == Hint::None && is_big_endian(element)))
        }
        _ => false,
    }
}

/// Those of `fields` that lie within `size` bytes.
fn members(fields: &[Field], size: usize) -> Vec<Member> {
    let mut members = Vec::new();
    for Field { name, bit_offset, bit_width, data_type, .. } in fields {
        let (bit_offset, bit_width) = (*bit_offset as usize, bit_width.map(|width| width as usize));
        let mut format =
            Format::new(data_type, if bit_width.is_some() { Hint::Number } else { Hint::of(name) });
        let bits = bit_width.unwrap_or(8 * format.size);
        let is_placed = match bit_width {
            Some(width) => (1..=8).contains(&format.size) && width <= 8 * format.size,
            None => bit_offset % 8 == 0,
        };
        if bits == 0 || !is_placed || bit_offset + bits > 8 * size {
            continue;
        }
        match &mut format.form {
            Form::Record(inner) if name.is_empty() && bit_width.is_none() => members.extend(
                inner.drain(..).map(|member| Member { bit_offset: bit_offset + member.bit_offset, ..member }),
            ),
            _ if name.is_empty() => {}
            _ => members.push(Member { name: name.clone(), bit_offset, bit_width, format }),
        }
    }
    members
}

impl Member {
    /// Its bytes, out of those of its record. A bit field is widened to its type.
    pub(super) fn read(&self, record: &[u8]) -> Vec<u8> {
        let Some(width) = self.bit_width else {
            return record[self.bit_offset / 8..][..self.format.size].to_vec();
        };
        let bit = |index: usize| record[(self.bit_offset + index) / 8] >> ((self.bit_offset + index) % 8) & 1;
        let extension =
            if matches!(self.format.form, Form::Number { is_signed: true, .. }) { bit(width - 1) } else { 0 };
        let widened =
            (0..64).map(|index| u64::from(if index < width { bit(index) } else { extension }) << index);
        widened.sum::<u64>().to_le_bytes()[..self.format.size].to_vec()
    }

    /// Puts its `bytes` in its record. What a bit field has no room for is lost.
    pub(super) fn write(&self, bytes: &[u8], record: &mut [u8]) {
        let Some(width) = self.bit_width else {
            return record[self.bit_offset / 8..][..bytes.len()].copy_from_slice(bytes);
        };
        for index in 0..width {
            let (byte, shift) = (&mut record[(self.bit_offset + index) / 8], (self.bit_offset + index) % 8);
            *byte = *byte & !(1 << shift) | (bytes[index / 8] >> (index % 8) & 1) << shift;
        }
    }
}
