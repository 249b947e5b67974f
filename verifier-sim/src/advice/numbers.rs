//! Why the verifier knows too little of an offset or a size, although the source may well bound it.

use xdpfit_bpf::{AluOp, Cond, Insn, Operand, Slot};

use super::trace::{Held, Node, Test, Trace};

/// How many of the latest tests are looked at.
const MOST_TESTS: usize = 256;

/// An explanation, with the instructions that it is about.
pub(super) struct Finding {
    pub(super) labels: Vec<(Slot, String)>,
    pub(super) why: &'static str,
}

fn finding(slot: Slot, label: impl Into<String>, why: &'static str) -> Finding {
    Finding { labels: vec![(slot, label.into())], why }
}

impl Trace {
    /// Why `number` can be too large, or negative.
    pub(super) fn explain_number(&self, number: &Held) -> Finding {
        match (self.latest_bound(number), self.loss_of_bounds(number)) {
            (Some((test, _)), Some(loss)) if test.next_node <= loss => {
                self.explain_loss(loss, Some(test.slot))
            }
            (Some((test, tested)), _) => self.explain_test(number, test, tested),
            (None, Some(loss)) => self.explain_loss(loss, None),
            (None, None) => self.explain_absence(number),
        }
    }

    /// The latest test that orders a number with the same origin as `number`, and that operand.
    fn latest_bound(&self, number: &Held) -> Option<(&Test, &Held)> {
        let origins = self.ancestors(number.node);
        let is_related = |operand: &&Held| {
            operand.value.scalar().is_some() && !self.ancestors(operand.node).is_disjoint(&origins)
        };
        let orders = self
            .tests
            .iter()
            .rev()
            .take(MOST_TESTS)
            .filter(|test| !matches!(test.cond, Cond::Eq | Cond::Ne | Cond::Set));
        orders.into_iter().find_map(|test| Some((test, test.operands.iter().find(is_related)?)))
    }

    /// The latest operation in the history of `number` whose result the verifier does not follow.
    fn loss_of_bounds(&self, number: &Held) -> Option<usize> {
        let loses_bounds = |node: &Node| {
            let is_untracked = match node.insn {
                Insn::Swap { .. } | Insn::Neg { .. } => true,
                Insn::Alu { op, src, .. } => op.is_division() || op.is_shift() && src.reg().is_some(),
                _ => false,
            };
            is_untracked && node.value.scalar().is_some_and(|result| result.umax() >= u32::MAX.into())
        };
        self.ancestors(number.node).into_iter().rfind(|&node| loses_bounds(&self.nodes[node]))
    }

    fn explain_loss(&self, loss: usize, test: Option<Slot>) -> Finding {
        let Node { slot, insn, .. } = self.nodes[loss];
        let operation = match insn {
            Insn::Swap { .. } => "a byte swap",
            Insn::Neg { .. } => "a negation",
            Insn::Alu { op, .. } if op.is_shift() => "a shift by a variable",
            _ => "a division or remainder",
        };
        let mut labels = vec![(slot, format!("the verifier forgets all bounds in {operation}"))];
        let is_mask = |node: &&Node| matches!(node.insn, Insn::Alu { op: AluOp::And, .. });
        let mask = self.ancestors(Some(loss)).into_iter().map(|node| &self.nodes[node]).rfind(is_mask);
        labels.extend(match (test, mask) {
            (Some(test), _) => Some((test, format!("this check comes before {operation}"))),
            (None, Some(mask)) => {
                Some((mask.slot, format!("in the compiled code, this mask comes before {operation}")))
            }
            (None, None) => None,
        });
        let why =
            "the compiler knows the range of the result, so it removes or moves any later mask or check";
        Finding { labels, why }
    }

    fn explain_test(&self, number: &Held, test: &Test, tested: &Held) -> Finding {
        let (Some(used), Some(checked)) = (number.value.scalar(), tested.value.scalar()) else {
            return self.explain_absence(number);
        };
        let history = self.ancestors(number.node);
        let made_since = || history.range(test.next_node..).map(|&node| &self.nodes[node]);
        let has_counted = match (tested.node == number.node, tested.node) {
            (true, _) => used.umax() <= checked.umax().min(i32::MAX as u64),
            (false, node) => made_since().flat_map(|node| &node.inputs).any(|input| {
                input.node == node
                    && input
                        .value
                        .scalar()
                        .is_some_and(|then| then.umax() <= checked.umax().min(i32::MAX as u64))
            }),
        };
        let is_offset_copy = tested.node.is_some_and(|node| {
            !history.contains(&node)
                && matches!(
                    self.nodes[node].insn,
                    Insn::Alu { op: AluOp::Add | AluOp::Sub, src: Operand::Imm(_), .. }
                )
        });

        if test.cond.is_signed() && *checked.low_signed().start() < 0 {
            let why = "a signed comparison with an upper limit lets every negative number through";
            finding(test.slot, "this check is signed, so the number may still be negative", why)
        } else if let Some(load) = made_since().find(|node| matches!(node.insn, Insn::Load { .. })) {
            let mut finding = finding(
                test.slot,
                "this check was made on another copy of the number",
                "the verifier does not remember what was checked of a number in memory",
            );
            finding.labels.push((load.slot, "it is loaded again here".to_owned()));
            finding
        } else if has_counted && used.smin() < 0 {
            let label = format!("after this check, the arithmetic can take it down to {}", used.smin());
            finding(test.slot, label, "the offset may be negative")
        } else if has_counted {
            finding(
                test.slot,
                format!("this check counts, but allows up to {}", checked.umax()),
                "the range is too wide",
            )
        } else if is_offset_copy {
            let why = "the compiler has folded the two ends of a range into one test of a shifted copy";
            finding(test.slot, "this check was made on a copy with a constant added", why)
        } else if checked.umax() > i32::MAX as u64 && *checked.low_signed().start() < 0 {
            finding(
                test.slot,
                "this check sets no upper limit that the verifier knows",
                "the range is too wide",
            )
        } else {
            let why = "the compiler tests one copy of the number and uses another, which the verifier does not relate";
            finding(test.slot, "this check was made on another copy of the number", why)
        }
    }

    fn explain_absence(&self, number: &Held) -> Finding {
        let label = |node: usize| (self.nodes[node].slot, format!("this is {}", number.value));
        let why = match number.value.scalar() {
            Some(number) if (i64::from(i32::MIN)..0).contains(&number.smin()) => "the offset may be negative",
            _ => {
                "the range is too wide: no check on this path narrows it, and the compiler removes one that it can prove"
            }
        };
        Finding { labels: Vec::from_iter(number.node.map(label)), why }
    }

    /// What the program's own index was multiplied by to give `number`.
    pub(super) fn scale(&self, number: &Held) -> u64 {
        let (mut scale, mut node) = (1_u64, number.node);
        while let Some(Node { insn: Insn::Alu { op, src: Operand::Imm(by), .. }, inputs, .. }) =
            node.map(|node| &self.nodes[node])
        {
            scale = match (op, by) {
                (AluOp::Lsh, 0..32) => scale.saturating_mul(1 << by),
                (AluOp::Mul, 1..) => scale.saturating_mul(*by as u64),
                // The high half is cleared or masked between the shifts of a product.
                (AluOp::And, _) => scale,
                _ => break,
            };
            node = inputs.first().and_then(|input| input.node);
        }
        scale
    }
}
