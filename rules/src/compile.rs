//! Turns rules into the filter's settings and entries.
//!
//! The program's work follows the fields that the rules use, not their number (Lakshman and Stiliadis, SIGCOMM 1998):
//!
//! 1. [`terms`]: each rule becomes a set of values for each of its fields, and an outcome.
//! 2. [`classes`]: each field's values are cut into classes, within which the same rules match.
//! 3. [`prefixes`]: a search leads from a value to its class.
//! 4. Each class gets a vector, with a bit for each rule that it does not rule out. The program intersects them.
//!
//! A rule with one field needs no bit, and a field that has only such rules no vectors.

mod classes;
mod prefixes;
mod terms;

use std::collections::BTreeSet;

use xdpfit_bpf::Program;
use xdpfit_world::{Contents, Entry};

use self::classes::{Class, Classes, Member};
use self::prefixes::Segment;
use self::terms::Term;
use crate::address::Family;
use crate::conditions::{End, FieldId};
use crate::counters::Counters;
use crate::layout::protocol::SCTP;
use crate::layout::{
    CHUNK_WORDS, Field, Flag, IPV4_SEARCH, IPV6_SEARCH, MAC_SEARCH, MAX_INTERSECTED, MAX_SIGNATURES, NO_BYTE,
    NUMBER_SEARCH, RANK_SHIFT, SCAN_DEPTH, SETTING_WORDS, SIGNATURE_BYTES, SIGNATURE_WORDS, SWITCHED, Search,
    Setting, SignatureWord, UNLISTED, bit_tag, prefix_tag, selector,
};
use crate::policy::Policy;
use crate::set::Set;
use crate::table::{Rows, Side, Table};

const CHUNK_BITS: usize = 64 * CHUNK_WORDS;
/// Each costs every packet a lookup for each field.
const MAX_CHUNKS: usize = 12;
const MAX_ENTRIES: usize = 4_000_000;

/// Tables are preallocated, so small rules get small ones.
const MIN_CAPACITY: usize = 1024;
const MIN_COUNTER_ENTRIES: u32 = 128;

/// The limit that a set of rules goes past.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain them")]
pub enum Limit {
    #[error("the rules have {0} different signatures, and the limit is {MAX_SIGNATURES}")]
    Signatures(usize),
    #[error("{0} rules combine one signature with other fields, and the limit is {CHUNK_BITS}")]
    RulesWithSignature(usize),
    #[error("{0} rules combine several fields, and the limit is {max}; merge some, since a field takes a list", max = MAX_CHUNKS * CHUNK_BITS)]
    CombinedRules(usize),
    #[error(
        "the rules combine {0} fields, and the limit is {MAX_INTERSECTED}; a mask that is no prefix makes a field of each byte"
    )]
    Fields(usize),
    #[error("the rules need more than the limit of {MAX_ENTRIES} entries")]
    Entries,
}

/// What the filter needs to follow a set of rules.
#[derive(Clone, Debug)]
pub struct Compiled {
    settings: [u32; SETTING_WORDS],
    /// By [`Table`].
    tables: [Rows; 4],
    counter_entries: u32,
}

/// Compiles `policy`, whose rules add to these `counters`. The same input always gives the same result.
pub fn compile(policy: &Policy, counters: &Counters) -> Result<Compiled, Limit> {
    let (terms, fallback) = terms::of(policy, counters);
    let mut compiled = Compiled {
        settings: [0; SETTING_WORDS],
        tables: Table::ALL.map(Rows::new),
        counter_entries: counters.entries(),
    };
    compiled.settings[Setting::Fallback as usize] = fallback;
    compiled.enable_first_bytes(&terms);
    if !compiled.try_only_port(&terms, fallback) {
        let bits = compiled.assign_bits(&terms)?;
        compiled.add_fields(&terms, &bits)?;
    }
    if policy.is_only_block() && compiled.reads(Field::Source4) {
        // Version 1 kept both families in one map, with IPv4 mapped into IPv6.
        compiled.enable(Flag::MappedSources);
    }
    compiled.tables.iter_mut().for_each(Rows::sort);
    Ok(compiled)
}

impl Compiled {
    /// The name of the map of one word that says which [`Side`] is in force.
    pub const SWITCH: &str = "rules_switch";
    /// The name of the map of [`Counters`].
    pub const COUNTERS: &str = "rules_counters";
    /// How many bytes of a payload are searched for a signature.
    pub const SCAN_DEPTH: usize = SCAN_DEPTH as usize;
    const SETTINGS: &str = ".rodata.rules";

