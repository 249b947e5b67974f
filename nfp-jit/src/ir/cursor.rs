//! Appends instructions to a graph, with the 64-bit arithmetic that needs no branch.

use super::{Block, Edge, End, Fields, Graph, Node, Op, Site, Value};

/// A 64-bit number: its low word, then its high word.
pub(crate) type Pair = [Value; 2];

pub(crate) struct Cursor<'a> {
    pub(crate) graph: &'a mut Graph,
    pub(crate) block: Block,
    pub(crate) site: Site,
}

impl Cursor<'_> {
    pub(crate) fn add(&mut self, op: Op, args: &[Value]) -> Value {
        self.graph.append(self.block, Node::new(op, args), self.site)
    }

    /// `op` of a value and a number.
    pub(crate) fn add_with(&mut self, op: Op, value: Value, number: u32) -> Value {
        let number = self.constant(number);
        self.add(op, &[value, number])
    }

    /// `value + number`, with no instruction if that is plain.
    pub(crate) fn offset(&mut self, value: Value, number: u32) -> Value {
        if number == 0 { value } else { self.add_with(Op::Add, value, number) }
    }

    pub(crate) fn constant(&mut self, number: u32) -> Value {
        self.graph.constant(number)
    }

    pub(crate) fn constant_pair(&mut self, number: u64) -> Pair {
        [self.constant(number as u32), self.constant((number >> 32) as u32)]
    }

    pub(crate) fn fields(&mut self, fields: Fields) -> Value {
        match fields.terms() {
            [] => self.constant(fields.flip()),
            [term] if fields == Fields::of(term.source) => term.source,
            _ => self.graph.append(self.block, fields.to_node(), self.site),
        }
    }

    pub(crate) fn add_pairs(&mut self, a: Pair, b: Pair) -> Pair {
        [self.add(Op::Add, &[a[0], b[0]]), self.add(Op::AddHigh, [a, b].as_flattened())]
    }

    pub(crate) fn subtract_pairs(&mut self, a: Pair, b: Pair) -> Pair {
        [self.add(Op::Sub, &[a[0], b[0]]), self.add(Op::SubHigh, [a, b].as_flattened())]
    }

    /// The word that starts at bit `start` of little-endian `words`, which have zeros on both sides.
    pub(crate) fn word_at(&mut self, words: &[Value], start: i32) -> Value {
        let word = |index: i32| {
            usize::try_from(index)
                .ok()
                .and_then(|index| words.get(index))
                .map_or_else(Fields::default, |&word| Fields::of(word))
        };
        let (index, bit) = (start.div_euclid(32), start.rem_euclid(32) as u32);
        let above = if bit == 0 { Fields::default() } else { word(index + 1).shift_left(32 - bit) };
        self.fields(word(index).shift_right(bit).join(above))
    }

    /// Shifts right, or left by a negative amount.
    pub(crate) fn shift_pair(&mut self, pair: Pair, right: i32) -> Pair {
        [self.word_at(&pair, right), self.word_at(&pair, right + 32)]
    }

    pub(crate) fn new_block(&mut self) -> Block {
        self.graph.add_block(self.site)
    }

    /// A new block and its parameters.
    pub(crate) fn new_join<const N: usize>(&mut self) -> (Block, [Value; N]) {
        let block = self.new_block();
        let params = std::array::from_fn(|_| self.graph.add(Node::new(Op::Param, &[]), self.site));
        self.graph.blocks[block].params.extend(params);
        (block, params)
    }

    pub(crate) fn end(&mut self, end: End) {
        let data = &mut self.graph.blocks[self.block];
        (data.end, data.site) = (end, self.site);
    }

    pub(crate) fn jump(&mut self, to: Block, args: &[Value]) {
        self.end(End::Jump(Edge { to, args: args.to_vec() }));
    }

    /// Leaves for `to` if the comparison gives `outcome`, and goes on in a new block otherwise.
    pub(crate) fn leave_if(&mut self, test: Node, outcome: bool, to: Block, args: &[Value]) {
        let next = self.new_block();
        let mut edges = [Edge { to, args: args.to_vec() }, next.into()];
        if !outcome {
            edges.reverse();
        }
        self.end(End::Branch { test, edges });
        self.block = next;
    }

    /// The comparison `op` of a value with a number.
    pub(crate) fn test(&mut self, op: Op, value: Value, number: u32) -> Node {
        Node::new(op, &[value, self.constant(number)])
    }
}
