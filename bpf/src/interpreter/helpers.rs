//! The seven helpers that can be offloaded. Their behaviour is the world's; this fetches their arguments.

use xdpfit_world::helper_result;

use super::FaultKind;
use super::memory::Memory;
use crate::{Helper, MapId};

/// Returns the new R0.
pub(super) fn call(helper: Helper, arguments: [u64; 5], memory: &mut Memory<'_>) -> Result<u64, FaultKind> {
    let [r1, r2, r3, r4, r5] = arguments;
    let outcome = match helper {
        Helper::MAP_LOOKUP_ELEM => {
            let (map, key) = map_and_key(memory, r1, r2)?;
            return Ok(memory.world.maps.lookup(map, key).map_or(0, |handle| memory.value_pointer(handle)));
        }
        Helper::MAP_UPDATE_ELEM => {
            let (map, key) = map_and_key(memory, r1, r2)?;
            let value = memory.bytes(r3, memory.world.maps.def(map).value_size as usize)?;
            // Either may lie in the map that is about to change.
            let (key, value) = (key.to_vec(), value.to_vec());
            memory.world.maps.update(map, &key, &value, r4)
        }
        Helper::MAP_DELETE_ELEM => {
            let (map, key) = map_and_key(memory, r1, r2)?;
            let key = key.to_vec();
            memory.world.maps.delete(map, &key)
        }
        Helper::PERF_EVENT_OUTPUT => {
            let (map, _) = memory.map(r2).ok_or(FaultKind::NotAMap)?;
            let data = memory.bytes(r4, r5 as usize)?.to_vec();
            memory.world.output_event(map, r3, &data)
        }
        Helper::GET_PRANDOM_U32 => return Ok(memory.world.prandom().into()),
        Helper::XDP_ADJUST_HEAD => memory.world.packet.adjust_head(r2 as i32),
        Helper::XDP_ADJUST_TAIL => memory.world.packet.adjust_tail(r2 as i32),
        _ => return Err(FaultKind::UnsupportedHelper(helper)),
    };
    Ok(helper_result(outcome))
}

fn map_and_key<'a>(memory: &'a Memory<'_>, map: u64, key: u64) -> Result<(MapId, &'a [u8]), FaultKind> {
    let (map, def) = memory.map(map).ok_or(FaultKind::NotAMap)?;
    if !def.kind.has_entries() {
        return Err(FaultKind::UnsupportedMap(def.kind));
    }
    Ok((map, memory.bytes(key, def.key_size as usize)?))
}
