//! The IR's text form, for file tests and for people who work on the compiler.

use std::fmt::{self, Display, Formatter};

use super::{Edge, End, Graph, Node, Op, Value};

impl Graph {
    fn name(&self, value: Value) -> String {
        match self.nodes[value].op {
            Op::Const(number) if number < 10 => number.to_string(),
            Op::Const(number) => format!("{number:#x}"),
            Op::Undefined => "undefined".to_owned(),
            _ => value.to_string(),
        }
    }

    fn list(&self, values: &[Value]) -> String {
        values.iter().map(|&value| self.name(value)).collect::<Vec<_>>().join(", ")
    }

    fn edge_text(&self, edge: &Edge) -> String {
        if edge.args.is_empty() {
            edge.to.to_string()
        } else {
            format!("{}({})", edge.to, self.list(&edge.args))
        }
    }

    fn node_text(&self, node: &Node) -> String {
        if let Op::MapId(named) = node.op {
            return format!("MapId {}", named.map.0);
        }
        let Op::Fields(shape) = &node.op else {
            return format!("{:?} {}", node.op, self.list(&node.args)).trim_end().to_owned();
        };
        let parts = shape.parts.iter().zip(&node.args).map(|(&(rotate, mask), &source)| match rotate {
            0 => format!("{} & {mask:#x}", self.name(source)),
            _ => format!("{} rot {rotate} & {mask:#x}", self.name(source)),
        });
        let flip = (shape.flip != 0).then(|| format!("^ {:#x}", shape.flip));
        format!("Fields {}", parts.chain(flip).collect::<Vec<_>>().join(", "))
    }
}

impl Display for Graph {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for &block in self.flow().order() {
            let data = &self.blocks[block];
            writeln!(out, "{}:", self.edge_text(&Edge { to: block, args: data.params.clone() }))?;
            for &value in &data.body {
                writeln!(out, "    {value} = {}", self.node_text(&self.nodes[value]))?;
            }
            let edges = data.end.edges().iter().map(|edge| self.edge_text(edge)).collect::<Vec<_>>();
            match &data.end {
                End::Jump(_) => writeln!(out, "    jump {}", edges[0])?,
                End::Branch { test, .. } => {
                    writeln!(out, "    if {} then {} else {}", self.node_text(test), edges[0], edges[1])?;
                }
                End::Return { address, .. } => {
                    writeln!(out, "    return {} to {}", self.name(*address), edges.join(", "))?;
                }
                End::Exit(result) => writeln!(out, "    exit {result:#x}")?,
            }
        }
        Ok(())
    }
}
