//! What holds on every execution of a verified program.
//!
//! The walk prunes a path only where an earlier one covers its pointers, and every number that decides a
//! jump, an offset or a size. So joining just those over the visits covers the pruned paths too. Other
//! numbers are left out on purpose: [`Ranges`](crate::Ranges) bounds them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::OnceLock;

use rustc_hash::FxHashMap;
use xdpfit_bpf::{Reg, Slot};

use crate::structure::STACK_LIMIT;
use crate::{KnownBits, Pointer, Region, Value};

/// A chain of calls from the entry function. Contexts form a tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(u32);

impl Context {
    /// The entry function's.
    pub const ENTRY: Self = Self(0);

    /// Its position in [`Facts::contexts`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "context{}", self.0)
    }
}

/// The kinds of value that a register may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kinds(u8);

impl Kinds {
    /// Nothing that may be read.
    pub const UNINIT: Self = Self(1);
    /// A number. A pointer that may be null is this as well as its own kind.
    pub const SCALAR: Self = Self(1 << 1);
    /// A pointer to the context.
    pub const CONTEXT: Self = Self(1 << 2);
    /// A pointer to any stack frame.
    pub const STACK: Self = Self(1 << 3);
    /// A pointer to the packet, its metadata or its end.
    pub const PACKET: Self = Self(1 << 4);
    /// A map.
    pub const MAP: Self = Self(1 << 5);
    /// A pointer to a map value or to global data.
    pub const MAP_VALUE: Self = Self(1 << 6);
    /// Any other pointer.
    pub const OTHER: Self = Self(1 << 7);

    /// Whether any of `kinds` is among these.
    pub fn may_be(self, kinds: Self) -> bool {
        self.0 & kinds.0 != 0
    }

    /// Whether any kind of pointer is among these.
    pub fn may_be_pointer(self) -> bool {
        self.0 & !(Self::UNINIT.0 | Self::SCALAR.0) != 0
    }

    fn of(value: &Value) -> Self {
        let pointer = match value {
            Value::Uninit => return Self::UNINIT,
            Value::Scalar(_) => return Self::SCALAR,
            Value::Pointer(pointer) => pointer,
        };
        let kind = match pointer.region {
            Region::Context => Self::CONTEXT,
            Region::Stack { .. } => Self::STACK,
            Region::Packet | Region::PacketMeta | Region::PacketEnd => Self::PACKET,
            Region::Map(_) => Self::MAP,
            Region::MapValue(_) => Self::MAP_VALUE,
            _ => Self::OTHER,
        };
        if pointer.maybe_null { kind | Self::SCALAR } else { kind }
    }
}

impl std::ops::BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Where in one region a register may point. The instruction's own offset is not included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Target {
    /// The region.
    pub region: Region,
    /// The least offset from its start.
    pub min: i64,
    /// The greatest offset from its start.
    pub max: i64,
    /// The bits that all the offsets share, which give the alignment.
    pub bits: KnownBits,
}

impl Target {
    /// The offset, if it can only be one.
    pub fn exact(&self) -> Option<i64> {
        (self.min == self.max).then_some(self.min)
    }

    fn of(pointer: &Pointer) -> Self {
        let bits = pointer.variable.bits().plus(KnownBits::constant(i64::from(pointer.offset) as u64));
        Self { region: pointer.region, min: pointer.min_offset(), max: pointer.max_offset(), bits }
    }
}

/// What holds just before one instruction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlotFacts {
    kinds: [Kinds; 11],
    jumps: bool,
    falls_through: bool,
    operands: Vec<(Reg, Operand)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Operand {
    Pointer(Target),
    Size { min: u32, max: u32 },
}

impl SlotFacts {
    /// What `reg` may hold. This is complete only if the program can go on to read it.
    pub fn kinds(&self, reg: Reg) -> Kinds {
        self.kinds[reg.index()]
    }

    /// Whether this conditional jump can be taken.
    pub fn may_jump(&self) -> bool {
        self.jumps
    }

    /// Whether this conditional jump can fall through.
    pub fn may_fall_through(&self) -> bool {
        self.falls_through
    }

    /// Each region that `reg` may point to, if the instruction reads it, or passes it to a helper.
    pub fn targets(&self, reg: Reg) -> impl Iterator<Item = &Target> + Clone {
        self.operands.iter().filter_map(move |(known, operand)| match operand {
            Operand::Pointer(target) if *known == reg => Some(target),
            _ => None,
        })
    }

