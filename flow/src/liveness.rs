//! Which variables may still be read at the edges of each node.
//!
//! From each read, a search goes back through predecessors until it meets a write. The work and the memory
//! are the size of the answer, where a bit set for each node would be nodes times variables.

use crate::lists::Lists;
use crate::{Direction, Flow, Node};

/// The live variables of a graph. A variable is any small number: a register, an SSA value, a stack byte.
///
/// ```
/// use xdpfit_flow::{Flow, Liveness};
///
/// let flow: Flow<usize> = Flow::new([vec![1], vec![2], vec![]]);
/// let liveness = Liveness::new(&flow, |node, accesses| match node {
///     0 => accesses.write(7),
///     1 => accesses.read(7),
///     _ => {}
/// });
/// assert!(liveness.is_live_out(0, 7) && liveness.is_live_in(1, 7) && !liveness.is_live_out(1, 7));
/// ```
pub struct Liveness<N> {
    live_in: Lists<u32>,
    live_out: Lists<u32>,
    node: std::marker::PhantomData<N>,
}

/// Takes down what one node reads and writes, in the order in which it does so.
pub struct Accesses {
    node: u32,
    /// For each variable, the latest node that touched it.
    touched_by: Vec<Option<u32>>,
    /// Variables, each with a node that reads it before any write.
    exposed_reads: Vec<(usize, u32)>,
    writes: Vec<(usize, u32)>,
}

impl Accesses {
    /// The node reads the variable.
    pub fn read(&mut self, variable: usize) {
        if self.touch(variable) {
            self.exposed_reads.push((variable, self.node));
        }
    }

    /// The node overwrites all of the variable.
    pub fn write(&mut self, variable: usize) {
        self.touch(variable);
        self.writes.push((variable, self.node));
    }

    /// Whether this is the node's first access to the variable.
    fn touch(&mut self, variable: usize) -> bool {
        if variable >= self.touched_by.len() {
            self.touched_by.resize(variable + 1, None);
        }
        self.touched_by[variable].replace(self.node) != Some(self.node)
    }
}

impl<N: Node> Liveness<N> {
    /// Calls `describe` once for each reachable node, and solves.
    pub fn new(flow: &Flow<N>, mut describe: impl FnMut(N, &mut Accesses)) -> Self {
        let mut accesses =
            Accesses { node: 0, touched_by: Vec::new(), exposed_reads: Vec::new(), writes: Vec::new() };
        for &node in flow.order() {
            accesses.node = node.to_index() as u32;
            describe(node, &mut accesses);
        }
        let variables = accesses.touched_by.len();
        let readers = Lists::group(variables, accesses.exposed_reads.iter().copied());
        let writers = Lists::group(variables, accesses.writes.iter().copied());

        let (mut live_in, mut live_out) = (Marks::new(flow), Marks::new(flow));
        let mut writes = vec![None; flow.node_count()];
        for variable in 0..variables as u32 {
            let readers = readers.get(variable as usize).iter().map(|&node| node as usize);
            readers.clone().for_each(|node| _ = live_in.add(node, variable));
            writers.get(variable as usize).iter().for_each(|&node| writes[node as usize] = Some(variable));
            flow.search(Direction::Backward, readers.map(N::from_index), |node| {
                let node = node.to_index();
                live_out.add(node, variable) && writes[node] != Some(variable) && live_in.add(node, variable)
            });
        }
        Self { live_in: live_in.by_node(), live_out: live_out.by_node(), node: std::marker::PhantomData }
    }

    /// The variables that are live at the node's start, in rising order.
    pub fn live_in(&self, node: N) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.live_in.get(node.to_index()).iter().map(|&variable| variable as usize)
    }

    /// The variables that are live at the start of any successor, in rising order.
    pub fn live_out(&self, node: N) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.live_out.get(node.to_index()).iter().map(|&variable| variable as usize)
    }

    /// Whether the variable is among [`Self::live_in`].
    pub fn is_live_in(&self, node: N, variable: usize) -> bool {
        self.live_in.get(node.to_index()).binary_search(&(variable as u32)).is_ok()
    }

    /// Whether the variable is among [`Self::live_out`].
    pub fn is_live_out(&self, node: N, variable: usize) -> bool {
        self.live_out.get(node.to_index()).binary_search(&(variable as u32)).is_ok()
    }
}

/// Pairs of a node and a variable, added one variable after another.
struct Marks {
    latest: Vec<Option<u32>>,
    pairs: Vec<(u32, u32)>,
}

impl Marks {
    fn new<N: Node>(flow: &Flow<N>) -> Self {
        Self { latest: vec![None; flow.node_count()], pairs: Vec::new() }
    }

    /// Whether the pair is new.
    fn add(&mut self, node: usize, variable: u32) -> bool {
        let is_new = self.latest[node].replace(variable) != Some(variable);
        self.pairs.extend(is_new.then_some((node as u32, variable)));
        is_new
    }

    fn by_node(self) -> Lists<u32> {
        Lists::group(self.latest.len(), self.pairs.iter().map(|&(node, variable)| (node as usize, variable)))
    }
}
