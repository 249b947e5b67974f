//! The numbers that pointers are.
//!
//! The high word names the object, and the low word is the offset in it, plus a base if the [`Layout`] asks
//! for one. So `data + 34 > data_end` becomes `34 > length`. Pointers to map values are the firmware's own.

use cranelift_entity::EntityRef;
use xdpfit_bpf::{MapId, Reg, Slot};
use xdpfit_verifier_sim::{Kinds, Region, Target};

use super::{Lifter, START_VARIABLE};
use crate::ir::{Op, Pair, Value, Variable};
use crate::pointers::Layout;

/// What a pointer points into.
#[derive(Clone, Copy)]
pub(super) enum Object {
    Packet,
    /// The stack frame of the function that starts here. Offsets count from the base of the whole stack.
    Frame(Slot),
    Context,
    Map(MapId),
    Constants(MapId),
}

impl Object {
    fn high_word(self, layout: Layout) -> u32 {
        let (kind, which) = match self {
            Self::Packet => (1, 0),
            Self::Frame(function) => (2, if layout == Layout::Apart { function.0 } else { 0 }),
            Self::Context => (3, 0),
            Self::Map(map) => (4, map.0),
            Self::Constants(map) => (5, map.0),
        };
        which << 8 | kind
    }

    /// The low word of its first address. No offset that the verifier allows takes that past a multiple
    /// of 2^31, where a comparison of low words would wrap.
    fn base(self, layout: Layout) -> u32 {
        match self {
            _ if layout == Layout::Overlaid => 0,
            Self::Map(_) => 0,
            Self::Packet => 0x2800_0000,
            Self::Frame(_) => 0x5800_0000,
            Self::Context => 0xa800_0000,
            Self::Constants(_) => 0xd800_0000,
        }
    }
}

impl Lifter<'_> {
    pub(super) fn pointer(&mut self, object: Object, offset: u32) -> Pair {
        let layout = self.request.layout;
        let low = match object {
            Object::Map(map) => self.map_id(map),
            _ => self.out.constant(object.base(layout).wrapping_add(offset)),
        };
        [low, self.out.constant(object.high_word(layout))]
    }

    /// Where in `object` the pointer in `reg` points.
    pub(super) fn offset_in(&mut self, object: Object, reg: Reg) -> Value {
        let [low, _] = self.read(reg);
        match (object, self.packet_start()) {
            (Object::Packet, Some(start)) => self.out.add(Op::Sub, &[low, start]),
            _ => self.out.offset(low, object.base(self.request.layout).wrapping_neg()),
        }
    }

    /// A pointer to the packet's first byte as it is now, or to the byte at `offset` from there.
    pub(super) fn packet_pointer(&mut self, offset: Option<Value>) -> Pair {
        let [zero, high] = self.pointer(Object::Packet, 0);
        let low = match (self.packet_start(), offset) {
            (Some(start), Some(offset)) => self.out.add(Op::Add, &[start, offset]),
            (start, offset) => start.or(offset).unwrap_or(zero),
        };
        [low, high]
    }

    pub(super) fn place_packet(&mut self) {
        let [start, _] = self.pointer(Object::Packet, 0);
        self.set(Variable::new(START_VARIABLE), start);
    }

    pub(super) fn move_packet_start(&mut self, delta: Value) {
        if let Some(start) = self.packet_start() {
            let moved = self.out.add(Op::Add, &[start, delta]);
            self.set(Variable::new(START_VARIABLE), moved);
        }
    }

    /// The low word of the packet's address, unless that is always 0.
    fn packet_start(&mut self) -> Option<Value> {
        (self.request.layout == Layout::Apart).then(|| self.get(Variable::new(START_VARIABLE)))
    }

    /// Where the verifier has kept a pointer near its object, its high word is known, and whatever carries
    /// went into that are dead.
    pub(super) fn known_high_word(&mut self, reg: Reg) -> Option<Value> {
        let object = match (self.facts().kinds(reg), self.request.layout) {
            (Kinds::PACKET, _) => Object::Packet,
            (Kinds::STACK, Layout::Overlaid) => Object::Frame(Slot(0)),
            _ => return None,
        };
        let is_near = |target: &Target| {
            let origin = match target.region {
                Region::Stack { function, .. } => self.plan.frame_top(function).into(),
                _ => 0,
            };
            target.min.saturating_add(origin) >= 0 && target.max <= i32::MAX.into()
        };
        let mut targets = self.facts().targets(reg).peekable();
        let is_known = targets.peek().is_some() && targets.all(is_near);
        is_known.then(|| self.out.constant(object.high_word(self.request.layout)))
    }
}
