//! Accesses to memory, each with what the verifier knows of its address.

use xdpfit_bpf::{AluOp, AtomicOp, Cond, Reg, Size, Width};
use xdpfit_verifier_sim::Region;

use super::Step;
use crate::ir::{
    Area, Argument, Callee, Inst, Location, Offsets, Op, Reach, Space, Test, Value, Var, mask, pieces,
};
use crate::stuck::Stuck;

/// No frame is longer.
const STACK_BYTES: u32 = 512;

/// A pointer, and where it may point.
#[derive(Clone)]
pub(super) struct Address {
    pub(super) base: Value,
    pub(super) reach: Vec<Reach>,
}

impl Address {
    /// The bytes at `offset` from here, if they are always the same ones of the frame.
    pub(super) fn in_frame(&self, offset: i32, bytes: u32) -> Option<Location> {
        let [Reach { area: Area::Frame, offsets }] = self.reach[..] else { return None };
        Some(Location::in_frame(offsets.exact()? as i32 + offset, bytes))
    }

    /// The longest access that may start here: on the stack, the verifier demands alignment.
    pub(super) fn alignment(&self) -> u32 {
        let may_be_on_stack = self.reach.iter().filter(|reach| reach.area != Area::Packet);
        may_be_on_stack.map(|reach| reach.offsets.alignment()).min().unwrap_or(8)
    }

    /// Where each of so many bytes from here may be.
    pub(super) fn bytes(&self, count: u32) -> Vec<Reach> {
        self.reach
            .iter()
            .map(|reach| Reach { offsets: reach.offsets.stepped(1, count - 1), ..*reach })
            .collect()
    }

    fn space(&self) -> Space {
        let merge = |one, other| match (one, other) {
            _ if one == other => one,
            (Space::Map(_), Space::Map(_)) => Space::Map(None),
            _ => Space::Unknown,
        };
        self.reach.iter().map(|reach| reach.area.space()).reduce(merge).unwrap_or(Space::Unknown)
    }
}

