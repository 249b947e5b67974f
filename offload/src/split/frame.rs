//! Which bytes of the frame hold constants, so that the host can set them itself.

use std::collections::BTreeSet;

use cranelift_entity::SecondaryMap;
use xdpfit_flow::Direction;

use crate::ir::graph::Graph;
use crate::ir::{Area, Block, Body, Inst, Op, Space};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Byte {
    Unwritten,
    Constant(u8),
    Varying,
}

impl Byte {
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unwritten, byte) | (byte, Self::Unwritten) => byte,
            _ if self == other => self,
            _ => Self::Varying,
        }
    }
}

/// The bytes of a frame, from the lowest up.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Bytes(Vec<Byte>);

impl Bytes {
    fn position(&self, offset: i64) -> Option<usize> {
        usize::try_from(self.0.len() as i64 + offset).ok().filter(|&position| position < self.0.len())
    }

    pub(super) fn at(&self, offset: i32) -> Byte {
        self.position(offset.into()).map_or(Byte::Unwritten, |position| self.0[position])
    }

    fn set(&mut self, offset: i64, byte: Byte) {
        self.position(offset).into_iter().for_each(|position| self.0[position] = byte);
    }

    /// None of the card's helpers writes to the stack, so on the card only stores do.
    fn step(&mut self, inst: &Inst) {
        let Op::Store(to, value) = inst.op else { return };
        if to.is_in_frame() {
            let bytes = value
                .constant()
                .map_or([Byte::Varying; 8], |constant| constant.to_le_bytes().map(Byte::Constant));
            to.range().zip(bytes).for_each(|(offset, byte)| self.set(offset.into(), byte));
        } else if matches!(to.space, Space::Stack | Space::Unknown) {
            let areas = BTreeSet::from_iter(inst.reach.iter().map(|reach| reach.area));
            if areas.is_empty() || areas.contains(&Area::Other) {
                self.0.fill(Byte::Varying);
            }
            let spans = inst
                .reach
                .iter()
                .filter(|reach| reach.area == Area::Frame)
                .map(|reach| reach.offsets.span(to.bytes));
            spans.flatten().for_each(|offset| self.set(offset, Byte::Varying));
        }
    }
}

pub(super) struct FrameContents {
    at_start: SecondaryMap<Block, Bytes>,
}

impl FrameContents {
    pub(super) fn of(body: &Body, graph: &Graph) -> Self {
        let unwritten = Bytes(vec![Byte::Unwritten; body.frame_bytes() as usize]);
        let mut at_start = SecondaryMap::with_default(unwritten.clone());
        let mut at_end = SecondaryMap::<Block, Bytes>::with_default(unwritten.clone());
        graph.fixpoint(Direction::Forward, |block| {
            let mut bytes = unwritten.clone();
            for &from in graph.predecessors(block) {
                bytes.0.iter_mut().zip(&at_end[from].0).for_each(|(byte, &other)| *byte = byte.join(other));
            }
            at_start[block] = bytes.clone();
            body[block].insts.iter().for_each(|inst| bytes.step(inst));
            std::mem::replace(&mut at_end[block], bytes) != at_end[block]
        });
        Self { at_start }
    }

    /// The frame just before the instruction at `index`.
    pub(super) fn before(&self, body: &Body, block: Block, index: usize) -> Bytes {
        let mut bytes = self.at_start[block].clone();
        body[block].insts[..index].iter().for_each(|inst| bytes.step(inst));
        bytes
    }
}
