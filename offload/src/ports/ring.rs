//! A ring buffer becomes a perf event array of the same name, whose records have the same bytes.
//!
//! ```text
//! v1 = call bpf_ringbuf_reserve(ring, 8, 0)
//! store memory[v1 + 0; 8], v2                  =>   store stack[r10 - 8; 8], v2
//! call bpf_ringbuf_submit(v1, 0)                    call bpf_perf_event_output(ctx, ring, CURRENT_CPU, r10 - 8, 8)
//! ```

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use xdpfit_bpf::{Cond, Helper, Insn, MapDef, MapId, MapKind, Program, Reg, Slot, Width};
use xdpfit_verifier_sim::verify_observed;

use super::change::Changes;
use super::events::CURRENT_CPU;
use super::scratch::{LONGEST_ON_STACK, access_on_stack};
use super::usage::Usage;
use crate::ir::origins::Origins;
use crate::ir::{Area, Argument, Body, Builder, Callee, Inst, Location, Op, Test, Value, Var, pieces, ssa};
use crate::stuck::Stuck;

/// Returns whether the map is a ring buffer that can be ported.
pub(super) fn port(def: &mut MapDef, usage: &Usage, drops_events: bool, changes: &mut Changes) -> bool {
    if def.kind != MapKind::RINGBUF || usage.helpers.contains(&Helper::RINGBUF_QUERY) {
        return false;
    }
    let name = &def.name;
    let meaning = match drops_events {
        true => format!("ring buffer `{name}` is removed, and its records are not sent"),
        false => format!(
            "ring buffer `{name}` is now a perf event array: read it as one, or with `xdpfit load --log`"
        ),
    };
    changes.exact(meaning, usage.line.as_ref());
    // Loaders give it an entry for each CPU.
    *def = MapDef::new(name, MapKind::PERF_EVENT_ARRAY, 4, 4, 0);
    true
}

#[derive(Clone, Copy)]
struct Record {
    ring: MapId,
    buffer: Location,
    /// How many bytes of the buffer it has.
    size: Value,
}

struct Rewriter<'a> {
    rings: &'a BTreeSet<MapId>,
    /// By the result of the call that reserves it.
    records: BTreeMap<Var, Record>,
    origins: Origins,
    /// None if nothing is sent.
    context: Option<Var>,
    /// Whether what is written to records is ever needed.
    are_records_read: bool,
}

/// The most bytes that each call reserves. The verifier demands a constant on each path, but aya-log has
/// several: it doubles the size until the message fits.
fn longest_reservations(program: &Program) -> BTreeMap<Slot, u64> {
    let mut longest = BTreeMap::<Slot, u64>::new();
    let verified = verify_observed(program, &Default::default(), &mut |visit| {
        if program.code.get(visit.slot()) == Some(Insn::CallHelper { helper: Helper::RINGBUF_RESERVE }) {
            let bytes = visit.reg(Reg::R2).scalar().and_then(|size| size.as_constant()).unwrap_or(u64::MAX);
            longest.entry(visit.slot()).and_modify(|most| *most = bytes.max(*most)).or_insert(bytes);
        }
    });
    verified.map_or_else(|_| BTreeMap::new(), |_| longest)
}

pub(super) fn rewrite(
    program: &Program,
    body: &mut Body,
    rings: &BTreeSet<MapId>,
    drops_events: bool,
) -> Result<(), Stuck> {
    let context = (!drops_events).then(|| body.context());
    ssa::leave(body);
    let reservation = |inst: &Inst| match inst.map_call()? {
        (Helper::RINGBUF_RESERVE, ring, arguments) if rings.contains(&ring) => {
            let Argument::Value(size) = arguments[0] else { return None };
            Some((inst.dst?, ring, size, inst.origin))
        }
        _ => None,
    };
    let origins = Origins::of(body);
    for ((block, index), held) in origins.held_across(body, |inst| reservation(inst).is_some()) {
        let inst = &body[block].insts[index];
        if inst.dst.is_some_and(|dst| held.contains(&dst)) {
            return Err(Stuck::Unsupported(inst.origin, "reserves a record while it holds the one before"));
        }
    }
    let is_read = |inst: &Inst| matches!(inst.op, Op::Load(_)) && is_in_record(inst);
    let are_records_read = !drops_events || body.insts().any(is_read);

    let (mut records, longest) = (BTreeMap::new(), LazyCell::new(|| longest_reservations(program)));
    for (dst, ring, size, origin) in Vec::from_iter(body.insts().filter_map(reservation)) {
        let most = if are_records_read {
            size.constant().or_else(|| longest.get(&origin).copied())
        } else {
            Some(0)
        };
        let Some(bytes) = most.filter(|&bytes| bytes <= LONGEST_ON_STACK.into()) else {
            return Err(Stuck::Limit("a ring buffer's record on the stack, which is too short for it"));
        };
        let size = if size.var().is_some() { body.new_var().into() } else { size };
        records.insert(dst, Record { ring, buffer: body.reserve(bytes as u32), size });
    }
    let rewriter = Rewriter { rings, records, origins, context, are_records_read };
    body.try_replace_each(|builder, inst| rewriter.instruction(builder, inst))?;
    ssa::enter(body);
    Ok(())
}

