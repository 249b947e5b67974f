//! The corpus, against the kernel's recorded results and the driver's recorded images.

use xdpfit_nfp::{Image, Trust};
use xdpfit_nfp_jit::{Options, Pass, ZeroExtension};
use xdpfit_testkit::corpus::{self, Entry};
use xdpfit_testkit::differential::simulate;

use crate::{compile, words};

fn v3_corpus() -> impl Iterator<Item = Entry> {
    corpus::accepted().into_iter().filter(|entry| entry.cpu == "v3")
}

fn assert_matches_the_kernel(entry: &Entry, options: &Options) {
    let case = entry.case();
    let image = compile(&case.program, options).unwrap().image;
    let result = simulate(&case, &image, Trust::Settled)
        .and_then(|(outcome, _)| outcome.check(&entry.kernel().on_card()));
    assert_eq!(result, Ok(()), "{} with {options:?}", entry.label());
}

#[test]
fn every_image_matches_the_kernel() {
    for entry in corpus::all() {
        for level in [Options::default(), Options::unoptimized()] {
            assert_matches_the_kernel(&entry, &level);
            assert_matches_the_kernel(&entry, &level.with_zero_extension(ZeroExtension::All));
        }
    }
}

#[test]
fn any_pass_can_be_left_out() {
    for entry in v3_corpus() {
        for &pass in Pass::ALL {
            let mut options = Options::default();
            options.without.push(pass);
            assert_matches_the_kernel(&entry, &options);
        }
    }
}

#[test]
fn no_image_has_more_commands_than_the_drivers() {
    for entry in v3_corpus() {
        let (case, theirs) = (entry.case(), Image::from_words(entry.driver().image));
        let ours = compile(&case.program, &Options::default()).unwrap().image;
        let [ours, theirs] = [ours, theirs].map(|image| simulate(&case, &image, Trust::Inferred).unwrap().1);
        assert!(ours.commands <= theirs.commands, "{}: {ours:?} against {theirs:?}", entry.name);
    }
}

#[test]
fn the_marks_save_words_without_the_optimizer() {
    for entry in v3_corpus() {
        let sizes = [ZeroExtension::Marked, ZeroExtension::All]
            .map(|choice| words(&entry.program(), &Options::unoptimized().with_zero_extension(choice)));
        assert!(sizes[0] < sizes[1], "{}: {sizes:?}", entry.name);
    }
}

#[test]
fn locating_registers_does_not_change_the_image() {
    let mut locating = Options::default();
    locating.locate_registers = true;
    for entry in v3_corpus() {
        let [plain, located] =
            [&Options::default(), &locating].map(|options| compile(&entry.program(), options).unwrap());
        assert_eq!(plain.image, located.image, "{}", entry.name);
        assert!(located.origins.iter().any(|origin| origin.registers.is_some()));
    }
}
