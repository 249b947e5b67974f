//! File tests: BPF text in; microcode, IR or a refusal out.

use xdpfit_bpf::Program;
use xdpfit_nfp::{PADDING_WORDS, Profile, gnu};
use xdpfit_nfp_jit::{Error, Options, ZeroExtension, ir_text};
use xdpfit_testkit::filetest;

use crate::{compile, facts};

/// Runs `output` on each file's program, with the options that a line such as `;-O0 --zext all` gives.
fn check(folder: &str, output: impl Fn(&Program, &Options) -> String) {
    filetest::run(format!("{}/tests/{folder}", env!("CARGO_MANIFEST_DIR")), "bpf", |text| {
        let flags = text.lines().find(|line| line.starts_with(";-")).unwrap_or_default();
        let options = if flags.contains("-O0") { Options::unoptimized() } else { Options::default() };
        let zext = if flags.contains("--zext all") { ZeroExtension::All } else { ZeroExtension::Marked };
        output(&text.parse().unwrap(), &options.with_zero_extension(zext))
    });
}

#[test]
fn microcode() {
    check("microcode", |program, options| {
        let image = compile(program, options).unwrap().image;
        let code = &image.words()[..image.words().len() - PADDING_WORDS];
        let lines = code.iter().zip(Profile::default().start.0..);
        lines.map(|(&word, address)| format!(".{address}  {}\n", gnu::disassemble(word))).collect()
    });
}

#[test]
fn ir() {
    check("ir", |program, options| ir_text(program, &facts(program), &Profile::default(), options).unwrap());
}

#[test]
fn refusals_do_not_depend_on_the_level() {
    check("refused", |program, options| {
        let error = compile(program, options).unwrap_err();
        assert_eq!(compile(program, &Options::unoptimized()).unwrap_err(), error);
        let Error::Unsupported { slot, .. } = error else { panic!("{error}") };
        format!("{slot}: {error}")
    });
}
