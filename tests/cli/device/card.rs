//! Offload, on the stand-in card `nfp0` with Linux's own driver. One boot runs the whole script.

use xdpfit_testkit::{nfp_ref, root, skip};

use crate::support::{BINARY, xdpfit};

#[test]
fn the_filter_is_loaded_and_operated_on_a_card() {
    if skip::without_nfp_ref() {
        return;
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let split = folder.path().join("split.o");
    xdpfit!("opt", "--split", root().join("tests/cli/device/fixtures/forward.o"), "-o", split).with_status(0);
    let run = nfp_ref::shell(&format!(
        "XDPFIT='{BINARY}' ROOT='{}' SPLIT='{}' sh '{0}/tests/cli/device/card.sh'",
        root().display(),
        split.display()
    ));
    let output = String::from_utf8_lossy(&run.stdout);
    assert!(
        run.status.success() && output.ends_with("all passed\n"),
        "{output}{}",
        String::from_utf8_lossy(&run.stderr)
    );
}
