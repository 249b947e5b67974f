//! Accesses to memory, and the ways round those that the driver refuses.
//!
//! The driver wants every offset into the stack to be fixed. An access at a variable one becomes a chain of
//! comparisons, with an access for each offset that the verifier allows, or else gets a [`pinned`] index.
//! Frozen data goes the first way: a pointer to it is just a number, and a load picks among constants.

use xdpfit_bpf::{AluOp, Cond, MapId, Reg, Size, Width};
use xdpfit_verifier_sim::{Region, Target};

use super::Step;
use super::indices::pinned;
use crate::Rule;
use crate::faults::FIXED_BY_CASES;
use crate::ir::{Builder, End, LOW, Location, Op, Space, Test, Value, mask};
use crate::plan::Pass;
use crate::stuck::Stuck;

/// Each section of frozen data has this many addresses.
const FROZEN_SPAN: u64 = 1 << 20;
/// A chain of more comparisons would not fit any code store.
const MAX_CASES: usize = 4096;
/// Up to this many offsets in a lane of a word, an access for each takes no more words than a pinned index.
const LONGEST_CHAIN: usize = 8;

fn frozen_address(map: MapId, offset: i64) -> u64 {
    (u64::from(map.0) + 1).wrapping_mul(FROZEN_SPAN).wrapping_add_signed(offset)
}

/// Each offset that the target allows, in order.
fn offsets(target: &Target) -> Result<Vec<i64>, Stuck> {
    let all = (target.min..=target.max).filter(|&offset| target.bits.contains(offset as u64));
    let offsets = Vec::from_iter(all.take(MAX_CASES + 1));
    if (1..=MAX_CASES).contains(&offsets.len()) { Ok(offsets) } else { Err(Stuck) }
}

impl<'a> Step<'_, 'a, '_> {
    /// Whether an earlier attempt broke one of these rules here.
    pub(super) fn is_at_fault(&self, rules: &[Rule]) -> bool {
        self.lifter.faults.any_at(self.slot, rules)
    }

    pub(super) fn frozen_data(&self, region: Region) -> Option<(MapId, &'a [u8])> {
        let Region::MapValue(map) = region else { return None };
        let source = self.lifter.source;
        let data = source.program.maps[map.index()].constant_data()?;
        (source.is_ported && data.len() as u64 <= FROZEN_SPAN).then_some((map, data))
    }

    /// Where `reg` may point, if that is always into frozen data.
    pub(super) fn frozen_targets(&self, reg: Reg) -> Option<Vec<(Target, MapId, &'a [u8])>> {
        let with_data =
            |target: &Target| self.frozen_data(target.region).map(|(map, data)| (*target, map, data));
        self.facts
            .targets(reg)
            .map(with_data)
            .collect::<Option<Vec<_>>>()
            .filter(|targets| !targets.is_empty())
    }

    pub(super) fn data_address(&self, map: MapId, offset: u32) -> Op {
        match self.frozen_data(Region::MapValue(map)) {
            Some(_) => Op::copy(frozen_address(map, offset.into())),
            None => Op::Data(map, offset),
        }
    }

    /// Where the pointer of the frame that `target` is in lies, if that frame is part of this one.
    fn frame_of(&self, target: &Target) -> Option<i32> {
        let Region::Stack { function, .. } = target.region else { return None };
        self.lifter
            .instances
            .iter()
            .find(|instance| instance.start == function)
            .map(|instance| instance.frame)
    }

    pub(super) fn frame_place(&self, base: Reg, offset: i32, bytes: u32) -> Option<Location> {
        let target = self.facts.target(base)?;
        Some(Location::in_frame(self.frame_of(target)? + target.exact()? as i32 + offset, bytes))
    }

    fn place(&mut self, base: Reg, offset: i32, size: Size) -> Result<Location, Stuck> {
        if let Some(place) = self.frame_place(base, offset, size.bytes()) {
            return Ok(place);
        }
        if self.facts.targets(base).any(|target| self.frozen_data(target.region).is_some()) {
            return Err(Stuck);
        }
        let spaces = self.facts.targets(base).map(|target| match target.region {
            Region::Stack { .. } => Space::Stack,
            Region::Packet => Space::Packet,
            Region::MapValue(map) => Space::Map(Some(map)),
            Region::Context => Space::Context,
            _ => Space::Unknown,
        });
        let space = spaces.reduce(|one, other| match (one, other) {
            _ if one == other => one,
            (Space::Map(_), Space::Map(_)) => Space::Map(None),
            _ => Space::Unknown,
        });
        Ok(Location {
            space: space.unwrap_or(Space::Unknown),
            base: self.read(base),
            offset,
            bytes: size.bytes(),
        })
    }

