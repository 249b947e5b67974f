//! Reads a file of rules and the address lists that it names. The first fault is reported at its line.

mod ethtool;
mod fields;
mod flower;
mod list;
mod values;
mod words;

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::address::AddressRange;
use crate::conditions::End;
use crate::layout::Field;
use crate::policy::{Action, BlankList, Block, Policy, Rule, in_order};

const FORM: &str = "help: write lists as `addresses = [\"192.0.2.7\"]`, and start comments with `#`";
const BLOCK_KEYS: [&str; 5] = ["addresses", "address_files", "ports", "signature", "signature_hex"];
const RULE_KEYS: [&str; 10] = [
    "name",
    "action",
    "source",
    "source_files",
    "destination",
    "destination_files",
    "signature",
    "signature_hex",
    "flower",
    "ethtool",
];

const MAX_NAME_CHARS: usize = 100;

/// How many characters of a faulty entry are quoted.
const MAX_QUOTED: usize = 60;

/// Why a file of rules cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}:{line}: {problem}", file.display())]
#[non_exhaustive]
pub struct Error {
    /// The file of rules, or one of its address lists.
    pub file: PathBuf,
    /// Counted from 1.
    pub line: usize,
    /// What is wrong there.
    pub problem: String,
}

/// Gives the bytes of an address list, or a message that says why not.
type ReadList<'a> = &'a mut dyn FnMut(&Path) -> Result<Vec<u8>, String>;

impl Policy {
    /// Reads the `text` of the file at `path`. The address lists that it names are relative to that, and come from
    /// `read_list`.
    pub fn parse(text: &str, path: &Path, read_list: ReadList<'_>) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}');
        let line_starts = text.match_indices('\n').map(|(offset, _)| offset + 1).collect();
        Reader { text, path, line_starts, read_list, addresses: 0, blank_lists: Vec::new() }.policy()
    }
}

/// For rules that name no address list.
impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text, Path::new("rules"), &mut |path| Err(format!("cannot read {} here", path.display())))
    }
}

type Value<'a> = Spanned<DeValue<'a>>;

/// A string, or a number or boolean as its text.
struct Scalar {
    text: String,
    span: Range<usize>,
}

struct Reader<'a> {
    text: &'a str,
    path: &'a Path,
    /// Of every line but the first.
    line_starts: Vec<usize>,
    read_list: ReadList<'a>,
    /// How many have been read so far.
    addresses: usize,
    blank_lists: Vec<BlankList>,
}

