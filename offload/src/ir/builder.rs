//! Appending instructions to a block, and blocks to a function.
//!
//! A builder works on variables that may be assigned many times, so it is used before [`ssa::enter`] or
//! after [`ssa::leave`].
//!
//! [`ssa::enter`]: super::ssa::enter
//! [`ssa::leave`]: super::ssa::leave

use std::convert::Infallible;

use xdpfit_bpf::{AluOp, Cond, Helper, MapId, Reg, Size, Slot, Width};

use super::{Argument, Block, Body, Callee, End, Inst, Location, Op, Test, Value, Var};

pub(crate) struct Builder<'a> {
    pub(crate) body: &'a mut Body,
    pub(crate) block: Block,
    /// The instruction of the input that new ones stand for.
    pub(crate) origin: Slot,
}

impl Body {
    /// Has `fill` build what replaces the instructions of a block. The block's end follows that.
    pub(crate) fn rebuild<T>(
        &mut self,
        block: Block,
        fill: impl FnOnce(&mut Builder<'_>, Vec<Inst>) -> T,
    ) -> T {
        let (insts, end, origin) =
            (std::mem::take(&mut self[block].insts), self[block].end, self[block].origin);
        let mut builder = Builder { body: self, block, origin };
        let result = fill(&mut builder, insts);
        builder.origin = origin;
        builder.end(end);
        result
    }

    /// Has `replace` build what takes the place of each instruction. It may [`push`](Builder::push) the same.
    pub(crate) fn replace_each(&mut self, mut replace: impl FnMut(&mut Builder<'_>, Inst)) {
        let Ok(()) = self.try_replace_each(|builder, inst| {
            replace(builder, inst);
            Ok::<_, Infallible>(())
        });
    }

    pub(crate) fn try_replace_each<E>(
        &mut self,
        mut replace: impl FnMut(&mut Builder<'_>, Inst) -> Result<(), E>,
    ) -> Result<(), E> {
        self.blocks.keys().try_for_each(|block| {
            self.rebuild(block, |builder, insts| {
                insts.into_iter().try_for_each(|inst| {
                    builder.origin = inst.origin;
                    replace(builder, inst)
                })
            })
        })
    }
}

impl Builder<'_> {
    pub(crate) fn push(&mut self, inst: Inst) {
        self.body[self.block].insts.push(inst);
    }

    pub(crate) fn assign(&mut self, dst: Var, op: Op) {
        self.push(Inst::assign(dst, op, self.origin));
    }

    /// Copies a value to the result of an instruction that is being replaced, if that had one.
    pub(crate) fn give(&mut self, dst: Option<Var>, value: impl Into<Value>) {
        if let Some(dst) = dst {
            self.assign(dst, Op::copy(value));
        }
    }

    pub(crate) fn effect(&mut self, op: Op) {
        self.push(Inst::effect(op, self.origin));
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

    pub(crate) fn load(&mut self, from: Location) -> Var {
        self.value(Op::Load(from))
    }

    pub(crate) fn store(&mut self, to: Location, value: impl Into<Value>) {
        self.effect(Op::Store(to, value.into()));
    }

    /// Copies the bytes of `from`. Both places are aligned to four bytes.
    pub(crate) fn copy_bytes(&mut self, from: Location, to: Location) {
        for (offset, size) in pieces(from.bytes, 4) {
            let value = self.load(from.part(offset, size.bytes()));
            self.store(to.part(offset, size.bytes()), value);
        }
    }

    /// Calls a helper with arguments from R1 up.
    pub(crate) fn call(&mut self, helper: Helper, arguments: impl IntoIterator<Item = Argument>) -> Var {
        self.value(Op::Call(Callee::Helper(helper), Reg::ARGUMENTS.into_iter().zip(arguments).collect()))
    }

    /// Looks a key up. Goes on with the pointer to its value, or else jumps to `missing`.
    pub(crate) fn look_up(&mut self, map: MapId, key: Location, missing: Block) -> Var {
        let pointer = self.call(Helper::MAP_LOOKUP_ELEM, [Argument::Map(map), Argument::Buffer(key)]);
        self.branch(Test::new(Width::W64, Cond::Eq, pointer, 0), missing);
        pointer
    }

    /// A place in the frame that holds a 32-bit key.
    pub(crate) fn key(&mut self, value: impl Into<Value>) -> Location {
        let key = self.body.reserve(4);
        self.store(key, value);
        key
    }

    /// A value of `bytes` from the first halves, quarters or eighths that `load` agrees to give.
    pub(crate) fn load_in_pieces(
        &mut self,
        offset: u32,
        bytes: u32,
        load: &mut impl FnMut(&mut Self, u32, u32) -> Option<Var>,
    ) -> Var {
        load(self, offset, bytes).unwrap_or_else(|| {
            assert!(bytes > 1, "a single byte can always be loaded");
            let half = bytes / 2;
            let [low, high] = [offset, offset + half].map(|offset| self.load_in_pieces(offset, half, load));
            let high = self.alu(Width::W64, AluOp::Lsh, high, u64::from(8 * half));
            self.alu(Width::W64, AluOp::Or, low, high)
        })
    }

    /// The same for a store.
    pub(crate) fn store_in_pieces(
        &mut self,
        offset: u32,
        bytes: u32,
        value: Value,
        store: &mut impl FnMut(&mut Self, u32, u32, Value) -> Option<()>,
    ) {
        if store(self, offset, bytes, value).is_none() {
            assert!(bytes > 1, "a single byte can always be stored");
            let half = bytes / 2;
            let high = self.alu(Width::W64, AluOp::Rsh, value, u64::from(8 * half));
            self.store_in_pieces(offset, half, value, store);
            self.store_in_pieces(offset + half, half, high.into(), store);
        }
    }

    pub(crate) fn new_block(&mut self) -> Block {
        self.body.add_block(End::Return(None), self.origin)
    }

    /// Ends the current block.
    pub(crate) fn end(&mut self, end: End) {
        let block = &mut self.body[self.block];
        (block.end, block.origin) = (end, self.origin);
    }

    /// Ends the current block, and goes on in one that nothing jumps to yet.
    pub(crate) fn leave(&mut self, end: End) {
        self.end(end);
        self.block = self.new_block();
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

    /// Has `arm` build the code for each case, given its position. The 32-bit `selector` is one of the cases.
    pub(crate) fn switch(&mut self, selector: Value, cases: &[u64], mut arm: impl FnMut(&mut Self, usize)) {
        let done = self.new_block();
        for (position, &case) in cases.iter().enumerate() {
            let next = self.new_block();
            if position + 1 < cases.len() {
                self.branch(Test::new(Width::W32, Cond::Ne, selector, case), next);
            }
            arm(self, position);
            self.end(End::Goto(done));
            self.block = next;
        }
        self.block = done;
    }
}

/// The offsets and sizes of the accesses that cover `bytes`, none of them longer than `alignment` or a word.
pub(crate) fn pieces(bytes: u32, alignment: u32) -> impl Iterator<Item = (i32, Size)> {
    let size_at = move |done: u32| {
        let fits = |size: &Size| size.bytes() <= alignment.min(bytes - done);
        [Size::Word, Size::Half, Size::Byte].into_iter().find(fits).map(|size| (done as i32, size))
    };
    std::iter::successors(size_at(0), move |&(done, size)| size_at(done as u32 + size.bytes()))
}
