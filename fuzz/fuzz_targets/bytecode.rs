//! Plain bytecode, of which far more reaches the verifier, the driver's model and the rewrites than of objects.

#![no_main]

use xdpfit_bpf::Program;
use xdpfit_offload::rewrite::optimize;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(program) = Program::from_bytecode("fuzz", bytes) {
        // A mismatch is no fault here: most such programs read uninitialized stack, or use a pointer as a number.
        let _ = optimize(&[program], &Default::default(), &Default::default());
    }
});
