//! Splitting a program between the card and the host.
//!
//! The card's half runs each packet as far as it can. Where it cannot go on, it puts the place and the live
//! state in a prefix and passes the packet. The host's half takes the prefix off, and resumes there.
//!
//! What the card cannot do is found by trying. Its half is rewritten like any program, whatever the driver still
//! refuses is left to the host, and the program is cut again.

mod bounce;
mod card;
mod cut;
mod frame;
mod guards;
mod halves;
mod host;
mod prefix;
mod sides;
mod state;
mod trial;
mod whole;

use xdpfit_bpf::{MapDef, MapId, MapKind, Program, SourceLine};
use xdpfit_driver_model::assess_together;
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::Kernel;

use self::halves::Splitter;
pub use self::prefix::is_hand_over;
pub use self::sides::on_card;
use self::trial::{Division, Trials};
use crate::equivalence::{self, Mismatch};
use crate::lift::Verified;
use crate::options::Options;
use crate::ports::{Change, Porting, tail_calls};
use crate::rewrite::{Optimized, optimize};
pub use crate::view::SECRET_MAP;

/// What became of the programs of one object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The card's program for each input. One that was split is called `NAME_card`.
    pub optimized: Optimized,
    /// For each input, the host's half, if it has one.
    pub hosts: Vec<Option<HostHalf>>,
}

/// What the host does for a program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostHalf {
    /// It is called `NAME_host`, and has the same list of maps as the card's programs.
    pub program: Program,
    /// Where it may take over.
    pub hand_overs: Vec<HandOver>,
    /// Whether some packets cost the host less than before, even counting what it spends on taking a hand-over.
    pub has_less_work: bool,
}

/// A place where the card leaves a packet to the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HandOver {
    /// The line that the host starts in.
    pub line: Option<SourceLine>,
    /// What the card cannot do.
    pub reason: String,
    /// Where that is.
    pub reason_line: Option<SourceLine>,
    /// The length of the prefix.
    pub prefix_bytes: u32,
}

/// Rewrites programs of one object, and splits those that the card cannot run whole.
///
/// If that cannot be done or would not pay, the result is that of [`optimize`], with the reason among its
/// obstacles.
///
/// # Errors
/// As for [`optimize`].
pub fn split(programs: &[Program], profile: &Profile, options: &Options) -> Result<Split, Mismatch> {
    match divide(programs, profile, options) {
        Ok(division) => finish(programs, division, profile, options),
        Err(obstacle) => {
            let mut optimized = optimize(programs, profile, options)?;
            optimized.obstacles.push(obstacle);
            Ok(Split { optimized, hosts: vec![None; programs.len()] })
        }
    }
}

/// Whether `program` makes a call that only the host can answer, and that no port replaces.
pub fn needs_host(program: &Program, profile: &Profile) -> bool {
    !halves::hosts_calls(program, profile).is_empty()
}

/// Where [`split`] would have each program hand over, if it would split any. This is quicker.
pub fn hand_overs(programs: &[Program], profile: &Profile, options: &Options) -> Option<Vec<Vec<HandOver>>> {
    let hosts = divide(programs, profile, options).ok()?.hosts;
    Some(hosts.into_iter().map(|host| host.map(|host| host.hand_overs).unwrap_or_default()).collect())
}

fn divide(programs: &[Program], profile: &Profile, options: &Options) -> Result<Division, String> {
    let linked = Vec::from_iter(programs.iter().map(|program| tail_calls::link(program, options)));
    let views = Vec::from_iter(linked.iter().map(|linked| Verified::views(&linked.program).pop()));
    let mut porting = porting_for_split(&programs[0].maps, options);
    porting.maps.add(MapDef::new(SECRET_MAP, MapKind::ARRAY, 4, 8, 1));

    let mut splitters = Vec::new();
    for (program, view) in programs.iter().zip(&views) {
        let view = view.as_ref().ok_or_else(|| "it does not verify, or is too long".to_owned());
        let splitter = view.and_then(|view| Splitter::new(view, &porting, profile));
        splitters.push(splitter.map_err(|reason| trial::cannot_split(program, &reason))?);
    }
    let mut division = Trials { splitters, maps: &porting.maps.0, profile, options }.run()?;
    spare_tail_callees(programs, &division, options)?;
    linked.iter().for_each(|linked| linked.tell(&mut division.changes));
    Ok(division)
}

/// An array of programs that stays in the object cannot hold one that has become two.
fn spare_tail_callees(programs: &[Program], division: &Division, options: &Options) -> Result<(), String> {
    let hosts = || division.hosts.iter().flatten();
    let stays = |map: MapId| {
        !removes_unused_maps(options) || hosts().any(|host| host.program.used_maps().contains(&map))
    };
    for (program, _) in programs.iter().zip(&division.hosts).filter(|(_, host)| host.is_some()) {
        let holds = |def: &MapDef| def.values.values().any(|name| *name == program.name);
        if let Some((_, array)) =
            (0..).map(MapId).zip(&program.maps).find(|&(map, def)| holds(def) && stays(map))
        {
            return Err(trial::cannot_split(
                program,
                &format!("tail calls enter it through `{}`", array.name),
            ));
        }
    }
    Ok(())
}

