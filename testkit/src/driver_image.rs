//! Questions to an image that the driver made: where its words went, and whether it is right.

use xdpfit_bpf::Code;
use xdpfit_nfp::{Image, Profile, Simulator, Trust};

use crate::Case;
use crate::nfp_ref::Offload;

/// The relocation tag of a branch to the firmware. The first such branch starts the exit code.
const TAG_DONE: u64 = 6;

impl Offload {
    /// The words of the instruction in each slot of `code`, which the driver has accepted.
    pub fn words_by_slot(&self, code: &Code) -> Vec<u32> {
        let exit = self.jited.iter().position(|word| word >> 56 == TAG_DONE).expect("an image has exit code");
        let offset = |index| self.offsets.get(index).copied().unwrap_or(exit as u32);
        let mut words = vec![0; code.len()];
        for (slot, insn) in code.iter() {
            words[slot.index()] = offset(slot.after(insn).index()) - offset(slot.index());
        }
        words
    }

    /// Describes the first way in which the image, on the simulator, differs from the interpreter.
    pub fn check_image(&self, case: &Case) -> Result<(), String> {
        let mut profile = Profile::default();
        profile.code_store = self.image.len();
        let expected = case.interpret(profile.room()).expect("the program runs").on_card();
        let image = Image::from_words(self.image.clone());
        let mut simulator = Simulator::new(&image, &profile, case.program.kind, Trust::Inferred)
            .map_err(|error| error.to_string())?;
        case.replay(profile.room(), |world| simulator.run(world).map(|outcome| outcome.verdict))?
            .check(&expected)
    }
}

impl Case {
    /// Whether some key ends inside a word. The firmware overwrites the rest of that word, which makes a
    /// correct image differ from the interpreter if the program keeps something there.
    pub fn has_ragged_key(&self) -> bool {
        self.program.maps.iter().any(|map| !map.key_size.is_multiple_of(4))
    }
}
