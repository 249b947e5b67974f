//! The verifier against its references: two kernels for verdicts, and the interpreter for facts and marks.

mod advice;
mod cases;
mod execution;
mod kernels;
mod limits;
mod offsets;
mod soundness;
mod summaries;
