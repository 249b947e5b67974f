//! Splitting a program between the card and the host.
