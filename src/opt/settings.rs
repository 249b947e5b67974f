//! What a loader would write to a `const volatile` variable before loading, and what the host would tell a
//! program of where it runs.

use std::str::FromStr;

use xdpfit_bpf::{Program, Variable};
use xdpfit_offload::rewrite;

use super::names::quoted;

/// A value, written `NAME=VALUE`. The name is a variable's, `variable.member`, `ingress_ifindex`,
/// `rx_queue_index` or `cpu`. The value is a number, `true`, `false`, or `hex:BYTES`.
#[derive(Clone, Debug)]
pub struct Setting {
    name: String,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    /// Stored in the host's byte order.
    Number(i128),
    Bytes(Vec<u8>),
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
        let value = Value::parse(&value.trim().to_ascii_lowercase());
        let value = value.ok_or(
            "the value must be a number such as 80, -1 or 0x50, true, false, or bytes such as hex:0a000001",
        )?;
        Ok(Self { name: name.trim().to_owned(), value })
    }
}

/// A decimal or hexadecimal number in lower case.
pub(super) fn parse_number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or_else(|| text.parse().ok(), |digits| u64::from_str_radix(digits, 16).ok())
}

impl Value {
    fn parse(text: &str) -> Option<Self> {
        if let Some(digits) = text.strip_prefix("hex:") {
            return hex::decode(digits).ok().map(Self::Bytes);
        }
        let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
        let magnitude = text.parse::<bool>().map(u64::from).ok().or_else(|| parse_number(digits))?;
        Some(Self::Number(sign * i128::from(magnitude)))
    }

    fn encode(&self, size: usize) -> Result<Vec<u8>, String> {
        let bits = 8 * size;
        match *self {
            Self::Bytes(ref bytes) if bytes.len() == size => Ok(bytes.clone()),
            Self::Bytes(ref bytes) => Err(format!("it has {size} bytes, not {}", bytes.len())),
            Self::Number(_) if !matches!(size, 1 | 2 | 4 | 8) => {
                Err(format!("it has {size} bytes, so give them as hex:BYTES"))
            }
            Self::Number(number) if (-(1 << (bits - 1))..1 << bits).contains(&number) => {
                Ok(number.to_le_bytes()[..size].to_vec())
            }
            Self::Number(number) => Err(format!("{number} does not fit its {bits} bits")),
        }
    }

    fn word(&self) -> Result<u32, String> {
        Ok(self.encode(4)?.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)))
    }
}

/// Changes the read-only data of `programs`, which are of the object that has `variables`, or else `options`.
pub(super) fn apply(
    settings: &[Setting],
    variables: &[Variable],
    programs: &mut [Program],
    options: &mut rewrite::Options,
) -> Result<(), String> {
    let is_read_only =
        |variable: &&Variable| programs[0].maps[variable.map.index()].constant_data().is_some();
    let constants = Vec::from_iter(variables.iter().filter(is_read_only));
    for Setting { name, value } in settings {
        let outcome = match (find(name, &constants, variables), &**name) {
            (Ok(variable), _) => programs.iter_mut().try_for_each(|program| write(program, variable, value)),
            (_, "ingress_ifindex" | "ifindex") => {
                value.word().map(|index| options.interface_index = Some(index))
            }
            (_, "rx_queue_index") => value.word().map(|index| options.queue_index = index),
            (_, "cpu") => value.word().map(|cpu| options.cpu = cpu),
            (Err(reason), _) => Err(reason),
        };
        outcome.map_err(|reason| format!("cannot set `{name}`: {reason}"))?;
    }
    Ok(())
}

fn write(program: &mut Program, variable: &Variable, value: &Value) -> Result<(), String> {
    let map = &mut program.maps[variable.map.index()];
    let mut data = map.constant_data().unwrap_or_default().to_vec();
    let bytes = data.get_mut(variable.bytes.clone()).ok_or("it lies outside its section")?;
    bytes.copy_from_slice(&value.encode(bytes.len())?);
    map.data = Some(data.into());
    Ok(())
}

fn find<'a>(name: &str, constants: &[&'a Variable], variables: &[Variable]) -> Result<&'a Variable, String> {
    if let Some(variable) = constants.iter().find(|variable| variable.name == name) {
        return Ok(variable);
    }
    if variables.iter().any(|variable| variable.name == name) {
        return Err("it is writable; declare it `const volatile`".to_owned());
    }
    // A name with a dot is a member, or is the compiler's own, such as a format of bpf_printk.
    let whole = name.rsplit_once('.').map(|(whole, _)| whole);
    let is_sibling = |name: &&str| name.rsplit_once('.').map(|(whole, _)| whole) == whole;
    let siblings = quoted(constants.iter().map(|variable| &*variable.name).filter(is_sibling));
    whole.map(|whole| find(whole, constants, variables)).transpose()?;
    Err(match (whole, siblings.is_empty()) {
        (Some(whole), true) => format!("`{whole}` has no members that can be set"),
        (Some(_), false) => format!("the members that can be set are {siblings}"),
        (None, true) => "there are no read-only variables".to_owned(),
        (None, false) => format!("the read-only variables are {siblings}"),
    })
}
