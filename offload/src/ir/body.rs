//! A function as blocks.

use std::ops::{Index, IndexMut};

use cranelift_entity::PrimaryMap;
use xdpfit_bpf::{ProgramKind, Reg, Slot};

use super::{Block, End, Inst, Location, Op, Space, Value, Var};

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
    pub(crate) kind: ProgramKind,
    pub(super) vars: u32,
    /// The bytes below the frame pointer that are spoken for: a multiple of 8.
    frame_bytes: u32,
}

impl Body {
    pub(crate) fn new(start: Slot, kind: ProgramKind) -> Self {
        let mut body =
            Self { blocks: PrimaryMap::new(), start, kind, vars: Reg::ALL.len() as u32, frame_bytes: 0 };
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

    /// The variable that holds the context on entry. This must be the entry function.
    pub(crate) fn context(&mut self) -> Var {
        let parameter = Op::Parameter(Reg::R1);
        let known =
            self[Block::ENTRY].insts.iter().find(|inst| inst.op == parameter).and_then(|inst| inst.dst);
        known.unwrap_or_else(|| {
            let (var, origin) = (self.new_var(), self.start);
            self[Block::ENTRY].insts.insert(0, Inst::assign(var, parameter, origin));
            var
        })
    }

    /// The fields `data` and `data_end` of the context that `context` points to.
    pub(crate) fn packet_fields(&self, context: Value) -> [Location; 2] {
        let offsets = match self.kind {
            ProgramKind::Xdp => [0, 4],
            ProgramKind::Tc => [76, 80],
        };
        offsets.map(|offset| Location { space: Space::Context, base: context, offset, bytes: 4 })
    }

    pub(crate) fn is_packet_pointer(&self, field: Location) -> bool {
        self.packet_fields(field.base).contains(&field)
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
