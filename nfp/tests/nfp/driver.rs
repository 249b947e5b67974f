//! The Linux driver's images are microcode that this project did not write, and that runs on cards.

use xdpfit_nfp::{Image, Insn, Profile, Trust, hazard};
use xdpfit_testkit::corpus::{self, Entry};

use crate::simulate;

/// Each build's image, with and without the kernel's zero-extension marks.
pub(crate) fn images() -> impl Iterator<Item = (Entry, Image)> {
    corpus::accepted().into_iter().flat_map(|entry| {
        [entry.driver(), entry.driver_zext_all()]
            .map(|offload| (entry.clone(), Image::from_words(offload.image)))
    })
}

#[test]
fn images_behave_as_the_bpf_does_in_the_kernel() {
    for (entry, image) in images() {
        let result = simulate(&entry.case(), &image, Trust::Inferred);
        assert_eq!(
            result.and_then(|(outcome, _)| outcome.check(&entry.kernel().on_card())),
            Ok(()),
            "{}",
            entry.label()
        );
    }
}

/// The figures are those of `tests/corpus/README.md`, which came from another simulator.
#[test]
fn cycles_are_the_published_ones() {
    for (label, cycles) in [("port80_count.v3", 840), ("vxlan_decap.v3", 1857), ("icmp_echo.v3", 1809)] {
        let entry = corpus::get(label);
        let (_, cost) =
            simulate(&entry.case(), &Image::from_words(entry.driver().image), Trust::Settled).unwrap();
        assert_eq!(cost.cycles, cycles, "{label}");
    }
}

#[test]
fn images_have_no_hazards() {
    for (entry, image) in images() {
        assert_eq!(hazard::check(&image, &Profile::default(), Trust::Settled), [], "{}", entry.label());
    }
}

#[test]
fn the_encoder_chooses_the_same_words_and_error_correcting_codes() {
    for (entry, image) in images() {
        for &word in image.words() {
            let insn =
                Insn::decode(word).unwrap_or_else(|| panic!("{}: {word:#x} has no meaning", entry.label()));
            assert_eq!(Image::new(Insn::new(insn.form())).words()[0], word, "{}: {insn}", entry.label());
        }
    }
}
