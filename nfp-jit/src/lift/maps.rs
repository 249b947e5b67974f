//! Map helpers and atomic adds, and the rules that the card's counters impose.
//!
//! The atomic unit is big-endian, so a word of a value that is ever added to is kept byte-reversed, and
//! its adds are not ordered with reads. Such a word may not be loaded, and an update may only clear it.

use std::collections::BTreeMap;

use xdpfit_bpf::{AtomicOp, Insn, MapDef, MapId, MapKind, OnCard, Program, Reg, Slot, Width};
use xdpfit_verifier_sim::{Facts, Kinds, Region, SlotFacts};

use super::Lifter;
use crate::Error;
use crate::analysis::Scope;
use crate::carrier::MapUse;
use crate::ir::{Graph, Helper, MapRef, Op, Value};
use crate::opt::sweep::{self, Keep};

/// The longest key, value or event record that is passed as words, whatever a profile allows.
pub(super) const MAX_ARGUMENT_BYTES: u32 = 248;

pub(super) fn is_sometimes_value(kinds: Kinds) -> bool {
    kinds.may_be(Kinds::MAP_VALUE) && kinds != Kinds::MAP_VALUE
}

/// The words of map values that an access may touch, as bits. Maps with longer values are refused anyway.
fn touched_words(
    facts: &SlotFacts,
    base: Reg,
    offset: i32,
    bytes: u32,
) -> impl Iterator<Item = (MapId, u64)> {
    facts.targets(base).flat_map(move |target| {
        let map = if let Region::MapValue(map) = target.region { Some(map) } else { None };
        let (offset, bytes) = (i64::from(offset), i64::from(bytes));
        let starts = (target.min..=target.max.min(MAX_ARGUMENT_BYTES.into()))
            .filter(move |&start| map.is_some() && target.bits.contains(start as u64));
        let words = starts.flat_map(move |start| (start + offset) / 4..=(start + offset + bytes - 1) / 4);
        words.filter_map(move |word| Some((map?, 1u64.checked_shl(word.try_into().ok()?)?)))
    })
}

/// How the program uses each map.
pub(crate) struct Usage(BTreeMap<MapId, MapUse>);

impl Usage {
    /// Starts with the counters, which must be known before any load is lifted.
    pub(super) fn new(program: &Program, facts: &Facts) -> Self {
        let mut usage = Self(BTreeMap::new());
        for (slot, insn) in program.code.iter() {
            if let Insn::Atomic { width, base, offset, .. } = insn
                && let Some(facts) = facts.joined(slot).filter(|facts| facts.kinds(base) == Kinds::MAP_VALUE)
            {
                for (map, word) in touched_words(facts, base, offset.into(), width.size().bytes()) {
                    usage.of(map).counters |= word;
                }
            }
        }
        usage
    }

    fn of(&mut self, map: MapId) -> &mut MapUse {
        self.0.entry(map).or_insert(MapUse { map, loaded: 0, counters: 0, set: 0 })
    }

    pub(super) fn into_list(self, defs: &[MapDef]) -> Vec<MapUse> {
        // The greatest offset and the greatest size of an event's data may come from different paths.
        let within_value = |used: MapUse| {
            let words = defs[used.map.index()].value_size.div_ceil(4).min(63);
            MapUse { loaded: used.loaded & ((1 << words) - 1), ..used }
        };
        self.0.into_values().map(within_value).collect()
    }
}

/// What can be checked only once the program is in SSA form.
#[derive(Default)]
pub(crate) struct Obligations {
    /// The old values of atomic adds, which nothing may need.
    fetched: Vec<(Slot, Value)>,
    /// Updates, each with the position of an operand that goes to a counter and so must be zero.
    cleared: Vec<(Slot, Value, usize)>,
}

impl Obligations {
    pub(super) fn needs_stack_values(&self) -> bool {
        !self.fetched.is_empty() || !self.cleared.is_empty()
    }

    pub(crate) fn check(&self, graph: &Graph) -> Result<(), Error> {
        if !self.needs_stack_values() {
            return Ok(());
        }
        let refusal = |slot: Slot, what: &str| Err(Error::Unsupported { slot, what: what.to_owned() });
        let needed = sweep::needed(graph, &sweep::Incoming::new(graph), Keep::Effects);
        if let Some(&(slot, _)) = self.fetched.iter().find(|&&(_, value)| needed[value]) {
            return refusal(slot, "using the old value of an atomic add");
        }
        let mut not_cleared = None;
        Scope::new(graph, &graph.flow()).walk(graph, |scope, value| {
            for &(slot, _, position) in self.cleared.iter().filter(|&&(_, call, _)| call == value) {
                if scope.bounds(graph, graph.nodes[value].args[position]).max != 0 {
                    not_cleared = Some(slot);
                }
            }
        });
        not_cleared.map_or(Ok(()), |slot| {
            refusal(slot, "an update that may set an atomic counter to something other than zero")
        })
    }
}

