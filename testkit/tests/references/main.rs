//! The reader, the interpreter and the generator, against the kernel and the driver's recorded results.

mod generated;
