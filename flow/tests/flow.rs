//! Each algorithm against petgraph or its plain definition, on seeded random graphs.

use std::collections::BTreeSet;

use petgraph::algo::{dominators, has_path_connecting};
use petgraph::graph::{DiGraph, NodeIndex};
use xdpfit_flow::{Direction, Flow, Liveness};

struct Sample {
    roots: Vec<usize>,
    edges: Vec<Vec<usize>>,
    flow: Flow<usize>,
    /// The same graph, with one more node that leads to each root.
    reference: DiGraph<(), (), usize>,
}

impl Sample {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.usize(1..24);
        let mut successors = |node: usize| -> Vec<usize> {
            let next = (node + 1 < count && rng.u8(..8) > 0).then_some(node + 1);
            (0..rng.usize(..5) / 2).map(|_| rng.usize(..count)).chain(next).collect()
        };
        let edges: Vec<Vec<usize>> = (0..count).map(&mut successors).collect();
        let roots: Vec<usize> =
            [0].into_iter().chain(seed.is_multiple_of(4).then(|| rng.usize(..count))).collect();
        let lists = edges.iter().chain([&roots]).enumerate();
        let reference =
            DiGraph::from_edges(lists.flat_map(|(from, list)| list.iter().map(move |&to| (from, to))));
        Self { flow: Flow::with_roots(roots.clone(), edges.clone()), roots, edges, reference }
    }

    fn all() -> impl Iterator<Item = Self> {
        (0..300).map(Self::new)
    }

    fn has_path(&self, from: usize, to: usize) -> bool {
        has_path_connecting(&self.reference, NodeIndex::new(from), NodeIndex::new(to), None)
    }
}

#[test]
fn order_has_the_reachable_nodes_and_only_cycles_go_back() {
    for sample in Sample::all() {
        let flow = &sample.flow;
        for (node, successors) in sample.edges.iter().enumerate() {
            assert_eq!(flow.order().contains(&node), sample.has_path(sample.edges.len(), node));
            for &next in successors {
                assert_eq!(flow.predecessors(next).contains(&node), flow.is_reachable(node));
                assert!(
                    !flow.is_reachable(node) || !flow.goes_back(node, next) || sample.has_path(next, node)
                );
            }
        }
    }
}

#[test]
fn dominators_are_petgraphs() {
    for Sample { edges, flow, reference, roots } in Sample::all() {
        let reference = dominators::simple_fast(&reference, NodeIndex::new(edges.len()));
        let chain = |node: usize| -> Vec<usize> {
            let all = reference.dominators(NodeIndex::new(node)).into_iter().flatten();
            all.map(NodeIndex::index).filter(|&above| above != edges.len()).collect()
        };
        let chains: Vec<_> = (0..edges.len()).map(chain).collect();
        for (node, chain) in chains.iter().enumerate() {
            assert_eq!(flow.dominator(node), chain.get(1).copied(), "{node} in {edges:?} from {roots:?}");
            for (other, others) in chains.iter().enumerate() {
                assert_eq!(flow.dominates(other, node), chain.contains(&other));
                let common = chain.iter().copied().find(|above| others.contains(above));
                assert_eq!(flow.common_dominator(node, other), common, "{node}, {other} in {edges:?}");
            }
            let position = |node| flow.tree_order().iter().position(|&at| at == node);
            assert!(chain.is_sorted_by(|&below, &above| position(below) > position(above)));
        }
    }
}

#[test]
fn cycles_and_loops_follow_their_definitions() {
    for sample in Sample::all() {
        let flow = &sample.flow;
        let body = |header: usize| {
            let is_latch = |from: &usize| flow.dominates(header, *from);
            let mut pending: Vec<usize> =
                flow.predecessors(header).iter().copied().filter(is_latch).collect();
            let mut body: BTreeSet<usize> = pending.first().map(|_| header).into_iter().collect();
            while let Some(node) = pending.pop() {
                pending.extend(if body.insert(node) { flow.predecessors(node) } else { &[] });
            }
            body
        };
        for &node in flow.order() {
            assert_eq!(
                flow.is_in_cycle(node),
                sample.edges[node].iter().any(|&next| sample.has_path(next, node))
            );
            assert!(sample.edges[node].iter().all(|&next| flow.component(next) >= flow.component(node)));
            let headers = flow.order().iter().rev().copied();
            let expected: Vec<usize> = headers.filter(|&header| body(header).contains(&node)).collect();
            assert_eq!(flow.loops(node).collect::<Vec<_>>(), expected);
            assert_eq!(flow.loop_depth(node) as usize, expected.len());
        }
    }
}

