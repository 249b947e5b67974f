//! Ports: the changes that user space can notice.
//!
//! All programs of an object are first lifted for a [`Survey`] of what they do with each map. From that, each
//! port in turn decides whether it applies to a map, changes the map's definition, and tells the user. The
//! decisions are a [`Porting`], which then rewrites the code in every attempt at every program.

mod change;
pub(crate) mod counters;
pub(crate) mod events;
mod flags;
pub(crate) mod host;
pub(crate) mod layout;
pub(crate) mod lru;
mod new_maps;
mod per_cpu;
mod read_only;
mod ring;
mod scratch;
pub(crate) mod store;
pub(crate) mod tail_calls;
pub(crate) mod trie;
mod unused;
pub(crate) mod usage;
pub(crate) mod values;

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{MapDef, MapId, MapKind, Program};
use xdpfit_nfp::Profile;

pub use self::change::Change;
pub(crate) use self::change::Changes;
use self::layout::{Layout, Placement, PortedMap};
use self::new_maps::MapList;
use self::usage::{Survey, Usage};
use crate::ir::{Area, Body, Inst};
use crate::lift::{FROZEN_SPAN, Liberties};
use crate::options::Options;
use crate::stuck::Stuck;
use crate::{Finding, Rule};

/// What is to become of an object's maps.
#[derive(Clone, Debug, Default)]
pub(crate) struct Porting {
    pub(crate) is_on: bool,
    pub(crate) maps: MapList,
    pub(crate) liberties: Liberties,
    pub(crate) changes: Changes,
    pub(crate) layout: Layout,
    answers: host::Answers,
    /// The bytes of stack that each scratch buffer needs.
    scratch: BTreeMap<MapId, u32>,
    rings: BTreeSet<MapId>,
    /// The index of each trie.
    tries: BTreeMap<MapId, MapId>,
    drops_events: bool,
    values: BTreeMap<MapId, values::Relaid>,
}

/// What the ports go by.
pub(crate) struct Grounds<'a> {
    pub(crate) options: &'a Options,
    pub(crate) profile: &'a Profile,
    pub(crate) survey: &'a Survey,
    /// What the driver finds in the programs as they are.
    pub(crate) findings: &'a [&'a Finding],
    /// The maps whose uses cannot be replaced.
    pub(crate) untouchable: &'a BTreeSet<MapId>,
}

impl Grounds<'_> {
    fn is_refused_for(&self, map: MapId, rule: Rule) -> bool {
        self.findings.iter().any(|finding| (finding.map, finding.rule) == (Some(map), rule))
    }
}

impl Porting {
    /// No port, but that read-only data which no loader can set is frozen.
    pub(crate) fn none(maps: &[MapDef], options: &Options) -> Self {
        let is_fixed = |&(_, def): &(MapId, &MapDef)| {
            (options.freeze || def.declaration.is_fixed || read_only::is_literal_pool(def))
                && def.constant_data().is_some_and(|data| data.len() as u64 <= FROZEN_SPAN)
        };
        let frozen = (0..).map(MapId).zip(maps).filter(is_fixed).map(|(id, _)| id).collect();
        Self {
            maps: MapList(maps.to_vec()),
            liberties: Liberties { frozen, ..Liberties::default() },
            ..Self::default()
        }
    }

    /// For lifting programs so that all that they do with their maps shows.
    pub(crate) fn for_survey(maps: &[MapDef], options: &Options) -> Self {
        let relaid = (0..maps.len() as u32).map(MapId).collect();
        let liberties = Liberties {
            frozen: BTreeSet::new(),
            relaid,
            drops_logging: true,
            splits_atomics: options.approximate,
        };
        Self { is_on: true, maps: MapList(maps.to_vec()), liberties, ..Self::default() }
    }

    pub(crate) fn decide(maps: &[MapDef], grounds: &Grounds<'_>) -> Self {
        let (options, mut porting) = (grounds.options, Self::for_survey(maps, grounds.options));
        porting.liberties.relaid.clear();
        porting.drops_events = options.drop_events;
        let unused = Usage::default();
        for (map, original) in (0..).map(MapId).zip(maps) {
            let usage = grounds.survey.maps.get(&map);
            let is_own = !options.foreign_maps.contains(&map);
            let may_relay =
                is_own && !grounds.untouchable.contains(&map) && usage.is_some_and(|usage| !usage.is_opaque);
            let freezes = original.constant_data().is_some_and(|data| {
                read_only::can_be_frozen(data, usage.unwrap_or(&unused), grounds.profile.code_store)
                    || (!may_relay && data.len() as u64 <= FROZEN_SPAN)
            });
            match usage {
                _ if freezes => _ = porting.liberties.frozen.insert(map),
                Some(usage) if is_own => porting.port_map(map, usage, may_relay, grounds),
                _ => {}
            }
        }
        let Self { maps, changes, .. } = &mut porting;
        let (answers, host) = host::Answers::decide(&grounds.survey.readings, options, maps, changes);
        porting.answers = answers;
        porting.layout.hosts.extend(host);
        porting
    }

