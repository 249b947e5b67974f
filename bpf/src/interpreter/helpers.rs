//! The helpers that return at once. What they do to the packet and the maps is the world's; this fetches
//! their arguments, and does the arithmetic of those that change neither.

use xdpfit_world::{Errno, Redirect, helper_result};

use super::FaultKind;
use super::memory::{self, Memory};
use crate::helper::Effect;
use crate::{Helper, Holds, MapId, MapOp, ProgramKind, Size};

/// The most iterations of `bpf_loop` and of a numeric iterator.
pub(super) const MAX_ITERATIONS: u32 = 1 << 23;

/// Debian's kernels tick 250 times a second.
const NANOSECONDS_PER_JIFFY: u64 = 4_000_000;

/// Returns the new R0.
pub(super) fn call(helper: Helper, arguments: [u64; 5], memory: &mut Memory<'_>) -> Result<u64, FaultKind> {
    let [r1, r2, r3, r4, r5] = arguments;
    if let Some(op) =
        helper.signature().and_then(|signature| signature.map_op()).filter(|&op| op != MapOp::Timer)
    {
        let pointer = if op == MapOp::Output { r2 } else { r1 };
        return on_map(helper, memory.map_for(op, pointer)?, arguments, memory);
    }
    Ok(match helper {
        Helper::GET_PRANDOM_U32 => memory.world.prandom().into(),
        Helper::JIFFIES64 => memory.world.clock / NANOSECONDS_PER_JIFFY,
        _ if helper.effect() == Effect::ReadsClock => memory.world.clock,
        Helper::GET_SMP_PROCESSOR_ID => memory.world.cpu.into(),
        // One packet is handled at a time, on a machine of one node, and nobody reads the trace log.
        Helper::GET_NUMA_NODE_ID => 0,
        _ if matches!(helper.effect(), Effect::Locks | Effect::Logs) => 0,

        Helper::XDP_ADJUST_HEAD => helper_result(memory.world.packet.adjust_head(r2 as i32)),
        Helper::XDP_ADJUST_TAIL => helper_result(memory.world.packet.adjust_tail(r2 as i32)),
        Helper::XDP_GET_BUFF_LEN => memory.world.packet.bytes().len() as u64,
        Helper::XDP_LOAD_BYTES => match memory.world.packet.range(r2 as u32, r4 as u32) {
            Ok(range) => {
                let bytes = memory.world.packet.bytes()[range].to_vec();
                memory.write(r3, &bytes).map(|()| 0)?
            }
            Err(errno) => errno.as_result(),
        },
        Helper::XDP_STORE_BYTES => match memory.world.packet.range(r2 as u32, r4 as u32) {
            Ok(range) => {
                let bytes = memory.bytes(r3, range.len())?.to_vec();
                memory.world.packet.bytes_mut()[range].copy_from_slice(&bytes);
                0
            }
            Err(errno) => errno.as_result(),
        },
        Helper::CSUM_DIFF => {
            let (from, to) = (memory.bytes(r1, r2 as u32 as usize)?, memory.bytes(r3, r4 as u32 as usize)?);
            checksum_difference(from, to, r5 as u32).into()
        }
        Helper::STRNCMP => compare_strings(memory, r1, r3, r2 as u32)? as u64,

        Helper::REDIRECT if memory.kind == ProgramKind::Xdp => memory.world.redirect_to_device(r1 as u32, r2),
        Helper::REDIRECT => redirect_in_tc(memory, r1 as u32, r2),
        Helper::FIB_LOOKUP => {
            let mut params = memory.bytes(r2, r3 as u32 as usize)?.to_vec();
            let result = memory.world.look_up_route(&mut params, r4 as u32);
            memory.write(r2, &params)?;
            result.unwrap_or_else(Errno::as_result)
        }

        Helper::RINGBUF_SUBMIT | Helper::RINGBUF_DISCARD => {
            memory.end_record(r1, helper == Helper::RINGBUF_SUBMIT).map(|()| 0)?
        }
        Helper::ITER_NUM_NEW => helper_result(start_iterator(memory, r1, r2 as i32, r3 as i32)?),
        Helper::ITER_NUM_NEXT => advance_iterator(memory, r1)?,
        Helper::ITER_NUM_DESTROY => 0,
        _ => return Err(FaultKind::UnsupportedHelper(helper)),
    })
}

