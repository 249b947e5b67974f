//! From single assignment back to bytecode.

mod allocate;
mod emit;
mod frame;
mod legalize;
mod spill;
mod tails;
mod tidy;

use cranelift_entity::{EntitySet, SecondaryMap};

pub(crate) use emit::{Emitted, emit};

use crate::ir::{Body, Location, Var};
use crate::passes::stack;
use crate::plan::{Pass, Plan};
use crate::stuck::Stuck;

/// What the analyses of single assignment found out about variables, for use once that form is gone.
#[derive(Default)]
struct Traits {
    /// Those whose high half is zero, or never read.
    narrow: EntitySet<Var>,
    /// Those whose bounds the verifier may need.
    guarded: EntitySet<Var>,
    /// Where each is spilled to, if it is part of one that was.
    homes: SecondaryMap<Var, Option<Location>>,
    /// Those that last from one instruction to the next, so that spilling them gains nothing.
    fleeting: EntitySet<Var>,
}

impl Traits {
    fn inherit(&mut self, heir: Var, var: Var) {
        for set in [&mut self.narrow, &mut self.guarded] {
            if set.contains(var) {
                set.insert(heir);
            }
        }
    }
}

/// Leaves only registers, constants that fit instructions, and the frame's final offsets.
pub(crate) fn lower(body: &mut Body, plan: Plan) -> Result<(), Stuck> {
    let fixed_bytes = if stack::is_transparent(body) { 0 } else { body.frame_bytes() };
    let mut traits = legalize::legalize(body);
    let registers = allocate::allocate(body, &mut traits)?;
    stack::remove_dead_stores(body);
    if plan.has(Pass::PackFrame) {
        frame::pack(body, &traits, fixed_bytes);
    }
    allocate::assign(body, &registers);
    if plan.has(Pass::ShareTails) {
        tails::share(body);
    }
    tidy::tidy(body);
    Ok(())
}
