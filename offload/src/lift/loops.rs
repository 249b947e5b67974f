//! `bpf_loop` and the iterators of `bpf_for`, as plain loops. The verifier must then be able to see them end.
//!
//! ```text
//! r0 = bpf_loop(n, callback, data, 0)   =>   for (i = 0; i < n && !callback(i++, data); );
//!                                            r0 = i
//! ```

use xdpfit_bpf::{AluOp, Cond, Reg, Width};
use xdpfit_verifier_sim::Region;
use xdpfit_world::{Errno, helper_result};

use super::Step;
use crate::ir::{Block, End, Location, Op, Test, Value, Var};
use crate::stuck::Stuck;

/// The most iterations that Linux allows either.
const MAX_ITERATIONS: u64 = 1 << 23;

impl Step<'_, '_, '_> {
    /// Jumps to `done` with an error in `result` if the test holds.
    fn fail_if(&mut self, test: Test, result: Var, errno: Errno, done: Block) {
        self.builder.assign(result, Op::copy(helper_result(Err(errno))));
        self.builder.branch(test, done);
    }

    pub(super) fn callback_loop(&mut self) -> Result<Op, Stuck> {
        let Some(Region::Function(callback)) = self.facts.target(Reg::R2).map(|target| target.region) else {
            return Err(Stuck::Unsupported(self.slot, "has several callbacks"));
        };
        let [count, data, flags] = [Reg::R1, Reg::R3, Reg::R4].map(|reg| self.read(reg));
        let [result, stops] = [(); 2].map(|()| self.builder.body.new_var());
        let [again, returned, done] = [(); 3].map(|()| self.builder.new_block());
        self.fail_if(Test::new(Width::W64, Cond::Ne, flags, 0), result, Errno::Invalid, done);
        self.fail_if(Test::new(Width::W32, Cond::Gt, count, MAX_ITERATIONS), result, Errno::TooBig, done);
        self.builder.assign(result, Op::copy(0));

        self.builder.enter(again);
        self.builder.branch(Test::new(Width::W32, Cond::Ge, result, count), done);
        if self.lifter.input.facts.joined(callback).is_some() {
            let (context, unused) = (self.callee_context(), Value::Const(0));
            let arguments = [result.into(), data, unused, unused, unused];
            self.lifter.instance(self.builder, callback, context, arguments, Some((stops, returned)))?;
        }
        (self.builder.block, self.builder.origin) = (returned, self.slot);
        self.builder.assign(result, Op::alu(Width::W32, AluOp::Add, result, 1));
        self.builder.branch(Test::new(Width::W32, Cond::Eq, stops, 0), again);
        self.builder.enter(done);
        Ok(Op::copy(result))
    }

    /// Where the iterator in R1 keeps its number, and the variables with its next number and its end.
    fn iterator(&mut self) -> Result<(Location, [Var; 2]), Stuck> {
        let number = self.address(Reg::R1).in_frame(0, 4);
        let number = number.ok_or(Stuck::Unsupported(self.slot, "uses an iterator of another function"))?;
        let body = &mut *self.builder.body;
        let state = self.lifter.iterators.entry((body.start, number.offset));
        Ok((number, *state.or_insert_with(|| [body.new_var(), body.new_var()])))
    }

    pub(super) fn new_iterator(&mut self) -> Result<Op, Stuck> {
        let (_, [next, end]) = self.iterator()?;
        let [first, last] = [Reg::R2, Reg::R3].map(|reg| self.read(reg));
        let (result, done) = (self.builder.body.new_var(), self.builder.new_block());
        [next, end].into_iter().for_each(|var| self.builder.assign(var, Op::copy(0)));
        self.fail_if(Test::new(Width::W32, Cond::SGt, first, last), result, Errno::Invalid, done);
        let count = self.builder.alu(Width::W32, AluOp::Sub, last, first);
        self.fail_if(Test::new(Width::W32, Cond::Gt, count, MAX_ITERATIONS), result, Errno::TooBig, done);
        self.builder.assign(next, Op::zero_extend(first));
        self.builder.assign(end, Op::zero_extend(last));
        self.builder.assign(result, Op::copy(0));
        self.builder.enter(done);
        Ok(Op::copy(result))
    }

    pub(super) fn next_number(&mut self) -> Result<Op, Stuck> {
        let (number, [next, end]) = self.iterator()?;
        let (result, [drained, done]) =
            (self.builder.body.new_var(), [(); 2].map(|()| self.builder.new_block()));
        self.builder.branch(Test::new(Width::W32, Cond::SGe, next, end), drained);
        self.builder.store(number, next);
        self.builder.assign(next, Op::alu(Width::W32, AluOp::Add, next, 1));
        self.builder.assign(result, Op::FrameAddress(number.offset));
        self.builder.end(End::Goto(done));

        self.builder.block = drained;
        self.builder.store(number, 0);
        self.builder.assign(result, Op::copy(0));
        self.builder.enter(done);
        Ok(Op::copy(result))
    }
}