impl Lifter<'_> {
    /// Records a load from a map value.
    pub(super) fn note_load(&mut self, base: Reg, offset: i32, bytes: u32) -> Result<(), Error> {
        for (map, word) in touched_words(self.facts(), base, offset, bytes) {
            self.maps.of(map).loaded |= word;
            if self.maps.of(map).counters & word != 0 {
                return Err(self.unsupported("loading a word of a map value that is also an atomic counter"));
            }
        }
        Ok(())
    }

    pub(super) fn map_id(&mut self, map: MapId) -> Value {
        self.maps.of(map);
        let is_wide = self.request.program.maps[map.index()].kind.on_card() == OnCard::OnHost;
        self.out.add(Op::MapId(MapRef { map, is_wide }), &[])
    }

    /// The id of the map in `reg`, which is one of `maps`. It need not be kept in a register if it is known.
    pub(super) fn id_in(&mut self, reg: Reg, maps: &[MapId]) -> Value {
        let [id, _] = self.read(reg);
        match *maps {
            [only] if !matches!(self.out.graph.nodes[id].op, Op::MapId(_)) => self.map_id(only),
            _ => id,
        }
    }

    /// An atomic operation on a map value.
    pub(super) fn count(
        &mut self,
        width: Width,
        op: AtomicOp,
        base: Reg,
        offset: i16,
        src: Reg,
    ) -> Result<(), Error> {
        let AtomicOp::Add { fetch } = op else {
            return Err(self.unsupported("an atomic operation on a map value other than an add"));
        };
        let ([low, high], addend) = (self.read(base), self.read(src));
        let low = self.out.offset(low, i32::from(offset) as u32);
        let halves = width.bits() as usize / 32;
        self.out.add(Op::AtomicAdd, &[&[low, high], &addend[..halves]].concat());
        if fetch {
            let old = self.out.add(Op::Fetched, &[]);
            self.obligations.fetched.push((self.slot, old));
            self.write(src, [old; 2]);
        }
        Ok(())
    }

    /// The maps that `reg` may be.
    pub(super) fn maps_in(&self, reg: Reg) -> Result<Vec<MapId>, Error> {
        let map = |region| {
            if let Region::Map(map) = region { Ok(map) } else { Err(self.unsupported("a map of maps")) }
        };
        self.facts().targets(reg).map(|target| map(target.region)).collect()
    }

    fn check_table(&self, map: &MapDef) -> Result<(), Error> {
        let limits = &self.request.profile.maps;
        let is_offered =
            (map.kind == MapKind::HASH && limits.hash) || (map.kind == MapKind::ARRAY && limits.array);
        let name = &map.name;
        self.require(is_offered && !map.is_global_data(), format!("the {} map `{name}`", map.kind))?;
        let entry_size =
            u64::from(map.key_size).next_multiple_of(8) + u64::from(map.value_size).next_multiple_of(8);
        let fits = map.key_size <= limits.max_key_size.min(MAX_ARGUMENT_BYTES)
            && map.value_size <= limits.max_value_size.min(MAX_ARGUMENT_BYTES)
            && entry_size <= limits.max_entry_size.into();
        self.require(
            fits,
            format!("the {}-byte keys and {}-byte values of map `{name}`", map.key_size, map.value_size),
        )
    }

    /// Lookup, update or delete. The key and value are passed as words, wherever the program had them.
    pub(super) fn map_helper(&mut self, make: fn(u8, u8) -> Helper) -> Result<(), Error> {
        let maps = self.maps_in(Reg::R1)?;
        let defs = || maps.iter().map(|map| &self.request.program.maps[map.index()]);
        defs().try_for_each(|map| self.check_table(map))?;
        let mut helpers = defs().map(|map| make(map.key_size as u8, map.value_size as u8));
        let helper = helpers.next().filter(|&first| helpers.all(|other| other == first));
        let helper = helper.ok_or_else(|| self.unsupported("one call for maps of different sizes"))?;

        let mut args = vec![self.packet_length(), self.id_in(Reg::R1, &maps)];
        self.load_words(Reg::R2, helper.key_bytes().unwrap_or(0), &mut args)?;
        let value_start = args.len();
        if let Helper::Update { value_bytes, .. } = helper {
            self.load_words(Reg::R3, value_bytes, &mut args)?;
        }
        self.stack.key_words = self.stack.key_words.max(args.len() as u16 - 2);
        let value_words = (1u64 << (args.len() - value_start)) - 1;
        let mut to_clear = 0;
        for &map in &maps {
            let used = self.maps.of(map);
            used.set |= value_words & !used.counters;
            to_clear |= used.counters;
        }
        let counters: Vec<usize> =
            (value_start..args.len()).filter(|at| to_clear >> (at - value_start) & 1 != 0).collect();
        if let Helper::Update { .. } = helper {
            args.extend(self.read(Reg::R4));
        }
        let call = self.call_firmware(helper, &args)?;
        self.obligations.cleared.extend(counters.into_iter().map(|position| (self.slot, call, position)));
        Ok(())
    }

    pub(super) fn load_words(&mut self, base: Reg, bytes: u8, words: &mut Vec<Value>) -> Result<(), Error> {
        for offset in (0..bytes).step_by(4) {
            words.push(self.load_bytes(base, offset.into(), (bytes - offset).min(4).into())?);
        }
        Ok(())
    }
}
