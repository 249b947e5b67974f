//! Firmware profiles as people write them.

use xdpfit_nfp::profile::Helper;
use xdpfit_nfp::{Address, Profile};
use xdpfit_world::Room;

/// Every key of version 1, as `docs/hardware.md` shows them. Later releases must still read it.
const VERSION_1: &str = include_str!("../profile.v1.toml");

#[test]
fn version_1_spells_out_the_default() {
    assert_eq!(Profile::from_toml(VERSION_1), Ok(Profile::default()));
    assert_eq!(
        Profile::from_toml(&format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))),
        Ok(Profile::default())
    );
    assert!(include_str!("../../../docs/hardware.md").contains(VERSION_1));
    assert_eq!(Profile::default().room(), Room::CARD);
}

#[test]
fn what_is_left_out_is_as_in_the_default_except_for_helpers() {
    let profile =
        Profile::from_toml("version = 1\ncode_store = 2800\n[helpers]\ndelete = 7\n[maps]\nhash = false")
            .unwrap();
    assert_eq!((&*profile.name, profile.code_store, profile.stack_size), ("custom", 2800, 512));
    assert_eq!(
        Helper::ALL.map(|helper| profile.helpers.address(helper)),
        [None, None, Some(Address(7)), None]
    );
    assert!(profile.maps.array && !profile.maps.hash);
}

#[test]
fn corenic_has_only_the_lookup() {
    let helpers = Profile::built_in("CoreNIC").unwrap().helpers;
    assert_eq!(Helper::ALL.map(|helper| helpers.address(helper).is_some()), [true, false, false, false]);
}

#[test]
fn mistakes_are_named() {
    for (text, message) in [
        ("", "must start with `version = 1`"),
        ("version = 2\nnew_key = 1", "version 2 profile"),
        ("version = 1\ncodestore = 1", "unknown field `codestore`"),
        ("version = 1\ncode_store = 0", "`code_store` must be"),
        ("version = 1\nstart = 20000", "below 16384"),
        ("version = 1\nstart = 0", "outside the program's code store"),
        ("version = 1\ndone = 0x100", "addresses of their own"),
        ("version = 1\nstack_size = 100", "multiple of 64"),
        ("version = 1\n[adjust_head]\nmax_offset = 100", "guaranteed room"),
    ] {
        let error = Profile::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}
