//! Values that the card cannot hold, or cannot use as the program does, are laid out anew.
//!
//! That covers global data, values that are too long, counters that the program inserts or reads, and plain
//! stores. A value is cut into *parts*, each a map of its own under the same key, and *tables*, which have an
//! entry for each cell of a long array. [`roles`] finds what is done with each word, [`plan`] chooses the
//! layout, [`layout`] translates entries, and [`code`] rewrites the program.

mod classes;
mod code;
mod layout;
mod plan;
mod roles;
mod updates;

use xdpfit_bpf::MapId;

pub(super) use self::code::rewrite;
pub(crate) use self::layout::ValueLayout;
pub(super) use self::plan::Plan;
use super::layout::Placement;

/// A map whose values are laid out anew.
#[derive(Clone, Debug)]
pub(super) struct Relaid {
    layout: ValueLayout,
    roles: roles::Roles,
    /// The map of each of the layout's parts, and of each of its tables.
    parts: Vec<MapId>,
    tables: Vec<MapId>,
    key_size: u32,
    is_global: bool,
    /// Whether the one part is the original map.
    is_identity: bool,
}

impl Relaid {
    pub(super) fn placement(&self) -> Placement {
        if self.is_identity { Placement::Whole } else { Placement::Values(self.layout.clone()) }
    }
}