    /// The entries of a table, with both sides equal.
    pub fn rows(&self, table: Table) -> &Rows {
        &self.tables[table as usize]
    }

    /// Whether the program reads the switch. If not, it takes another program to change sides.
    pub fn is_switched(&self) -> bool {
        self.rows(Table::Ports).is_empty() && self.tables.iter().any(|rows| !rows.is_empty())
    }

    /// The settings, for a program that starts on `side`.
    pub fn settings(&self, side: Side) -> Vec<u32> {
        let mut settings = self.settings.to_vec();
        settings[Setting::Side as usize] = match self.tables.iter().all(Rows::is_empty) {
            true => 0,
            false if self.is_switched() => SWITCHED,
            false => side as u32,
        };
        settings
    }

    /// The filter's `program` with the settings frozen, and with maps that have some room to spare.
    pub fn specialize(&self, mut program: Program, side: Side) -> Program {
        for map in &mut program.maps {
            if let Some(table) = Table::ALL.into_iter().find(|table| table.name() == map.name) {
                let needed = self.rows(table).len();
                map.max_entries =
                    if needed == 0 { 1 } else { (needed + needed / 8).next_multiple_of(MIN_CAPACITY) as u32 };
            } else if map.name == Self::COUNTERS {
                map.max_entries = (self.counter_entries * 3 / 2).next_multiple_of(MIN_COUNTER_ENTRIES);
            } else if map.name == Self::SETTINGS {
                map.data = Some(self.settings(side).into_iter().flat_map(u32::to_le_bytes).collect());
            }
        }
        program
    }

    /// The entries of every table that has any, by name.
    pub fn contents(&self) -> Contents {
        let entries = |table: Table| {
            let ((keys, values), def) = (self.rows(table).to_bytes(), table.def(0));
            let pairs = keys.chunks(def.key_size as usize).zip(values.chunks(def.value_size as usize));
            (def.name, pairs.map(|(key, value)| Entry { key: key.to_vec(), value: value.to_vec() }).collect())
        };
        Table::ALL.into_iter().filter(|&table| !self.rows(table).is_empty()).map(entries).collect()
    }

    fn enable(&mut self, flag: Flag) {
        self.settings[Setting::Flags as usize] |= flag as u32;
    }

    fn read(&mut self, field: impl Into<FieldId>) {
        self.settings[Setting::Read as usize] |= 1 << field.into().0;
    }

    fn reads(&self, field: Field) -> bool {
        self.settings[Setting::Read as usize] & 1 << field as u32 != 0
    }