    /// The one region that such a register points to, unless it is null.
    pub fn target(&self, reg: Reg) -> Option<&Target> {
        let mut targets = self.targets(reg);
        targets.next().filter(|_| targets.next().is_none())
    }

    /// The bytes of a buffer that is passed to a helper, if `reg` is its size. If `reg` is its address, the
    /// end of the range is the most that the helper may access.
    pub fn size(&self, reg: Reg) -> Option<RangeInclusive<u32>> {
        self.operands.iter().find_map(|&(known, operand)| match operand {
            Operand::Size { min, max } if known == reg => Some(min..=max),
            _ => None,
        })
    }

    /// The depth and offset that `base + offset` addresses, if that is always one place on the stack.
    pub(crate) fn exact_stack_address(&self, base: Reg, offset: i16) -> Option<(u8, i64)> {
        let target = self.target(base)?;
        let Region::Stack { depth, .. } = target.region else { return None };
        Some((depth, target.exact()? + i64::from(offset)))
    }

    /// For each depth, the bytes of its frame that an access of `length` at `base + offset` may touch.
    pub(crate) fn stack_bytes(
        &self,
        base: Reg,
        offset: i16,
        length: u32,
    ) -> impl Iterator<Item = (u8, Range<i64>)> {
        self.targets(base).filter_map(move |target| {
            let Region::Stack { depth, .. } = target.region else { return None };
            let start = target.min.saturating_add(offset.into()).max(-i64::from(STACK_LIMIT));
            let end = target.max.saturating_add(i64::from(offset) + i64::from(length)).min(0);
            (start < end).then_some((depth, start..end))
        })
    }

