//! Changes of a packet's length that work on a host and that the card cannot promise.
//!
//! The amounts are mostly computed from the packet's length, of which the verifier knows nothing. So a call is
//! reported only when a made-up packet has shown it.

use std::collections::BTreeMap;

use xdpfit_bpf::{Helper, Insn, Interpreter, Program, Reg, Slot};
use xdpfit_driver_model::{Finding, Rule};
use xdpfit_nfp::Profile;
use xdpfit_verifier_sim::{Ranges, verify};
use xdpfit_world::{Room, World};

use super::setting::Machine;
use super::{Trial, explore, moves_packet};
use crate::options::Options;

/// How many of the packets that get their tail moved are also tried at shorter lengths.
const MOST_CUT_SHORT: usize = 32;
const SHORTEST_PACKET: usize = 16;

/// A finding of [`Rule::Resize`] for each such call of `program`, which must verify.
pub fn failing_resizes(program: &Program, profile: &Profile) -> Vec<Finding> {
    if !moves_packet(program) || is_plainly_within_room(program, profile) {
        return Vec::new();
    }
    let Ok(mut world) = Machine::new(Room::KERNEL, &Options::default()).world(program) else {
        return Vec::new();
    };
    let mut messages = BTreeMap::new();
    let mut cut_short = 0;
    for mut trial in explore(program, Room::KERNEL).trials {
        let mut moves_tail = |trial: &Trial| {
            trial.prepare(&mut world);
            let mut is_tail_moved = false;
            if let Some((slot, message)) = first_failure(program, profile, &mut world, &mut is_tail_moved) {
                messages.entry(slot).or_insert(message);
            }
            is_tail_moved
        };
        // What trims a long packet to some length pads a short one, on the same path.
        if moves_tail(&trial) && cut_short < MOST_CUT_SHORT {
            cut_short += 1;
            while trial.packet.len() > SHORTEST_PACKET && moves_tail(&trial) {
                trial.packet.truncate(trial.packet.len() * 15 / 16);
            }
        }
    }
    messages.into_iter().map(|(slot, message)| Finding::at(slot, Rule::Resize, message)).collect()
}

/// Whether the verifier's ranges leave no call a way to fail, if each runs once. That saves the search.
fn is_plainly_within_room(program: &Program, profile: &Profile) -> bool {
    let Ok(facts) = verify(program, &Default::default()) else { return false };
    let ranges = Ranges::new(program, &facts);
    let (mut added, mut removed) = (0, 0);
    for (slot, insn) in program.code.iter().filter(|&(slot, _)| facts.joined(slot).is_some()) {
        let Insn::CallHelper { helper } = insn else { continue };
        let (least, most) = ranges.before(slot, Reg::R2).low_signed().into_inner();
        match helper {
            Helper::XDP_ADJUST_TAIL if most > 0 => return false,
            Helper::XDP_ADJUST_HEAD => {
                added -= i64::from(least.min(0));
                removed += i64::from(most.max(0));
            }
            _ => {}
        }
    }
    added <= profile.adjust_head.guaranteed_grow.into()
        && removed <= profile.adjust_head.guaranteed_shrink.into()
}

fn first_failure(
    program: &Program,
    profile: &Profile,
    world: &mut World,
    is_tail_moved: &mut bool,
) -> Option<(Slot, String)> {
    let (grow, shrink) = (profile.adjust_head.guaranteed_grow, profile.adjust_head.guaranteed_shrink);
    let length = world.packet.bytes().len();
    let mut machine = Interpreter::new(program, world);
    let mut head = 0;
    // A tail call leaves the program, and what it enters is judged on its own.
    while std::ptr::eq(machine.program(), program) {
        let (slot, amount) = (machine.slot(), i64::from(machine.reg(Reg::R2) as i32));
        if machine.step().ok()?.is_some() {
            break;
        }
        let Insn::CallHelper { helper } = program.code[slot] else { continue };
        *is_tail_moved |= helper == Helper::XDP_ADJUST_TAIL;
        let message = match (helper, machine.reg(Reg::R0)) {
            (Helper::XDP_ADJUST_TAIL, 0) if amount > 0 => {
                format!(
                    "on the card this call fails when it would grow the packet, as for one of {length} bytes"
                )
            }
            (Helper::XDP_ADJUST_HEAD, 0) => {
                head += amount;
                match head {
                    _ if -head > grow.into() => {
                        format!(
                            "this call can add {} bytes in all, and the card is sure of room for {grow}",
                            -head
                        )
                    }
                    _ if head > shrink.into() => {
                        format!(
                            "this call can remove {head} bytes in all, and the card is sure to allow {shrink}"
                        )
                    }
                    _ => continue,
                }
            }
            _ => continue,
        };
        return Some((slot, message));
    }
    None
}
