//! One access that may reach several places becomes a choice among accesses that each reach one.
//!
//! The driver wants each instruction to reach one kind of memory, and the stack at a fixed offset. For the
//! kinds, a tag goes along with the pointer. For the offsets, a chain of comparisons finds which it is:
//!
//! ```text
//! v3 = load stack[v1 + 0; 1]   =>   v2 = v1 - (r10 - 8)
//!                                   if v2 == 0: v3 = load stack[r10 - 8; 1]
//!                                   else:       v3 = load stack[r10 - 7; 1]
//! ```

use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{AluOp, Cond, Width};

use crate::ir::origins::{Lineage, Origins, spill};
use crate::ir::{Area, Body, Builder, Inst, LOW, Location, Op, Space, Test, Value, Var, ssa};
use crate::stuck::Stuck;

/// Up to this many offsets in a lane of a word, an access for each takes no more words than a pinned index.
const LONGEST_CHAIN: usize = 8;

fn areas(inst: &Inst) -> BTreeSet<Area> {
    inst.reach.iter().map(|reach| reach.area).collect()
}

/// Gives each of the `chosen` accesses that may reach several areas one for each. Returns whether there were any.
pub(crate) fn separate_areas(body: &mut Body, chosen: impl Fn(&Inst) -> bool) -> Result<bool, Stuck> {
    let is_mixed = |inst: &Inst| {
        inst.op.accessed().is_some_and(|place| !place.is_in_frame()) && areas(inst).len() > 1 && chosen(inst)
    };
    let mixed = Vec::from_iter(body.insts().filter(|inst| is_mixed(inst)).cloned());
    if mixed.is_empty() {
        return Ok(false);
    }
    ssa::leave(body);
    let origins = Origins::of(body);
    for inst in &mixed {
        for (place, area) in inst.op.accessed().into_iter().cycle().zip(areas(inst)) {
            origins.makers_in(place.base, area, inst.origin)?;
        }
    }

    let numbers =
        BTreeMap::from_iter(mixed.iter().flat_map(areas).collect::<BTreeSet<_>>().into_iter().zip(1..));
    let mut tags = Tags { numbers, variables: BTreeMap::new() };
    body.replace_each(|builder, inst| {
        tags.follow(builder, &inst, &origins);
        match inst.op.accessed().filter(|_| is_mixed(&inst)) {
            Some(place) => tags.choose_area(builder, &inst, place),
            None => builder.push(inst),
        }
    });
    ssa::enter(body);
    Ok(true)
}

/// What may hold a pointer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Variable(Value),
    Spill(i32),
}

/// For each holder of a pointer, a variable with the number of the area that it points into.
struct Tags {
    numbers: BTreeMap<Area, u64>,
    variables: BTreeMap<Holder, Var>,
}

impl Tags {
    fn of(&mut self, holder: Holder, body: &mut Body) -> Var {
        *self.variables.entry(holder).or_insert_with(|| body.new_var())
    }

    /// Moves a tag wherever `inst` moves a pointer.
    fn follow(&mut self, builder: &mut Builder<'_>, inst: &Inst, origins: &Origins) {
        let lineage = origins.lineage(builder.body, inst);
        let mut tag = |holder| self.of(holder, builder.body);
        let (to, from) = match (spill(inst), inst.dst) {
            (Some((offset, var)), _) if origins.makers(var.into()).is_some() => {
                (tag(Holder::Spill(offset)), Lineage::Variable(var))
            }
            (_, Some(dst)) if origins.makers(dst.into()).is_some() => {
                (tag(Holder::Variable(dst.into())), lineage)
            }
            _ => return,
        };
        let value: Value = match from {
            Lineage::Variable(var) => tag(Holder::Variable(var.into())).into(),
            Lineage::Spill(offset) => tag(Holder::Spill(offset)).into(),
            Lineage::New(area) => self.numbers.get(&area).copied().unwrap_or(0).into(),
            Lineage::Unknown | Lineage::None => return,
        };
        builder.assign(to, Op::copy(value));
    }

    fn choose_area(&mut self, builder: &mut Builder<'_>, inst: &Inst, place: Location) {
        let areas = Vec::from_iter(areas(inst));
        let cases = Vec::from_iter(areas.iter().map(|area| self.numbers[area]));
        let tag = self.of(Holder::Variable(place.base), builder.body);
        builder.switch(tag.into(), &cases, |builder, position| {
            let mut arm = inst.clone();
            arm.reach.retain(|reach| reach.area == areas[position]);
            arm.op = inst.op.moved_to(Location { space: areas[position].space(), ..place });
            builder.push(arm.fixed_in_frame());
        });
    }
}

