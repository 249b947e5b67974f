//! Kernel-style BPF verification and zero-extension marks.
