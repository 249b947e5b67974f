//! The checks that need no values: valid instructions, jumps that stay in their function, no unreachable
//! code, no recursion, and call chains that fit the stack.

use std::collections::BTreeMap;

use xdpfit_bpf::helper::Effect;
use xdpfit_bpf::{Helper, Insn, MapKind, Program, Slot};

use crate::{Facts, Reason, Refusal};

/// The bytes of stack that a chain of calls may use in all.
pub(crate) const STACK_LIMIT: u32 = 512;
/// The same in Linux 7.3. It allows a single frame as much, which no compiler uses and is not modelled.
pub(crate) const LATEST_CHAIN_LIMIT: u32 = 2048;
/// The most frames in a chain of calls.
pub(crate) const FRAME_LIMIT: usize = 8;
const MAP_LIMIT: usize = 64;
/// What Linux rounds the size of a frame up to.
const FRAME_ALIGNMENT: u32 = 16;

const OPCODE_MAY_GOTO: u64 = 0xe5;
const OFFSET_FIELD: u64 = 0xffff << 16;

/// Where `insn` jumps when its hidden loop counter runs out, if it is a `may_goto`.
///
/// That instruction is newer than RFC 9669, so it is decoded as [`Insn::Unknown`].
pub(crate) fn may_goto_target(slot: Slot, insn: Insn) -> Option<Slot> {
    match insn {
        Insn::Unknown { bits } if bits & !OFFSET_FIELD == OPCODE_MAY_GOTO => {
            Some(Slot((slot.0 + 1).wrapping_add_signed(((bits >> 16) as i16).into())))
        }
        _ => None,
    }
}

/// A `may_goto` at `slot`, unless `target` is too far.
pub(crate) fn may_goto(slot: Slot, target: Slot) -> Option<Insn> {
    let distance = i16::try_from(slot.distance_to(target)).ok()?;
    Some(Insn::Unknown { bits: OPCODE_MAY_GOTO | u64::from(distance as u16) << 16 })
}

/// Where `insn` can jump to within its function.
pub(crate) fn jump_target(slot: Slot, insn: Insn) -> Option<Slot> {
    match insn {
        Insn::Jump { target, .. } | Insn::Branch { target, .. } => Some(target),
        _ => may_goto_target(slot, insn),
    }
}

/// Whether `insn` is a helper that calls a function of the program before it returns.
pub(crate) fn calls_back(insn: Insn) -> bool {
    matches!(insn, Insn::CallHelper { helper } if helper.effect() == Effect::CallsBack)
}

/// Whether `insn` begins each iteration of a loop that the kernel bounds at run time. The walk need not see such
/// a loop end, only settle.
pub(crate) fn iterates(slot: Slot, insn: Insn) -> bool {
    may_goto_target(slot, insn).is_some()
        || calls_back(insn)
        || insn == Insn::CallHelper { helper: Helper::ITER_NUM_NEXT }
}

/// Checks everything that does not depend on the walk.
pub(crate) fn check(program: &Program) -> Result<(), Refusal> {
    if let Some(unresolved) = program.unresolved.first() {
        return Err(Refusal::new(unresolved.slot, Reason::Unsupported(unresolved.to_string())));
    }
    if program.code.is_empty() {
        return Err(Refusal::new(Slot(0), Reason::MissingExit));
    }
    for function in &program.functions {
        let mut body = program.code.range(function.slots.clone());
        for (slot, insn) in body.clone() {
            check_instruction(program, slot, insn).map_err(|reason| Refusal::new(slot, reason))?;
            let is_valid = |target| function.slots.contains(&target) && program.code.get(target).is_some();
            if !jump_target(slot, insn).is_none_or(is_valid) {
                return Err(Refusal::new(slot, Reason::BadTarget));
            }
        }
        if let Some((last, _)) = body.next_back().filter(|(_, insn)| insn.falls_through()) {
            return Err(Refusal::new(last, Reason::MissingExit));
        }
    }
    if let Some(&excess) = program.used_maps().iter().nth(MAP_LIMIT) {
        let user = program.code.iter().find(|(_, insn)| insn.map() == Some(excess));
        let slot = user.map_or(Slot(0), |(slot, _)| slot);
        return Err(Refusal::new(slot, Reason::TooManyMaps { limit: MAP_LIMIT }));
    }
    check_reachable(program)?;
    check_call_chains(program, &Facts::default(), STACK_LIMIT)
}

