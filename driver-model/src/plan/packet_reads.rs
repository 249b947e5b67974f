//! Packet loads that the driver serves from one read.
//!
//! The first load of a group fetches every byte that the group needs into the transfer registers, and
//! each load then picks its own from there. Conditional jumps out of a group do not end it.

use xdpfit_bpf::{Insn, Slot};

use super::{Plan, Role};

/// The most bytes that one read fetches.
const WINDOW: i32 = 64;

/// A read that is shared by a group of loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PacketRead {
    /// The load that makes the read.
    pub(crate) leader: Slot,
    /// The offset of the first byte from the leader's pointer.
    pub(crate) start: i32,
    /// The offset past the last byte.
    pub(crate) end: i32,
}

struct Group {
    read: PacketRead,
    /// The variable and the fixed part that all its pointers had on their last visit.
    base: (u32, i32),
    loads: Vec<Slot>,
}

impl Group {
    fn try_to_join(&mut self, other: &Self) -> bool {
        let (start, end) = (self.read.start.min(other.read.start), self.read.end.max(other.read.end));
        let fits = self.base == other.base && end - start <= WINDOW;
        if fits {
            self.read = PacketRead { start, end, ..self.read };
            self.loads.extend(&other.loads);
        }
        fits
    }
}

pub(super) fn group(plan: &mut Plan<'_>) {
    let mut groups: Vec<Group> = Vec::new();
    let mut is_open = false;
    for (slot, insn) in plan.program.code.iter() {
        is_open &= !plan.is_target[slot.index()];
        let packet = plan.seen.access(slot).filter(|access| access.is_packet()).map(|access| access.pointer);
        match (plan.role(slot), insn, packet) {
            (Role::Removed | Role::Dropped, ..) => {}
            (Role::Alone, Insn::Load { size, offset, .. }, Some(pointer)) => {
                let start = i32::from(offset);
                let read = PacketRead { leader: slot, start, end: start + size.bytes() as i32 };
                let alone = Group { read, base: (pointer.id, pointer.offset), loads: vec![slot] };
                if !(is_open && groups.last_mut().is_some_and(|group| group.try_to_join(&alone))) {
                    groups.push(alone);
                }
                is_open = true;
            }
            // Any other load ends the group, even one from the stack, which would not disturb it.
            (_, Insn::Load { .. }, _) | (_, Insn::Store { .. }, Some(_)) => is_open = false,
            _ => is_open &= !insn.clobbers_arguments(),
        }
    }
    // The loads of a group that ends exactly at its pointer are each made alone.
    for group in groups.iter().filter(|group| group.read.end != 0) {
        group.loads.iter().for_each(|&slot| plan.set_role(slot, Role::Cached(group.read)));
    }
}