#[test]
fn sparse_liveness_is_the_fixpoint_of_the_usual_equations() {
    let mut rng = fastrand::Rng::with_seed(1);
    for Sample { edges, flow, .. } in Sample::all() {
        let mut code = || (0..rng.usize(..4)).map(|_| (rng.bool(), rng.usize(..6))).collect::<Vec<_>>();
        let code: Vec<_> = edges.iter().map(|_| code()).collect();
        let liveness = Liveness::new(&flow, |node, accesses| {
            for &(is_write, variable) in &code[node] {
                if is_write { accesses.write(variable) } else { accesses.read(variable) }
            }
        });
        let mut live_in = vec![BTreeSet::new(); edges.len()];
        let live_out = |live_in: &[BTreeSet<usize>], node: usize| -> BTreeSet<usize> {
            edges[node].iter().flat_map(|&next| live_in[next].clone()).collect()
        };
        flow.fixpoint(Direction::Backward, |node| {
            let mut live = live_out(&live_in, node);
            for &(is_write, variable) in code[node].iter().rev() {
                _ = if is_write { live.remove(&variable) } else { live.insert(variable) };
            }
            std::mem::replace(&mut live_in[node], live.clone()) != live
        });
        for &node in flow.order() {
            assert!(liveness.live_in(node).eq(live_in[node].iter().copied()));
            assert!(liveness.live_out(node).eq(live_out(&live_in, node)));
        }
    }
}

#[test]
fn a_loop_settles_before_what_follows_it() {
    // A thousand loops in a row, each of which raises a number to its own limit, one step at a time.
    let loops = 1000;
    let successors =
        |node: usize| if node.is_multiple_of(2) { vec![node + 1] } else { vec![node - 1, node + 1] };
    let flow = Flow::new((0..2 * loops).map(successors).chain([vec![]]));
    let (mut numbers, mut updates) = (vec![0; flow.node_count()], 0);
    flow.fixpoint(Direction::Forward, |node| {
        updates += 1;
        let arriving = flow.predecessors(node).iter().map(|&from| numbers[from]).max().unwrap_or(0);
        let now = (arriving + 1).min((node / 2 + 1) * 4);
        std::mem::replace(&mut numbers[node], now) != now
    });
    assert_eq!(numbers[2 * loops], 4 * loops + 1);
    assert!(updates < 10 * loops, "{updates} updates");
}

/// This graph overflows the stack of a recursive method, and takes a quadratic one hours.
#[test]
fn deep_nests_are_handled() {
    let depth = 100_000;
    let last = 2 * depth;
    let successors = |node: usize| if node < depth { [node + 1, last] } else { [node + 1, last - 1 - node] };
    let flow = Flow::new((0..last).map(|node| successors(node).to_vec()).chain([vec![]]));
    assert_eq!(flow.loop_depth(depth - 1) as usize, depth);
    assert!((0..last).all(|node| flow.common_dominator(node, last) == Some(0)));
}

#[test]
fn innermost_loops_hold_no_other() {
    // The loop from 1 to 4 holds that of 2 and 3, and 5 is one by itself.
    let flow = Flow::new([vec![1], vec![2], vec![3], vec![2, 4], vec![1, 5], vec![5, 6], vec![]]);
    assert_eq!(flow.innermost_loops(), [vec![2usize, 3], vec![5]]);
}

#[test]
fn an_edge_to_a_join_takes_what_the_other_side_leaves() {
    let (flow, runs) = (Flow::new([vec![1usize, 2], vec![2], vec![]]), [10, 3, 10]);
    assert_eq!(
        [(0, 1), (0, 2), (1, 2)].map(|(from, to)| flow.edge_count(from, to, |node| Some(runs[node]))),
        [3, 7, 3]
    );
}
