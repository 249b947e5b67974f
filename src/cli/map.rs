//! `xdpfit map`: the maps of a running program, by their names and their fields.

mod running;

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::json;
use xdpfit_loader::Interface;
use xdpfit_world::{Entry, MapDef};

use self::running::RunningMap;
use crate::cli::common::options::Format;
use crate::cli::common::output::{print_json, stdout, table};
use crate::cli::common::status::{Failure, Status};
use crate::cli::common::terminal::safe;
use crate::entries::{NamedEntry, Schema, Shown};

const EXAMPLES: &str = "\
Examples:
  xdpfit map list --iface eth0
  xdpfit map show counters --iface eth0
  xdpfit map set routes 192.0.2.0/24 'port=2 mac=02:00:5e:00:53:01' --iface eth0
  xdpfit map delete flows 'saddr=192.0.2.1 port=443' --iface eth0

A key or a value is a number, an address, a prefix, or NAME=VALUE for each field. hex:0a000001 gives its bytes.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// The network interface
    #[arg(long, value_name = "IF", global = true)]
    iface: Option<String>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t, global = true)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the maps, with their types and their fields
    List,
    /// Print the entries of one map, or of all
    Show {
        /// The map
        name: Option<String>,
        /// Print only the entry that a lookup of this key finds
        #[arg(allow_negative_numbers = true)]
        key: Option<String>,
        /// Also print an array's entries that are all zero
        #[arg(long)]
        zeros: bool,
    },
    /// Add an entry, or change the fields of one that are given
    Set {
        /// The map
        name: String,
        /// The entry's key
        #[arg(allow_negative_numbers = true)]
        key: String,
        /// Its value
        #[arg(required = true, allow_negative_numbers = true)]
        value: Vec<String>,
    },
    /// Remove an entry
    Delete {
        /// The map
        name: String,
        /// The entry's key
        #[arg(required = true, allow_negative_numbers = true)]
        key: Vec<String>,
    },
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let interface = Interface::find(&args.iface.context("say which interface, with --iface")?)?;
    let (attachments, iface) = (interface.attachments()?, interface.name());
    ensure!(!attachments.is_empty(), "{iface} has no XDP program\nhelp: attach one with `xdpfit load`");
    let maps = running::maps_of(&attachments)?;
    let find = |name: &str| running::find(&maps, name).with_context(|| iface.to_owned());
    match &args.action {
        Action::List => list(&maps, args.format)?,
        Action::Show { name: None, zeros, .. } => {
            let listed = maps.iter().filter(|map| map.has_entries());
            print(listed.map(|map| Ok((map, map.entries(*zeros)?))).collect::<Result<_>>()?, args.format)?;
        }
        Action::Show { name: Some(name), key, zeros } => {
            let map = find(name)?;
            let entries = match key {
                Some(text) => vec![map.look_up(&parse_key(map, text)?)?.ok_or_else(|| missing(map, text))?],
                None => map.entries(*zeros)?,
            };
            print(vec![(map, entries)], args.format)?;
        }
        Action::Set { name, key, value } => {
            let map = find(name)?;
            let entry = set(map, parse_key(map, key)?, &value.join(" "))?;
            print(vec![(map, vec![entry])], args.format)?;
        }
        Action::Delete { name, key } => delete(find(name)?, &key.join(" "), args.format)?,
    }
    Ok(Status::Success)
}

fn parse_key(map: &RunningMap<'_>, text: &str) -> Result<Vec<u8>> {
    map.schema.key.parse(text, None).with_context(|| format!("the key for `{}`", map.def.name))
}

fn missing(map: &RunningMap<'_>, key: &str) -> Failure {
    Failure(format!("`{}` has no entry for {key}", map.def.name))
}

/// Each CPU's copy of a value keeps the fields that are not given.
fn set(map: &RunningMap<'_>, key: Vec<u8>, text: &str) -> Result<Entry> {
    let old = map.exact(&key)?.map(|entry| entry.value);
    let copies = old.as_deref().map_or(vec![&[][..]], |value| map.copies(value));
    let mut value = Vec::new();
    for copy in copies {
        value.resize(value.len().next_multiple_of(8), 0);
        let new = map.schema.value.parse(text, Some(copy));
        value.extend(new.with_context(|| format!("the value for `{}`", map.def.name))?);
    }
    value.resize(old.map_or(value.len(), |old| old.len()), 0);
    map.update(&key, &value)?;
    Ok(Entry { key, value })
}

