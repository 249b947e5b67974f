//! A function as blocks, and building one.

use std::ops::{Index, IndexMut};

use cranelift_entity::PrimaryMap;
use xdpfit_bpf::{AluOp, Reg, Slot, Width};

use super::{Block, End, Inst, Location, Op, Test, Value, Var};

#[derive(Clone, Debug)]
pub(crate) struct BlockData {
    pub(crate) insts: Vec<Inst>,
    pub(crate) end: End,
    /// The instruction of the input that its end stands for.
    pub(crate) origin: Slot,
}

/// One function. A block that cannot be reached is empty, once the graph has been tidied.
#[derive(Clone, Debug)]
pub(crate) struct Body {
    pub(crate) blocks: PrimaryMap<Block, BlockData>,
    /// Where the function starts in the input.
    pub(crate) start: Slot,
    pub(super) vars: u32,
    /// The bytes below the frame pointer that are spoken for: a multiple of 8.
    frame_bytes: u32,
}

impl Body {
    pub(crate) fn new(start: Slot) -> Self {
        let mut body = Self { blocks: PrimaryMap::new(), start, vars: Reg::ALL.len() as u32, frame_bytes: 0 };
        body.add_block(End::Return(None), start);
        body
    }

    pub(crate) fn add_block(&mut self, end: End, origin: Slot) -> Block {
        self.blocks.push(BlockData { insts: Vec::new(), end, origin })
    }

    pub(crate) fn new_var(&mut self) -> Var {
        self.vars += 1;
        Var(self.vars - 1)
    }

    pub(crate) fn var_count(&self) -> usize {
        self.vars as usize
    }

    pub(crate) fn frame_bytes(&self) -> u32 {
        self.frame_bytes
    }

    /// Sets aside `bytes` of the frame, aligned to 8.
    pub(crate) fn reserve(&mut self, bytes: u32) -> Location {
        self.frame_bytes += bytes.next_multiple_of(8);
        Location::in_frame(-(self.frame_bytes as i32), bytes)
    }

    pub(crate) fn insts(&self) -> impl Iterator<Item = &Inst> {
        self.blocks.values().flat_map(|block| &block.insts)
    }

    pub(crate) fn insts_mut(&mut self) -> impl Iterator<Item = &mut Inst> {
        self.blocks.values_mut().flat_map(|block| &mut block.insts)
    }

    pub(crate) fn for_each_operand(&mut self, mut visit: impl FnMut(&mut Value)) {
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
pub(crate) struct Builder<'a> {
    pub(crate) body: &'a mut Body,
    pub(crate) block: Block,
    pub(crate) origin: Slot,
}

impl Builder<'_> {
    pub(crate) fn assign(&mut self, dst: Var, op: Op) {
        self.body[self.block].insts.push(Inst::assign(dst, op, self.origin));
    }

    pub(crate) fn effect(&mut self, op: Op) {
        self.body[self.block].insts.push(Inst::effect(op, self.origin));
    }

    pub(crate) fn value(&mut self, op: Op) -> Var {
        let var = self.body.new_var();
        self.assign(var, op);
        var
    }

    pub(crate) fn alu(
        &mut self,
        width: Width,
        op: AluOp,
        left: impl Into<Value>,
        right: impl Into<Value>,
    ) -> Var {
        self.value(Op::alu(width, op, left, right))
    }

    pub(crate) fn new_block(&mut self) -> Block {
        self.body.add_block(End::Return(None), self.origin)
    }

    /// Ends the current block.
    pub(crate) fn end(&mut self, end: End) {
        let block = &mut self.body[self.block];
        (block.end, block.origin) = (end, self.origin);
    }

    /// Goes on in `next`.
    pub(crate) fn enter(&mut self, next: Block) {
        self.end(End::Goto(next));
        self.block = next;
    }

    /// Jumps to `taken` if the test holds, and otherwise goes on in a new block.
    pub(crate) fn branch(&mut self, test: Test, taken: Block) {
        let otherwise = self.new_block();
        self.end(End::Branch { test, taken, otherwise });
        self.block = otherwise;
    }
}
