//! The built-in objects, and the kernel as an engine. Interfaces are tested through the command line.

mod built_in;
mod test_run;
