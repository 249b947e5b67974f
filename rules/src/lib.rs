//! Firewall rules, from text to the settings and entries of xdpfit's filter.
//!
//! [`Policy::parse`] reads a file of rules, [`Policy::decider`] says what they mean for a packet, and [`compile`] turns
//! them into what the filter needs to do the same in a few lookups. Nothing here does I/O.
//!
//! ```
//! use xdpfit_rules::{Action, Policy};
//!
//! let policy: Policy = r#"
//!     version = 2
//!     [[rule]]
//!     name = "telnet"
//!     flower = "protocol ip flower ip_proto tcp dst_port 23 action drop"
//! "#.parse()?;
//! assert_eq!((policy.rules()[0].name(), policy.rules()[0].action()), ("telnet", Action::Drop));
//! # Ok::<(), xdpfit_rules::Error>(())
//! ```

mod address;
mod changes;
mod compile;
mod conditions;
mod counters;
mod hidden;
mod layout;
mod listing;
mod packet;
mod policy;
mod read;
mod set;
mod table;

pub use address::AddressRange;
pub use changes::Change;
pub use compile::{Compiled, Limit, compile};
pub use counters::{Counters, Reason};
pub use hidden::Hidden;
pub use packet::Decision;
pub use policy::{Action, Block, Policy, Rule};
pub use read::Error;
pub use table::{Rows, Side, Table};
