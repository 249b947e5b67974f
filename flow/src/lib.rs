//! Algorithms on control-flow graphs, for any IR.
//!
//! A [`Flow`] is a snapshot of a graph's edges. It gives the nodes' order at once, and works out dominators,
//! loops and cycles when they are first asked for. [`Flow::fixpoint`] drives a dataflow analysis, and
//! [`Liveness`] is the one that every IR needs.
//!
//! Programs come from strangers, so nothing here recurses, and time is near-linear in the size of the graph
//! and of the answer. petgraph's dominators are quadratic and one of its searches recurses, so it serves
//! as the reference in the tests.
//!
//! ```
//! use xdpfit_flow::Flow;
//!
//! // 0 -> 1 -> 2 -> 3, and from 2 back to 1.
//! let flow: Flow<usize> = Flow::new([vec![1], vec![2], vec![1, 3], vec![]]);
//! assert_eq!(flow.order(), [0, 1, 2, 3]);
//! assert_eq!(flow.dominator(3), Some(2));
//! assert_eq!(flow.loops(2).collect::<Vec<_>>(), [1]);
//! assert!(!flow.is_in_cycle(3));
//! ```

mod cycles;
mod dataflow;
mod dominators;
mod graph;
mod lists;
mod liveness;
mod loops;

pub use dataflow::Direction;
pub use graph::{Flow, Node};
pub use liveness::{Accesses, Liveness};
