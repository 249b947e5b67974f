//! Arithmetic and comparisons, over the two halves of each register.

use xdpfit_bpf::{AluOp, ByteOrder, Cond, Operand, Reg, Size, Width};
use xdpfit_verifier_sim::Kinds;

use super::Lifter;
use super::memory::Pointee;
use crate::ir::{Block, End, Fields, Node, Op, Pair, Value};

impl Lifter<'_> {
    pub(super) fn alu(&mut self, width: Width, op: AluOp, dst: Reg, src: Operand) {
        let b = self.operand(src);
        if op == AluOp::Mov {
            return self.write_sized(width.size(), dst, b);
        }
        let a = self.read(dst);
        if width == Width::W32 {
            let result = self.narrow(op, a[0], b[0]);
            return self.write_narrow(dst, result);
        }
        // The firmware's value pointers are not flat: an offset must not carry into the high word.
        let is_value = |reg: Reg| {
            self.facts().kinds(reg) == Kinds::MAP_VALUE
                && matches!(self.pointee(reg), Ok(Pointee::MapValue { .. }))
        };
        let is_moved = is_value(dst) && src.reg().is_none_or(|reg| !self.facts().kinds(reg).may_be_pointer());
        let result = match op {
            AluOp::Add | AluOp::Sub if is_moved => [self.narrow(op, a[0], b[0]), a[1]],
            AluOp::Add if src.reg().is_some_and(is_value) => [self.narrow(op, a[0], b[0]), b[1]],
            _ => self.wide(op, a, b),
        };
        self.write(dst, result);
    }

    pub(super) fn narrow(&mut self, op: AluOp, a: Value, b: Value) -> Value {
        let op = match (op, self.out.graph.as_constant(b)) {
            (AluOp::Lsh, Some(amount)) => return self.out.fields(Fields::of(a).shift_left(amount % 32)),
            (AluOp::Rsh, Some(amount)) => return self.out.fields(Fields::of(a).shift_right(amount % 32)),
            (AluOp::Mov, _) => return b,
            (AluOp::Add, _) => Op::Add,
            (AluOp::Sub, _) => Op::Sub,
            (AluOp::Mul, _) => Op::Mul,
            (AluOp::And, _) => Op::And,
            (AluOp::Or, _) => Op::Or,
            (AluOp::Xor, _) => Op::Xor,
            (AluOp::Lsh, _) => Op::Shl,
            (AluOp::Rsh, _) => Op::Shr,
            (AluOp::Arsh, _) => Op::Sar,
            (AluOp::Div | AluOp::Mod, _) => {
                let zero = self.out.constant(0);
                return self
                    .out
                    .add(Op::Divide { remainder: op == AluOp::Mod, high: false }, &[a, zero, b, zero]);
            }
            (AluOp::SDiv | AluOp::SMod, _) => {
                let signs = [a, b].map(|value| self.sign(value));
                let (a, b) = (self.negated_if(signs[0], a), self.negated_if(signs[1], b));
                let (op, sign) = self.unsigned_division(op, signs);
                let result = self.narrow(op, a, b);
                return self.negated_if(sign, result);
            }
        };
        self.out.add(op, &[a, b])
    }

    pub(super) fn wide(&mut self, op: AluOp, a: Pair, b: Pair) -> Pair {
        match op {
            AluOp::Add => self.out.add_pairs(a, b),
            AluOp::Sub => self.out.subtract_pairs(a, b),
            AluOp::Mov | AluOp::And | AluOp::Or | AluOp::Xor => {
                [0, 1].map(|half| self.narrow(op, a[half], b[half]))
            }
            AluOp::Mul => {
                let [low, mut high] = [Op::Mul, Op::MulHigh].map(|op| self.out.add(op, &[a[0], b[0]]));
                for factors in [[a[0], b[1]], [a[1], b[0]]] {
                    let product = self.out.add(Op::Mul, &factors);
                    high = self.out.add(Op::Add, &[high, product]);
                }
                [low, high]
            }
            AluOp::Div | AluOp::Mod => [false, true].map(|high| {
                self.out.add(Op::Divide { remainder: op == AluOp::Mod, high }, [a, b].as_flattened())
            }),
            AluOp::SDiv | AluOp::SMod => {
                let signs = [a, b].map(|[_, high]| self.sign(high));
                let (a, b) = (self.pair_negated_if(signs[0], a), self.pair_negated_if(signs[1], b));
                let (op, sign) = self.unsigned_division(op, signs);
                let result = self.wide(op, a, b);
                self.pair_negated_if(sign, result)
            }
            AluOp::Lsh | AluOp::Rsh | AluOp::Arsh => match self.out.graph.as_constant(b[0]) {
                Some(amount) => self.shift_by_constant(op, a, amount % 64),
                None => self.shift_by_value(op, a, b[0]),
            },
        }
    }

    /// The division of the magnitudes, and the sign of its result.
    fn unsigned_division(&mut self, op: AluOp, signs: [Value; 2]) -> (AluOp, Value) {
        if op == AluOp::SDiv { (AluOp::Div, self.out.add(Op::Xor, &signs)) } else { (AluOp::Mod, signs[0]) }
    }

    /// All ones if the value is negative, or else zero.
    fn sign(&mut self, value: Value) -> Value {
        self.out.add_with(Op::Sar, value, 31)
    }

    fn negated_if(&mut self, sign: Value, value: Value) -> Value {
        let flipped = self.out.add(Op::Xor, &[value, sign]);
        self.out.add(Op::Sub, &[flipped, sign])
    }

    fn pair_negated_if(&mut self, sign: Value, value: Pair) -> Pair {
        let flipped = value.map(|half| self.out.add(Op::Xor, &[half, sign]));
        self.out.subtract_pairs(flipped, [sign; 2])
    }

    fn shift_by_constant(&mut self, op: AluOp, a: Pair, amount: u32) -> Pair {
        match (op, amount) {
            (AluOp::Lsh, _) => self.out.shift_pair(a, -(amount as i32)),
            (AluOp::Rsh, _) => self.out.shift_pair(a, amount as i32),
            (_, ..32) => [self.out.word_at(&a, amount as i32), self.out.add_with(Op::Sar, a[1], amount)],
            _ => [self.out.add_with(Op::Sar, a[1], amount - 32), self.sign(a[1])],
        }
    }

    /// Bits leave the `source` half for the other. What `dbl_shf` does with an amount of 0 is not
    /// settled, so they cross by one place and then by 31 less the amount.
    fn shift_by_value(&mut self, op: AluOp, a: Pair, amount: Value) -> Pair {
        let (source, toward, away, by_one) = match op {
            AluOp::Lsh => (0, Op::Shl, Op::Shr, Fields::of(a[0]).shift_right(1)),
            _ => (1, Op::Shr, Op::Shl, Fields::of(a[1]).shift_left(1)),
        };
        let in_order = |own: Value, other: Value| if source == 0 { [own, other] } else { [other, own] };
        let shifted = self.narrow(op, a[source], amount);
        let emptied = if op == AluOp::Arsh { self.sign(a[1]) } else { self.out.constant(0) };
        let (join, result) = self.out.new_join();
        let whole_word = self.out.fields(Fields::of(amount).and(32));
        let test = self.out.test(Op::Equal, whole_word, 0);
        self.out.leave_if(test, false, join, &in_order(emptied, shifted));

        let (by_one, rest) = (self.out.fields(by_one), self.out.fields(Fields::of(amount).xor(u32::MAX)));
        let parts = [self.out.add(toward, &[a[1 - source], amount]), self.out.add(away, &[by_one, rest])];
        let other = self.out.add(Op::Or, &parts);
        self.out.jump(join, &in_order(shifted, other));
        self.out.block = join;
        result
    }

    pub(super) fn negate(&mut self, width: Width, dst: Reg) {
        let (zero, value) = (self.out.constant_pair(0), self.read(dst));
        let negated = match width {
            Width::W32 => [self.out.add(Op::Sub, &[zero[0], value[0]]), zero[1]],
            Width::W64 => self.out.subtract_pairs(zero, value),
        };
        self.write_sized(width.size(), dst, negated);
    }

    pub(super) fn sign_extended(&mut self, value: Value, from: Size) -> Pair {
        let unused = 32u32.saturating_sub(from.bits());
        let raised = self.out.fields(Fields::of(value).shift_left(unused));
        let low = if unused == 0 { value } else { self.out.add_with(Op::Sar, raised, unused) };
        [low, self.sign(low)]
    }

    pub(super) fn swap(&mut self, order: ByteOrder, size: Size, dst: Reg) {
        let [low, high] = self.read(dst).map(Fields::of);
        let unused = 32u32.saturating_sub(size.bits());
        let result = match (order, size) {
            (ByteOrder::Little, Size::Double) => [low, high],
            (_, Size::Double) => [high.swap_bytes(), low.swap_bytes()],
            (ByteOrder::Little, _) => [low.and(u32::MAX >> unused), Fields::default()],
            _ => [low.swap_bytes().shift_right(unused), Fields::default()],
        };
        let result = result.map(|half| self.out.fields(half));
        self.write_sized(size, dst, result);
    }

    /// The least value of the operands, if both are their low halves with the sign extended. Such numbers
    /// compare in 64 bits as they do in 32.
    fn least_if_narrow(&self, left: Reg, right: Operand) -> Option<i32> {
        let least = |reg: Reg| {
            let set = self.request.ranges?.before(self.slot, reg);
            i32::try_from(set.smax()).and(i32::try_from(set.smin())).ok()
        };
        let right = match right {
            Operand::Reg(reg) => least(reg)?,
            Operand::Imm(number) => number,
        };
        Some(right.min(least(left)?))
    }

    pub(super) fn branch(
        &mut self,
        width: Width,
        cond: Cond,
        left: Reg,
        right: Operand,
        [taken, next]: [Block; 2],
    ) {
        match (self.facts().may_jump(), self.facts().may_fall_through()) {
            (true, true) => {}
            (jumps, _) => return self.out.jump(if jumps { taken } else { next }, &[]),
        }
        let (mut a, mut b) = (self.read(left), self.operand(right));
        let is_small = |this: &Self| this.out.graph.as_constant(a[1]).is_some() && a[1] == b[1];
        let least = self.least_if_narrow(left, right).filter(|_| width == Width::W64);
        let is_signed = cond.is_signed() && least.is_none_or(i32::is_negative);
        let is_narrow = least.is_some() || (is_small(self) && !is_signed && cond != Cond::Set);
        let halves = if width == Width::W32 || is_narrow { 1 } else { 2 };
        if cond == Cond::Set {
            (0..halves).for_each(|half| a[half] = self.out.add(Op::And, &[a[half], b[half]]));
            b = self.out.constant_pair(0);
        }
        if matches!(cond, Cond::Gt | Cond::Le | Cond::SGt | Cond::SLe) {
            (a, b) = (b, a);
        }
        let ops = match cond {
            Cond::Eq | Cond::Ne | Cond::Set => [Op::Equal, Op::EqualWide],
            _ if is_signed => [Op::Less, Op::LessWide],
            _ => [Op::Below, Op::BelowWide],
        };
        let test = Node::new(ops[halves - 1].clone(), &[&a[..halves], &b[..halves]].concat());
        let jumps_if_true = matches!(cond, Cond::Eq | Cond::Lt | Cond::Gt | Cond::SLt | Cond::SGt);
        self.out.end(if jumps_if_true {
            End::branch(test, taken, next)
        } else {
            End::branch(test, next, taken)
        });
    }
}
