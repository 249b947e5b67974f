//! `--set NAME=VALUE`: what a loader would write to a `const volatile` variable before loading.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use xdpfit_bpf::{Program, Variable};

#[derive(Clone, Debug)]
pub(crate) struct Setting {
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

impl Value {
    fn parse(text: &str) -> Option<Self> {
        if let Some(digits) = text.strip_prefix("hex:") {
            return hex::decode(digits).ok().map(Self::Bytes);
        }
        let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
        let magnitude = match (text.parse::<bool>(), digits.strip_prefix("0x")) {
            (Ok(truth), _) => truth.into(),
            (_, Some(digits)) => u64::from_str_radix(digits, 16).ok()?,
            (_, None) => digits.parse().ok()?,
        };
        Some(Self::Number(sign * i128::from(magnitude)))
    }

    fn encode(&self, size: usize) -> Result<Vec<u8>> {
        match *self {
            Self::Bytes(ref bytes) if bytes.len() == size => Ok(bytes.clone()),
            Self::Bytes(ref bytes) => bail!("it has {size} bytes, not {}", bytes.len()),
            Self::Number(number) => {
                ensure!(matches!(size, 1 | 2 | 4 | 8), "it has {size} bytes, so give them as hex:BYTES");
                let bits = 8 * size;
                ensure!(
                    (-(1 << (bits - 1))..1 << bits).contains(&number),
                    "{number} does not fit its {bits} bits"
                );
                Ok(number.to_le_bytes()[..size].to_vec())
            }
        }
    }
}

/// Changes the read-only data of `programs`, which are of the object that has `variables`.
pub(super) fn apply(settings: &[Setting], variables: &[Variable], programs: &mut [Program]) -> Result<()> {
    for program in programs {
        let constants = Vec::from_iter(
            variables.iter().filter(|variable| program.maps[variable.map.index()].constant_data().is_some()),
        );
        for Setting { name, value } in settings {
            let cannot_set = || format!("cannot set `{name}`");
            let variable = find(name, &constants, variables).with_context(cannot_set)?;
            let map = &mut program.maps[variable.map.index()];
            let mut data = map.constant_data().unwrap_or_default().to_vec();
            let bytes = data
                .get_mut(variable.bytes.clone())
                .context("it lies outside its section")
                .with_context(cannot_set)?;
            bytes.copy_from_slice(&value.encode(bytes.len()).with_context(cannot_set)?);
            map.data = Some(data.into());
        }
    }
    Ok(())
}

fn find<'a>(name: &str, constants: &[&'a Variable], variables: &[Variable]) -> Result<&'a Variable> {
    if let Some(variable) = constants.iter().find(|variable| variable.name == name) {
        return Ok(variable);
    }
    ensure!(
        variables.iter().all(|variable| variable.name != name),
        "it is writable; declare it `const volatile`"
    );
    // A name with a dot is a member, or is the compiler's own, such as a format of bpf_printk.
    let whole = name.rsplit_once('.').map(|(whole, _)| whole);
    let is_sibling = |variable: &Variable| variable.name.rsplit_once('.').map(|(whole, _)| whole) == whole;
    let names = Vec::from_iter(
        constants
            .iter()
            .filter(|variable| is_sibling(variable))
            .map(|variable| format!("`{}`", variable.name)),
    );
    if let Some(whole) = whole {
        find(whole, constants, variables)?;
        ensure!(!names.is_empty(), "`{whole}` has no members that can be set");
        bail!("the members that can be set are {}", names.join(", "));
    }
    ensure!(!names.is_empty(), "there are no read-only variables");
    bail!("the read-only variables are {}", names.join(", "))
}