    fn enable_first_bytes(&mut self, terms: &[Term<'_>]) {
        const FIELDS: [Field; 6] =
            [Field::IcmpType, Field::IcmpCode, Field::Data0, Field::Data1, Field::Data2, Field::Data3];
        let sctp_ports = Set::range(SCTP << 16, SCTP << 16 | 0xffff);
        let needs_them = |(field, set): (&FieldId, &Set)| {
            field.is(&FIELDS) || (field.is(&End::BOTH.map(End::port)) && set.overlaps(&sctp_ports))
        };
        if terms.iter().flat_map(|term| &term.conditions.0).any(needs_them) {
            self.enable(Flag::FirstBytes);
        }
    }

    /// If the terms all ask for nothing but a port, and the same one, gives each port an entry of its own.
    fn try_only_port(&mut self, terms: &[Term<'_>], fallback: u32) -> bool {
        let has_context = terms.iter().any(|term| term.conditions.get(Field::Link).is_some());
        let keys_of = |port| {
            Some((
                port,
                terms.iter().map(|term| term.port_keys(port, has_context)).collect::<Option<Vec<_>>>()?,
            ))
        };
        let Some((port, keys)) =
            End::BOTH.map(End::port).into_iter().find_map(keys_of).filter(|_| !terms.is_empty())
        else {
            return false;
        };
        self.enable(Flag::OnlyPort);
        self.read(port);
        if has_context {
            self.enable(Flag::PortContext);
            self.read(Field::Link);
        }
        let members =
            Vec::from_iter(terms.iter().map(|term| Member { outcome: term.outcome, bit: None }).zip(&keys));
        let segments = Classes::new(false, 0).cut(&members, u32::MAX.into());
        for pair in segments.windows(2).filter(|pair| pair[0].value != UNLISTED) {
            let difference = (pair[0].value % (1 << RANK_SHIFT)) ^ fallback;
            for key in pair[0].start as u32..pair[1].start as u32 {
                // The port stays in the packet's byte order.
                let key = u32::from((key as u16).swap_bytes()) << 16 | key >> 16;
                self.tables[Table::Ports as usize].push(&[key], [difference, 0]);
            }
        }
        true
    }

    /// Returns the bit of each term that needs one. Those with a signature have a chunk for each signature.
    fn assign_bits(&mut self, terms: &[Term<'_>]) -> Result<Vec<Option<usize>>, Limit> {
        let signatures = BTreeSet::from_iter(terms.iter().filter_map(|term| term.signature));
        if signatures.len() > MAX_SIGNATURES {
            return Err(Limit::Signatures(signatures.len()));
        }
        let (mut bits, mut chunks) = (vec![None; terms.len()], 0);
        for (group, signature) in [None].into_iter().chain(signatures.into_iter().map(Some)).enumerate() {
            let combined = Vec::from_iter(
                (0..terms.len())
                    .filter(|&index| terms[index].signature == signature && terms[index].is_combined()),
            );
            match signature {
                None if combined.len() > MAX_CHUNKS * CHUNK_BITS => {
                    return Err(Limit::CombinedRules(combined.len()));
                }
                None => {}
                Some(_) if combined.len() > CHUNK_BITS => {
                    return Err(Limit::RulesWithSignature(combined.len()));
                }
                Some(bytes) => {
                    let alone = terms.iter().find(|term| term.signature == signature && !term.is_combined());
                    let chunk = if combined.is_empty() { 0 } else { chunks as u32 + 1 };
                    self.set_signature(group - 1, bytes, alone.map_or(0, |term| term.outcome), chunk);
                }
            }
            for (bit, &index) in (chunks * CHUNK_BITS..).zip(&combined) {
                bits[index] = Some(bit);
                let key =
                    [bit_tag((bit / CHUNK_BITS) as u32, (bit % CHUNK_BITS / 32) as u32), 1 << (bit % 32)];
                self.tables[Table::Narrow as usize].push(&key, [terms[index].outcome, 0]);
            }
            chunks += combined.len().div_ceil(CHUNK_BITS);
        }
        // A byte has no search, so even alone it needs a vector for its outcome.
        let has_byte = terms.iter().flat_map(Term::fields).any(FieldId::is_byte);
        self.settings[Setting::Chunks as usize] = chunks.max(has_byte.into()) as u32;
        Ok(bits)
    }

    fn set_signature(&mut self, number: usize, bytes: &[u8], outcome: u32, chunk: u32) {
        let settings = &mut self.settings[Setting::Signatures as usize + number * SIGNATURE_WORDS..];
        settings[SignatureWord::Length as usize] = bytes.len() as u32;
        settings[SignatureWord::Outcome as usize] = outcome;
        settings[SignatureWord::Chunk as usize] = chunk;
        for (start, bytes) in
            [(SignatureWord::Pattern, bytes), (SignatureWord::Mask, &[0xff; SIGNATURE_BYTES][..bytes.len()])]
        {
            let mut window = [0; SIGNATURE_BYTES];
            window[SIGNATURE_BYTES - bytes.len()..].copy_from_slice(bytes);
            for (setting, &word) in settings[start as usize..].iter_mut().zip(window.as_chunks().0) {
                *setting = u32::from_le_bytes(word);
            }
        }
    }

    fn add_fields(&mut self, terms: &[Term<'_>], bits: &[Option<usize>]) -> Result<(), Limit> {
        let fields = BTreeSet::from_iter(terms.iter().flat_map(Term::fields));
        let mut intersected =
            BTreeSet::from_iter(terms.iter().filter(|term| term.is_combined()).flat_map(Term::fields));
        intersected.extend(fields.iter().filter(|field| field.is_byte()));
        if intersected.len() > MAX_INTERSECTED {
            return Err(Limit::Fields(intersected.len()));
        }
        self.settings[Setting::Selectors as usize] = intersected.len() as u32;
        for (position, field) in (1..).zip(&intersected) {
            self.settings[Setting::Positions as usize + field.0 as usize] = position;
        }

        let vector_words = self.settings[Setting::Chunks as usize] as usize * CHUNK_WORDS;
        for field in fields {
            let members = |field: FieldId| {
                let members =
                    terms.iter().zip(bits).map(|(term, &bit)| (Member { outcome: term.outcome, bit }, term));
                Vec::from_iter(
                    members.filter_map(|(member, term)| Some((member, term.conditions.get(field)?))),
                )
            };
            // A term that does not ask for the field is in every class's vector.
            let mut indifferent = vec![0; vector_words];
            for bit in terms
                .iter()
                .zip(bits)
                .filter(|(term, _)| term.conditions.get(field).is_none())
                .filter_map(|(_, &bit)| bit)
            {
                indifferent[bit / 64] |= 1 << (bit % 64);
            }
            let mut classes = Classes::new(intersected.contains(&field), vector_words);
            if field.is_byte() {
                let segments = classes.cut(&members(field), NO_BYTE.into());
                self.add_byte(field, &segments, &classes, &indifferent);
                continue;
            }
            for (searched, width, search) in searches(field) {
                let segments = classes.cut(&members(searched.into()), u128::MAX >> (128 - width));
                self.add_search(searched, &segments, width, search)?;
            }
            if intersected.contains(&field) {
                self.check_entries(2 * classes.iter().count() * vector_words / CHUNK_WORDS)?;
                classes
                    .iter()
                    .for_each(|(class, name)| self.add_vector(selector(field.0, name), class, &indifferent));
            }
        }
        Ok(())
    }

    fn add_byte(&mut self, field: FieldId, segments: &[Segment], classes: &Classes, indifferent: &[u64]) {
        if field.is_address_byte() {
            self.enable(Flag::WholeAddresses);
        } else if field.is(&[Field::Link]) {
            self.read(field);
        }
        for (class, name) in classes.iter() {
            let is_in_class = |&value: &u32| {
                segments[segments.partition_point(|segment| segment.start <= value.into()) - 1].value == name
            };
            (0..=NO_BYTE)
                .filter(is_in_class)
                .for_each(|value| self.add_vector(selector(field.0, value), class, indifferent));
        }
    }

    fn add_search(
        &mut self,
        field: Field,
        segments: &[Segment],
        width: u32,
        search: Search,
    ) -> Result<(), Limit> {
        if matches!(segments, [Segment { value: UNLISTED, .. }]) {
            return Ok(());
        }
        self.read(field);
        if FieldId::from(field).family().is_some() {
            self.read(Field::Link);
        }
        let rows = &mut self.tables[if width == 32 { Table::Narrow } else { Table::Wide } as usize];
        prefixes::build(segments, width, search, &mut |prefixes::Entry { nibbles, bits, best, rope }| {
            let tag = prefix_tag(field, nibbles);
            // The program shifts each half of a wide key by itself.
            let low_bits = (4 * nibbles).saturating_sub(64);
            let (high, low) = (bits >> low_bits, bits % (1 << low_bits));
            match width {
                _ if rows.len() > MAX_ENTRIES => {}
                32 => rows.push(&[tag, bits as u32], [best, rope]),
                _ => rows.push(
                    &[tag, 0, high as u32, (high >> 32) as u32, low as u32, (low >> 32) as u32],
                    [best, rope],
                ),
            }
        });
        self.check_entries(0)
    }

    fn add_vector(&mut self, selector: u32, class: &Class, indifferent: &[u64]) {
        let vector = Vec::from_iter(
            class.bits.iter().zip(indifferent).map(|(matching, indifferent)| matching | indifferent),
        );
        for (chunk, bits) in (0..).zip(vector.chunks(CHUNK_WORDS)) {
            let outcome = if chunk == 0 { class.outcome } else { 0 };
            self.tables[Table::Vectors as usize].push_vector(selector, chunk, bits, outcome);
        }
    }

    /// Whether there is room for the entries so far, and for `more`.
    fn check_entries(&self, more: usize) -> Result<(), Limit> {
        if self.tables.iter().map(Rows::len).sum::<usize>() + more > MAX_ENTRIES {
            Err(Limit::Entries)
        } else {
            Ok(())
        }
    }
}

/// The searches that lead to the classes of `field`, each with the width of its key.
fn searches(field: FieldId) -> Vec<(Field, u32, Search)> {
    const NUMBERS: [Field; 6] = [
        Field::SourcePort,
        Field::DestinationPort,
        Field::EtherType,
        Field::Length,
        Field::OuterTag,
        Field::InnerTag,
    ];
    let of_end = |end: End| match field {
        _ if field.is(&[end.mac()]) => vec![(end.mac(), 128, MAC_SEARCH)],
        _ if field.is(&[end.address(Family::V4)]) => {
            vec![(end.address(Family::V4), 32, IPV4_SEARCH), (end.address(Family::V6), 128, IPV6_SEARCH)]
        }
        _ => Vec::new(),
    };
    let numbers =
        NUMBERS.into_iter().filter(|&number| field.is(&[number])).map(|number| (number, 32, NUMBER_SEARCH));
    End::BOTH.into_iter().flat_map(of_end).chain(numbers).collect()
}
