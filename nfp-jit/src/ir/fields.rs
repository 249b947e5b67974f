//! One normal form for all the code that only moves bits about.
//!
//! Constant shifts, rotations, masks, byte swaps, extractions, insertions and unions of disjoint bits
//! all have the form `flip ^ (term | term | ...)`, where a term is a rotated and masked source. The
//! form is closed under substitution, so a word that was taken apart bytewise and put together again
//! becomes the word itself, whatever the order of the steps. Instruction selection then looks for the
//! cheapest way to build what is left.

use smallvec::SmallVec;

use super::{Graph, Node, Op, Value};

/// The bits `source.rotate_right(rotate) & mask`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) struct Term {
    pub(crate) source: Value,
    pub(crate) rotate: u32,
    pub(crate) mask: u32,
}

/// Terms with disjoint masks, then an exclusive or with `flip`.
#[derive(PartialEq, Eq, Debug, Default)]
pub(crate) struct Fields {
    /// Sorted, with no empty mask and no two that share a source and a rotation.
    terms: SmallVec<[Term; 4]>,
    flip: u32,
}

/// [`Fields`] without its sources, which are a node's operands.
#[derive(PartialEq, Eq, Hash, Debug)]
pub(crate) struct Shape {
    /// The rotation and mask of each operand.
    pub(crate) parts: SmallVec<[(u32, u32); 2]>,
    pub(crate) flip: u32,
}

// These are for speed, as for `Node`.
impl Clone for Fields {
    fn clone(&self) -> Self {
        Self { terms: SmallVec::from_slice(&self.terms), flip: self.flip }
    }
}

impl Clone for Shape {
    fn clone(&self) -> Self {
        Self { parts: SmallVec::from_slice(&self.parts), flip: self.flip }
    }
}

impl Shape {
    pub(crate) fn evaluate(&self, args: &[u32]) -> u32 {
        let parts = self.parts.iter().zip(args);
        parts.fold(self.flip, |bits, (&(rotate, mask), arg)| bits ^ (arg.rotate_right(rotate) & mask))
    }
}

impl Fields {
    pub(crate) fn constant(number: u32) -> Self {
        Self { terms: SmallVec::new(), flip: number }
    }

    pub(crate) fn of(source: Value) -> Self {
        Self::from_terms([Term { source, rotate: 0, mask: u32::MAX }])
    }

    /// The union of terms that cover different bits.
    pub(crate) fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut fields = Self::default();
        terms.into_iter().for_each(|term| fields.terms.push(term));
        fields.normalized()
    }

    /// What a node computes, if it is a constant or has this form.
    pub(crate) fn from_node(node: &Node) -> Option<Self> {
        match &node.op {
            Op::Const(number) => Some(Self::constant(*number)),
            Op::Fields(shape) => {
                let parts = shape.parts.iter().zip(&node.args);
                let terms = parts.map(|(&(rotate, mask), &source)| Term { source, rotate, mask });
                Some(Self::from_terms(terms).xor(shape.flip))
            }
            _ => None,
        }
    }

    pub(crate) fn to_node(&self) -> Node {
        let parts = self.terms.iter().map(|term| (term.rotate, term.mask)).collect();
        Node { op: Op::Fields(Shape { parts, flip: self.flip }), args: self.sources().collect() }
    }

    /// `value` in terms of sources that do not have this form themselves, as far as `depth` reaches.
    pub(crate) fn flattened(graph: &Graph, value: Value, depth: u32) -> Self {
        match Self::from_node(&graph.nodes[value]) {
            Some(fields) if depth > 0 => {
                fields.substitute(|source| Some(Self::flattened(graph, source, depth - 1)))
            }
            _ => Self::of(value),
        }
    }

    pub(crate) fn terms(&self) -> &[Term] {
        &self.terms
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = Value> {
        self.terms.iter().map(|term| term.source)
    }

    pub(crate) fn flip(&self) -> u32 {
        self.flip
    }

    /// The bits that come from a source.
    pub(crate) fn covered(&self) -> u32 {
        self.terms.iter().fold(0, |bits, term| bits | term.mask)
    }

    pub(crate) fn rotate_right(mut self, amount: u32) -> Self {
        for term in &mut self.terms {
            term.rotate = (term.rotate + amount) % 32;
            term.mask = term.mask.rotate_right(amount);
        }
        self.flip = self.flip.rotate_right(amount);
        self.normalized()
    }

    pub(crate) fn and(mut self, mask: u32) -> Self {
        self.terms.iter_mut().for_each(|term| term.mask &= mask);
        self.terms.retain(|term| term.mask != 0);
        self.flip &= mask;
        self
    }

    pub(crate) fn xor(mut self, number: u32) -> Self {
        self.flip ^= number;
        self
    }

    pub(crate) fn or(self, number: u32) -> Self {
        self.and(!number).xor(number)
    }

    /// Shifts by less than 32.
    pub(crate) fn shift_left(self, amount: u32) -> Self {
        self.rotate_right((32 - amount) % 32).and(u32::MAX << amount)
    }

    pub(crate) fn shift_right(self, amount: u32) -> Self {
        self.rotate_right(amount).and(u32::MAX >> amount)
    }

    /// The byte that starts at bit `from`, moved to bit `to`.
    pub(crate) fn byte(self, from: u32, to: u32) -> Self {
        self.rotate_right((32 + from - to) % 32).and(0xff << to)
    }

    pub(crate) fn swap_bytes(self) -> Self {
        self.clone().rotate_right(8).and(0xff00_ff00).join(self.rotate_right(24).and(0x00ff_00ff))
    }

    /// The union with fields that cover other bits.
    pub(crate) fn join(mut self, other: Self) -> Self {
        debug_assert_eq!(self.covered() & other.covered(), 0);
        other.terms.iter().for_each(|&term| self.terms.push(term));
        self.flip ^= other.flip;
        self.normalized()
    }

    /// Puts what `meaning` gives for a source in its place.
    pub(crate) fn substitute(&self, mut meaning: impl FnMut(Value) -> Option<Self>) -> Self {
        let mut result = Self::constant(self.flip);
        for term in &self.terms {
            match meaning(term.source) {
                Some(inner) => {
                    for &Term { source, rotate, mask } in &inner.terms {
                        let mask = mask.rotate_right(term.rotate) & term.mask;
                        if mask != 0 {
                            result.terms.push(Term { source, rotate: (rotate + term.rotate) % 32, mask });
                        }
                    }
                    result.flip ^= inner.flip.rotate_right(term.rotate) & term.mask;
                }
                None => result.terms.push(*term),
            }
        }
        result.normalized()
    }

    /// Drops the bits that `zeros` knows to be clear in their source.
    pub(crate) fn without_zeros(mut self, zeros: impl Fn(Value) -> u32) -> Self {
        self.terms.iter_mut().for_each(|term| term.mask &= !zeros(term.source).rotate_right(term.rotate));
        self.terms.retain(|term| term.mask != 0);
        self
    }

    #[inline]
    fn normalized(mut self) -> Self {
        if !self.terms.is_sorted_by(|a, b| (a.source, a.rotate) < (b.source, b.rotate)) {
            self.sort_terms();
        }
        self
    }

    fn sort_terms(&mut self) {
        self.terms.sort_unstable_by_key(|term| (term.source, term.rotate));
        self.terms.dedup_by(|next, kept| {
            let same = (next.source, next.rotate) == (kept.source, kept.rotate);
            if same {
                kept.mask |= next.mask;
            }
            same
        });
    }
}