/// The helpers that take a map.
fn on_map(
    helper: Helper,
    map: MapId,
    arguments: [u64; 5],
    memory: &mut Memory<'_>,
) -> Result<u64, FaultKind> {
    let [_, r2, r3, r4, r5] = arguments;
    let def = memory.world.maps.def(map);
    let (key_size, value_size) = (def.key_size as usize, def.value_size as usize);
    // A key or a value is copied, since it may lie in the map that is about to change.
    let outcome = match helper {
        Helper::MAP_LOOKUP_PERCPU_ELEM if r3 as u32 != memory.world.cpu => return Ok(0),
        Helper::MAP_LOOKUP_ELEM | Helper::MAP_LOOKUP_PERCPU_ELEM => return look_up(memory, map, r2),
        Helper::MAP_UPDATE_ELEM => {
            let (key, value) = (memory.bytes(r2, key_size)?.to_vec(), memory.bytes(r3, value_size)?.to_vec());
            memory.world.maps.update(map, &key, &value, r4)
        }
        Helper::MAP_DELETE_ELEM => {
            let key = memory.bytes(r2, key_size)?.to_vec();
            memory.world.maps.delete(map, &key)
        }
        Helper::MAP_PUSH_ELEM => {
            let value = memory.bytes(r2, value_size)?.to_vec();
            memory.world.maps.update(map, &[], &value, r3)
        }
        Helper::MAP_POP_ELEM | Helper::MAP_PEEK_ELEM => {
            let next = memory.world.maps.next_out(map, helper == Helper::MAP_POP_ELEM);
            let value =
                next.map_or_else(|| vec![0; value_size], |next| memory.world.maps.value(next).to_vec());
            memory.write(r2, &value)?;
            next.map(drop).ok_or(Errno::NoEntry)
        }
        Helper::PERF_EVENT_OUTPUT => {
            let data = memory.bytes(r4, r5 as usize)?.to_vec();
            memory.world.output_event(map, r3, &data)
        }
        Helper::RINGBUF_RESERVE if r3 != 0 => return Ok(0),
        Helper::RINGBUF_RESERVE => return Ok(memory.reserve_record(map, r2).unwrap_or(0)),
        // The two flags only say whether to wake the reader.
        Helper::RINGBUF_OUTPUT if r4 > 3 => Err(Errno::Invalid),
        Helper::RINGBUF_OUTPUT => match memory.reserve_record(map, r3) {
            Some(record) => {
                let data = memory.bytes(r2, r3 as usize)?.to_vec();
                memory.write(record, &data)?;
                Ok(memory.end_record(record, true)?)
            }
            None => Err(Errno::Again),
        },
        Helper::REDIRECT_MAP => return Ok(memory.world.redirect_by_map(map, r2 as u32, r3)),
        _ => return Err(FaultKind::UnsupportedHelper(helper)),
    };
    Ok(helper_result(outcome))
}

fn look_up(memory: &mut Memory<'_>, map: MapId, key: u64) -> Result<u64, FaultKind> {
    let maps = &memory.world.maps;
    let key = memory.bytes(key, maps.def(map).key_size as usize)?;
    if maps.def(map).kind.holds() == Holds::Maps {
        return Ok(maps.inner_map(map, key).map_or(0, memory::map_pointer));
    }
    let Some(handle) = maps.lookup(map, key) else { return Ok(0) };
    if maps.def(map).kind.storage() == crate::Storage::LruHash {
        let key = key.to_vec();
        memory.world.maps.touch(map, &key);
    }
    Ok(memory.value_pointer(handle))
}

fn redirect_in_tc(memory: &mut Memory<'_>, ifindex: u32, flags: u64) -> u64 {
    const TC_ACT_SHOT: u64 = 2;
    const TC_ACT_REDIRECT: u64 = 7;
    memory.world.redirect = Some(match flags {
        0 => Redirect::Device(ifindex),
        1 => Redirect::Ingress(ifindex),
        _ => return TC_ACT_SHOT,
    });
    TC_ACT_REDIRECT
}

/// Adds in ones' complement, where a carry comes round to the lowest bit.
fn add_with_carry(left: u32, right: u32) -> u32 {
    let (sum, carried) = left.overflowing_add(right);
    sum + u32::from(carried)
}

fn checksum(bytes: &[u8], seed: u32) -> u32 {
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    bytes.chunks(4).map(word).fold(seed, add_with_carry)
}

/// `seed + to - from`, folded to 16 bits as Linux has done since 6.13. The three cases differ only in
/// which of the two zeros of ones' complement they give.
fn checksum_difference(from: &[u8], to: &[u8], seed: u32) -> u16 {
    let sum = match (from, to) {
        ([], _) => checksum(to, seed),
        (_, []) => !checksum(from, !seed),
        _ => add_with_carry(checksum(to, seed), !checksum(from, 0)),
    };
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}

fn compare_strings(memory: &Memory<'_>, left: u64, right: u64, length: u32) -> Result<i64, FaultKind> {
    for index in 0..length.into() {
        let [left, right] = [left, right].map(|start| memory.load(start.wrapping_add(index), Size::Byte));
        match (left?, right?) {
            (0, 0) => break,
            (left, right) if left != right => return Ok(left.cmp(&right) as i64),
            _ => {}
        }
    }
    Ok(0)
}

/// An iterator is the number that it gave last, and then its end. One that is drained has zero for both.
fn store_iterator(memory: &mut Memory<'_>, iterator: u64, last: i32, end: i32) -> Result<(), FaultKind> {
    memory.write(iterator, &[last.to_le_bytes(), end.to_le_bytes()].concat())
}

fn start_iterator(
    memory: &mut Memory<'_>,
    iterator: u64,
    start: i32,
    end: i32,
) -> Result<Result<(), Errno>, FaultKind> {
    let errno = match i64::from(end) - i64::from(start) {
        ..0 => Errno::Invalid,
        count if count > MAX_ITERATIONS.into() => Errno::TooBig,
        _ => return store_iterator(memory, iterator, start.wrapping_sub(1), end).map(Ok),
    };
    store_iterator(memory, iterator, 0, 0).map(|()| Err(errno))
}

fn advance_iterator(memory: &mut Memory<'_>, iterator: u64) -> Result<u64, FaultKind> {
    let state = memory.load(iterator, Size::Double)?;
    let (next, end) = ((state as i32).wrapping_add(1), (state >> 32) as i32);
    if next < end {
        store_iterator(memory, iterator, next, end).map(|()| iterator)
    } else {
        store_iterator(memory, iterator, 0, 0).map(|()| 0)
    }
}
