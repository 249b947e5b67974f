//! Read-only data, frozen into the code. A pointer to it is just a number, and a load picks among constants.
//!
//! ```text
//! r1 = &table + r2              v = 7
//! r0 = *(u32 *)(r1 + 0)   =>    if r2 > 3: v = 9        (for a table of 7, 9, 9)
//! ```

use xdpfit_bpf::{AluOp, Cond, MapId, Reg, Size, Width};
use xdpfit_verifier_sim::Region;

use super::Step;
use super::memory::Address;
use crate::ir::{Area, Op, Reach, Test, Value, mask};
use crate::stuck::Stuck;

/// Each section of frozen data has this many addresses.
pub(crate) const FROZEN_SPAN: u64 = 1 << 20;
/// A chain of more comparisons would not fit any code store.
const MAX_CASES: usize = 4096;

fn frozen_address(map: MapId, offset: i64) -> u64 {
    (u64::from(map.0) + 1).wrapping_mul(FROZEN_SPAN).wrapping_add_signed(offset)
}

impl<'a> Step<'_, 'a, '_> {
    fn is_frozen(&self, area: Area) -> bool {
        matches!(area, Area::Value(map) if self.lifter.liberties.frozen.contains(&map))
    }

    /// Whether `reg` holds a pointer, and always one into frozen data.
    pub(super) fn points_to_frozen(&self, reg: Reg) -> bool {
        let is_frozen = |region| matches!(region, Region::MapValue(map) if self.is_frozen(Area::Value(map)));
        let mut targets = self.facts.targets(reg).peekable();
        targets.peek().is_some() && targets.all(|target| is_frozen(target.region))
    }

    pub(super) fn refuse_frozen(&self, address: &Address) -> Result<(), Stuck> {
        match address.reach.iter().any(|reach| self.is_frozen(reach.area)) {
            true => Err(Stuck::Unsupported(self.slot, "needs the address of read-only data")),
            false => Ok(()),
        }
    }

    pub(super) fn data_address(&self, map: MapId, offset: u32) -> Op {
        match self.is_frozen(Area::Value(map)) {
            true => Op::copy(frozen_address(map, offset.into())),
            false => Op::Data(map, offset),
        }
    }

    /// The map and its bytes, if the area is read-only data that may be taken as it is.
    pub(super) fn constant_data(&self, area: Area) -> Option<(MapId, &'a [u8])> {
        let Area::Value(map) = area else { return None };
        let may_be_taken = self.is_frozen(area) || self.lifter.liberties.relaid.contains(&map);
        Some((map, self.lifter.input.program.maps[map.index()].constant_data().filter(|_| may_be_taken)?))
    }

    /// What a load gives, if it reads frozen data, or other read-only data at a fixed offset.
    pub(super) fn load_constant(
        &mut self,
        from: &Address,
        offset: i32,
        size: Size,
    ) -> Result<Option<Value>, Stuck> {
        let is_fixed = matches!(from.reach[..], [only] if only.offsets.exact().is_some());
        let is_known = |reach: &Reach| {
            self.is_frozen(reach.area) || (is_fixed && self.constant_data(reach.area).is_some())
        };
        if from.reach.is_empty() || !from.reach.iter().all(is_known) {
            return Ok(None);
        }
        let mut table = Vec::new();
        for (offsets, (map, data)) in
            from.reach.iter().filter_map(|reach| Some((reach.offsets, self.constant_data(reach.area)?)))
        {
            for case in offsets.iter().take(MAX_CASES + 1) {
                // A loop's last iterations may be out of the verifier's reach too.
                let value = read(data, case + i64::from(offset), size);
                table.extend(value.map(|value| (frozen_address(map, case), value)));
            }
        }
        if !(1..=MAX_CASES).contains(&table.len()) {
            return Err(Stuck::Limit("a choice among more than 4,096 constants"));
        }
        Ok(Some(self.look_up_constant(from.base, table, size)))
    }

    /// The value that goes with `address` in a table of addresses and values.
    fn look_up_constant(&mut self, address: Value, mut table: Vec<(u64, u64)>, size: Size) -> Value {
        table.sort_unstable();
        let lowest = table[0].0;
        table.iter_mut().for_each(|(address, _)| *address -= lowest);
        let index = self.builder.alu(Width::W32, AluOp::Sub, address, lowest);

        // Narrow entries can share a constant, and be shifted out of it for the price of two cases.
        let mut words: Vec<(u64, u64)> = Vec::new();
        for &(address, value) in &table {
            let lane = value << (8 * (address & 3));
            match words.last_mut() {
                Some((last, word)) if *last == address | 3 => *word |= lane,
                _ => words.push((address | 3, lane)),
            }
        }
        let is_aligned = table.iter().all(|(address, _)| address.is_multiple_of(size.bytes().into()));
        let [table, words] = [table, words].map(runs);
        if size >= Size::Word || !is_aligned || table.len() <= words.len() + 2 {
            return self.select(index.into(), &table);
        }
        let word = self.select(index.into(), &words);
        let lane = self.builder.alu(Width::W32, AluOp::And, index, 3);
        let amount = self.builder.alu(Width::W32, AluOp::Lsh, lane, 3);
        let shifted = self.builder.alu(Width::W32, AluOp::Rsh, word, amount);
        self.builder.alu(Width::W32, AluOp::And, shifted, mask(size)).into()
    }

    /// The value of the first case whose bound is at least `index`.
    fn select(&mut self, index: Value, cases: &[(u64, u64)]) -> Value {
        let (result, done) = (self.builder.body.new_var(), self.builder.new_block());
        for (position, &(bound, value)) in cases.iter().enumerate() {
            self.builder.assign(result, Op::copy(value));
            if position + 1 < cases.len() {
                self.builder.branch(Test::new(Width::W32, Cond::Le, index, bound), done);
            }
        }
        self.builder.enter(done);
        result.into()
    }
}

/// The little-endian number at `offset`, if that lies within `data`.
fn read(data: &[u8], offset: i64, size: Size) -> Option<u64> {
    let bytes = data.get(usize::try_from(offset).ok()?..)?.get(..size.bytes() as usize)?;
    Some(bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// Keeps the last of each run of cases with the same value.
fn runs(mut cases: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    cases.reverse();
    cases.dedup_by_key(|&mut (_, value)| value);
    cases.reverse();
    cases
}