fn check_instruction(program: &Program, slot: Slot, insn: Insn) -> Result<(), Reason> {
    let unsupported = |what: &str| Err(Reason::Unsupported(what.to_owned()));
    match insn {
        Insn::Unknown { .. } if may_goto_target(slot, insn).is_some() => Ok(()),
        Insn::Unknown { bits } => match (bits as u8, (bits >> 16) as i16, (bits >> 32) as u32) {
            (0xc3 | 0xcb | 0xd3 | 0xdb, _, 0x100 | 0x110) => unsupported("a load-acquire or store-release"),
            (0xbf, 1, 1 | 0x1_0000) => unsupported("a cast to or from an arena's address space"),
            (0x0d, 0, 0) => unsupported("an indirect jump"),
            _ => Err(Reason::InvalidInstruction),
        },
        Insn::Call { target } | Insn::LoadFunction { target, .. }
            if program.function_at(target).slots.start != target =>
        {
            Err(Reason::BadTarget)
        }
        Insn::LoadMap { map, .. } | Insn::LoadMapValue { map, .. } => {
            let map = program.maps.get(map.index()).ok_or(Reason::BadMapReference)?;
            let has_address =
                |offset| map.kind == MapKind::ARRAY && map.max_entries == 1 && offset < map.value_size;
            match insn {
                _ if map.kind == MapKind::ARENA => unsupported("an arena"),
                Insn::LoadMapValue { offset, .. } if !has_address(offset) => Err(Reason::BadMapReference),
                _ => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

fn check_reachable(program: &Program) -> Result<(), Refusal> {
    let mut reached = vec![false; program.code.len()];
    let mut work = vec![Slot(0)];
    while let Some(slot) = work.pop() {
        if !std::mem::replace(&mut reached[slot.index()], true) {
            let insn = program.code[slot];
            work.extend(insn.target().or(may_goto_target(slot, insn)));
            work.extend(insn.falls_through().then(|| slot.after(insn)));
        }
    }
    match program.code.iter().find(|(slot, _)| !reached[slot.index()]) {
        Some((slot, _)) => Err(Refusal::new(slot, Reason::Unreachable)),
        None => Ok(()),
    }
}

/// Checks every chain of calls, whether it can run or not, given the callbacks and the stack that `facts` know of.
pub(crate) fn check_call_chains(program: &Program, facts: &Facts, limit: u32) -> Result<(), Refusal> {
    let sites =
        facts.contexts().filter_map(|context| Some((facts.call_site(context)?.1, facts.function(context))));
    let callees = sites.collect();
    let mut chains =
        CallChains { program, facts, limit, callees, chain: Vec::new(), cleared: BTreeMap::new() };
    let roots = facts.contexts().filter(|&context| facts.call_site(context).is_none());
    let mut roots = [Slot(0)].into_iter().chain(roots.map(|context| facts.function(context)));
    roots.try_for_each(|root| chains.enter(root, root, 0))
}

struct CallChains<'a> {
    program: &'a Program,
    facts: &'a Facts,
    /// The bytes of stack that a chain may take.
    limit: u32,
    /// The function that each call was seen to enter, which a helper's instruction does not tell.
    callees: BTreeMap<Slot, Slot>,
    chain: Vec<Slot>,
    /// For a function and the number of frames below it, the most stack that they were found to leave room for.
    cleared: BTreeMap<(Slot, usize), u32>,
}

impl CallChains<'_> {
    fn enter(&mut self, call: Slot, function: Slot, bytes_below: u32) -> Result<(), Refusal> {
        let own = self.facts.stack_depth(function).next_multiple_of(FRAME_ALIGNMENT);
        let (bytes, place) = (bytes_below + own, (function, self.chain.len()));
        if self.chain.contains(&function) {
            return Err(Refusal::new(call, Reason::Recursion));
        } else if self.chain.len() == FRAME_LIMIT {
            return Err(Refusal::new(call, Reason::CallsTooDeep { limit: FRAME_LIMIT }));
        } else if bytes > self.limit {
            return Err(Refusal::new(call, Reason::StackTooLarge { bytes, limit: self.limit }));
        } else if self.cleared.get(&place).is_some_and(|&cleared| cleared >= bytes_below) {
            return Ok(());
        }
        self.chain.push(function);
        for (slot, insn) in self.program.code.range(self.program.function_at(function).slots.clone()) {
            match (insn, self.callees.get(&slot)) {
                (Insn::Call { target }, _) | (_, Some(&target)) => self.enter(slot, target, bytes)?,
                _ => {}
            }
        }
        self.chain.pop();
        self.cleared.insert(place, bytes_below);
        Ok(())
    }
}