fn is_in_record(inst: &Inst) -> bool {
    inst.op.accessed().is_some() && inst.reach.iter().any(|reach| reach.area == Area::Record)
}

impl Rewriter<'_> {
    fn instruction(&self, builder: &mut Builder<'_>, inst: Inst) -> Result<(), Stuck> {
        if let Some((dst, record)) = inst.dst.and_then(|dst| Some((dst, self.records.get(&dst)?))) {
            // No byte of an earlier packet may leave the card in a record's padding.
            pieces(record.buffer.bytes, 4)
                .for_each(|(offset, size)| builder.store(record.buffer.part(offset, size.bytes()), 0));
            if let Some((.., arguments)) = inst.map_call()
                && let Argument::Value(size) = arguments[0]
            {
                builder.give(record.size.var(), size);
            }
            builder.assign(dst, Op::FrameAddress(record.buffer.offset));
        } else if let Some((Helper::RINGBUF_OUTPUT, ring, arguments)) = inst.map_call()
            && self.rings.contains(&ring)
        {
            self.send(builder, ring, arguments[0], arguments[1]);
            builder.give(inst.dst, 0);
        } else if let Op::Call(
            Callee::Helper(helper @ (Helper::RINGBUF_SUBMIT | Helper::RINGBUF_DISCARD)),
            arguments,
        ) = &inst.op
            && let (_, Argument::Value(pointer)) = arguments[0]
        {
            if helper == &Helper::RINGBUF_SUBMIT {
                self.submit(builder, pointer)?;
            }
        } else if let Some(place) = inst.op.accessed().filter(|_| is_in_record(&inst)) {
            let buffers =
                Vec::from_iter(self.records_at(place.base, builder)?.iter().map(|record| record.buffer));
            if self.are_records_read {
                access_on_stack(builder, inst, &buffers);
            }
        } else {
            builder.push(inst);
        }
        Ok(())
    }

    fn records_at(&self, pointer: Value, builder: &Builder<'_>) -> Result<Vec<Record>, Stuck> {
        let makers = self.origins.makers_in(pointer, Area::Record, builder.origin)?;
        let records = makers.iter().map(|maker| self.records.get(maker).copied());
        records
            .collect::<Option<_>>()
            .ok_or(Stuck::Unsupported(builder.origin, "uses a ring buffer that must stay"))
    }

    fn submit(&self, builder: &mut Builder<'_>, pointer: Value) -> Result<(), Stuck> {
        let records = self.records_at(pointer, builder)?;
        let Record { ring, buffer, size } = records[0];
        if records.iter().any(|other| (other.ring, other.size) != (ring, size)) {
            return Err(Stuck::Unsupported(
                builder.origin,
                "submits records of several sizes or ring buffers",
            ));
        }
        let data = if records.len() == 1 { Argument::Buffer(buffer) } else { Argument::Value(pointer) };
        let done = builder.new_block();
        if size.var().is_some() {
            // This never jumps, but the verifier may no longer know that.
            builder.branch(Test::new(Width::W64, Cond::Gt, size, u64::from(buffer.bytes)), done);
        }
        self.send(builder, ring, data, Argument::Value(size));
        builder.enter(done);
        Ok(())
    }

    fn send(&self, builder: &mut Builder<'_>, ring: MapId, data: Argument, size: Argument) {
        if let Some(context) = self.context {
            let [context, flags] = [context.into(), CURRENT_CPU.into()].map(Argument::Value);
            builder.call(Helper::PERF_EVENT_OUTPUT, [context, Argument::Map(ring), flags, data, size]);
        }
    }
}