fn delete(map: &RunningMap<'_>, text: &str, format: Format) -> Result<()> {
    let MapDef { name, kind, .. } = &map.def;
    if kind.is_array() {
        bail!(
            "`{name}` is an array, whose entries always exist\nhelp: set the entry to zero with `xdpfit map set`"
        );
    }
    let entry = map.exact(&parse_key(map, text)?)?.ok_or_else(|| missing(map, text))?;
    map.delete(&entry.key)?;
    match format {
        Format::Json => print(vec![(map, vec![entry])], format),
        Format::Text => Ok(writeln!(
            stdout(),
            "{}",
            safe(&format!("deleted {} from {name}", map.schema.key.show(&entry.key)))
        )?),
    }
}

fn list(maps: &[RunningMap<'_>], format: Format) -> Result<()> {
    let outlines = |map: &RunningMap<'_>| {
        let Schema { key, value, .. } = &map.schema;
        [key.outline(), value.outline()]
    };
    let counts = maps.iter().map(|map| map.has_entries().then(|| Ok(map.entries(false)?.len())).transpose());
    let maps = maps.iter().zip(counts.collect::<Result<Vec<_>>>()?);
    if format == Format::Json {
        let rows = maps.map(|(map, count)| {
            let (MapDef { name, kind, key_size, value_size, max_entries, .. }, [key, value]) =
                (&map.def, outlines(map));
            json!({
                "name": name, "type": kind.to_string(), "key_size": key_size, "value_size": value_size,
                "max_entries": max_entries, "entries": count, "fields": { "key": key, "value": value },
            })
        });
        return print_json(&json!({ "maps": Vec::from_iter(rows) }));
    }
    let rows = maps.map(|(map, count)| {
        let [key, value] =
            outlines(map).map(|outline| if count.is_some() { outline.to_string() } else { String::new() });
        let (count, def) = (count.map(|count| count.to_string()).unwrap_or_default(), &map.def);
        [def.name.clone(), def.kind.to_string(), count, def.max_entries.to_string(), key, value]
    });
    Ok(write!(stdout(), "{}", table(["map", "type", "entries", "max", "key", "value"], 2..4, rows))?)
}

/// An entry. In a per-CPU map its value is the total, and each CPU's follows.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    entry: NamedEntry,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cpus: Vec<CpuValue>,
}

#[derive(Serialize)]
struct CpuValue {
    value: String,
    fields: Shown,
}

impl Row {
    fn new(map: &RunningMap<'_>, Entry { key, value }: Entry) -> Self {
        let (format, copies) = (&map.schema.value, map.copies(&value));
        if copies.len() == 1 {
            return Self {
                entry: map.schema.name(Entry { key, value: copies[0].to_vec() }),
                cpus: Vec::new(),
            };
        }
        let cpus = copies.iter().map(|copy| CpuValue { value: hex::encode(copy), fields: format.show(copy) });
        Self { entry: map.schema.name(Entry { key, value: format.total(&copies) }), cpus: cpus.collect() }
    }

    fn write(&self, out: &mut impl Write) -> Result<()> {
        let (key, value) = (&self.entry.fields.key, &self.entry.fields.value);
        let note = if self.cpus.is_empty() { "" } else { "  (all CPUs)" };
        writeln!(out, " {}", safe(&format!("{key}  ->  {value}{note}")))?;
        for (cpu, copy) in
            self.cpus.iter().enumerate().filter(|(_, copy)| copy.value.contains(|digit| digit != '0'))
        {
            writeln!(out, "     CPU {cpu}: {}", safe(&copy.fields.to_string()))?;
        }
        Ok(())
    }
}

fn print(maps: Vec<(&RunningMap<'_>, Vec<Entry>)>, format: Format) -> Result<()> {
    let rows = |(map, entries): (&RunningMap<'_>, Vec<Entry>)| {
        (map.def.name.clone(), Vec::from_iter(entries.into_iter().map(|entry| Row::new(map, entry))))
    };
    let maps = BTreeMap::from_iter(maps.into_iter().map(rows));
    if format == Format::Json {
        return print_json(&BTreeMap::from([("maps", maps)]));
    }
    let mut out = BufWriter::new(stdout());
    for (name, rows) in maps {
        writeln!(out, "map {}{}", safe(&name), if rows.is_empty() { ": no entries" } else { "" })?;
        rows.iter().try_for_each(|row| row.write(&mut out))?;
    }
    Ok(out.flush()?)
}
