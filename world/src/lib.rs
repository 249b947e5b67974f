//! The packet and maps that an XDP program acts on.
