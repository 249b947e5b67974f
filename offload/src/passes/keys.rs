//! Gives each small key a place of its own, which it occupies only for its call.
//!
//! A key costs five words unless it is at the bottom of the frame, and only keys that are never live together can all
//! be there. The passes over the stack then remove the old place.
//!
//! ```text
//! store stack[r10 - 4; 4], 0                    store stack[r10 - 4; 4], 0
//! ...                                     =>    ...
//! call lookup(map0, &stack[r10 - 4; 4])         v1 = load stack[r10 - 4; 4]
//!                                               store stack[r10 - 16; 4], v1
//!                                               call lookup(map0, &stack[r10 - 16; 4])
//! ```

use xdpfit_bpf::Helper;

use super::stack;
use crate::ir::{Argument, Body, Inst, Location, Op};

/// Returns whether anything changed.
pub(crate) fn separate_keys(body: &mut Body) -> bool {
    let exposed = stack::exposed(body);
    let mut keys = Vec::new();
    for (_, accesses) in
        stack::objects(body).into_iter().filter(|(range, _)| !stack::overlap(range, &exposed))
    {
        let stores = Vec::from_iter(
            accesses.iter().filter(|(_, op)| matches!(op, Op::Store(..))).map(|&(place, _)| place),
        );
        let is_stored_whole = |key: Location| {
            stores.contains(&key) && stores.iter().all(|&store| store == key || !store.may_overlap(key))
        };
        let passed = accesses.iter().filter(|(_, op)| matches!(op, Op::Call(..)));
        keys.extend(passed.map(|&(place, _)| place).filter(|&key| is_stored_whole(key)));
    }
    let mut changed = false;
    body.replace_each(|builder, mut inst| {
        if let Some(key) = key_of(&mut inst).filter(|key| keys.contains(key)) {
            let value = builder.load(*key);
            *key = builder.body.reserve(key.bytes);
            builder.store(*key, value);
            changed = true;
        }
        builder.push(inst);
    });
    changed
}

fn key_of(inst: &mut Inst) -> Option<&mut Location> {
    let (helper, _, arguments) = inst.map_call()?;
    let takes_key = matches!(arguments.first(), Some(Argument::Buffer(_)))
        && [Helper::MAP_LOOKUP_ELEM, Helper::MAP_UPDATE_ELEM, Helper::MAP_DELETE_ELEM].contains(&helper);
    inst.op.places_mut().into_iter().next().filter(|_| takes_key)
}
