//! Rules as text again. A listing is a file of version 2 that names no other file, and reads back as the same rules.

use std::fmt::Display;

use crate::conditions::End;
use crate::layout::protocol::TCP;
use crate::policy::{Block, Policy, Rule};

impl Policy {
    /// Every rule and address, in TOML.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = 2\ndefault = \"{}\"\n", self.default);
        for rule in &self.rules {
            match rule.is_named {
                true => text += &format!("\n[[rule]]\nname = {}\n", string(&rule.name)),
                false => text += &format!("\n[[rule]] # {}\n", rule.name),
            }
            text.extend(rule.keys().iter().map(|line| format!("{line}\n")));
            for (end, addresses) in End::BOTH.into_iter().zip(&rule.addresses) {
                text.extend(addresses.as_ref().map(|addresses| long_list(end.name(), addresses)));
            }
        }
        let Block { addresses, ports, signature } = &self.block;
        if self.block != Block::default() {
            text += "\n[block]\n";
            text += &long_list("addresses", addresses);
            text += &long_list("ports", &Vec::from_iter(ports.iter().map(block_port)));
            text.extend(signature.as_deref().map(|signature| signature_key(signature) + "\n"));
        }
        text
    }
}

impl Rule {
    /// Each `key = value` but its name and addresses.
    pub(crate) fn keys(&self) -> Vec<String> {
        let written = self.written.iter().map(|(key, values)| match &values[..] {
            [value] => format!("{key} = {}", string(value)),
            _ => format!("{key} = [{}]", Vec::from_iter(values.iter().map(|value| string(value))).join(", ")),
        });
        let action = format!("action = \"{}\"", self.action);
        [action].into_iter().chain(written).chain(self.signature.as_deref().map(signature_key)).collect()
    }
}

pub(crate) fn block_port(&(protocol, first, last): &(u8, u16, u16)) -> String {
    let protocol = if u32::from(protocol) == TCP { "tcp" } else { "udp" };
    if first == last { format!("{protocol}/{first}") } else { format!("{protocol}/{first}-{last}") }
}

fn signature_key(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) if text.chars().all(|c| c.is_ascii_graphic() || c == ' ') => {
            format!("signature = {}", string(text))
        }
        _ => format!("signature_hex = \"{}\"", hex::encode(bytes)),
    }
}

fn string(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// For values that need no escapes.
fn long_list(key: &str, values: &[impl Display]) -> String {
    match values {
        [] => format!("{key} = []\n"),
        [value] => format!("{key} = [\"{value}\"]\n"),
        _ => format!(
            "{key} = [\n{}]\n",
            String::from_iter(values.iter().map(|value| format!("  \"{value}\",\n")))
        ),
    }
}
