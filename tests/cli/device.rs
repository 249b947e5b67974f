//! The subcommands that act on an interface, on veth pairs in private namespaces and on nfp-ref's card.

mod apply;
mod bed;
mod card;
mod firewall;
mod load;
mod map;
mod ported;
mod split;
mod stats;
mod watch;
