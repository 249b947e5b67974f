//! Compiling for a card: an image that has been run beside its program, and an object that carries it there.
//!
//! ```
//! use xdpfit::{ObjectFile, Profile, compile, jit::Carrier};
//!
//! let object = ObjectFile::open("tests/corpus/objects/icmp_echo.v3.o")?;
//! let checked = compile::checked(object.program()?, &Profile::default(), &Default::default())?;
//! assert!(checked.agreement.packets > 0);
//!
//! let embedded = compile::embed(&object, &[checked.compiled.carrier.clone()])?;
//! assert_eq!(Carrier::find(embedded.program()?)?, Some(checked.compiled.carrier));
//! // std::fs::write("card.o", embedded.bytes())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod side_by_side;

use xdpfit_bpf::{Object, ObjectEditor, ObjectError};
use xdpfit_driver_model::Rule;
use xdpfit_nfp_jit::{Carrier, CarrierError, Compiled, Options};
use xdpfit_verifier_sim::{Facts, Refusal, verify};

pub use self::side_by_side::{Agreement, Difference, SideBySide};
use crate::{ObjectFile, Profile, Program, ReadError};

/// Why there is no image, or no object with it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The verifier refuses the program.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The compiler does not take it.
    #[error(transparent)]
    NotCompiled(#[from] xdpfit_nfp_jit::Error),
    /// The image does not fit the code store.
    #[error("`{program}` takes {words} words, and the code store holds {limit}")]
    #[non_exhaustive]
    TooLong {
        /// The program's name.
        program: String,
        /// The image's size.
        words: usize,
        /// The firmware's code store.
        limit: usize,
    },
    /// The image does not do what the program does.
    #[error(transparent)]
    Differs(#[from] Difference),
    /// The kernel would not let the object's programs on a card, with or without their images.
    #[error("{0}")]
    NotOffloadable(String),
    /// The image cannot be put in the program.
    #[error(transparent)]
    Carrier(#[from] CarrierError),
    /// The object cannot be written again.
    #[error(transparent)]
    Object(#[from] ObjectError),
    /// What was written cannot be read.
    #[error(transparent)]
    Read(#[from] ReadError),
}

/// An image that fits the code store, and has behaved as its program does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checked {
    /// The image.
    pub compiled: Compiled,
    /// How far it was compared.
    pub agreement: Agreement,
}

/// Verifies and compiles `program`, and runs the image beside the interpreter on made-up packets.
pub fn checked(program: &Program, profile: &Profile, options: &Options) -> Result<Checked, Error> {
    let program = &Carrier::strip(program);
    let facts = verify(program, &Default::default())?;
    let compiled = xdpfit_nfp_jit::compile(program, &facts, profile, options)?;
    let agreement = check(program, &facts, &compiled, profile)?;
    Ok(Checked { compiled, agreement })
}

/// The second half of [`checked`].
pub fn check(
    program: &Program,
    facts: &Facts,
    compiled: &Compiled,
    profile: &Profile,
) -> Result<Agreement, Error> {
    require_room(program, compiled, profile)?;
    Ok(side_by_side::on_made_up_packets(program, facts, &compiled.image, profile)?)
}

pub(crate) fn require_room(program: &Program, compiled: &Compiled, profile: &Profile) -> Result<(), Error> {
    let (words, limit) = (compiled.image.words().len(), profile.code_store);
    if words <= limit { Ok(()) } else { Err(Error::TooLong { program: program.name.clone(), words, limit }) }
}

/// `program` with its image, ready to be loaded on a card.
///
/// It must not use global data, which the kernel lets no offloaded program name. `opt` can freeze that.
pub fn with_carrier(program: &Program, carrier: &Carrier) -> Result<Program, Error> {
    let mut used = program.used_maps().into_iter().map(|map| &program.maps[map.index()]);
    match used.find(|def| def.is_global_data()) {
        None => Ok(carrier.embed(program)?),
        Some(data) => Err(Error::NotOffloadable(format!(
            "`{}` still uses `{}`, and the kernel offloads no program with global data",
            program.name, data.name
        ))),
    }
}

/// The selected programs of `file`, less the host's half of any that is split.
pub fn card_programs(file: &ObjectFile) -> Result<Vec<&Program>, ReadError> {
    let hosts = Vec::from_iter(file.layout()?.splits().iter().map(|whole| format!("{whole}_host")));
    Ok(file.programs().iter().filter(|program| !hosts.contains(&program.name)).collect())
}

/// The object with a carrier in each of its [`card_programs`]. `carriers` has one for each, in order.
pub fn embed(file: &ObjectFile, carriers: &[Carrier]) -> Result<ObjectFile, Error> {
    if !Object::is_elf(file.bytes()) {
        return Err(
            ObjectError::Unwritable("an image can be embedded only in an ELF object".to_owned()).into()
        );
    }
    let programs = card_programs(file)?;
    let pairs = || programs.iter().copied().zip(carriers);
    for ((counting, one), (other_program, other)) in
        pairs().flat_map(|one| pairs().map(move |other| (one, other)))
    {
        if let Some(map) = one.conflict_with(other) {
            return Err(Error::NotOffloadable(format!(
                "`{}` counts in a word of map `{}` that `{}` loads or sets, and the card keeps counters byte-reversed",
                counting.name,
                counting.maps[map.index()].name,
                other_program.name
            )));
        }
    }
    let programs =
        pairs().map(|(program, carrier)| with_carrier(program, carrier)).collect::<Result<Vec<_>, _>>()?;
    let bytes = ObjectEditor::new(file.bytes())?.write(&programs, &file.programs()[0].maps)?;
    Ok(ObjectFile::parse(file.name(), &bytes)?)
}

/// Whether a program that breaks this rule of the stock driver is still refused once it carries an image. Those
/// are the rules about which maps a card can hold, and which kinds of program.
pub fn outlasts_jit(rule: Rule) -> bool {
    let is_about_maps = rule.code().starts_with("E04") && rule != Rule::GlobalData;
    is_about_maps || (rule.code().starts_with("E05") && !matches!(rule, Rule::CodeStore | Rule::StackSize))
}
