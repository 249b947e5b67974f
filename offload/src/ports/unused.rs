//! What goes once the programs are rewritten: the maps that nothing uses any more.

use std::collections::BTreeSet;

use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{Code, Insn, MapId, Program, SourceLine};

use super::Porting;
use super::change::Change;
use super::layout::{Placement, PortedMap};
use crate::options::Options;

/// The source line of each call of `bpf_printk`.
fn logging_calls(program: &Program) -> Vec<Option<&SourceLine>> {
    let logs = |insn| matches!(insn, Insn::CallHelper { helper } if helper.effect() == Effect::Logs);
    program.code.iter().filter(|&(_, insn)| logs(insn)).map(|(slot, _)| program.line_at(slot)).collect()
}

fn first_use(programs: &[Program], map: MapId) -> Option<Option<&SourceLine>> {
    programs.iter().find_map(|program| {
        program.code.iter().find(|(_, insn)| insn.map() == Some(map)).map(|(slot, _)| program.line_at(slot))
    })
}

impl Porting {
    /// Leaves `results`, the rewritten `inputs`, with the maps that are still needed, and notes what is gone.
    pub(crate) fn remove_unused(&mut self, inputs: &[Program], results: &mut [Program], options: &Options) {
        for (input, result) in inputs.iter().zip(&*results).filter(|_| options.port) {
            let before = logging_calls(input);
            if let calls @ 1.. = before.len().saturating_sub(logging_calls(result).len()) {
                self.changes.add(Change::RemovedPrintk { program: input.name.clone(), calls }, before[0]);
            }
        }

        let mut needed = BTreeSet::from_iter(results.iter().flat_map(Program::used_maps));
        needed.extend(&options.foreign_maps);
        let recorded = BTreeSet::from_iter(self.layout.map_names());
        let (mut kept, mut gone) = (Vec::new(), Vec::new());
        for (id, def) in (0..).map(MapId).zip(&self.maps.0) {
            let is_frozen = self.liberties.frozen.contains(&id);
            if needed.contains(&id)
                || recorded.contains(&*def.name)
                || !(options.port || options.drop_unused_maps || is_frozen)
            {
                kept.push(id);
            } else if !self.liberties.relaid.contains(&id) {
                let name = def.name.clone();
                match first_use(inputs, id).filter(|_| is_frozen) {
                    Some(line) => self.changes.add(Change::FrozenData { section: name }, line),
                    None => self.changes.add(Change::RemovedMap { map: name }, None),
                }
                // User space may still have entries for it.
                if def.kind.holds_bytes()
                    && def.constant_data().is_none()
                    && self.layout.find(&def.name).is_none()
                {
                    gone.push(PortedMap::new(def, Placement::Gone));
                }
            }
        }

        self.layout.maps.append(&mut gone);

        // An object lists its global data last.
        kept.sort_by_key(|&id| self.maps[id].is_global_data());
        for result in results {
            result.maps = kept.iter().map(|&id| self.maps[id].clone()).collect();
            result.code = Code::from_iter(result.code.iter().map(|(_, mut insn)| {
                if let Insn::LoadMap { map, .. } | Insn::LoadMapValue { map, .. } = &mut insn {
                    *map =
                        kept.iter().position(|id| id == map).map_or(*map, |position| MapId(position as u32));
                }
                insn
            }));
        }
    }
}
