//! A program as one function that is yet to be cut, with what is known of its values.

use std::collections::BTreeMap;

use cranelift_entity::{EntitySet, SecondaryMap};
use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{AluOp, Helper, MapId, Slot, Width};
use xdpfit_flow::Direction;

use super::frame::FrameContents;
use crate::ir::bits::Provenance;
use crate::ir::graph::Graph;
use crate::ir::liveness::{Live, Liveness, variables};
use crate::ir::origins::Origins;
use crate::ir::uses::{Uses, demanded_bits};
use crate::ir::{Area, Argument, Block, Body, Callee, Inst, Location, Op, Space, Value, Var, ssa};
use crate::passes::stack;

/// The point just before an instruction or, one past the last, before the end of its block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    pub(super) block: Block,
    pub(super) index: usize,
}

pub(super) struct Whole {
    /// It has just left SSA form, with a block on each edge that leads to a join.
    pub(super) body: Body,
    pub(super) context: Var,
    pub(super) graph: Graph,
    /// The definitions are those of SSA form.
    pub(super) uses: Uses,
    pub(super) provenance: Provenance,
    pub(super) demanded: SecondaryMap<Var, u64>,
    pub(super) origins: Origins,
    pub(super) frame: FrameContents,
    /// For the result of each lookup, its map, and a copy of its key that nothing overwrites.
    pub(super) lookups: BTreeMap<Var, (MapId, Location)>,
    /// The variables that are live while the packet moves.
    outlast_packet: EntitySet<Var>,
    /// The blocks that may be entered after the packet has moved.
    after_move: EntitySet<Block>,
    /// The most bytes by which the packet may have grown at its head on reaching each block.
    growth: SecondaryMap<Block, u32>,
    live_variables: Liveness,
    live_frame: Liveness,
    is_frame_opaque: bool,
}

impl Whole {
    /// `body` is in SSA form.
    pub(super) fn new(mut body: Body) -> Self {
        let context = body.context();
        hoist_lengths(&mut body, context);
        let lookups = keep_keys(&mut body);
        let (graph, uses) = (body.graph(), Uses::of(&body));
        let (provenance, demanded) = (Provenance::of(&body, &graph, &uses), demanded_bits(&body, &graph));
        for &block in graph.order().iter().filter(|&&block| graph.successors(block).len() > 1) {
            let joins =
                graph.successors(block).iter().filter(|&&next| graph.only_predecessor(next).is_none());
            joins.for_each(|&join| _ = body.split_edge(block, join));
        }
        ssa::leave(&mut body);

        let graph = body.graph();
        let (live_variables, live_frame) =
            (Liveness::of_variables(&body, &graph), Liveness::of_frame(&body, &graph));
        let is_frame_opaque = body.insts().any(stack::may_reach_anywhere);
        let mut whole = Self {
            origins: Origins::of(&body),
            frame: FrameContents::of(&body, &graph),
            is_frame_opaque,
            outlast_packet: EntitySet::new(),
            after_move: EntitySet::new(),
            growth: SecondaryMap::new(),
            body,
            context,
            graph,
            uses,
            provenance,
            demanded,
            lookups,
            live_variables,
            live_frame,
        };
        whole.follow_packet_moves();
        whole
    }

    fn follow_packet_moves(&mut self) {
        for point in Vec::from_iter(self.points().filter(|&point| self.inst(point).is_some_and(moves_packet)))
        {
            let live = self.live_variables(Point { index: point.index + 1, ..point });
            self.outlast_packet.extend(live);
            self.graph.search(Direction::Forward, [point.block], |block| self.after_move.insert(block));
        }
        let mut growth = SecondaryMap::<Block, u32>::new();
        self.graph.fixpoint(Direction::Forward, |block| {
            let at_end = |&from: &Block| grown(growth[from], &self.body[from].insts);
            let most = self.graph.predecessors(block).iter().map(at_end).max().unwrap_or(0);
            std::mem::replace(&mut growth[block], most) != most
        });
        self.growth = growth;
    }

    /// Whether `var` may point to where the packet was before it moved. Only such pointers' difference means anything.
    pub(super) fn is_stale(&self, var: Var, point: Point) -> bool {
        let has_moved = self.after_move.contains(point.block)
            || self.body[point.block].insts[..point.index].iter().any(moves_packet);
        let is_packet = |&maker: &Var| self.origins.area(maker) == Some(Area::Packet);
        has_moved
            && self.outlast_packet.contains(var)
            && self.origins.makers(var.into()).is_some_and(|makers| makers.iter().any(is_packet))
    }

    pub(super) fn growth(&self, point: Point) -> u32 {
        grown(self.growth[point.block], &self.body[point.block].insts[..point.index])
    }

    pub(super) fn points(&self) -> impl Iterator<Item = Point> {
        self.graph
            .order()
            .iter()
            .flat_map(|&block| (0..=self.body[block].insts.len()).map(move |index| Point { block, index }))
    }

    pub(super) fn inst(&self, point: Point) -> Option<&Inst> {
        self.body[point.block].insts.get(point.index)
    }

    pub(super) fn origin(&self, point: Point) -> Slot {
        self.inst(point).map_or(self.body[point.block].origin, |inst| inst.origin)
    }

    pub(super) fn reads(&self, point: Point) -> impl Iterator<Item = Var> {
        self.inst(point)
            .map_or_else(|| self.body[point.block].end.reads(), |inst| inst.op.reads())
            .into_iter()
    }

    /// The point, and those before it in its block, which the verifier knows no more at.
    pub(super) fn stretch_before(&self, point: Point) -> impl Iterator<Item = Point> {
        let is_news = |inst: &Inst| matches!(inst.op, Op::Load(_) | Op::Call(..) | Op::Parameter(_));
        let first =
            self.body[point.block].insts[..point.index].iter().rposition(is_news).map_or(0, |last| last + 1);
        (first..=point.index).map(move |index| Point { index, ..point })
    }

