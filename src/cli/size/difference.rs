//! `size NEW -- OLD`: what has changed between two builds.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::breakdown::{By, Owner, Part, naming_cells, naming_columns};
use super::measure::Measured;
use crate::cli::report::budget::pair_up;
use crate::cli::report::table::{Column, Table, figure};

/// Gives each new program its old version, and returns the old programs that are gone.
pub(super) fn attach(new: &mut [Measured], old: Vec<Measured>) -> Vec<Measured> {
    fn names(programs: &[Measured]) -> Vec<(&str, &str)> {
        programs.iter().map(|program| (&*program.subject.file, &*program.subject.name)).collect()
    }
    // With one on each side there is no doubt what is meant, even if it was renamed.
    let partners =
        if new.len() == 1 && old.len() == 1 { vec![Some(0)] } else { pair_up(&names(new), &names(&old)) };
    let mut old = Vec::from_iter(old.into_iter().map(Some));
    for (program, partner) in new.iter_mut().zip(partners) {
        program.old = partner.and_then(|index| old[index].take()).map(Box::new);
        program.change = program.old.as_ref().map(|old| Change::between(program, old));
    }
    old.into_iter().flatten().collect()
}

/// The new figures less the old.
#[derive(Serialize)]
pub(super) struct Change {
    bpf_insns: i64,
    nfp_insns: Option<i64>,
    driver_insns: Option<i64>,
}

impl Change {
    fn between(new: &Measured, old: &Measured) -> Self {
        let less = |new: Option<u32>, old: Option<u32>| Some(i64::from(new?) - i64::from(old?));
        Self {
            bpf_insns: i64::from(new.bpf_insns) - i64::from(old.bpf_insns),
            nfp_insns: less(new.ours.nfp_insns, old.ours.nfp_insns),
            driver_insns: less(new.subject.driver_insns, old.subject.driver_insns),
        }
    }
}

fn signed(change: i64) -> String {
    if change == 0 { "0".to_owned() } else { format!("{change:+}") }
}

pub(super) fn table(programs: &[Measured], removed: &[Measured]) -> Table {
    let present = programs.iter().map(|program| row(program, Some(program), program.old.as_deref()));
    let gone = removed.iter().map(|program| row(program, None, Some(program)));
    let driver = ["Driver\nold", "Driver\nnew", "Driver\nchange"];
    let others = ["jit\nold", "jit\nnew", "jit\nchange", "BPF\nold", "BPF\nnew", "BPF\nchange"];
    let figures = driver.into_iter().chain(others).map(Column::Number);
    let columns = [Column::Text("File"), Column::Text("Program")].into_iter().chain(figures);
    Table { columns: columns.collect(), rows: present.chain(gone).collect() }
}

fn row(named: &Measured, new: Option<&Measured>, old: Option<&Measured>) -> Vec<String> {
    let change = named.change.as_ref();
    let words = |program: Option<&Measured>| program?.subject.driver_insns;
    let driver_change = match (new, old, change.and_then(|change| change.driver_insns).zip(words(old))) {
        (None, ..) => "removed".to_owned(),
        (_, None, _) => "added".to_owned(),
        (.., None) => "-".to_owned(),
        (.., Some((change, before))) => {
            format!("{} ({:+.1}%)", signed(change), 100.0 * change as f64 / f64::from(before))
        }
    };
    let mut cells = vec![named.subject.file.clone(), named.subject.name.clone()];
    cells.extend([figure(words(old)), figure(words(new)), driver_change]);
    cells.extend([old, new].map(|program| figure(program.and_then(|program| program.ours.nfp_insns))));
    cells.push(figure(change.and_then(|change| change.nfp_insns).map(signed)));
    cells.extend([old, new].map(|program| figure(program.map(|program| program.bpf_insns))));
    cells.push(figure(change.map(|change| signed(change.bpf_insns))));
    cells
}

/// The parts whose words have changed, the greatest change first.
pub(super) fn parts_table(new: &[Part], old: &[Part], by: By) -> Table {
    // An edit moves the lines below it, so lines are matched by their text.
    fn totals(parts: &[Part]) -> BTreeMap<String, (&Owner, u32)> {
        let mut totals = BTreeMap::new();
        for Part { owner, driver_insns, .. } in parts {
            let key = if owner.text().is_empty() { owner.place() } else { owner.text().to_owned() };
            totals.entry(key).or_insert((owner, 0)).1 += driver_insns;
        }
        totals
    }
    let (new, old) = (totals(new), totals(old));
    let mut changes = Vec::new();
    for key in BTreeSet::from_iter(new.keys().chain(old.keys())) {
        let [now, before] = [&new, &old].map(|totals| totals.get(key).map_or(0, |&(_, words)| words));
        let &(owner, _) = new.get(key).unwrap_or_else(|| &old[key]);
        changes.extend((now != before).then_some((i64::from(now) - i64::from(before), before, now, owner)));
    }
    changes.sort_by_key(|&(change, .., owner)| (-change.abs(), owner));
    let rows = changes.into_iter().map(|(change, before, now, owner)| {
        [signed(change), before.to_string(), now.to_string()]
            .into_iter()
            .chain(naming_cells(owner, by))
            .collect()
    });
    let figures = [Column::Number("Change"), Column::Number("Old"), Column::Number("New")];
    Table { columns: [&figures, naming_columns(by)].concat(), rows: rows.collect() }
}
