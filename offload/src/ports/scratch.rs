//! A per-CPU array of one value that only serves as work space for each packet moves to the stack.
//!
//! ```text
//! v1 = call bpf_map_lookup_elem(scratch, 0)
//! store scratch[v1 + 4; 4], v2                =>    store stack[r10 - 12; 4], v2
//! ```

use std::collections::BTreeMap;

use xdpfit_bpf::{AluOp, Cond, Helper, MapDef, MapId, MapKind, Width};

use super::change::Changes;
use super::usage::{AccessKind, Usage};
use crate::ir::graph::Graph;
use crate::ir::{Area, Argument, Block, Body, Builder, Inst, Location, Op, Reach, Space, Test, Value, ssa};

/// More would leave too little of the stack's 512 bytes.
pub(super) const LONGEST_ON_STACK: u32 = 448;

/// Whether a function may read a byte of `map` before it has written that.
pub(super) fn keeps_state(body: &Body, graph: &Graph, map: MapId, def: &MapDef) -> bool {
    if !is_candidate(def) {
        return true;
    }
    let liveness = xdpfit_flow::Liveness::new(graph, |block, accesses| {
        for inst in &body[block].insts {
            let Some((reach, place)) =
                inst.reach.iter().find(|reach| reach.area == Area::Value(map)).zip(inst.op.accessed())
            else {
                continue;
            };
            let span = reach.offsets.span(place.bytes);
            let bytes = span.start.max(0) as usize..span.end.clamp(0, LONGEST_ON_STACK.into()) as usize;
            match inst.op {
                Op::Store(..) if inst.reach.len() == 1 && reach.offsets.exact().is_some() => {
                    bytes.for_each(|byte| accesses.write(byte));
                }
                Op::Store(..) => {}
                _ => bytes.for_each(|byte| accesses.read(byte)),
            }
        }
    });
    liveness.live_in(Block::ENTRY).len() > 0
}

fn is_candidate(def: &MapDef) -> bool {
    def.kind == MapKind::PERCPU_ARRAY && def.max_entries == 1
}

/// The bytes of stack that the map needs, if it is a scratch buffer. One that is never read is for user space.
pub(super) fn port(def: &MapDef, usage: &Usage, changes: &mut Changes) -> Option<u32> {
    let is_read = usage.accesses.iter().any(|access| access.kind == AccessKind::Read);
    let is_only_looked_up = usage.helpers == [Helper::MAP_LOOKUP_ELEM].into();
    let end = usage.accesses.iter().map(|access| access.offsets.span(access.bytes).end).max()?;
    let bytes = end.min(def.value_size.into()) as u32;
    if !(is_candidate(def) && is_read && is_only_looked_up && !usage.keeps_state && bytes <= LONGEST_ON_STACK)
    {
        return None;
    }
    let meaning = format!(
        "`{}` is work space for one packet, and is now on the stack: user space can no longer read it",
        def.name
    );
    changes.exact(meaning, usage.line.as_ref());
    Some(bytes)
}

pub(super) fn rewrite(body: &mut Body, sizes: &BTreeMap<MapId, u32>) {
    let buffers = BTreeMap::from_iter(sizes.iter().map(|(&map, &bytes)| (map, body.reserve(bytes))));
    ssa::leave(body);
    body.replace_each(|builder, inst| {
        if let (Some((_, map, arguments)), Some(dst)) = (inst.map_call(), inst.dst)
            && let (Some(buffer), &[Argument::Buffer(key)]) = (buffers.get(&map), &arguments[..])
        {
            let (index, done) = (builder.load(key), builder.new_block());
            builder.assign(dst, Op::copy(0));
            builder.branch(Test::new(Width::W32, Cond::Ne, index, 0), done);
            builder.assign(dst, Op::FrameAddress(buffer.offset));
            builder.enter(done);
        } else if let [Reach { area: Area::Value(map), .. }] = inst.reach[..]
            && let Some(&buffer) = buffers.get(&map)
        {
            access_on_stack(builder, inst, &[buffer]);
        } else {
            builder.push(inst);
        }
    });
    ssa::enter(body);
}

/// Makes an access whose pointer now leads into one of these buffers. Unlike other memory, the stack must be
/// accessed at aligned offsets.
pub(super) fn access_on_stack(builder: &mut Builder<'_>, inst: Inst, buffers: &[Location]) {
    let (Some(place), &[Reach { offsets, .. }]) = (inst.op.accessed(), &inst.reach[..]) else {
        return builder.push(inst);
    };
    let piece = |distance: u32, bytes: u32, op: &dyn Fn(Location) -> Op| {
        let offsets = offsets.shifted(distance.into());
        let in_frame =
            |buffer: &Location| Reach { area: Area::Frame, offsets: offsets.shifted(buffer.offset.into()) };
        let place = Location { space: Space::Stack, ..place.part(distance as i32, bytes) };
        let access =
            Inst { reach: buffers.iter().map(in_frame).collect(), ..Inst::effect(op(place), inst.origin) };
        (offsets.alignment() >= bytes).then(|| access.fixed_in_frame())
    };
    let load = |builder: &mut Builder<'_>| {
        builder.load_in_pieces(0, place.bytes, &mut |builder, distance, bytes| {
            let (access, result) = (piece(distance, bytes, &Op::Load)?, builder.body.new_var());
            builder.push(Inst { dst: Some(result), ..access });
            Some(result)
        })
    };
    let stored: Value = match inst.op {
        Op::Store(_, value) => value,
        Op::AtomicAdd(_, addend) => {
            let old = load(builder);
            builder.alu(Width::W64, AluOp::Add, old, addend).into()
        }
        _ => {
            let value = load(builder);
            return builder.give(inst.dst, value);
        }
    };
    builder.store_in_pieces(0, place.bytes, stored, &mut |builder, distance, bytes, value| {
        builder.push(piece(distance, bytes, &|to| Op::Store(to, value))?);
        Some(())
    });
}
