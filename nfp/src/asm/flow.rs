//! The control flow between statements, and where in it a value must be kept.
//!
//! A branch takes effect after its last defer slot, so its edges start there. Where a target is in a
//! register, there are edges to every place that it could be; they go through a node of their own, to
//! keep their number linear.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashSet;
use xdpfit_flow::Direction;

use super::instruction::Draft;
use super::operand::Subject;
use crate::{Address, Condition, Form, ImmedKind, Profile, Reg, Wake, abi};

/// How far before a helper call its return address is sought.
const RETURN_ADDRESS_WINDOW: usize = 8;

/// A set of nodes. As the extent of a value, it has those *after* which the value is held.
pub(super) type Nodes = FixedBitSet;

pub(super) struct Flow {
    graph: xdpfit_flow::Flow<usize>,
    /// A node for each helper call, between its defer slots and where it returns to.
    pub(super) helper_calls: Nodes,
}

/// Whether execution never goes straight on after this instruction's defer slots.
pub(super) fn always_leaves(form: Form) -> bool {
    matches!(
        form,
        Form::Branch { condition: Condition::Always, .. }
            | Form::Jump { .. }
            | Form::ContextSwap { resume: Some(_), .. }
            | Form::ContextSwap { wake: Wake::Kill, .. }
    )
}

impl Flow {
    pub(super) fn new(
        drafts: &[Draft],
        profile: &Profile,
        fixed_gpr: impl Fn(Subject) -> Option<crate::Gpr>,
    ) -> Flow {
        let count = drafts.len();
        let position_of =
            |address: Address| address.offset_from(profile.start).filter(|&position| position < count);
        let mut is_target = Nodes::with_capacity(count + 1);
        is_target.extend(drafts.iter().filter_map(|draft| position_of(draft.form.target()?)));

        let mut successors: Vec<Vec<usize>> =
            (1..=count).map(|next| (next < count).then_some(next).into_iter().collect()).collect();
        let (any_return, any_word) = (count, count + 1);
        successors.push(
            drafts
                .iter()
                .flat_map(|draft| &draft.addresses_taken)
                .filter_map(|&taken| position_of(taken))
                .collect(),
        );
        successors.push((0..count).collect());
        let mut helper_calls = Nodes::new();

        // A return address that is not simply loaded may point anywhere.
        let computing = drafts.iter().filter(|draft| !matches!(draft.form, Form::Immed { .. }));
        let written = computing.flat_map(|draft| &draft.mentions).filter(|mention| mention.role.writes());
        let place = |subject| fixed_gpr(subject).map_or(subject, |gpr| Subject::Fixed(Reg::Gpr(gpr).into()));
        let computed: FxHashSet<Subject> = written.map(|mention| place(mention.subject)).collect();
        let is_computed =
            |draft: &Draft| draft.mentions.iter().any(|mention| computed.contains(&place(mention.subject)));

        for (position, draft) in drafts.iter().enumerate() {
            let last = (position + usize::from(draft.form.defer())).min(count - 1);
            // Code that is entered at a defer slot does go straight on.
            if always_leaves(draft.form) && !is_target.contains_any_in_range(position + 1..last + 1) {
                successors[last].retain(|&next| next != last + 1 || next >= count);
                successors[any_return].extend((last + 1 < count && !is_target[last + 1]).then_some(last + 1));
            }
            let targets = match (draft.form, draft.form.target()) {
                (Form::Jump { .. }, None) if is_computed(draft) => vec![any_word],
                (Form::Jump { .. }, None) => vec![any_return],
                (Form::Jump { .. }, _) if draft.addresses_taken.is_empty() => vec![any_word],
                (Form::Jump { .. }, _) => {
                    draft.addresses_taken.iter().filter_map(|&taken| position_of(taken)).collect()
                }
                (_, Some(target)) if profile.helpers.at(target).is_some() => {
                    let first = (position.saturating_sub(RETURN_ADDRESS_WINDOW)..=position)
                        .rfind(|&word| is_target[word]);
                    let window =
                        &drafts[first.unwrap_or(position.saturating_sub(RETURN_ADDRESS_WINDOW))..=last];
                    let returns_to = return_address(window, &fixed_gpr).and_then(position_of);
                    helper_calls.grow_and_insert(successors.len());
                    successors.push(
                        returns_to
                            .map_or_else(|| vec![any_return, (last + 1).min(count - 1)], |word| vec![word]),
                    );
                    vec![successors.len() - 1]
                }
                (_, target) => target.and_then(position_of).into_iter().collect(),
            };
            successors[last].extend(targets);
        }

        // Code that nothing leads to gets its registers too.
        Flow { graph: xdpfit_flow::Flow::with_roots(0..successors.len(), successors), helper_calls }
    }

    pub(super) fn no_nodes(&self) -> Nodes {
        Nodes::with_capacity(self.graph.node_count())
    }

    /// The extent of a value: the nodes on a path from a write to a read that passes no other `kill`,
    /// and the writes themselves.
    pub(super) fn extent(&self, writes: &[usize], kills: &[usize], reads: &[usize]) -> Nodes {
        let (mut is_kill, mut wanted) = (self.no_nodes(), self.no_nodes());
        is_kill.extend(kills.iter().copied());
        self.graph
            .search(Direction::Backward, reads.iter().copied(), |node| !wanted.put(node) && !is_kill[node]);
        let mut extent = self.no_nodes();
        extent.extend(writes.iter().copied());
        self.graph
            .search(Direction::Forward, writes.iter().copied(), |node| wanted[node] && !extent.put(node));
        extent
    }

    /// Whether `extent` brings a value to `node` on any path.
    pub(super) fn arrives(&self, extent: &Nodes, node: usize) -> bool {
        self.graph.predecessors(node).iter().any(|&earlier| extent[earlier])
    }
}

/// The constant that `window` last puts in the register for a helper's return address.
fn return_address(window: &[Draft], fixed_gpr: impl Fn(Subject) -> Option<crate::Gpr>) -> Option<Address> {
    let is_register = |subject| fixed_gpr(subject) == Some(abi::RETURN_ADDRESS);
    let last =
        window.iter().rfind(|draft| draft.mentions.iter().any(|mention| is_register(mention.subject)))?;
    match last.form {
        Form::Immed { value, kind: kind @ ImmedKind::Load { .. }, .. } => {
            u16::try_from(kind.place(value).0).ok().map(Address)
        }
        _ => None,
    }
}
