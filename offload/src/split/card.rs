//! The card's half: the function up to its hand-overs, each of which writes a [prefix](super::prefix).

use xdpfit_bpf::{AluOp, Cond, Helper, MapId, Width};

use super::cut::Cut;
use super::prefix::{self, PASSED, PLACE_AT, SECRET_AT, XDP_ABORTED, XDP_PASS, field};
use super::state::{Carried, State};
use super::whole::Whole;
use crate::ir::{Argument, Block, Body, Builder, End, Location, Op, Test, Value, Var, ssa};

/// In SSA form.
pub(super) fn build(whole: &Whole, cut: &Cut, secret: MapId) -> Body {
    let mut body = whole.body.clone();
    if !cut.places.is_empty() {
        let mut builder = Builder { block: Block::ENTRY, origin: body.start, body: &mut body };
        let card = Card::new(&mut builder, whole.context, secret);
        for (place, number) in cut.places.iter().zip(1..) {
            (builder.block, builder.origin) = (place.point.block, place.origin);
            builder.body[place.point.block].insts.truncate(place.point.index);
            card.hand_over(&mut builder, &place.state, number);
        }
        for (&block, _) in cut.on_card.iter().filter(|(_, (_, runs_end))| *runs_end) {
            card.check_passed(&mut builder, block);
        }
    }
    ssa::enter(&mut body);
    body
}

/// The blocks that all hand-overs share.
struct Card {
    context: Var,
    abort: Block,
    /// Passes the packet, with a prefix if it could be taken for a hand-over.
    pass: Block,
    /// Writes the header at `data`, for the place `number`.
    seal: Block,
    data: Var,
    number: Var,
}

impl Card {
    fn new(builder: &mut Builder<'_>, context: Var, secret: MapId) -> Self {
        let [abort, plain] = [XDP_ABORTED, XDP_PASS]
            .map(|verdict| builder.body.add_block(End::Return(Some(verdict.into())), builder.origin));
        let ([pass, seal], [data, number]) =
            ([(); 2].map(|()| builder.new_block()), [(); 2].map(|()| builder.body.new_var()));
        let card = Self { context, abort, pass, seal, data, number };

        builder.block = seal;
        prefix::write_marks(builder, data);
        builder.store(field(data, PLACE_AT, 2), number);
        let key = builder.key(0);
        let entry = builder.look_up(secret, key, abort);
        let value = builder.load(Location::in_value(secret, entry, 0, 8));
        builder.store(field(data, SECRET_AT, 8), value);
        builder.end(End::Goto(plain));

        builder.block = pass;
        prefix::recognize(builder, context, plain);
        card.hand_over(builder, &State::default(), PASSED);
        card
    }

    fn hand_over(&self, builder: &mut Builder<'_>, state: &State, number: u64) {
        // Pointers do not outlast the call that makes room.
        let prepare = |(_, carried)| match carried {
            Carried::Number { var, .. } => Some(var),
            Carried::Offset { var, least, is_nullable, .. } => {
                Some(self.offset(builder, var, least, is_nullable))
            }
            Carried::Frame(_) => None,
        };
        let values = Vec::from_iter(state.fields().map(prepare));
        let growth = u64::from(state.prefix_bytes()).wrapping_neg();
        let error =
            builder.call(Helper::XDP_ADJUST_HEAD, [self.context.into(), growth.into()].map(Argument::Value));
        builder.branch(Test::new(Width::W32, Cond::Ne, error, 0), self.abort);

        let data = prefix::packet_of_length(builder, self.context, state.prefix_bytes(), self.abort);
        for ((at, carried), value) in state.fields().zip(values) {
            let value = if let Carried::Frame(place) = carried { Some(builder.load(place)) } else { value };
            builder.store(field(data, at, carried.bytes()), value.map_or(Value::Const(0), Value::from));
        }
        builder.assign(self.data, Op::copy(data));
        builder.assign(self.number, Op::copy(number));
        builder.end(End::Goto(self.seal));
    }

    fn offset(&self, builder: &mut Builder<'_>, pointer: Var, least: i64, is_nullable: bool) -> Var {
        let (offset, done) = (builder.value(Op::copy(0)), builder.new_block());
        if is_nullable {
            builder.branch(Test::new(Width::W64, Cond::Eq, pointer, 0), done);
        }
        let data = builder.load(builder.body.packet_fields(self.context.into())[0]);
        let distance = builder.value(Op::Pointer {
            width: Width::W64,
            op: AluOp::Sub,
            left: pointer.into(),
            right: data.into(),
        });
        builder.assign(offset, Op::alu(Width::W32, AluOp::Add, distance, (1 - least) as u64));
        builder.enter(done);
        offset
    }

    /// If `block` returns, sends the packets that it passes through [`Self::pass`].
    fn check_passed(&self, builder: &mut Builder<'_>, block: Block) {
        let end @ End::Return(Some(verdict)) = builder.body[block].end else { return };
        (builder.block, builder.origin) = (block, builder.body[block].origin);
        builder.branch(Test::new(Width::W32, Cond::Eq, verdict, XDP_PASS), self.pass);
        builder.end(end);
    }
}
