//! Plain bytecode, of which far more reaches the verifier and the driver's model than of objects.

#![no_main]

use xdpfit_bpf::Program;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(program) = Program::from_bytecode("fuzz", bytes) {
        xdpfit_offload::assess(&program, &Default::default());
    }
});
