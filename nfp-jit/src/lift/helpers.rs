//! Helper calls: those that the firmware runs, and those that are done in line.

use cranelift_entity::EntityRef;
use xdpfit_bpf::helper::CardFeature;
use xdpfit_bpf::{Helper as BpfHelper, Insn, OnCard, Program, Reg, Slot};
use xdpfit_flow::{Direction, Flow};
use xdpfit_nfp::abi::{self, PointerKind};
use xdpfit_verifier_sim::Facts;

use super::addresses::Object;
use super::maps::MAX_ARGUMENT_BYTES;
use super::memory::Pointee;
use super::stack::StackAddress;
use super::{LENGTH_VARIABLE, Lifter, VECTOR_DATA, VECTOR_LENGTH};
use crate::Error;
use crate::carrier::Needs;
use crate::ir::{Block, Helper, Op, Pair, Value, Variable};

const EINVAL: i64 = 22;
/// The bytes that index 0 reaches.
const SHORT_RECORD: u32 = 64;

/// Whether every call of `bpf_xdp_adjust_head` surely finds the packet where it arrived.
pub(super) fn adjusts_head_at_most_once(program: &Program, facts: &Facts) -> bool {
    let adjusts = Insn::CallHelper { helper: BpfHelper::XDP_ADJUST_HEAD };
    let is_call = |&(slot, insn): &(Slot, Insn)| insn == adjusts && facts.joined(slot).is_some();
    let calls: Vec<usize> = program.code.iter().filter(is_call).map(|(slot, _)| slot.index()).collect();
    let successors = |slot: Slot| {
        let insn = program.code.get(slot);
        let next = insn.filter(|insn| insn.falls_through()).map(|insn| slot.after(insn));
        let both = insn.and_then(Insn::target).into_iter().chain(next);
        both.map(Slot::index).filter(|&index| index < program.code.len())
    };
    let flow = Flow::new((0..program.code.end().0).map(Slot).map(successors));
    let mut is_later = vec![false; program.code.len()];
    flow.search(Direction::Forward, calls.iter().copied(), |index| {
        !std::mem::replace(&mut is_later[index], true)
    });
    // What follows a call in a function is not followed back into its callers.
    calls.iter().all(|&call| !is_later[call] && program.function_index(Slot(call as u32)) == 0)
}