impl Reader<'_> {
    fn policy(mut self) -> Result<Policy, Error> {
        let invalid = |error: toml::de::Error| {
            self.at(error.span().unwrap_or_default(), format_args!("{}\n{FORM}", error.message()))
        };
        let document = DeTable::parse(self.text).map_err(invalid)?.into_inner();
        self.check_version(&document)?;
        self.check_keys(&document, &["version", "default", "rule", "block"])?;
        // An export that failed leaves an empty file, which must not lift every rule.
        if ["default", "rule", "block"].iter().all(|&key| !document.contains_key(key)) {
            let problem =
                "there is no [block] table and no [[rule]]; to block nothing, write `[block]` alone";
            return Err(self.at(0..0, problem));
        }

        let mut policy = Policy::default();
        if let Some(default) = self.scalar(&document, "default")? {
            policy.default = self.parse(&default, values::action)?;
        }
        if let Some(rules) = document.get("rule") {
            policy.rules = self.rules(rules)?;
        }
        if let Some(block) = document.get("block") {
            policy.block = self.block(self.table(block, "[block]")?)?;
        }
        policy.blank_lists = self.blank_lists;
        Ok(policy)
    }

    fn check_version(&self, document: &DeTable<'_>) -> Result<(), Error> {
        let Some(version) = self.scalar(document, "version")? else { return Ok(()) };
        let is_new = ["default", "rule"].iter().any(|&key| document.contains_key(key));
        match &*version.text {
            "1" if is_new => Err(self.at(version.span, "`default` and [[rule]] need `version = 2`")),
            "1" | "2" => Ok(()),
            _ => Err(self.at(version.span, "this xdpfit reads only versions 1 and 2 of the rules")),
        }
    }

    fn block(&mut self, table: &DeTable<'_>) -> Result<Block, Error> {
        self.check_keys(table, &BLOCK_KEYS)?;
        let addresses = self.addresses(table, "addresses", "address_files", None)?.unwrap_or_default();
        let ports = self.scalars(table, "ports")?.unwrap_or_default();
        let ports =
            ports.iter().map(|port| self.parse(port, values::block_port)).collect::<Result<_, _>>()?;
        Ok(Block { addresses, ports, signature: self.signature(table)? })
    }

    fn rules(&mut self, list: &Value<'_>) -> Result<Vec<Rule>, Error> {
        let DeValue::Array(entries) = list.get_ref() else {
            return Err(self.at(list.span(), "start each rule with `[[rule]]`, in double brackets"));
        };
        if let Some(extra) = entries.get(Policy::MAX_RULES) {
            return Err(self.at(
                extra.span(),
                format_args!("this is one more than the limit of {} rules", Policy::MAX_RULES),
            ));
        }
        let (mut rules, mut names) = (Vec::new(), HashSet::new());
        for (index, entry) in entries.iter().enumerate() {
            let rule = self.rule(entry, index)?;
            if !names.insert(rule.name.clone()) {
                return Err(self.at(entry.span(), quote(&rule.name, "an earlier rule has this name")));
            }
            rules.push(rule);
        }
        Ok(rules)
    }

    fn rule(&mut self, entry: &Value<'_>, index: usize) -> Result<Rule, Error> {
        let table = self.table(entry, "[[rule]]")?;
        self.check_keys(
            table,
            &Vec::from_iter(RULE_KEYS.into_iter().chain(fields::ALL.map(|(key, _)| key))),
        )?;
        let mut rule = Rule {
            name: format!("rule-{}", index + 1),
            line: self.line(entry.span().start),
            ..Rule::default()
        };
        if let Some(name) = self.scalar(table, "name")? {
            (rule.name, rule.is_named) = (self.parse(&name, valid_name)?, true);
        }
        rule.action = self.action_and_lines(table, &mut rule)?.ok_or_else(|| {
            self.at(entry.span(), "this rule has no action; add `action = \"drop\"` or `action = \"pass\"`")
        })?;
        self.fields(table, &mut rule)?;
        for end in End::BOTH {
            let files = format!("{}_files", end.name());
            let addresses = self.addresses(table, end.name(), &files, Some((index, end as usize)))?;
            addresses.iter().for_each(|addresses| rule.conditions.require_addresses(end, addresses));
            rule.addresses[end as usize] = addresses;
        }
        rule.signature = self.signature(table)?;
        if rule.signature.is_some() {
            rule.conditions.require_link(|link| link.family.is_some());
        }
        Ok(rule)
    }

    /// Reads the keys that can give the action: `action` itself, and a line of another tool's syntax.
    fn action_and_lines(&self, table: &DeTable<'_>, rule: &mut Rule) -> Result<Option<Action>, Error> {
        let mut action = None;
        if let Some(scalar) = self.scalar(table, "action")? {
            action = Some(self.parse(&scalar, values::action)?);
        }
        for (key, syntax) in [("flower", flower::read as words::Syntax), ("ethtool", ethtool::read)] {
            let Some(line) = self.scalar(table, key)? else { continue };
            let own = syntax(&mut words::Words::new(&line.text), &mut rule.conditions);
            let own = own.map_err(|fault| self.within(&line, fault))?;
            if own.zip(action).is_some_and(|(own, other)| own != other) {
                return Err(self.at(line.span, "the rule has two actions, which differ"));
            }
            action = action.or(own);
            rule.written.push((key, vec![line.text.split_whitespace().collect::<Vec<_>>().join(" ")]));
        }
        Ok(action)
    }

    fn fields(&self, table: &DeTable<'_>, rule: &mut Rule) -> Result<(), Error> {
        let has_protocol =
            |rule: &Rule| rule.conditions.get(Field::Protocol).is_none_or(|set| !set.is_empty());
        for (key, form) in fields::ALL {
            let Some(scalars) = self.scalars(table, key)? else { continue };
            let texts = Vec::from_iter(scalars.iter().map(|scalar| scalar.text.trim().to_lowercase()));
            let had_protocol = has_protocol(rule);
            form.read(&texts, &mut rule.conditions).map_err(|(index, problem)| {
                self.at(scalars[index].span.clone(), quote(&scalars[index].text, problem))
            })?;
            if let Some(first) = scalars.first().filter(|_| had_protocol && !has_protocol(rule)) {
                return Err(self.at(first.span.clone(), format_args!("the rule's protocol has no `{key}`")));
            }
            rule.written.push((key, texts));
        }
        Ok(())
    }

    /// The addresses under the key `inline` and in the lists under `files`, or `None` if the table has neither.
    fn addresses(
        &mut self,
        table: &DeTable<'_>,
        inline: &str,
        files: &str,
        used_by: Option<(usize, usize)>,
    ) -> Result<Option<Vec<AddressRange>>, Error> {
        let (inline, files) = (self.scalars(table, inline)?, self.scalars(table, files)?);
        if inline.is_none() && files.is_none() {
            return Ok(None);
        }
        let mut addresses = Vec::new();
        for scalar in inline.iter().flatten() {
            self.addresses += 1;
            addresses.push(
                self.parse(scalar, |text| list::check_count(self.addresses).and_then(|()| text.parse()))?,
            );
        }
        for scalar in files.iter().flatten() {
            let path = self.path.parent().unwrap_or(self.path).join(&scalar.text);
            let bytes = (self.read_list)(&path).map_err(|problem| self.at(scalar.span.clone(), problem))?;
            // Only comments may have bytes that are not UTF-8, and nothing is lost of those.
            let text = String::from_utf8_lossy(&bytes);
            let listed = list::read(&text, &mut self.addresses);
            addresses.extend(listed.map_err(|(line, problem)| Error {
                file: path.clone(),
                line,
                problem,
            })?);
            if list::is_blank(&text) {
                self.blank_lists.push(BlankList { path, used_by });
            }
        }
        Ok(Some(in_order(addresses)))
    }

    fn signature(&self, table: &DeTable<'_>) -> Result<Option<Vec<u8>>, Error> {
        let [text, digits] = [self.scalar(table, "signature")?, self.scalar(table, "signature_hex")?];
        let from_text =
            text.map(|text| self.parse(&text, |text| values::signature(text.into()))).transpose()?;
        let Some(digits) = digits else { return Ok(from_text) };
        let from_digits = self.parse(&digits, values::hex_signature)?;
        if from_text.is_some_and(|from_text| from_text != from_digits) {
            return Err(
                self.at(digits.span, quote(&digits.text, "the filter holds one signature for each rule"))
            );
        }
        Ok(Some(from_digits))
    }

    fn table<'v, 'i>(&self, value: &'v Value<'i>, what: &str) -> Result<&'v DeTable<'i>, Error> {
        match value.get_ref() {
            DeValue::Table(table) => Ok(table),
            other => {
                Err(self
                    .at(value.span(), format_args!("invalid type: {}, expected {what}", other.type_str())))
            }
        }
    }

    fn check_keys(&self, table: &DeTable<'_>, known: &[&str]) -> Result<(), Error> {
        let unknown =
            table.keys().filter(|key| !known.contains(&&**key.get_ref())).min_by_key(|key| key.span().start);
        let Some(key) = unknown else { return Ok(()) };
        let mut problem =
            format!("unknown field `{}`, expected one of `{}`", key.get_ref(), known.join("`, `"));
        if ["version", "default"].contains(&&**key.get_ref()) {
            problem += "\nhelp: move it to the top of the file, above every table";
        }
        Err(self.at(key.span(), problem))
    }

    fn scalar(&self, table: &DeTable<'_>, key: &str) -> Result<Option<Scalar>, Error> {
        table.get(key).map(|value| self.as_scalar(value)).transpose()
    }

    /// A list, or one value that stands for a list of it.
    fn scalars(&self, table: &DeTable<'_>, key: &str) -> Result<Option<Vec<Scalar>>, Error> {
        let scalars = table.get(key).map(|value| match value.get_ref() {
            DeValue::Array(values) => values.iter().map(|value| self.as_scalar(value)).collect(),
            _ => Ok(vec![self.as_scalar(value)?]),
        });
        scalars.transpose()
    }

    fn as_scalar(&self, value: &Value<'_>) -> Result<Scalar, Error> {
        let text = match value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Boolean(truth) => Some(truth.to_string()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok().map(|number| number.to_string())
            }
            _ => None,
        };
        let invalid = || {
            self.at(
                value.span(),
                format_args!("invalid type: {}, expected a string", value.get_ref().type_str()),
            )
        };
        Ok(Scalar { text: text.ok_or_else(invalid)?, span: value.span() })
    }

    fn parse<T>(&self, scalar: &Scalar, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Error> {
        parse(&scalar.text).map_err(|problem| self.at(scalar.span.clone(), quote(&scalar.text, problem)))
    }

    /// Places the fault of one word of a line.
    fn within(&self, line: &Scalar, fault: words::Fault) -> Error {
        // The words are counted again in the file, where an escape or a line break may have moved them.
        let written = &self.text[line.span.clone()];
        let earlier = line.text[..fault.span.start].matches(&line.text[fault.span.clone()]).count();
        let found = written.match_indices(&line.text[fault.span.clone()]).nth(earlier);
        let offset = line.span.start + found.map_or(0, |(offset, _)| offset);
        let column = 1 + self.text[..offset].chars().rev().take_while(|&c| c != '\n').count();
        self.at(
            offset..offset,
            format_args!("column {column}: {}", quote(&line.text[fault.span], fault.problem)),
        )
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.line_starts.partition_point(|&start| start <= offset)
    }

    fn at(&self, span: Range<usize>, problem: impl Display) -> Error {
        Error { file: self.path.to_owned(), line: self.line(span.start), problem: problem.to_string() }
    }
}

fn valid_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) || name.contains(char::is_control) {
        return Err(format!("a name has 1 to {MAX_NAME_CHARS} characters, on one line"));
    }
    if name == Policy::DEFAULT_NAME {
        return Err("under this name the packets are counted that no rule matches".to_owned());
    }
    Ok(name.to_owned())
}

fn quote(entry: &str, problem: impl Display) -> String {
    let start: String = entry.chars().take(MAX_QUOTED).collect();
    format!("{start:?}{}: {problem}", if start.len() < entry.len() { "..." } else { "" })
}
