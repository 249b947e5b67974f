//! Loads and stores, by the region that the verifier found for each.

use xdpfit_bpf::{AtomicOp, MapId, ProgramKind, Reg, Size, Width};
use xdpfit_nfp::abi;
use xdpfit_verifier_sim::{Region, Target};

use super::Lifter;
use super::addresses::Object;
use super::stack::StackAddress;
use crate::Error;
use crate::carrier::Needs;
use crate::ir::{Block, Fields, Node, Op, Pair, Space, Value};

/// Offsets in `xdp_md` and `__sk_buff`.
const XDP_DATA: i64 = 0;
const XDP_DATA_END: i64 = 4;
const XDP_DATA_META: i64 = 8;
const XDP_RX_QUEUE_INDEX: i64 = 16;
const SKB_LEN: i64 = 0;
const SKB_DATA: i64 = 76;
const SKB_DATA_END: i64 = 80;
const SKB_DATA_META: i64 = 140;

/// The offsets from which a classic packet load counts, each with the byte that it stands for: the
/// packet, the link header, and the network header after an Ethernet one.
const PACKET_ORIGINS: [(i32, u32); 3] = [(0, 0), (-0x20_0000, 0), (-0x10_0000, 14)];

/// The most different offsets at which one instruction may read constant data.
const MAX_TABLE_ENTRIES: i64 = 4096;

/// What a register points to, before an instruction's own offset.
#[derive(Clone, Copy)]
pub(super) enum Pointee {
    Context(i64),
    Packet,
    Stack { first: i64, last: i64, alignment: u32 },
    MapValue { position: Option<i32> },
    Constants { map: MapId, first: i64, last: i64, stride: i64 },
}

/// The greatest power of two that divides the difference between any two of the offsets.
fn stride(target: &Target) -> i64 {
    1 << target.bits.unknown().trailing_zeros().min(16)
}

