//! The text form of instructions and programs: the C-like syntax of the kernel and LLVM.

mod print;
