//! The maps of a ported object, under their original names, keys and values.
//!
//! ```
//! use xdpfit::ported::{Store, View};
//! use xdpfit::world::Maps;
//! use xdpfit::{ObjectFile, opt};
//!
//! let mut options = opt::Options::default();
//! (options.port, options.approximate) = (true, true);
//! let original = ObjectFile::open("tests/corpus/ports/edge_acl.o")?;
//! let object = opt::optimize(&original, &options)?.object.expect("nothing is left to fix");
//!
//! // For a program that is attached, `xdpfit::ported::view_of(&attachment)?` gives the same.
//! let mut maps = View::new(object.layout()?, Maps::new(&object.program()?.maps)?);
//! let rule = [7, 0, 1, 0];
//! maps.update("acl4", &[24, 0, 0, 0, 192, 0, 2, 0], &rule)?;
//! assert_eq!(maps.lookup("acl4", &[32, 0, 0, 0, 192, 0, 2, 99])?, Some(rule.to_vec()));
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```

mod live;
mod records;

pub use xdpfit_offload::view::{Clocks, Entries, Layout, LayoutError, Server, Store, StoreError, View};

pub use self::live::{LiveMaps, first_entries, view_of};
pub(crate) use self::records::RecordSizes;
