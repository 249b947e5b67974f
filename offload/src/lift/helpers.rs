//! Helpers that the card lacks, and that only compute or copy, spelled out in plain operations.
//!
//! ```text
//! r0 = bpf_xdp_load_bytes(ctx, 12, r10 - 2, 2)   =>   if data + 14 > data_end: r0 = -EINVAL
//!                                                     else: *(u16 *)(r10 - 2) = *(u16 *)(data + 12); r0 = 0
//! ```

use xdpfit_bpf::{AluOp, Cond, Helper, Reg, Size, Width};
use xdpfit_world::{Errno, helper_result};

use super::Step;
use super::memory::Address;
use crate::ir::{Block, End, LOW, Location, Op, Space, Test, Value, Var, pieces};
use crate::stuck::Stuck;

/// A longer buffer is gone through in a loop.
const LONGEST_UNROLLED: u32 = 64;
/// The verifier allows no access that may end further into the packet, and the helpers no greater offset.
const MAX_PACKET_OFFSET: u32 = 0xffff;

/// The number of bytes in a buffer.
#[derive(Clone, Copy)]
struct Length {
    value: Value,
    most: u32,
    /// Whether it is a multiple of four.
    is_whole_words: bool,
}

/// Some bytes of a buffer: `size` of them, at `offset` plus the index of a loop.
#[derive(Clone, Copy)]
struct Piece {
    index: Option<Var>,
    offset: i32,
    size: Size,
    /// The length of the longest buffer.
    most: u32,
}

