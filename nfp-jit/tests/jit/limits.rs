//! What the firmware's profile allows, and what the compiler itself does.

use xdpfit_bpf::Program;
use xdpfit_nfp::{Address, Profile};
use xdpfit_nfp_jit::{Error, Options, compile};
use xdpfit_testkit::corpus;

use crate::facts;

fn refusal(program: &Program, profile: &Profile) -> Error {
    compile(program, &facts(program), profile, &Options::default()).unwrap_err()
}

#[test]
fn a_helper_that_the_firmware_lacks_is_named() {
    let error = refusal(&corpus::get("syn_cookie.v3").program(), &Profile::built_in("corenic").unwrap());
    assert_eq!(error.to_string(), "cannot compile the `update` helper, which this firmware does not offer");
}

#[test]
fn a_key_needs_room_in_the_stack() {
    let mut profile = Profile::default();
    profile.stack_size = 32;
    let error = refusal(&corpus::get("acl_5tuple.v3").program(), &profile);
    assert!(matches!(error, Error::Stack { needed: 40, limit: 32, .. }), "{error}");
}

#[test]
fn values_are_loaded_again_sooner_than_overflow_the_stack() {
    let checks =
        (0..200).map(|n| format!("r1 = *(u16 *)(r6 + {})\nif r1 == {} goto done\n", n * 7 % 250, 300 + n));
    let program: Program = format!(
        "r0 = 1\nr6 = *(u32 *)(r1 + 0)\nr2 = *(u32 *)(r1 + 4)\nr3 = r6\nr3 += 256\nif r3 > r2 goto done
        {}r0 = 2\ndone:\nexit",
        String::from_iter(checks)
    )
    .parse()
    .unwrap();
    let stack_used = |stack_size| {
        let mut profile = Profile::default();
        profile.stack_size = stack_size;
        compile(&program, &facts(&program), &profile, &Options::default()).unwrap().stack_bytes
    };
    assert!(stack_used(512) > 16 && stack_used(16) <= 16);
}

#[test]
fn an_image_must_end_within_the_address_space() {
    let mut profile = Profile::default();
    profile.start = Address(Address::LIMIT - 20);
    let error = refusal(&corpus::get("port80_count.v3").program(), &profile);
    assert!(matches!(error, Error::Unaddressable { .. }), "{error}");
}

#[test]
fn a_program_past_the_instruction_limit_is_refused() {
    let text = format!("r0 = 0\n{}exit", "r0 += 1\n".repeat(xdpfit_nfp_jit::MAX_EXPANDED_INSNS));
    assert_eq!(refusal(&text.parse().unwrap(), &Profile::default()), Error::TooManyInsns);
}