fn removes_unused_maps(options: &Options) -> bool {
    options.port && options.foreign_maps.is_empty()
}

/// Makes the card's halves as small as they get, and gives all programs one list of maps.
fn finish(
    inputs: &[Program],
    division: Division,
    profile: &Profile,
    options: &Options,
) -> Result<Split, Mismatch> {
    let Division { maps, cards, card_options, mut hosts, twins, mut changes } = division;
    let mut optimized = optimize(&cards, profile, &card_options)?;
    for (map, counters) in twins.iter().map(|(map, counters)| (&maps[map.index()], counters)) {
        if map.constant_data().is_none() {
            optimized.layout.add_twin(map, &sides::twin_of(map, counters).name, counters.clone());
        }
    }

    let mut all_maps = optimized.programs[0].program.maps.clone();
    let is_on_card = |def: &MapDef| cards[0].maps.iter().any(|on_card| on_card.name == def.name);
    let is_hosts = |index: usize| {
        hosts.iter().flatten().any(|host| host.program.used_maps().iter().any(|map| map.index() == index))
    };
    for (index, def) in maps.iter().enumerate() {
        let is_unused = !is_on_card(def) && !is_hosts(index);
        let is_needless = is_unused
            && (def.name == SECRET_MAP || def.constant_data().is_some() || removes_unused_maps(options));
        if is_needless && def.name != SECRET_MAP {
            let (name, is_frozen) = (def.name.clone(), def.constant_data().is_some());
            changes.add(
                if is_frozen {
                    Change::FrozenData { section: name }
                } else {
                    Change::RemovedMap { map: name }
                },
                None,
            );
            optimized.layout.add_removed(def);
        } else if (is_hosts(index) || is_unused)
            && !is_needless
            && all_maps.iter().all(|other| other.name != def.name)
        {
            all_maps.push(def.clone());
        }
    }
    all_maps.sort_by_key(MapDef::is_global_data);

    let befores = assess_together(inputs, profile, Kernel::Linux6_12);
    for (((input, before), result), host) in
        inputs.iter().zip(befores).zip(&mut optimized.programs).zip(&mut hosts)
    {
        sides::relink(&mut result.program, &all_maps, |_, def| def.name.clone());
        result.before = before;
        if let Some(host) = host {
            sides::relink(&mut host.program, &all_maps, |_, def| def.name.clone());
            rename(&mut result.program, format!("{}_card", input.name));
            rename(&mut host.program, format!("{}_host", input.name));
            optimized.layout.add_split(&input.name);
        }
    }
    if hosts.iter().all(Option::is_none) {
        // It is an ordinary object, all of whose maps a loader creates on the card.
        let programs = Vec::from_iter(optimized.programs.iter().map(|result| result.program.clone()));
        let afters = assess_together(&programs, profile, Kernel::Linux6_12);
        optimized.programs.iter_mut().zip(afters).for_each(|(result, after)| result.after = after);
    }
    for ((input, result), host) in inputs.iter().zip(&mut optimized.programs).zip(&hosts) {
        result.comparison = match host {
            Some(host) => {
                equivalence::compare_split(input, &result.program, &host.program, &optimized.layout, options)?
            }
            None => equivalence::compare_ported(input, &result.program, &optimized.layout, options)?,
        };
        result.comparison.require_packets(&input.name)?;
        result.packets_compared = result.comparison.packets;
    }
    for (change, line) in changes.0 {
        optimized.changes.push(change);
        optimized.change_lines.push(line);
    }
    Ok(Split { optimized, hosts })
}

fn rename(program: &mut Program, name: String) {
    program.functions[0].name.clone_from(&name);
    program.name = name;
}

/// Leaves every map as it is, and lifts programs so that each use of one shows.
fn porting_for_split(maps: &[MapDef], options: &Options) -> Porting {
    let mut porting = Porting::none(maps, options);
    let may_be_taken = |map: &MapId| options.port || maps[map.index()].constant_data().is_none();
    let all = (0..maps.len() as u32).map(MapId);
    porting.liberties.relaid =
        all.filter(|map| may_be_taken(map) && !porting.liberties.frozen.contains(map)).collect();
    (porting.is_on, porting.liberties.drops_logging) = (options.port, options.port);
    for (&map, &entries) in options.max_entries.iter().filter(|_| options.port) {
        porting.maps[map].max_entries = entries;
    }
    porting
}