impl Step<'_, '_, '_> {
    /// The helper's result, if it is one of those that can be spelled out.
    pub(super) fn inline_helper(&mut self, helper: Helper) -> Result<Option<Op>, Stuck> {
        Ok(Some(match helper {
            Helper::CSUM_DIFF => self.checksum_difference()?,
            Helper::XDP_LOAD_BYTES | Helper::XDP_STORE_BYTES => self.copy_packet_bytes(helper)?,
            Helper::XDP_GET_BUFF_LEN => {
                let [data, end] = self.packet_bounds();
                Op::Pointer { width: Width::W64, op: AluOp::Sub, left: end.into(), right: data.into() }
            }
            Helper::LOOP => self.callback_loop()?,
            Helper::ITER_NUM_NEW => self.new_iterator()?,
            Helper::ITER_NUM_NEXT => self.next_number()?,
            Helper::ITER_NUM_DESTROY => Op::copy(0),
            Helper::STRNCMP => return self.compare_text(),
            _ => return Ok(None),
        }))
    }

    fn length(&mut self, reg: Reg) -> Length {
        let range = self.facts.size(reg).unwrap_or(0..=0);
        let most = *range.end();
        if *range.start() == most {
            return Length { value: u64::from(most).into(), most, is_whole_words: most.is_multiple_of(4) };
        }
        let is_whole_words = self.lifter.input.ranges.before(self.slot, reg).bits().possible() & 3 == 0;
        Length { value: self.read(reg), most, is_whole_words }
    }

    /// Has `each` build the code for every piece of a buffer, in order.
    fn for_each_piece(
        &mut self,
        length: Length,
        alignment: u32,
        mut each: impl FnMut(&mut Self, Piece) -> Result<(), Stuck>,
    ) -> Result<(), Stuck> {
        let most = length.most;
        if length.value.var().is_none() && most <= LONGEST_UNROLLED {
            return pieces(most, alignment)
                .try_for_each(|(offset, size)| each(self, Piece { index: None, offset, size, most }));
        }
        let sizes = [
            (Size::Word, alignment >= 4 && most >= 4),
            (Size::Byte, alignment < 4 || !length.is_whole_words),
        ];
        let index = self.builder.value(Op::copy(0));
        for (size, _) in sizes.into_iter().filter(|&(_, is_needed)| is_needed) {
            let (again, done) = (self.builder.new_block(), self.builder.new_block());
            self.builder.enter(again);
            let next = self.builder.alu(Width::W32, AluOp::Add, index, u64::from(size.bytes()));
            self.builder.branch(Test::new(Width::W32, Cond::Gt, next, length.value), done);
            each(self, Piece { index: Some(index), offset: 0, size, most })?;
            self.builder.assign(index, Op::copy(next));
            self.builder.end(End::Goto(again));
            self.builder.block = done;
        }
        Ok(())
    }

    fn address_of(&mut self, buffer: &Address, piece: Piece) -> Address {
        let bytes = piece.size.bytes();
        piece
            .index
            .map_or_else(|| buffer.clone(), |index| self.advanced(buffer, index, bytes, piece.most - bytes))
    }

    fn load_piece(&mut self, buffer: &Address, piece: Piece) -> Result<Value, Stuck> {
        let address = self.address_of(buffer, piece);
        self.load(&address, piece.offset, piece.size)
    }

    /// `bpf_csum_diff`, folded to 16 bits as Linux has it since 6.13.
    fn checksum_difference(&mut self) -> Result<Op, Stuck> {
        let seed = self.read(Reg::R5);
        let seed = self.builder.value(Op::zero_extend(seed));
        let [removed, added] = [Reg::R2, Reg::R4].map(|reg| self.length(reg));
        let mut sum = self.sum_words(Reg::R3, added, seed)?;
        if removed.most > 0 {
            // Which of the two zeros results depends on which sums are complemented, and so on the lengths.
            let [only_removes, done] = [(); 2].map(|()| self.builder.new_block());
            let zero = self.builder.value(Op::copy(0));
            let (old, result) = (self.sum_words(Reg::R1, removed, zero)?, self.builder.value(Op::copy(sum)));
            self.builder.branch(Test::new(Width::W32, Cond::Eq, removed.value, 0), done);
            self.builder.branch(Test::new(Width::W32, Cond::Eq, added.value, 0), only_removes);
            let negated = self.complement(old);
            self.builder.assign(result, Op::alu(Width::W64, AluOp::Add, sum, negated));
            self.builder.end(End::Goto(done));

            self.builder.block = only_removes;
            let negated_seed = self.builder.alu(Width::W32, AluOp::Xor, seed, LOW);
            let total = self.builder.alu(Width::W64, AluOp::Add, old, negated_seed);
            let negated = self.complement(total);
            self.builder.assign(result, Op::copy(negated));
            self.builder.enter(done);
            sum = result;
        }
        let sum = self.fold_to_32_bits(sum);
        let low = self.builder.alu(Width::W32, AluOp::Lsh, sum, 16);
        let high = self.builder.alu(Width::W32, AluOp::Rsh, sum, 16);
        let rotated = self.builder.alu(Width::W32, AluOp::Or, low, high);
        Ok(Op::alu(Width::W32, AluOp::Rsh, self.builder.alu(Width::W32, AluOp::Add, sum, rotated), 16))
    }

    /// `start` plus the 32-bit words of the buffer in `reg`, in 64 bits.
    fn sum_words(&mut self, reg: Reg, length: Length, start: Var) -> Result<Var, Stuck> {
        let (buffer, sum) = (self.address(reg), self.builder.value(Op::copy(start)));
        self.for_each_piece(length, buffer.alignment(), |step, piece| {
            let bytes = step.load_piece(&buffer, piece)?;
            let builder = &mut step.builder;
            let position = match piece.index {
                Some(index) if piece.size == Size::Byte => index.into(),
                _ => Value::Const(piece.offset as u64),
            };
            let lane = builder.alu(Width::W32, AluOp::And, position, 3);
            let amount = builder.alu(Width::W32, AluOp::Lsh, lane, 3);
            let word = builder.alu(Width::W32, AluOp::Lsh, bytes, amount);
            builder.assign(sum, Op::alu(Width::W64, AluOp::Add, sum, word));
            Ok(())
        })?;
        Ok(sum)
    }

    /// Adds the carries back in, as one's complement arithmetic does.
    fn fold_to_32_bits(&mut self, mut sum: Var) -> Var {
        for width in [Width::W64, Width::W32] {
            let carries = self.builder.alu(Width::W64, AluOp::Rsh, sum, 32);
            let low = self.builder.value(Op::zero_extend(sum));
            sum = self.builder.alu(width, AluOp::Add, low, carries);
        }
        sum
    }

    fn complement(&mut self, sum: Var) -> Var {
        let folded = self.fold_to_32_bits(sum);
        self.builder.alu(Width::W32, AluOp::Xor, folded, LOW)
    }

    /// `data` and `data_end` of the context in R1.
    fn packet_bounds(&mut self) -> [Var; 2] {
        let context = self.read(Reg::R1);
        self.builder.body.packet_fields(context).map(|field| self.builder.load(field))
    }

    fn copy_packet_bytes(&mut self, helper: Helper) -> Result<Op, Stuck> {
        let (offset, buffer, length) = (self.read(Reg::R2), self.address(Reg::R3), self.length(Reg::R4));
        let offset = self.builder.value(Op::zero_extend(offset));
        let [too_far, outside, done] = [(); 3].map(|()| self.builder.new_block());
        // The bound is for the verifier. No packet on the card is long enough for it to decide anything.
        let bound = u64::from(MAX_PACKET_OFFSET.saturating_sub(length.most));
        self.builder.branch(Test::new(Width::W32, Cond::Gt, offset, bound), too_far);
        let [data, end] = self.packet_bounds();
        let start = self.add_to_pointer(data, offset.into());
        self.check_length(start, length.value, end, outside);

        self.for_each_piece(length, buffer.alignment(), |step, piece| {
            let bytes = piece.size.bytes();
            let base = piece.index.map_or(start, |index| step.add_to_pointer(start, index.into()));
            if length.value.var().is_some() {
                step.check_length(base, u64::from(bytes).into(), end, outside);
            }
            let in_packet = Location { space: Space::Packet, base: base.into(), offset: piece.offset, bytes };
            if helper == Helper::XDP_STORE_BYTES {
                let value = step.load_piece(&buffer, piece)?;
                step.builder.store(in_packet, value);
                return Ok(());
            }
            let (value, address) = (step.builder.load(in_packet), step.address_of(&buffer, piece));
            step.store(&address, piece.offset, piece.size, value.into())
        })?;
        let result = self.builder.value(Op::copy(0));
        self.builder.end(End::Goto(done));

        self.builder.block = too_far;
        self.builder.assign(result, Op::copy(helper_result(Err(Errno::Fault))));
        self.builder.branch(Test::new(Width::W32, Cond::Gt, offset, u64::from(MAX_PACKET_OFFSET)), done);
        self.builder.enter(outside);
        self.builder.assign(result, Op::copy(helper_result(Err(Errno::Invalid))));
        self.builder.enter(done);
        Ok(Op::copy(result))
    }

    fn add_to_pointer(&mut self, pointer: Var, distance: Value) -> Var {
        self.builder.value(Op::Pointer {
            width: Width::W64,
            op: AluOp::Add,
            left: pointer.into(),
            right: distance,
        })
    }

    fn check_length(&mut self, start: Var, bytes: Value, end: Var, outside: Block) {
        let probe = self.add_to_pointer(start, bytes);
        self.builder.branch(Test::new(Width::W64, Cond::Gt, probe, end), outside);
    }

    /// `bpf_strncmp`, if its text may be taken as constant.
    fn compare_text(&mut self) -> Result<Option<Op>, Stuck> {
        let (buffer, length, text) = (self.address(Reg::R1), self.length(Reg::R2), self.address(Reg::R3));
        let [reach] = text.reach[..] else { return Ok(None) };
        let Some(((_, data), start)) = self.constant_data(reach.area).zip(reach.offsets.exact()) else {
            return Ok(None);
        };
        let text = data.get(start as usize..).unwrap_or_default().split_inclusive(|&byte| byte == 0).next();

        let [differs, done] = [(); 2].map(|()| self.builder.new_block());
        let (result, difference) = (self.builder.value(Op::copy(0)), self.builder.body.new_var());
        for (position, &wanted) in (0..length.most).zip(text.unwrap_or_default()) {
            self.builder.branch(Test::new(Width::W32, Cond::Le, length.value, u64::from(position)), done);
            let found = self.load(&buffer, position as i32, Size::Byte)?;
            self.builder.assign(difference, Op::alu(Width::W32, AluOp::Sub, found, u64::from(wanted)));
            self.builder.branch(Test::new(Width::W32, Cond::Ne, difference, 0), differs);
        }
        self.builder.end(End::Goto(done));

        self.builder.block = differs;
        self.builder.assign(result, Op::copy(1));
        self.builder.branch(Test::new(Width::W32, Cond::SGt, difference, 0), done);
        self.builder.assign(result, Op::copy(u64::MAX));
        self.builder.enter(done);
        Ok(Some(Op::copy(result)))
    }
}
