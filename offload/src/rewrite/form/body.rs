//! A function as blocks, and building one.

use std::ops::{Index, IndexMut};

use cranelift_entity::PrimaryMap;
use xdpfit_bpf::{AluOp, Reg, Slot, Width};

use super::{Block, End, Inst, Op, Place, Test, Value, Var};

#[derive(Clone, Debug)]
pub(in crate::rewrite) struct BlockData {
    pub(in crate::rewrite) insts: Vec<Inst>,
    pub(in crate::rewrite) end: End,
    /// The instruction of the input that its end stands for.
    pub(in crate::rewrite) origin: Slot,
}

/// One function. A block that cannot be reached is empty, once the graph has been tidied.
#[derive(Clone, Debug)]
pub(in crate::rewrite) struct Body {
    pub(in crate::rewrite) blocks: PrimaryMap<Block, BlockData>,
    /// Where the function starts in the input.
    pub(in crate::rewrite) start: Slot,
    pub(super) vars: u32,
    /// The bytes below the frame pointer that are spoken for: a multiple of 8.
    frame_bytes: u32,
}

impl Body {
    pub(in crate::rewrite) fn new(start: Slot) -> Self {
        let mut body = Self { blocks: PrimaryMap::new(), start, vars: Reg::ALL.len() as u32, frame_bytes: 0 };
        body.add_block(End::Return(None), start);
        body
    }

    pub(in crate::rewrite) fn add_block(&mut self, end: End, origin: Slot) -> Block {
        self.blocks.push(BlockData { insts: Vec::new(), end, origin })
    }

    pub(in crate::rewrite) fn new_var(&mut self) -> Var {
        self.vars += 1;
        Var(self.vars - 1)
    }

    pub(in crate::rewrite) fn var_count(&self) -> usize {
        self.vars as usize
    }

    pub(in crate::rewrite) fn frame_bytes(&self) -> u32 {
        self.frame_bytes
    }

    /// Sets aside `bytes` of the frame, aligned to 8.
    pub(in crate::rewrite) fn reserve(&mut self, bytes: u32) -> Place {
        self.frame_bytes += bytes.next_multiple_of(8);
        Place::in_frame(-(self.frame_bytes as i32), bytes)
    }

    pub(in crate::rewrite) fn insts(&self) -> impl Iterator<Item = &Inst> {
        self.blocks.values().flat_map(|block| &block.insts)
    }

    pub(in crate::rewrite) fn insts_mut(&mut self) -> impl Iterator<Item = &mut Inst> {
        self.blocks.values_mut().flat_map(|block| &mut block.insts)
    }

    pub(in crate::rewrite) fn for_each_operand(&mut self, mut visit: impl FnMut(&mut Value)) {
        for block in self.blocks.values_mut() {
            let operands = block.insts.iter_mut().flat_map(|inst| inst.op.operands_mut());
            operands.chain(block.end.operands_mut()).for_each(&mut visit);
        }
    }
}

impl Index<Block> for Body {
    type Output = BlockData;

    fn index(&self, block: Block) -> &BlockData {
        &self.blocks[block]
    }
}

impl IndexMut<Block> for Body {
    fn index_mut(&mut self, block: Block) -> &mut BlockData {
        &mut self.blocks[block]
    }
}

/// Appends instructions to a block, and blocks to a function.
pub(in crate::rewrite) struct Builder<'a> {
    pub(in crate::rewrite) body: &'a mut Body,
    pub(in crate::rewrite) block: Block,
    pub(in crate::rewrite) origin: Slot,
}

impl Builder<'_> {
    pub(in crate::rewrite) fn assign(&mut self, dst: Var, op: Op) {
        self.body[self.block].insts.push(Inst::assign(dst, op, self.origin));
    }

    pub(in crate::rewrite) fn effect(&mut self, op: Op) {
        self.body[self.block].insts.push(Inst::effect(op, self.origin));
    }

    pub(in crate::rewrite) fn value(&mut self, op: Op) -> Var {
        let var = self.body.new_var();
        self.assign(var, op);
        var
    }

    pub(in crate::rewrite) fn alu(
        &mut self,
        width: Width,
        op: AluOp,
        left: impl Into<Value>,
        right: impl Into<Value>,
    ) -> Var {
        self.value(Op::alu(width, op, left, right))
    }

    pub(in crate::rewrite) fn new_block(&mut self) -> Block {
        self.body.add_block(End::Return(None), self.origin)
    }

    /// Ends the current block.
    pub(in crate::rewrite) fn end(&mut self, end: End) {
        let block = &mut self.body[self.block];
        (block.end, block.origin) = (end, self.origin);
    }

    /// Goes on in `next`.
    pub(in crate::rewrite) fn enter(&mut self, next: Block) {
        self.end(End::Goto(next));
        self.block = next;
    }

    /// Jumps to `taken` if the test holds, and otherwise goes on in a new block.
    pub(in crate::rewrite) fn branch(&mut self, test: Test, taken: Block) {
        let otherwise = self.new_block();
        self.end(End::Branch { test, taken, otherwise });
        self.block = otherwise;
    }
}
