//! An optimizing compiler from verified BPF to NFP microcode.