impl Step<'_, '_, '_> {
    pub(super) fn address(&mut self, reg: Reg) -> Address {
        let reach = self.facts.targets(reg).map(|target| self.reach(target.region, Offsets::of(target)));
        Address { reach: reach.collect(), base: self.read(reg) }
    }

    fn reach(&self, region: Region, offsets: Offsets) -> Reach {
        let area = match region {
            Region::Stack { function, .. } => {
                match self.lifter.instances.iter().find(|instance| instance.start == function) {
                    Some(owner) => {
                        return Reach { area: Area::Frame, offsets: offsets.shifted(owner.frame.into()) };
                    }
                    None => Area::CallerFrame,
                }
            }
            Region::Packet => Area::Packet,
            Region::MapValue(map) => Area::Value(map),
            Region::Context => Area::Context,
            Region::RingRecord(_) => Area::Record,
            _ => Area::Other,
        };
        Reach { area, offsets }
    }

    /// The address plus `index`, which is a multiple of `step` up to `most`.
    pub(super) fn advanced(&mut self, address: &Address, index: Var, step: u32, most: u32) -> Address {
        let sum = Op::Pointer { width: Width::W64, op: AluOp::Add, left: address.base, right: index.into() };
        let widen = |reach: &Reach| Reach { offsets: reach.offsets.stepped(step, most), ..*reach };
        Address { base: self.builder.value(sum).into(), reach: address.reach.iter().map(widen).collect() }
    }

    fn access(
        &mut self,
        dst: Option<Var>,
        address: &Address,
        (offset, size): (i32, Size),
        op: impl FnOnce(Location) -> Op,
    ) -> Result<(), Stuck> {
        self.refuse_frozen(address)?;
        let inst = match address.in_frame(offset, size.bytes()) {
            Some(location) => Inst::effect(op(location), self.slot),
            None => {
                let location =
                    Location { space: address.space(), base: address.base, offset, bytes: size.bytes() };
                let shift = |reach: &Reach| Reach { offsets: reach.offsets.shifted(offset.into()), ..*reach };
                Inst {
                    reach: address.reach.iter().map(shift).collect(),
                    ..Inst::effect(op(location), self.slot)
                }
            }
        };
        self.builder.push(Inst { dst, ..inst });
        Ok(())
    }

    pub(super) fn load(&mut self, from: &Address, offset: i32, size: Size) -> Result<Value, Stuck> {
        if let Some(constant) = self.load_constant(from, offset, size)? {
            return Ok(constant);
        }
        let result = self.builder.body.new_var();
        self.access(Some(result), from, (offset, size), Op::Load)?;
        Ok(result.into())
    }

    pub(super) fn store(&mut self, to: &Address, offset: i32, size: Size, value: Value) -> Result<(), Stuck> {
        self.access(None, to, (offset, size), |location| Op::Store(location, value))
    }

    pub(super) fn atomic(
        &mut self,
        op: AtomicOp,
        base: Reg,
        offset: i32,
        size: Size,
        src: Reg,
    ) -> Result<(), Stuck> {
        let (address, operand) = (self.address(base), self.read(src));
        // Nothing else can see the stack or the packet meanwhile.
        let is_private = matches!(address.space(), Space::Stack | Space::Packet);
        let only_adds = matches!(op, AtomicOp::Add { fetch } if !(fetch && self.is_read_later(src)));
        if only_adds && !is_private {
            return self.access(None, &address, (offset, size), |location| Op::AtomicAdd(location, operand));
        }
        let fetched =
            op.fetches().then(|| self.variable(if op == AtomicOp::CompareExchange { Reg::R0 } else { src }));
        if !is_private && !self.lifter.liberties.splits_atomics {
            let pointer = self.builder.value(Op::displace(address.base, offset.into()));
            let expected = if op == AtomicOp::CompareExchange { self.read(Reg::R0) } else { 0.into() };
            let arguments =
                Reg::ARGUMENTS.into_iter().zip([pointer.into(), operand, expected].map(Argument::Value));
            let width = if size == Size::Double { Width::W64 } else { Width::W32 };
            let (old, call) =
                (self.builder.body.new_var(), Op::Call(Callee::Atomic { width, op }, arguments.collect()));
            let reach = address
                .reach
                .iter()
                .map(|reach| Reach { offsets: reach.offsets.shifted(offset.into()), ..*reach })
                .collect();
            self.builder.push(Inst {
                reach: Address { reach, ..address }.bytes(size.bytes()),
                ..Inst::assign(old, call, self.slot)
            });
            self.builder.give(fetched, old);
            return Ok(());
        }

        let (old, done) = (self.load(&address, offset, size)?, self.builder.new_block());
        let new = match op {
            AtomicOp::CompareExchange => {
                let expected = self.builder.alu(Width::W64, AluOp::And, self.variable(Reg::R0), mask(size));
                self.builder.branch(Test::new(Width::W64, Cond::Ne, old, expected), done);
                operand
            }
            AtomicOp::Exchange => operand,
            _ => self.builder.alu(Width::W64, op.alu_op(), old, operand).into(),
        };
        self.store(&address, offset, size, new)?;
        self.builder.enter(done);
        self.builder.give(fetched, old);
        Ok(())
    }

    /// Copies bytes into an aligned place of their own.
    pub(super) fn copy_to_frame(&mut self, from: &Address, bytes: u32) -> Result<Location, Stuck> {
        if bytes > STACK_BYTES {
            return Err(Stuck::Limit("a copy that is longer than the stack"));
        }
        let copy = self.builder.body.reserve(bytes);
        for (offset, size) in pieces(bytes, from.alignment()) {
            let value = self.load(from, offset, size)?;
            self.builder.store(copy.part(offset, size.bytes()), value);
        }
        Ok(copy)
    }
}
