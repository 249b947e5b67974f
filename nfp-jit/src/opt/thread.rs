//! Jump threading: takes an edge straight past the branches that are decided on it.
//!
//! Compilers set the verdict before each check and jump to one exit, and an inlined function returns a
//! flag that its caller tests at once. Both become direct edges here. A block that is bypassed no
//! longer dominates the uses of its values, so those go through variables and back into SSA.
//!
//! ```text
//! block1: jump block3(1)                  block1: jump drop
//! block3(v1):                       =>
//!         if v1 == 1 goto drop
//! ```

use cranelift_entity::{EntityRef, SecondaryMap};

use crate::analysis::{Flow, Scope};
use crate::ir::{Block, Cursor, Edge, End, Graph, Node, Op, Value, Variable, table};

/// How many blocks an edge may skip at once, and how long each may be.
const MAX_BLOCKS: usize = 8;
const MAX_BODY: usize = 4;

struct Shortcut {
    from: Block,
    index: usize,
    edge: Edge,
    /// The values of the skipped blocks, each with what it is on this edge.
    skipped: Vec<(Value, Value)>,
}

/// Returns whether anything changed.
pub(crate) fn run(graph: &mut Graph) -> bool {
    let flow = graph.flow();
    let mut scope = Scope::new(graph, &flow);
    let mut shortcuts = Vec::new();
    for &block in flow.tree_order() {
        scope.enter(graph, block);
        graph.blocks[block].body.iter().for_each(|&value| scope.define(graph, value));
        scope.leave(graph, block);
        for index in 0..graph.blocks[block].end.edges().len() {
            if !may_skip(graph, &flow, graph.blocks[block].end.edges()[index].to) {
                continue;
            }
            let mark = scope.assume_edge(graph, block, index);
            shortcuts.extend(follow(graph, &flow, &mut scope, block, index));
            scope.forget(mark);
        }
    }
    let changed = !shortcuts.is_empty();
    if changed {
        take(graph, shortcuts);
    }
    changed
}

fn may_skip(graph: &Graph, flow: &Flow, block: Block) -> bool {
    let data = &graph.blocks[block];
    // Entering a loop in the middle would cost its analysis more than the branch saves.
    !flow.is_cycle_entry(block)
        && matches!(data.end, End::Jump(_) | End::Branch { .. })
        && data.body.len() <= MAX_BODY
        && data.body.iter().all(|&value| graph.nodes[value].op.is_pure())
}

fn follow(graph: &mut Graph, flow: &Flow, scope: &mut Scope, from: Block, index: usize) -> Option<Shortcut> {
    let mut edge = graph.blocks[from].end.edges()[index].clone();
    let mut skipped: Vec<(Value, Value)> = Vec::new();
    let mut best = None;
    'blocks: for _ in 0..MAX_BLOCKS {
        let block = edge.to;
        if !may_skip(graph, flow, block) {
            break;
        }
        for (&param, &arg) in graph.blocks[block].params.iter().zip(&edge.args) {
            scope.suppose(param, scope.bounds(graph, arg));
            skipped.push((param, arg));
        }
        for position in 0..graph.blocks[block].body.len() {
            let value = graph.blocks[block].body[position];
            let bounds = scope.evaluate(graph, &graph.nodes[value]);
            let Some(number) = bounds.constant() else { break 'blocks };
            scope.suppose(value, bounds);
            skipped.push((value, graph.constant(number)));
        }
        let (onward, is_decided) = match &graph.blocks[block].end {
            End::Jump(onward) => (onward, false),
            End::Branch { test, edges } => match scope.decide(graph, test) {
                Some(holds) => (&edges[usize::from(!holds)], true),
                None => break,
            },
            End::Return { .. } | End::Exit(_) => break,
        };
        let on_this_edge =
            |&arg: &Value| skipped.iter().find(|&&(value, _)| value == arg).map_or(arg, |&(_, is)| is);
        edge = Edge { to: onward.to, args: onward.args.iter().map(on_this_edge).collect() };
        if is_decided {
            best = Some((edge.clone(), skipped.len()));
        }
    }
    let (edge, count) = best?;
    skipped.truncate(count);
    Some(Shortcut { from, index, edge, skipped })
}

fn take(graph: &mut Graph, shortcuts: Vec<Shortcut>) {
    let mut homes: SecondaryMap<Value, Option<Block>> = table(graph.nodes.len());
    for (block, data) in graph.blocks.iter() {
        data.params.iter().chain(&data.body).for_each(|&value| homes[value] = Some(block));
    }
    let mut escapes: SecondaryMap<Value, bool> = table(graph.nodes.len());
    graph.uses().for_each(|(block, value)| escapes[value] |= homes[value] != Some(block));
    // A shortcut's own block will use the values that the skipped edges passed on.
    for shortcut in &shortcuts {
        let passed = shortcut.skipped.iter().map(|&(_, arg)| arg).chain(shortcut.edge.args.iter().copied());
        passed.for_each(|arg| escapes[arg] = true);
    }

    let mut variables: SecondaryMap<Value, Option<Variable>> = SecondaryMap::new();
    let mut demoted = Vec::new();
    for Shortcut { from, index, edge, skipped } in shortcuts {
        let site = graph.blocks[from].site;
        let block = graph.add_block(site);
        graph.blocks[from].end.edges_mut()[index] = block.into();
        let mut cursor = Cursor { graph, block, site };
        for (value, arg) in skipped.into_iter().filter(|&(value, _)| escapes[value]) {
            let variable = *variables[value].get_or_insert_with(|| {
                demoted.push(value);
                Variable::new(demoted.len() - 1)
            });
            cursor.add(Op::Set(variable), &[arg]);
        }
        cursor.end(End::Jump(edge));
    }
    if demoted.is_empty() {
        return;
    }

    for block in graph.blocks.keys() {
        let mut data = graph.take_block(block);
        let mut body = Vec::with_capacity(data.body.len());
        let read = |graph: &mut Graph, body: &mut Vec<Value>, value: Value| match variables[value] {
            Some(variable) if homes[value] != Some(block) => {
                body.push(graph.add(Node::new(Op::Get(variable), &[]), data.site));
                body[body.len() - 1]
            }
            _ => value,
        };
        for &value in &data.body {
            for position in 0..graph.nodes[value].args.len() {
                graph.nodes[value].args[position] = read(graph, &mut body, graph.nodes[value].args[position]);
            }
            body.push(value);
        }
        data.end.map_uses(|value| read(graph, &mut body, value));
        for &value in data.params.iter().chain(&data.body) {
            body.extend(
                variables[value].map(|variable| graph.add(Node::new(Op::Set(variable), &[value]), data.site)),
            );
        }
        data.body = body;
        graph.blocks[block] = data;
    }
    super::promote::run(graph, demoted.len());
}
