//! The host's half: takes the [prefix](super::prefix) off, rebuilds the state, and goes on where the card stopped.

use std::collections::BTreeSet;

use xdpfit_bpf::{AluOp, Cond, Helper, MapId, Reg, Width};

use super::cut::{Cut, Place};
use super::prefix::{
    self, HEADER_BYTES, PASSED, PLACE_AT, SECRET_AT, XDP_ABORTED, XDP_DROP, XDP_PASS, field,
};
use super::state::{Carried, State};
use super::whole::Whole;
use crate::ir::{Argument, Block, Body, Builder, End, Location, Op, Test, Var, pieces, ssa};

/// In SSA form. It has yet to be given its [guards](super::guards).
pub(super) fn build(whole: &Whole, cut: &Cut, secret: MapId) -> Body {
    let mut body = whole.body.clone();
    let resumptions =
        Vec::from_iter(cut.places.iter().map(|place| body.split_block(place.point.block, place.point.index)));
    body[Block::ENTRY].insts.clear();
    let mut builder = Builder { block: Block::ENTRY, origin: body.start, body: &mut body };
    builder.assign(whole.context, Op::Parameter(Reg::R1));
    let [abort, drop, pass] = [XDP_ABORTED, XDP_DROP, XDP_PASS]
        .map(|verdict| builder.body.add_block(End::Return(Some(verdict.into())), builder.origin));

    let data = prefix::recognize(&mut builder, whole.context, pass);
    let key = builder.key(0);
    let entry = builder.look_up(secret, key, drop);
    let [expected, found] =
        [Location::in_value(secret, entry, 0, 8), field(data, SECRET_AT, 8)].map(|from| builder.load(from));
    builder.branch(Test::new(Width::W64, Cond::Ne, found, expected), drop);

    let (number, host) = (builder.load(field(data, PLACE_AT, 2)), Host { whole, abort, drop });
    for ((Place { point, state, .. }, resumption), case) in cut.places.iter().zip(resumptions).zip(1..) {
        builder.origin = whole.origin(*point);
        host.resume_if(&mut builder, Test::new(Width::W32, Cond::Ne, number, case), state, data, resumption);
    }
    host.resume_if(
        &mut builder,
        Test::new(Width::W32, Cond::Ne, number, PASSED),
        &State::default(),
        data,
        pass,
    );
    builder.end(End::Goto(drop));
    ssa::enter(&mut body);
    body
}

struct Host<'a> {
    whole: &'a Whole,
    abort: Block,
    drop: Block,
}

impl Host<'_> {
    /// Goes on in a new block if `is_other` holds, and otherwise rebuilds `state` and jumps to `resumption`.
    fn resume_if(
        &self,
        builder: &mut Builder<'_>,
        is_other: Test,
        state: &State,
        mut data: Var,
        resumption: Block,
    ) {
        let (other, context) = (builder.new_block(), self.whole.context);
        builder.branch(is_other, other);
        if state.prefix_bytes() > HEADER_BYTES {
            data = prefix::packet_of_length(builder, context, state.prefix_bytes(), self.drop);
        }
        for (at, carried) in state.fields() {
            let value = builder.load(field(data, at, carried.bytes()));
            match carried {
                Carried::Number { var, bits } => {
                    builder.assign(var, Op::alu(Width::W64, AluOp::And, value, bits))
                }
                Carried::Offset { var, .. } => builder.assign(var, Op::copy(value)),
                Carried::Frame(place) => builder.store(place, value),
            }
        }
        // A program that grows the packet again need not overwrite all that was in front of it.
        for (offset, size) in pieces(state.prefix_bytes(), 4) {
            builder.store(field(data, offset, size.bytes()), 0);
        }
        let length = u64::from(state.prefix_bytes()).into();
        let error = builder.call(Helper::XDP_ADJUST_HEAD, [context.into(), length].map(Argument::Value));
        builder.branch(Test::new(Width::W32, Cond::Ne, error, 0), self.drop);

        self.rebuild(builder, state);
        builder.end(End::Goto(resumption));
        builder.block = other;
    }

    fn rebuild(&self, builder: &mut Builder<'_>, state: &State) {
        state.constants.iter().for_each(|&(place, value)| builder.store(place, value));
        for &lookup in &state.lookups {
            let (map, key) = self.whole.lookups[&lookup];
            let entry = builder.call(Helper::MAP_LOOKUP_ELEM, [Argument::Map(map), Argument::Buffer(key)]);
            builder.assign(lookup, Op::copy(entry));
        }
        // These can only fail if user space has deleted an entry meanwhile.
        for &(test, outcome) in &state.known {
            let next = builder.new_block();
            let (taken, otherwise) = if outcome { (next, self.abort) } else { (self.abort, next) };
            builder.end(End::Branch { test, taken, otherwise });
            builder.block = next;
        }
        for &carried in &state.carried {
            if let Carried::Offset { var, least, most, is_nullable } = carried {
                self.rebuild_pointer(builder, var, least..=most, is_nullable);
            }
        }
        let mut done = BTreeSet::from_iter(state.lookups.iter().copied().chain([self.whole.context]));
        state.recomputed.iter().for_each(|&var| self.recompute(builder, var, &mut done));
    }

    /// Turns the number in `var` back into a pointer.
    fn rebuild_pointer(
        &self,
        builder: &mut Builder<'_>,
        var: Var,
        offsets: std::ops::RangeInclusive<i64>,
        is_nullable: bool,
    ) {
        let done = builder.new_block();
        if is_nullable {
            builder.branch(Test::new(Width::W64, Cond::Eq, var, 0), done);
        }
        let distance = builder.alu(Width::W32, AluOp::Sub, var, 1);
        builder.branch(
            Test::new(Width::W32, Cond::Gt, distance, (offsets.end() - offsets.start()) as u64),
            self.abort,
        );
        let data = builder.load(builder.body.packet_fields(self.whole.context.into())[0]);
        // The least offset is part of the variable one, so that no displacement takes the pointer below the packet.
        let offset = builder.alu(Width::W32, AluOp::Add, distance, *offsets.start() as u64);
        builder.assign(
            var,
            Op::Pointer { width: Width::W64, op: AluOp::Add, left: data.into(), right: offset.into() },
        );
        builder.enter(done);
    }

    fn recompute(&self, builder: &mut Builder<'_>, var: Var, done: &mut BTreeSet<Var>) {
        let Some(op) = self.whole.uses.definition(var.into()).filter(|_| done.insert(var)) else { return };
        op.reads().into_iter().for_each(|operand| self.recompute(builder, operand, done));
        builder.assign(var, op.clone());
    }
}
