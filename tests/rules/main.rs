//! Firewall rules: what each syntax means, that every engine follows them, and what they cost on a card.

mod costs;
mod engines;
mod flower;
mod packets;
mod syntax;