/// Gives each of the `chosen` accesses to the frame one for each offset. With `pins_indices`, a long table is
/// reached through one access for each lane of a word instead, at a [`pinned`] index. Returns whether there were any.
pub(crate) fn separate_offsets(body: &mut Body, pins_indices: bool, chosen: impl Fn(&Inst) -> bool) -> bool {
    let is_variable = |inst: &Inst| {
        inst.op.accessed().is_some_and(|place| !place.is_in_frame())
            && areas(inst) == [Area::Frame].into()
            && chosen(inst)
    };
    if !body.insts().any(is_variable) {
        return false;
    }
    ssa::leave(body);
    body.replace_each(|builder, inst| match inst.op.accessed().filter(|_| is_variable(&inst)) {
        Some(place) => choose_offset(builder, &inst, place, pins_indices),
        None => builder.push(inst),
    });
    ssa::enter(body);
    true
}

fn choose_offset(builder: &mut Builder<'_>, inst: &Inst, place: Location, pins_indices: bool) {
    // The verifier demands alignment and bounds on each path, which a join of paths may not show.
    let frame = -i64::from(builder.body.frame_bytes())..=-i64::from(place.bytes);
    let is_possible = |offset: &i64| offset % i64::from(place.bytes) == 0 && frame.contains(offset);
    let offsets =
        BTreeSet::from_iter(inst.reach.iter().flat_map(|reach| reach.offsets.iter()).filter(is_possible));
    let Some(&first) = offsets.first() else { return builder.push(inst.clone()) };

    let lowest = builder.value(Op::FrameAddress(first as i32 - place.offset)).into();
    let index =
        builder.value(Op::Pointer { width: Width::W32, op: AluOp::Sub, left: place.base, right: lowest });
    let cases = Vec::from_iter(offsets.iter().map(|offset| offset.abs_diff(first)));
    // One access can reach different words, but always the same bytes of them.
    let in_lane = |lane| Vec::from_iter(cases.iter().copied().filter(|case| case % 4 == lane));
    let lanes = Vec::from_iter((0..4).map(in_lane).filter(|group| !group.is_empty()));
    let (groups, selector_bits) = match pins_indices && cases.len() > LONGEST_CHAIN * lanes.len() {
        true => (lanes, 3),
        false => (cases.iter().map(|&case| vec![case]).collect(), LOW),
    };

    let selector = builder.alu(Width::W32, AluOp::And, index, selector_bits);
    let selected = Vec::from_iter(groups.iter().map(|group| group[0] & selector_bits));
    builder.switch(selector.into(), &selected, |builder, position| {
        let arm = match &groups[position][..] {
            &[only] => {
                let op = inst.op.moved_to(Location::in_frame(first as i32 + only as i32, place.bytes));
                Inst { op, reach: Vec::new(), ..*inst }
            }
            group => {
                // With the lane in its offset, no access looks like another that it could share a tail with.
                let (lane, word) = (group[0] % 4, builder.alu(Width::W32, AluOp::And, index, !3));
                let right =
                    pinned(builder, word.into(), &Vec::from_iter(group.iter().map(|case| case - lane)));
                let base =
                    builder.value(Op::Pointer { width: Width::W64, op: AluOp::Add, left: lowest, right });
                let place = Location { space: Space::Stack, base: base.into(), ..place };
                Inst { op: inst.op.moved_to(place.part(lane as i32, place.bytes)), ..inst.clone() }
            }
        };
        builder.push(arm);
    });
}

/// `value`, which is one of the ascending `cases`, in a form that is constant on each of the verifier's paths.
pub(crate) fn pinned(builder: &mut Builder<'_>, value: Value, cases: &[u64]) -> Value {
    let [least, rest @ ..] = cases else { return value };
    let varying = rest.iter().fold(0, |bits, index| bits | (index - least));
    let distance = builder.alu(Width::W32, AluOp::Sub, value, *least);
    let index = builder.value(Op::copy(least + varying));
    let mut unless = |test, op| {
        let next = builder.new_block();
        builder.branch(test, next);
        builder.assign(index, op);
        builder.enter(next);
    };
    for bit in (0..u64::BITS).map(|position| 1 << position).filter(|bit| varying & bit != 0) {
        unless(Test::new(Width::W32, Cond::Set, distance, bit), Op::alu(Width::W32, AluOp::Sub, index, bit));
    }
    // The verifier also tries combinations of bits that cannot occur, and those must stay in bounds.
    if let Some(&most) = rest.last().filter(|&&most| most < least + varying) {
        unless(Test::new(Width::W32, Cond::Le, index, most), Op::copy(most));
    }
    index.into()
}
