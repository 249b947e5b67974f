//! Verifies an allocation without using live ranges, or anything else that made it.
//!
//! It runs the program symbolically. The state says which value each place holds; where paths join, a
//! place keeps its value only if all agree, so states only shrink and the iteration ends. An allocation
//! is right if every input is found in its place.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::analysis::Flow;
use crate::ir::{Block, ENTRY, Value, table};
use crate::mir::{Cell, End, Inst, Program};

type Assignment = SecondaryMap<Value, Option<Cell>>;
type State = FxHashMap<Cell, Value>;

pub(crate) fn run(program: &Program, flow: &Flow, places: &Assignment) -> Result<(), String> {
    let checker = Checker { program, places };
    let mut states: SecondaryMap<Block, Option<State>> = table(program.blocks.len());
    states[ENTRY] = Some(State::default());
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &block in flow.order() {
            // A block that comes after all of its predecessors gets its state anew in each round.
            let is_kept = block == ENTRY || flow.is_cycle_entry(block);
            let state = if is_kept { states[block].clone() } else { states[block].take() };
            let state = checker.run_block(block, state.unwrap_or_default())?;
            for next in program.blocks[block].end.successors() {
                let Some(known) = &mut states[next] else {
                    states[next] = Some(state.clone());
                    continue;
                };
                let size = known.len();
                known.retain(|place, value| state.get(place) == Some(value));
                changed |= known.len() < size && flow.rank(next) <= flow.rank(block);
            }
        }
    }
    Ok(())
}

struct Checker<'a> {
    program: &'a Program,
    places: &'a Assignment,
}

impl Checker<'_> {
    fn run_block(&self, block: Block, mut state: State) -> Result<State, String> {
        let data = &self.program.blocks[block];
        for inst in &data.body {
            self.run_inst(inst, &mut state)
                .map_err(|problem| format!("{problem}, at {inst:?} in {block}"))?;
        }
        for value in data.end.values() {
            self.find(value, &state).map_err(|problem| format!("{problem}, at the end of {block}"))?;
        }
        if let End::Jump { to, .. } = data.end {
            self.define_all(self.program.blocks[to].params.iter().map(|&param| (param, None)), &mut state)?;
        }
        Ok(state)
    }

    fn run_inst(&self, inst: &Inst, state: &mut State) -> Result<(), String> {
        let inputs = || inst.inputs.iter().enumerate();
        for (value, wanted) in
            inputs().filter_map(|(at, input)| Some((input.value()?, inst.input_place(at)?)))
        {
            if self.places[value] != Some(wanted) || state.get(&wanted) != Some(&value) {
                self.find(value, state)?;
            }
        }
        for (place, input) in inputs().filter_map(|(at, input)| Some((inst.input_place(at)?, input))) {
            match input.value() {
                Some(value) => state.insert(place, value),
                None => state.remove(&place),
            };
        }
        let free_inputs = |late: bool| {
            inputs().filter(move |&(at, _)| inst.input_place(at).is_none() && inst.reads_late(at) == late)
        };
        free_inputs(false)
            .filter_map(|(_, input)| input.value())
            .try_for_each(|value| self.find(value, state))?;
        if inst.reads_late(1) {
            self.define_all(inst.results[..1].iter().map(|&result| (result, None)), state)?;
            free_inputs(true)
                .filter_map(|(_, input)| input.value())
                .try_for_each(|value| self.find(value, state))?;
        }
        for place in
            inst.clobbers().into_iter().chain((0..inst.results.len()).filter_map(|at| inst.result_place(at)))
        {
            state.remove(&place);
        }
        self.define_all(
            inst.results.iter().enumerate().map(|(at, &result)| (result, inst.result_place(at))),
            state,
        )
    }

    /// Defines values at once, each with the place where it arrives if it has one.
    fn define_all(
        &self,
        values: impl Iterator<Item = (Value, Option<Cell>)>,
        state: &mut State,
    ) -> Result<(), String> {
        let mut written = SmallVec::<[Cell; 4]>::new();
        for (value, arrival) in values {
            let Some(place) = self.places[value] else { continue };
            let is_writable = match place {
                Cell::Read(_) | Cell::Vector(_) => arrival == Some(place),
                Cell::Local(word) => !self.program.stack_words.contains(&word),
                _ => true,
            };
            if !is_writable || written.contains(&place) {
                return Err(format!("{value} cannot be put in {place:?}"));
            }
            written.push(place);
            state.insert(place, value);
        }
        Ok(())
    }

    fn find(&self, value: Value, state: &State) -> Result<(), String> {
        match self.places[value] {
            Some(place) if !matches!(place, Cell::Write(_)) && state.get(&place) == Some(&value) => Ok(()),
            place => Err(format!("{value} cannot be read from {place:?}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use cranelift_entity::EntityRef;

    use super::*;
    use crate::ir::{Helper, Site};
    use crate::mir::{BlockData, Input, Kind};

    /// Checks `v0 = random; <middle>, defining v1; use v0` with these places.
    fn check(middle: Kind, first: Cell, second: Cell) -> Result<(), String> {
        let [v0, v1] = [0, 1].map(Value::new);
        let inst = |kind, results: &[Value], inputs: &[Input]| Inst {
            kind,
            results: results.into(),
            inputs: inputs.into(),
            site: Site::default(),
        };
        let body = vec![
            inst(Kind::Random, &[v0], &[]),
            inst(middle, &[v1], &[]),
            inst(Kind::SelectQueue, &[], &[Input::Value(v0)]),
        ];
        let block = BlockData { body, ..BlockData::new(End::Exit(0), Site::default()) };
        let program = Program { blocks: [block].into_iter().collect(), stack_words: 0..0 };
        let mut places = Assignment::new();
        (places[v0], places[v1]) = (Some(first), Some(second));
        run(&program, &program.flow(), &places)
    }

    #[test]
    fn a_lost_value_is_found() {
        let call = Kind::Call(Helper::Event { data_bytes: 0 });
        assert_eq!(check(Kind::Random, Cell::Both(4), Cell::Both(5)), Ok(()));
        assert_eq!(check(call, Cell::Both(12), Cell::Both(0)), Ok(()));
        assert!(check(Kind::Random, Cell::Both(4), Cell::Both(4)).is_err());
        assert!(check(call, Cell::Both(4), Cell::Both(0)).is_err());
        assert!(check(Kind::Random, Cell::Write(0), Cell::Both(5)).is_err());
        assert!(check(Kind::Random, Cell::Read(0), Cell::Both(5)).is_err());
    }
}