    fn live_at(&self, point: Point, liveness: &Liveness) -> Live {
        let mut live = liveness.after_insts(&self.body, point.block);
        self.body[point.block].insts[point.index..]
            .iter()
            .rev()
            .for_each(|inst| liveness.step_back(inst, &mut live));
        live
    }

    pub(super) fn live_variables(&self, point: Point) -> Vec<Var> {
        variables(&self.live_at(point, &self.live_variables)).collect()
    }

    /// The offsets of the frame's bytes that may still be read.
    pub(super) fn live_frame(&self, point: Point) -> Vec<i32> {
        let live = if self.is_frame_opaque {
            (0..self.body.frame_bytes() as usize).collect()
        } else {
            self.live_at(point, &self.live_frame)
        };
        live.into_iter().rev().map(|byte| -1 - byte as i32).collect()
    }

    /// Whether the host can compute `var` again from nothing, for the price of an instruction or two.
    pub(super) fn is_recomputable(&self, var: Var) -> bool {
        match self.uses.definition(var.into()) {
            Some(Op::Parameter(_) | Op::FrameAddress(_) | Op::Map(_) | Op::Data(..)) => true,
            Some(&Op::Load(from)) if from.space == Space::Context => from.base == self.context.into(),
            Some(Op::Call(Callee::Helper(helper), _)) => helper.effect() == Effect::ReadsCpu,
            Some(op) => op
                .displacement()
                .and_then(|(base, _)| base.var())
                .is_some_and(|base| self.is_recomputable(base)),
            None => false,
        }
    }

    /// The least and the greatest offset of a pointer from the start of the packet, if it is not null.
    pub(super) fn packet_offsets(&self, pointer: Value, depth: u32) -> Option<(i64, i64)> {
        let deeper = depth.checked_sub(1)?;
        match *self.uses.definition(pointer)? {
            Op::Load(from) if self.body.packet_fields(from.base)[0] == from => Some((0, 0)),
            Op::Pointer { width: Width::W64, op: AluOp::Add, left, right } => {
                let (least, most) = self.packet_offsets(left, deeper)?;
                match right.constant() {
                    Some(distance) => {
                        Some((least.checked_add(distance as i64)?, most.checked_add(distance as i64)?))
                    }
                    None => Some((least, most.checked_add_unsigned(self.provenance.possible(right))?)),
                }
            }
            Op::Phi(ref incoming) => {
                let mut spans = incoming
                    .iter()
                    .filter(|(_, value)| *value != 0.into())
                    .map(|&(_, value)| self.packet_offsets(value, deeper));
                let first = spans.next()??;
                spans.try_fold(first, |(least, most), span| {
                    span.map(|span| (least.min(span.0), most.max(span.1)))
                })
            }
            _ => None,
        }
    }
}

fn moves_packet(inst: &Inst) -> bool {
    matches!(inst.op, Op::Call(Callee::Helper(helper), _) if helper.effect() == Effect::MovesPacket)
}

/// Growth that is not known to be less than any headroom counts as this.
const UNBOUNDED: u32 = 256;

/// A call that would shrink the packet may fail, and so counts for nothing.
fn grown(before: u32, insts: &[Inst]) -> u32 {
    let growth = |inst: &Inst| match &inst.op {
        Op::Call(Callee::Helper(Helper::XDP_ADJUST_HEAD), arguments) => match arguments[1].1 {
            Argument::Value(Value::Const(distance)) => (distance as i32).min(0).unsigned_abs(),
            _ => UNBOUNDED,
        },
        _ => 0,
    };
    insts.iter().map(growth).fold(before, u32::saturating_add).min(UNBOUNDED)
}

/// Computes `data_end - data` at once, where the program does so only after the packet has moved. The difference
/// can be carried, and the pointers cannot.
fn hoist_lengths(body: &mut Body, context: Var) {
    let (graph, uses) = (body.graph(), Uses::of(body));
    let mut lengths = Vec::new();
    let fields = body.packet_fields(context.into());
    for block in body.blocks.keys() {
        let is_field =
            |value| matches!(uses.definition(value), Some(Op::Load(from)) if fields.contains(from));
        let is_length = |inst: &mut Inst| matches!(inst.op, Op::Alu { op: AluOp::Sub, left, right, .. } if is_field(left) && is_field(right));
        lengths.extend(body[block].insts.extract_if(.., is_length));
    }
    for length in lengths {
        let operands = length.op.reads();
        let home = operands.iter().filter_map(|&var| uses.home[var]).max_by_key(|&block| graph.rank(block));
        let insts = &mut body[home.expect("a load defines each operand")].insts;
        let last = insts.iter().rposition(|inst| inst.dst.is_some_and(|dst| operands.contains(&dst)));
        insts.insert(last.map_or(0, |last| last + 1), length);
    }
}

/// Copies the key of each lookup. A copy that no hand-over needs is dead code.
fn keep_keys(body: &mut Body) -> BTreeMap<Var, (MapId, Location)> {
    let mut lookups = BTreeMap::new();
    for block in body.blocks.keys() {
        body.rebuild(block, |builder, insts| {
            for inst in insts {
                builder.origin = inst.origin;
                if let (Some((Helper::MAP_LOOKUP_ELEM, map, arguments)), Some(dst)) =
                    (inst.map_call(), inst.dst)
                    && let [Argument::Buffer(key)] = arguments[..]
                {
                    let copy = builder.body.reserve(key.bytes);
                    builder.copy_bytes(key, copy);
                    lookups.insert(dst, (map, copy));
                }
                builder.push(inst);
            }
        });
    }
    lookups
}
