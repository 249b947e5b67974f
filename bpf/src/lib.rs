//! The BPF instruction set, objects and reference interpreter.
