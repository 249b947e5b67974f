//! Whole objects, through the reader, the verifier, the driver's model and the writer.

#![no_main]

use xdpfit_bpf::{Object, ObjectEditor};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(Object { programs, .. }) = Object::parse(bytes) else { return };
    for program in &programs {
        xdpfit_offload::assess(program, &Default::default());
    }
    let (Ok(editor), Some(first)) = (ObjectEditor::new(bytes), programs.first()) else { return };
    let _ = (editor.variables(), editor.maps_used_outside(&programs), editor.write(&programs, &first.maps));
});
