//! Whole objects, through the reader, the verifier and the driver's model.

#![no_main]

use xdpfit_bpf::Object;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for program in Object::parse(bytes).iter().flat_map(|object| &object.programs) {
        xdpfit_offload::assess(program, &Default::default());
    }
});