    fn port_map(&mut self, map: MapId, usage: &Usage, may_relay: bool, grounds: &Grounds<'_>) {
        let line = usage.line.as_ref();
        if let Some(&entries) = grounds.options.max_entries.get(&map) {
            let def = &mut self.maps[map];
            self.changes.exact(
                format!("map `{}` now holds {entries} entries, not {}", def.name, def.max_entries),
                line,
            );
            def.max_entries = entries;
        }
        let original = self.maps[map].clone();
        let trie = (may_relay && trie::applies(&original, usage, grounds.profile)).then(|| {
            let (index, layout) = trie::port(map, usage, &mut self.maps, &mut self.changes);
            self.tries.insert(map, index);
            self.liberties.relaid.insert(map);
            layout
        });
        let placement = if !may_relay {
            Placement::Whole
        } else if let Some(bytes) = scratch::port(&original, usage, &mut self.changes) {
            self.scratch.insert(map, bytes);
            self.liberties.relaid.insert(map);
            Placement::Gone
        } else if ring::port(&mut self.maps[map], usage, self.drops_events, &mut self.changes) {
            self.rings.insert(map);
            self.liberties.relaid.insert(map);
            if self.drops_events { Placement::Gone } else { Placement::Whole }
        } else {
            self.port_entries(map, usage, grounds)
        };
        let def = &mut self.maps[map];
        if def.kind.has_entries() && !def.is_global_data() && placement != Placement::Gone {
            flags::port(def, line, &mut self.changes);
        }
        if placement != Placement::Whole || def.kind != original.kind {
            self.layout.maps.push(PortedMap { trie, ..PortedMap::new(&original, placement) });
        }
    }

    /// Ports a map of the program's own data, if all that it needs is allowed.
    fn port_entries(&mut self, map: MapId, usage: &Usage, grounds: &Grounds<'_>) -> Placement {
        let def = &self.maps[map];
        let (is_per_cpu, is_lru) =
            (def.kind.is_per_cpu(), matches!(def.kind, MapKind::LRU_HASH | MapKind::LRU_PERCPU_HASH));
        if !(def.kind.has_entries() || is_lru) {
            return Placement::Whole;
        }
        let has_stores = grounds.is_refused_for(map, Rule::MapValueStore);
        let may_set_counters = has_stores || grounds.is_refused_for(map, Rule::CounterIsSet);
        let plan = values::Plan::new(def, usage, grounds.profile, may_set_counters);
        let is_exact = !is_lru
            && (!is_per_cpu || per_cpu::is_exact(usage))
            && plan.as_ref().is_none_or(values::Plan::is_exact);
        if !is_exact && !grounds.options.approximate {
            return Placement::Whole;
        }

        if is_per_cpu {
            per_cpu::port(&mut self.maps[map], usage, &mut self.changes);
        } else if has_stores && usage.has_adds() && plan.as_ref().is_none_or(values::Plan::has_counters) {
            self.changes.add(Change::AtomicAdds { map: def.name.clone() }, usage.line.as_ref());
        }
        if is_lru {
            lru::port(&mut self.maps[map], usage, &mut self.changes);
        }
        let Some(plan) = plan else { return Placement::Whole };
        let relaid = plan.carry_out(map, usage, &mut self.maps, &mut self.changes);
        let placement = relaid.placement();
        self.values.insert(map, relaid);
        self.liberties.relaid.insert(map);
        placement
    }

    /// Whether `program` is wrong with these maps unless it is rewritten.
    pub(crate) fn concerns(&self, program: &Program) -> bool {
        !self.liberties.relaid.is_disjoint(&program.used_maps())
    }

    /// Whether some port replaces this access.
    pub(crate) fn replaces(&self, inst: &Inst) -> bool {
        inst.reach.iter().any(|reach| match reach.area {
            Area::Value(map) => self.liberties.relaid.contains(&map),
            Area::Record => !self.rings.is_empty(),
            _ => false,
        })
    }

    /// Rewrites a function of `program`, in SSA form. Returns whether there was anything to do.
    pub(crate) fn rewrite(&self, program: &Program, body: &mut Body) -> Result<bool, Stuck> {
        let has_readings = self.answers.rewrite(body);
        if !self.concerns(program) {
            return Ok(has_readings);
        }
        if body.insts().any(Inst::calls_function) || body.start.index() != 0 {
            return Err(Stuck::Unsupported(
                body.start,
                "starts a function that cannot be inlined, or that calls one",
            ));
        }
        scratch::rewrite(body, &self.scratch);
        if !self.rings.is_empty() {
            ring::rewrite(program, body, &self.rings, self.drops_events)?;
        }
        if !self.tries.is_empty() {
            trie::rewrite(body, &self.tries);
        }
        values::rewrite(body, &self.values)?;
        Ok(true)
    }
}