impl Lifter<'_> {
    pub(super) fn pointee(&self, reg: Reg) -> Result<Pointee, Error> {
        let maps = &self.request.program.maps;
        let mut all = self.facts().targets(reg).map(|target| match target.region {
            Region::Context => Ok(Pointee::Context(target.min)),
            Region::Packet | Region::PacketMeta => Ok(Pointee::Packet),
            Region::Stack { function, .. } => {
                let top = i64::from(self.plan.frame_top(function));
                Ok(Pointee::Stack {
                    first: top + target.min,
                    last: top + target.max,
                    alignment: target.bits.possible().trailing_zeros(),
                })
            }
            Region::MapValue(map) if !maps[map.index()].is_global_data() => {
                Ok(Pointee::MapValue { position: target.exact().map(|position| position as i32) })
            }
            Region::MapValue(map) if maps[map.index()].constant_data().is_some() => {
                let (stride, phase) = (stride(target), target.bits.ones() as i64);
                Ok(Pointee::Constants {
                    map,
                    first: target.min + (phase - target.min).rem_euclid(stride),
                    last: target.max,
                    stride,
                })
            }
            Region::MapValue(_) => {
                Err(self.unsupported("writable global data, which has no address on the card"))
            }
            _ => Err(self.unsupported("an access to memory that the card does not have")),
        });
        let first =
            all.next().unwrap_or_else(|| Err(self.unsupported("an access through an unknown pointer")))?;
        all.try_fold(first, |known, next| match (known, next?) {
            (Pointee::Packet, Pointee::Packet) => Ok(known),
            (Pointee::MapValue { .. }, Pointee::MapValue { .. }) => Ok(Pointee::MapValue { position: None }),
            (
                Pointee::Stack { first, last, alignment },
                Pointee::Stack { first: a, last: b, alignment: other },
            ) => {
                Ok(Pointee::Stack { first: first.min(a), last: last.max(b), alignment: alignment.min(other) })
            }
            _ => Err(self.unsupported("a pointer to different kinds of memory on different paths")),
        })
    }

    /// The address of an access through a stack pointer, if `reg` is one.
    pub(super) fn stack_address(
        &mut self,
        reg: Reg,
        offset: i32,
        bytes: u32,
    ) -> Result<Option<StackAddress>, Error> {
        let Pointee::Stack { first, last, alignment } = self.pointee(reg)? else { return Ok(None) };
        let [first, last] = [first, last].map(|byte| (byte + i64::from(offset)).max(0) as u32);
        // The verifier aligns loads and stores, pointer and offset together, but not a helper's buffers.
        let is_helper = matches!(self.request.program.code[self.slot], xdpfit_bpf::Insn::CallHelper { .. });
        let is_aligned = !is_helper || 1 << alignment.min(2) >= bytes.next_power_of_two();
        let pointer = self.offset_in(Object::Frame(self.slot), reg);
        Ok(Some(StackAddress { pointer, offset, first, last, is_aligned }))
    }

    /// One to four bytes at `offset` from `base`, zero-extended.
    pub(super) fn load_bytes(&mut self, base: Reg, offset: i32, bytes: u32) -> Result<Value, Error> {
        if let Some(address) = self.stack_address(base, offset, bytes)? {
            return Ok(self.stack_load(address, bytes));
        }
        let load = |space| Op::Load { space, offset, bytes: bytes as u8 };
        match self.pointee(base)? {
            Pointee::Packet => {
                let address = self.offset_in(Object::Packet, base);
                Ok(self.out.add(load(Space::Packet), &[address]))
            }
            Pointee::MapValue { position } => {
                self.note_load(base, offset, bytes)?;
                let pointer = self.read(base);
                Ok(self.out.add(load(Space::MapValue { position }), &pointer))
            }
            Pointee::Constants { first, last, stride, .. }
                if (last - first) / stride >= MAX_TABLE_ENTRIES =>
            {
                Err(self.unsupported(format!("a constant table of more than {MAX_TABLE_ENTRIES} entries")))
            }
            Pointee::Constants { map, first, last, stride } => {
                let data = self.request.program.maps[map.index()].constant_data().unwrap_or_default();
                let entry = |at: i64| {
                    let byte = |index: u32| {
                        data.get((at + i64::from(offset)) as usize + index as usize).copied().unwrap_or(0)
                    };
                    (0..bytes).fold(0, |number, index| number | u32::from(byte(index)) << (8 * index))
                };
                let entries: Vec<u32> = (first..=last).step_by(stride as usize).map(entry).collect();
                let position = self.offset_in(Object::Constants(map), base);
                let distance = self.out.offset(position, (first as u32).wrapping_neg());
                let index = self.out.fields(Fields::of(distance).shift_right(stride.ilog2()));
                Ok(self.table_entry(&entries, index))
            }
            Pointee::Context(_) | Pointee::Stack { .. } => {
                Err(self.unsupported("the context as a helper's data"))
            }
        }
    }

    /// The code store cannot be read as data, so a table becomes a tree of branches on the index's bits.
    /// Its leaves are constants, each with as many entries as fit a word.
    fn table_entry(&mut self, entries: &[u32], index: Value) -> Value {
        let width = (entries.iter().fold(1, |bits, entry| bits | entry).ilog2() + 1).next_power_of_two();
        let per_word = 32 / width;
        let pack = |entries: &[u32]| {
            entries.iter().zip(0..).fold(0, |word, (entry, at)| word | entry << (width * at))
        };
        let words: Vec<u32> = entries.chunks(per_word as usize).map(pack).collect();
        if let &[only] = entries {
            return self.out.constant(only);
        }
        let (join, [word]) = self.out.new_join();
        self.choose_word(&words, index, per_word.ilog2(), join);
        self.out.block = join;
        let position = self.out.fields(Fields::of(index).and(per_word - 1).shift_left(width.ilog2()));
        let entry = self.out.add(Op::Shr, &[word, position]);
        self.out.fields(Fields::of(entry).and(u32::MAX >> (32 - width)))
    }

    fn choose_word(&mut self, words: &[u32], index: Value, lowest_bit: u32, join: Block) {
        if words.iter().all(|&word| word == words[0]) {
            let word = self.out.constant(words[0]);
            return self.out.jump(join, &[word]);
        }
        let (lower, upper) = words.split_at(words.len().next_power_of_two() / 2);
        let bit = self.out.fields(Fields::of(index).and((lower.len() as u32) << lowest_bit));
        let (test, upper_block) = (self.out.test(Op::Equal, bit, 0), self.out.new_block());
        self.out.leave_if(test, false, upper_block, &[]);
        self.choose_word(lower, index, lowest_bit, join);
        self.out.block = upper_block;
        self.choose_word(upper, index, lowest_bit, join);
    }

    pub(super) fn load(
        &mut self,
        size: Size,
        signed: bool,
        dst: Reg,
        base: Reg,
        offset: i16,
    ) -> Result<(), Error> {
        let offset = i32::from(offset);
        let low = match self.pointee(base)? {
            Pointee::Context(start) => match (self.request.program.kind, start + i64::from(offset), size) {
                (ProgramKind::Tc, SKB_LEN, _) => {
                    let length = self.packet_length();
                    self.out.fields(Fields::of(length).and(size.truncate(u64::MAX) as u32))
                }
                (kind, field, _) => {
                    let pointer = self.context_pointer(kind, field)?;
                    self.write(dst, pointer);
                    return Ok(());
                }
            },
            _ => self.load_bytes(base, offset, size.bytes().min(4))?,
        };
        let value = match size {
            Size::Double => [low, self.load_bytes(base, offset + 4, 4)?],
            _ if signed => self.sign_extended(low, size),
            _ => [low; 2],
        };
        self.write_sized(if signed { Size::Double } else { size }, dst, value);
        Ok(())
    }

    /// The card gives a program no metadata, so that starts where the packet does.
    fn context_pointer(&mut self, kind: ProgramKind, field: i64) -> Result<Pair, Error> {
        match (kind, field) {
            (ProgramKind::Xdp, XDP_DATA | XDP_DATA_META) | (ProgramKind::Tc, SKB_DATA | SKB_DATA_META) => {
                Ok(self.packet_pointer(None))
            }
            (ProgramKind::Xdp, XDP_DATA_END) | (ProgramKind::Tc, SKB_DATA_END) => {
                let length = self.packet_length();
                Ok(self.packet_pointer(Some(length)))
            }
            _ => Err(self.unsupported(format!(
                "the context's field at offset {field}, which the firmware does not supply"
            ))),
        }
    }

    pub(super) fn store_value(
        &mut self,
        size: Size,
        base: Reg,
        offset: i32,
        value: Pair,
    ) -> Result<(), Error> {
        let bytes = size.bytes().min(4);
        for (half, offset) in
            [offset, offset + 4].into_iter().enumerate().take(size.bytes().div_ceil(4) as usize)
        {
            if let Some(address) = self.stack_address(base, offset, bytes)? {
                self.stack_store(address, bytes, value[half]);
                continue;
            }
            match (self.pointee(base)?, self.request.program.kind) {
                (Pointee::Packet, _) => {
                    let address = self.offset_in(Object::Packet, base);
                    self.out.add(Op::Store { offset, bytes: bytes as u8 }, &[address, value[half]]);
                }
                (Pointee::Context(start), ProgramKind::Xdp)
                    if start + i64::from(offset) == XDP_RX_QUEUE_INDEX =>
                {
                    self.select_queue(value[0])?;
                }
                (Pointee::Context(_), _) => {
                    return Err(self.unsupported("a store to this field of the context"));
                }
                _ => {
                    return Err(self.unsupported(
                        "a plain store to a map value; the card has only updates and atomic adds",
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        width: Width,
        op: AtomicOp,
        base: Reg,
        offset: i16,
        src: Reg,
    ) -> Result<(), Error> {
        match self.pointee(base)? {
            Pointee::MapValue { .. } => return self.count(width, op, base, offset, src),
            Pointee::Stack { .. } => {}
            _ => return Err(self.unsupported("an atomic operation on this kind of memory")),
        }
        // No other thread sees the stack, so a load and a store will do.
        let (offset, halves) = (i32::from(offset), width.bits() as usize / 32);
        let mut old = self.out.constant_pair(0);
        for (half, offset) in [offset, offset + 4].into_iter().enumerate().take(halves) {
            old[half] = self.load_bytes(base, offset, 4)?;
        }
        let operand = self.read(src);
        let new = match (op, width) {
            (AtomicOp::CompareExchange, _) => {
                let (expected, (join, new)) = (self.read(Reg::R0), self.out.new_join());
                let equal = if width == Width::W32 { Op::Equal } else { Op::EqualWide };
                self.out.leave_if(
                    Node::new(equal, &[&old[..halves], &expected[..halves]].concat()),
                    true,
                    join,
                    &operand,
                );
                self.out.jump(join, &old);
                self.out.block = join;
                new
            }
            (_, Width::W32) => [self.narrow(op.alu_op(), old[0], operand[0]), old[1]],
            (_, Width::W64) => self.wide(op.alu_op(), old, operand),
        };
        self.store_value(width.size(), base, offset, new)?;
        if let Some(dst) = self.request.program.code[self.slot].defines() {
            self.write_sized(width.size(), dst, old);
        }
        Ok(())
    }

    fn select_queue(&mut self, queue: Value) -> Result<(), Error> {
        self.require(self.request.profile.capabilities.queue_select, "choosing the receive queue")?;
        self.needs.add(Needs::QUEUE_SELECT);
        let (join, [chosen]) = self.out.new_join();
        let fits = self.out.test(Op::Below, queue, 256);
        self.out.leave_if(fits, true, join, &[queue]);
        let out_of_range = self.out.constant(abi::QUEUE_OUT_OF_RANGE.into());
        self.out.jump(join, &[out_of_range]);
        self.out.block = join;
        self.out.add(Op::SelectQueue, &[chosen]);
        Ok(())
    }

    /// `LD_ABS` and `LD_IND`, which return 0 from the function if the packet is too short.
    pub(super) fn load_packet(&mut self, size: Size, index: Option<Reg>, offset: i32, exit: Block) {
        let wanted = match index {
            Some(index) => {
                let [index, _] = self.read(index);
                self.out.offset(index, offset as u32)
            }
            None => self.out.constant(offset as u32),
        };
        let zero = self.out.constant_pair(0);
        self.write(Reg::R0, zero);
        let (join, [start]) = self.out.new_join();
        for (origin, header) in PACKET_ORIGINS {
            let distance = self.out.offset(wanted, origin.wrapping_neg() as u32);
            let is_near = self.out.test(Op::Below, distance, abi::PACKET_LENGTH_MASK + 1);
            let start = self.out.offset(distance, header);
            self.out.leave_if(is_near, true, join, &[start]);
        }
        self.out.jump(exit, &[]);
        self.out.block = join;
        let (end, length) = (self.out.offset(start, size.bytes()), self.packet_length());
        self.out.leave_if(Node::new(Op::Below, &[length, end]), true, exit, &[]);
        let value =
            self.out.add(Op::Load { space: Space::Packet, offset: 0, bytes: size.bytes() as u8 }, &[start]);
        let value = self.out.fields(Fields::of(value).swap_bytes().shift_right(32 - size.bits()));
        self.write_narrow(Reg::R0, value);
    }
}
