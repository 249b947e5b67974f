//! Exact relations between a value and one that the current iteration of a loop began with.
//!
//! They are what shows that a counter steps by the same amount on every path through the loop. See
//! [`induction`](super::induction).

use xdpfit_bpf::{AluOp, Reg, Width};

use super::induction::RunId;
use super::state::{Cell, State};
use crate::location::Location;
use crate::scalar::View;
use crate::{Scalar, Value};

/// Says that a value is `(x + addend) << shift`, where `x` was at `origin` when this iteration of `run` began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tie {
    pub(super) run: RunId,
    pub(super) origin: Location,
    /// Whether the run began with a constant there. If the value steps, Linux knows it exactly on each iteration.
    pub(super) from_constant: bool,
    pub(super) addend: i32,
    /// Compilers zero-extend a counter by shifting it left and back.
    pub(super) shift: u8,
}

impl Tie {
    /// The tie that `value`, at `origin`, begins a run with.
    pub(super) fn new(run: RunId, origin: Location, value: &Value) -> Self {
        let from_constant = value.scalar().and_then(Scalar::as_constant).is_some();
        Self { run, origin, from_constant, addend: 0, shift: 0 }
    }

    /// Whether a comparison of a number with this tie shows something of the one in `cell`, and nothing that
    /// Linux would not know.
    pub(super) fn narrows(self, cell: &Cell) -> bool {
        self.from_constant
            && self.shift == 0
            && cell.tie.is_some_and(|tie| Self { addend: self.addend, ..tie } == self)
    }

    /// The tie of a 64-bit sum with `constant`, or of a difference.
    pub(super) fn moved(self, op: AluOp, constant: i64) -> Option<Self> {
        let constant = i32::try_from(constant).ok().filter(|_| self.shift == 0)?;
        let addend = match op {
            AluOp::Add => self.addend.checked_add(constant),
            AluOp::Sub => self.addend.checked_sub(constant),
            _ => None,
        };
        Some(Self { addend: addend?, ..self })
    }

    /// The tie of `left op right`, given that this is the tie of `left`.
    pub(super) fn after(self, op: AluOp, width: Width, left: &Scalar, right: &Scalar) -> Option<Self> {
        let size = width.size();
        let constant = right.constant_in(size).filter(|_| left.fits(size))?;
        // The bits above the number, short of the sign.
        let room = left.umax().leading_zeros().checked_sub(u64::BITS - size.bits() + 1);
        match op {
            AluOp::Add | AluOp::Sub => {
                let moved = self.moved(op, size.sign_extend(constant))?;
                let change = i64::from(moved.addend) - i64::from(self.addend);
                let stays = |bound: u64| u32::try_from(bound as i64 + change).is_ok();
                (width == Width::W64 || stays(left.umin()) && stays(left.umax())).then_some(moved)
            }
            // Linux may lose the bounds of a variable here, and then could not see that the loop ends.
            _ if !self.from_constant => None,
            AluOp::And => (left.bits().possible() & !constant == 0).then_some(self),
            AluOp::Lsh if self.shift == 0 && constant <= room?.into() => {
                Some(Self { shift: constant as u8, ..self })
            }
            AluOp::Rsh | AluOp::Arsh if constant == self.shift.into() => {
                room.map(|_| Self { shift: 0, ..self })
            }
            _ => None,
        }
    }
}

/// Passes what a comparison has shown of the number in `reg` on to the others with the same origin.
pub(super) fn narrow_tied(state: &mut State, reg: Reg) {
    let Cell { value: Value::Scalar(set), tie: Some(known), .. } = state.regs[reg.index()] else { return };
    state.update_cells(
        |_, cell| known.narrows(cell),
        |_, cell| {
            let (Value::Scalar(other), Some(tie)) = (&mut cell.value, cell.tie) else { return };
            let distance = i128::from(tie.addend) - i128::from(known.addend);
            let bounds = set.bounds(View::S64).map(|bound| bound + distance).fitting(View::S64);
            *other = bounds.and_then(|bounds| other.within(View::S64, bounds)).unwrap_or(*other);
        },
    );
}