impl Lifter<'_> {
    pub(super) fn helper(&mut self, helper: BpfHelper) -> Result<(), Error> {
        let capabilities = self.request.profile.capabilities;
        let name =
            helper.name().map_or_else(|| format!("helper {}", helper.0), |name| format!("`bpf_{name}`"));
        match helper.card_feature() {
            Some(CardFeature::Lookup) => self.map_helper(|key_bytes, _| Helper::Lookup { key_bytes }),
            Some(CardFeature::Update) => {
                self.map_helper(|key_bytes, value_bytes| Helper::Update { key_bytes, value_bytes })
            }
            Some(CardFeature::Delete) => self.map_helper(|key_bytes, _| Helper::Delete { key_bytes }),
            Some(CardFeature::EventOutput) => self.event_output(),
            Some(CardFeature::Random) => self.require(capabilities.prandom, name).map(|()| {
                self.needs.add(Needs::RANDOM);
                let number = [self.out.add(Op::Random, &[]), self.out.constant(0)];
                self.write(Reg::R0, number);
            }),
            Some(CardFeature::AdjustHead) => {
                self.require(capabilities.adjust_head, name).map(|()| self.resize(Self::adjust_head))
            }
            Some(CardFeature::AdjustTail) => {
                self.require(capabilities.adjust_tail, name).map(|()| self.resize(Self::adjust_tail))
            }
            _ => self.require(false, name),
        }
    }

    pub(super) fn require(&self, is_offered: bool, what: impl std::fmt::Display) -> Result<(), Error> {
        if is_offered {
            Ok(())
        } else {
            Err(self.unsupported(format!("{what}, which this firmware does not offer")))
        }
    }

    /// Returns the call, having put its result in R0.
    pub(super) fn call_firmware(&mut self, helper: Helper, args: &[Value]) -> Result<Value, Error> {
        let routine = helper.routine();
        self.require(
            self.request.profile.helpers.address(routine).is_some(),
            format_args!("the `{}` helper", routine.name()),
        )?;
        let call = self.out.add(Op::Call(helper), args);
        let result = [0, 1].map(|half| self.out.add(Op::Result(half), &[call]));
        self.write(Reg::R0, result);
        Ok(call)
    }

    fn event_output(&mut self) -> Result<(), Error> {
        let maps = self.maps_in(Reg::R2)?;
        if maps.iter().any(|map| self.request.program.maps[map.index()].kind.on_card() != OnCard::OnHost) {
            return Err(self.unsupported("an event for a map that is no perf event array"));
        }
        let size = self.facts().size(Reg::R5).map_or(0, |size| *size.end());
        let (kind, data, data_bytes) = self.event_data(size)?;
        let zero = self.out.constant(0);
        let mut args =
            vec![self.packet_length(), self.out.constant(kind as u32), self.id_in(Reg::R2, &maps), zero];
        // The verifier bounds the size, whether or not its zero-extension was marked.
        args.extend([self.read(Reg::R3), data, [self.read(Reg::R5)[0], zero]].as_flattened());
        self.load_words(Reg::R4, data_bytes, &mut args)?;
        self.stack.key_words = self.stack.key_words.max(data_bytes.div_ceil(4).into());
        self.call_firmware(Helper::Event { data_bytes }, &args).map(drop)
    }

    /// The kind of an event's data, its real address, and how many bytes must be copied there.
    fn event_data(&mut self, size: u32) -> Result<(PointerKind, Pair, u8), Error> {
        let zero = self.out.constant(0);
        if size == 0 {
            return Ok((PointerKind::Null, [zero; 2], 0));
        }
        let pointer = self.read(Reg::R4);
        let on_stack = self.stack_address(Reg::R4, 0, 4)?;
        // A short record is passed like a key, so that its stack slots can be registers.
        let is_short = |address: &StackAddress| address.first == address.last && size <= SHORT_RECORD;
        match (on_stack.filter(|address| address.is_aligned && !is_short(address)), self.pointee(Reg::R4)?) {
            (Some(address), _) => Ok((PointerKind::Stack, [self.local_address(address, size), zero], 0)),
            (_, Pointee::Packet) => {
                let start = self.out.add(Op::Vector(VECTOR_DATA), &[]);
                let offset = self.offset_in(Object::Packet, Reg::R4);
                Ok((PointerKind::Packet, [self.out.add(Op::Add, &[start, offset]), zero], 0))
            }
            (_, Pointee::MapValue { .. }) => {
                self.note_load(Reg::R4, 0, size).map(|()| (PointerKind::MapValue, pointer, 0))
            }
            _ if size <= MAX_ARGUMENT_BYTES => {
                Ok((PointerKind::Stack, [self.out.add(Op::FrameAddress, &[]), zero], size as u8))
            }
            _ => Err(self.unsupported(format!(
                "an event of more than {MAX_ARGUMENT_BYTES} bytes that are constant or unaligned"
            ))),
        }
    }

    /// `check` leaves for `refused` if the change is impossible, and returns how much the length grows.
    fn resize(&mut self, check: fn(&mut Self, Value, Block) -> Value) {
        let [refused, done] = [(); 2].map(|()| self.out.new_block());
        let ([delta, _], length) = (self.read(Reg::R2), self.packet_length());
        let growth = check(self, delta, refused);
        self.out.add(Op::AddToVector(VECTOR_LENGTH), &[growth]);
        let length = self.out.add(Op::Add, &[length, growth]);
        self.set(Variable::new(LENGTH_VARIABLE), length);
        for (block, result) in [(self.out.block, 0), (refused, -EINVAL)] {
            self.out.block = block;
            let result = self.out.constant_pair(result as u64);
            self.write(Reg::R0, result);
            self.out.jump(done, &[]);
        }
        self.out.block = done;
    }

    fn refuse_if_too_short(&mut self, growth: Value, refused: Block) {
        let length = self.packet_length();
        let length = self.out.add(Op::Add, &[length, growth]);
        let too_short = self.out.test(Op::Less, length, abi::MIN_PACKET_LENGTH);
        self.out.leave_if(too_short, true, refused, &[]);
    }

    fn adjust_head(&mut self, delta: Value, refused: Block) -> Value {
        self.needs.add(Needs::ADJUST_HEAD);
        let limits = self.request.profile.adjust_head;
        // What the firmware guarantees of a new packet says where it can start, and may settle the check.
        let fresh = (
            limits.min_offset.saturating_add(limits.guaranteed_grow),
            limits.max_offset.saturating_sub(limits.guaranteed_shrink),
        );
        let (min, max) =
            if self.has_fresh_headroom && fresh.0 < fresh.1 { fresh } else { (0, u16::MAX.into()) };
        let offset = self.out.add(Op::Headroom { min: min as u16, max: max as u16 }, &[]);
        let moved = self.out.add(Op::Add, &[offset, delta]);
        let above_least = self.out.offset(moved, limits.min_offset.wrapping_neg());
        let fits =
            self.out.test(Op::Below, above_least, limits.max_offset.saturating_sub(limits.min_offset) + 1);
        self.out.leave_if(fits, false, refused, &[]);
        let zero = self.out.constant(0);
        let growth = self.out.add(Op::Sub, &[zero, delta]);
        self.refuse_if_too_short(growth, refused);
        self.out.add(Op::AddToVector(VECTOR_DATA), &[delta]);
        self.move_packet_start(delta);
        growth
    }

    /// The card can only cut a packet short. As with the driver, a change of 0 is refused too.
    fn adjust_tail(&mut self, delta: Value, refused: Block) -> Value {
        self.needs.add(Needs::ADJUST_TAIL);
        let shrinks = self.out.test(Op::Less, delta, 0);
        self.out.leave_if(shrinks, false, refused, &[]);
        self.refuse_if_too_short(delta, refused);
        delta
    }
}