    pub(crate) fn note_kinds<'a>(&mut self, registers: impl Iterator<Item = &'a Value>) {
        for (kinds, value) in self.kinds.iter_mut().zip(registers) {
            *kinds = *kinds | Kinds::of(value);
        }
    }

    pub(crate) fn note_direction(&mut self, jumps: bool) {
        *(if jumps { &mut self.jumps } else { &mut self.falls_through }) = true;
    }

    pub(crate) fn note_pointer(&mut self, reg: Reg, pointer: &Pointer) {
        self.note(reg, Operand::Pointer(Target::of(pointer)));
    }

    pub(crate) fn note_size(&mut self, reg: Reg, size: RangeInclusive<u32>) {
        self.note(reg, Operand::Size { min: *size.start(), max: *size.end() });
    }

    fn note(&mut self, reg: Reg, new: Operand) {
        for (_, known) in self.operands.iter_mut().filter(|(known, _)| *known == reg) {
            match (known, new) {
                (Operand::Pointer(known), Operand::Pointer(new)) if known.region == new.region => {
                    known.min = known.min.min(new.min);
                    known.max = known.max.max(new.max);
                    known.bits = known.bits.join(new.bits);
                    return;
                }
                (Operand::Size { min, max }, Operand::Size { min: new_min, max: new_max }) => {
                    (*min, *max) = (new_min.min(*min), new_max.max(*max));
                    return;
                }
                _ => {}
            }
        }
        // Most instructions have one such operand, and there may be a million of them.
        self.operands.reserve_exact(1);
        self.operands.push((reg, new));
    }

    fn join(&mut self, other: &Self) {
        for (kinds, &more) in self.kinds.iter_mut().zip(&other.kinds) {
            *kinds = *kinds | more;
        }
        self.jumps |= other.jumps;
        self.falls_through |= other.falls_through;
        for &(reg, operand) in &other.operands {
            self.note(reg, operand);
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct ContextData {
    function: Slot,
    call_site: Option<(Context, Slot)>,
}

/// What holds on every execution of a verified program, for each instruction in each [`Context`].
#[derive(Clone, Debug, Default)]
pub struct Facts {
    contexts: Vec<ContextData>,
    callees: FxHashMap<(Context, Slot), Context>,
    slots: FxHashMap<(Context, Slot), SlotFacts>,
    joined: OnceLock<FxHashMap<Slot, SlotFacts>>,
    pub(crate) stack_depths: BTreeMap<Slot, u32>,
    pub(crate) kernel_marks: BTreeSet<Slot>,
    /// For each slot, whether it has defined 32 bits of a register.
    pub(crate) narrow_definitions: Vec<bool>,
    pub(crate) steps: u32,
}

impl Facts {
    /// Every context that can be reached, callers first.
    pub fn contexts(&self) -> impl ExactSizeIterator<Item = Context> + use<> {
        (0..self.contexts.len() as u32).map(Context)
    }

    /// The first slot of the function that runs in `context`.
    pub fn function(&self, context: Context) -> Slot {
        self.contexts[context.index()].function
    }

    /// The call that enters `context`. For a callback it is the call of the helper, such as `bpf_loop`.
    ///
    /// The entry function and a timer's callback have none. Nor has a global function that cannot be followed into from its
    /// callers: they all share one context, in which its pointer arguments are [`Region::Memory`].
    pub fn call_site(&self, context: Context) -> Option<(Context, Slot)> {
        self.contexts[context.index()].call_site
    }

    /// The context that the call at `slot` enters, if it can be reached.
    pub fn callee(&self, context: Context, slot: Slot) -> Option<Context> {
        self.callees.get(&(context, slot)).copied()
    }

    /// What holds before the instruction at `slot` in `context`, if it can be reached there.
    pub fn at(&self, context: Context, slot: Slot) -> Option<&SlotFacts> {
        self.slots.get(&(context, slot))
    }

    /// What holds before the instruction at `slot` in every context, if it can be reached in any.
    pub fn joined(&self, slot: Slot) -> Option<&SlotFacts> {
        if self.contexts.len() == 1 {
            return self.at(Context::ENTRY, slot);
        }
        let join_all = || {
            let mut all: Vec<_> = self.slots.iter().collect();
            all.sort_unstable_by_key(|&(&place, _)| place);
            let mut joined = FxHashMap::<Slot, SlotFacts>::default();
            for (&(_, slot), facts) in all {
                joined.entry(slot).or_default().join(facts);
            }
            joined
        };
        self.joined.get_or_init(join_all).get(&slot)
    }

    /// The bytes of stack that are accessed in the frame of the function that starts at `function`.
    pub fn stack_depth(&self, function: Slot) -> u32 {
        self.stack_depths.get(&function).copied().unwrap_or(0)
    }

    /// Whether the instruction at `slot` can run, and defines the low half of a register and clears the
    /// rest. A load of a packet pointer from a 32-bit field of the context does not.
    pub fn is_narrow_definition(&self, slot: Slot) -> bool {
        self.narrow_definitions.get(slot.index()) == Some(&true)
    }

    /// The 32-bit definitions that Linux marks for zero-extension: those that some path reads with a
    /// 64-bit instruction. [`marks`](crate::marks) keeps only the ones that matter.
    pub fn kernel_marks(&self) -> &BTreeSet<Slot> {
        &self.kernel_marks
    }

    /// How many instructions the walk visited: Linux's "processed insns", unless loops were summarized.
    pub fn steps(&self) -> u32 {
        self.steps
    }

    /// The context that the call at `slot` enters, if that belongs to this call alone.
    pub(crate) fn followed_callee(&self, context: Context, slot: Slot) -> Option<Context> {
        self.callee(context, slot).filter(|&callee| self.call_site(callee).is_some())
    }

    /// Whether some global function was not followed into from its callers.
    pub(crate) fn has_opaque_calls(&self) -> bool {
        self.contexts.iter().skip(1).any(|context| context.call_site.is_none())
    }

    pub(crate) fn at_mut(&mut self, context: Context, slot: Slot) -> &mut SlotFacts {
        self.slots.entry((context, slot)).or_default()
    }

    /// A new context for `function` that belongs to no one call.
    pub(crate) fn add_root(&mut self, function: Slot) -> Context {
        self.contexts.push(ContextData { function, call_site: None });
        Context(self.contexts.len() as u32 - 1)
    }

    /// Records that the call at `site` enters a context made by [`Self::add_root`].
    pub(crate) fn call_root(&mut self, site: (Context, Slot), root: Context) {
        self.callees.insert(site, root);
    }

    /// The context of `function` when it is called from `site`.
    pub(crate) fn enter(&mut self, site: (Context, Slot), function: Slot) -> Context {
        *self.callees.entry(site).or_insert_with(|| {
            self.contexts.push(ContextData { function, call_site: Some(site) });
            Context(self.contexts.len() as u32 - 1)
        })
    }
}
