//! The instruction set, the object reader and the interpreter.

mod creation;
mod helpers;
mod instructions;
mod interpreter;
mod objects;

fn fixture(name: &str) -> Vec<u8> {
    xdpfit_testkit::read(&xdpfit_testkit::root().join(format!("bpf/tests/fixtures/{name}.o")))
}
