//! Everything that calls the kernel: loading, attaching and operating XDP programs, and test runs.
//!
//! [`load`] and [`unload`] change what runs on an [`Interface`], and [`filter`] operates the built-in filter there.
//! [`TestRun`] runs a program on packets without any interface.

mod attach;
mod attachment;
mod btf;
mod built_in;
mod error;
mod events;
pub mod filter;
mod inherit;
mod instance;
mod interface;
mod lab;
mod live_map;
mod load;
mod messages;
mod netlink;
mod pins;
mod precompiled;
mod split;
mod sys;
mod test_run;
mod veth;

pub use attach::unload;
pub use attachment::{Attachment, Record};
pub use aya;
pub use built_in::{Build, BuiltIn};
pub use error::{Error, Refusal};
pub use events::{Events, LogDecoder};
pub use interface::{Interface, Mode};
pub use lab::{Lab, Namespace};
pub use live_map::LiveMap;
pub use load::{LoadRequest, Loaded, load};
pub use messages::Messages;
pub use precompiled::{Addition, CardCode};
pub use split::OtherHalf;
pub use sys::{Port, clocks, has_writer};
pub use test_run::{Outcome, TestRun};