    /// Makes an access by calling `access`, once for each offset if a variable one is at fault here.
    fn access(
        &mut self,
        base: Reg,
        offset: i32,
        size: Size,
        mut access: impl FnMut(&mut Builder<'_>, Location),
    ) -> Result<(), Stuck> {
        let place = self.place(base, offset, size)?;
        let is_refused = self.is_at_fault(&FIXED_BY_CASES);
        let target = self.facts.target(base).filter(|_| is_refused && !place.is_in_frame());
        let Some((target, frame)) = target.and_then(|target| Some((target, self.frame_of(target)?))) else {
            access(self.builder, place);
            return Ok(());
        };
        let mut cases = offsets(target)?;
        // The verifier demands alignment on each path, which a join of paths may not show.
        cases.retain(|case| (case + i64::from(offset)) % i64::from(size.bytes()) == 0);
        let lowest = self.builder.value(Op::FrameAddress(frame + target.min as i32)).into();
        let index = self.builder.value(Op::Pointer {
            width: Width::W32,
            op: AluOp::Sub,
            left: place.base,
            right: lowest,
        });
        let cases = Vec::from_iter(cases.iter().map(|case| case.abs_diff(target.min)));
        // One access can reach different words, but always the same bytes of them.
        let lane = |lane| Vec::from_iter(cases.iter().copied().filter(|case| case % 4 == lane));
        let mut groups = Vec::from_iter((0..4).map(lane).filter(|group| !group.is_empty()));
        let is_pinned = cases.len() > LONGEST_CHAIN * groups.len() && self.lifter.plan.has(Pass::PinIndices);
        let selector_bits = if is_pinned { 3 } else { LOW };
        let selector = self.builder.alu(Width::W32, AluOp::And, index, selector_bits);
        if !is_pinned {
            groups = cases.iter().map(|&case| vec![case]).collect();
        }
        let done = self.builder.new_block();
        for (position, group) in groups.iter().enumerate() {
            let next = self.builder.new_block();
            if position + 1 < groups.len() {
                self.builder
                    .branch(Test::new(Width::W32, Cond::Ne, selector, group[0] & selector_bits), next);
            }
            let place = match group[..] {
                [only] => Location::in_frame(frame + target.min as i32 + only as i32 + offset, size.bytes()),
                _ => {
                    // With the lane in its offset, no access looks like another that it could share a tail with.
                    let (lane, word) = (group[0] % 4, self.builder.alu(Width::W32, AluOp::And, index, !3));
                    let right = pinned(
                        self.builder,
                        word.into(),
                        &Vec::from_iter(group.iter().map(|case| case - lane)),
                    );
                    let sum = Op::Pointer { width: Width::W64, op: AluOp::Add, left: lowest, right };
                    Location { space: Space::Stack, base: self.builder.value(sum).into(), ..place }
                        .part(lane as i32, place.bytes)
                }
            };
            access(self.builder, place);
            self.builder.end(End::Goto(done));
            self.builder.block = next;
        }
        self.builder.block = done;
        Ok(())
    }

    pub(super) fn load(&mut self, base: Reg, offset: i32, size: Size) -> Result<Value, Stuck> {
        if let Some(targets) = self.frozen_targets(base) {
            return self.load_frozen(base, offset, size, &targets);
        }
        let result = self.builder.body.new_var();
        self.access(base, offset, size, |builder, place| builder.assign(result, Op::Load(place)))?;
        Ok(result.into())
    }

    pub(super) fn store(&mut self, base: Reg, offset: i32, size: Size, value: Value) -> Result<(), Stuck> {
        self.access(base, offset, size, |builder, place| builder.effect(Op::Store(place, value)))
    }

    pub(super) fn atomic_add(&mut self, base: Reg, offset: i32, size: Size, src: Reg) -> Result<(), Stuck> {
        let addend = self.read(src);
        self.access(base, offset, size, |builder, place| {
            // Nothing else can see the stack or the packet meanwhile.
            if matches!(place.space, Space::Stack | Space::Packet) {
                let old = builder.value(Op::Load(place));
                let sum = builder.alu(Width::W64, AluOp::Add, old, addend);
                builder.effect(Op::Store(place, sum.into()));
            } else {
                builder.effect(Op::AtomicAdd(place, addend));
            }
        })
    }

    /// Copies the bytes that `reg` points to into an aligned place of their own.
    pub(super) fn copy_to_frame(&mut self, reg: Reg, bytes: u32) -> Result<Location, Stuck> {
        if bytes as usize > MAX_CASES {
            return Err(Stuck);
        }
        let on_stack = self.facts.targets(reg).filter(|target| matches!(target.region, Region::Stack { .. }));
        let misalignment = on_stack.fold(0, |bits, target| bits | target.bits.possible());
        let copy = self.builder.body.reserve(bytes);
        let mut done = 0;
        while done < bytes {
            let fits = |size: &Size| {
                size.bytes() <= bytes - done && misalignment.is_multiple_of(size.bytes().into())
            };
            let size = [Size::Word, Size::Half].into_iter().find(fits).unwrap_or(Size::Byte);
            let value = self.load(reg, done as i32, size)?;
            self.builder.effect(Op::Store(copy.part(done as i32, size.bytes()), value));
            done += size.bytes();
        }
        Ok(copy)
    }

    fn load_frozen(
        &mut self,
        base: Reg,
        offset: i32,
        size: Size,
        targets: &[(Target, MapId, &[u8])],
    ) -> Result<Value, Stuck> {
        let mut table = Vec::new();
        for &(ref target, map, data) in targets {
            for case in offsets(target)? {
                let bytes = data
                    .get((case + i64::from(offset)) as usize..)
                    .and_then(|rest| rest.get(..size.bytes() as usize));
                let value = bytes.ok_or(Stuck)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
                table.push((frozen_address(map, case), value));
            }
        }
        table.sort_unstable();
        let lowest = table[0].0;
        table.iter_mut().for_each(|(address, _)| *address -= lowest);
        let address = self.read(base);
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
            return Ok(self.select(index.into(), &table));
        }
        let word = self.select(index.into(), &words);
        let lane = self.builder.alu(Width::W32, AluOp::And, index, 3);
        let amount = self.builder.alu(Width::W32, AluOp::Lsh, lane, 3);
        let shifted = self.builder.alu(Width::W32, AluOp::Rsh, word, amount);
        Ok(self.builder.alu(Width::W32, AluOp::And, shifted, mask(size)).into())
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

/// Keeps the last of each run of cases with the same value.
fn runs(mut cases: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    cases.reverse();
    cases.dedup_by_key(|&mut (_, value)| value);
    cases.reverse();
    cases
}
