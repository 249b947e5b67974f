//! For each rule, and each kind of refusal by the verifier: why, how to fix a program, and an example.
//!
//! The text is in `guide/*.toml`. An example is BPF text written as a diff: the `-` lines belong only to the
//! program that breaks the rule, and the `+` lines only to the fixed one. Tests put both through the model
//! and the real driver.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use xdpfit_bpf::helper::Replacement;
use xdpfit_bpf::{Insn, Program};
use xdpfit_nfp::Profile;

use crate::{Finding, Rule};

static GUIDES: LazyLock<BTreeMap<String, Guide>> = LazyLock::new(|| {
    let text = concat!(
        include_str!("../guide/verifier.toml"),
        include_str!("../guide/instructions.toml"),
        include_str!("../guide/memory.toml"),
        include_str!("../guide/calls.toml"),
        include_str!("../guide/maps.toml"),
        include_str!("../guide/limits.toml"),
        include_str!("../guide/wrong-code.toml"),
        include_str!("../guide/warnings.toml"),
    );
    let mut guides: BTreeMap<String, Guide> = toml::from_str(text).expect("the guide is well-formed");
    for (code, guide) in &mut guides {
        guide.code.clone_from(code);
        guide.summary.extend(Rule::from_code(code).map(Rule::summary));
    }
    guides
});

/// What a user needs to know about one code.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Guide {
    /// The code, such as `E0101`.
    #[serde(skip)]
    pub code: String,
    /// What is wrong, in a few words. A [`Rule`] has its own.
    #[serde(default)]
    pub summary: String,
    /// What the driver or the verifier does, and why.
    pub why: String,
    /// How a program is fixed, in any language.
    pub fix: String,
    /// What to write in C, unless no compiler emits such code or there is nothing to add.
    pub c: Option<String>,
    /// The same for Rust and aya.
    pub rust: Option<String>,
    example: String,
    /// The built-in profile that the example needs.
    target: Option<String>,
    /// The code store that the example needs.
    code_store: Option<usize>,
}

impl Guide {
    /// Every guide, in the order of the codes.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        GUIDES.values()
    }

    /// The BPF text of a program that breaks the rule.
    pub fn faulty_example(&self) -> String {
        self.example_without('+')
    }

    /// The BPF text of the same program, fixed.
    pub fn mended_example(&self) -> String {
        self.example_without('-')
    }

    /// The firmware that the examples are meant for.
    pub fn example_profile(&self) -> Profile {
        let mut profile = self.target.as_deref().and_then(Profile::built_in).unwrap_or_default();
        profile.code_store = self.code_store.unwrap_or(profile.code_store);
        profile
    }

    fn example_without(&self, mark: char) -> String {
        let lines = self.example.split_inclusive('\n');
        lines.filter(|line| !line.starts_with(mark)).map(|line| &line["- ".len()..]).collect()
    }
}

impl Rule {
    /// Why the rule exists, and how to fix a program that breaks it.
    pub fn guide(self) -> &'static Guide {
        &GUIDES[self.code()]
    }
}

impl Finding {
    /// The usual way round it, for the helper or the type of map in question if there is a special one.
    pub fn fix(&self, program: &Program) -> &'static str {
        let map = self.map.and_then(|map| program.maps.get(map.index()));
        let special = match (self.rule, self.slot.and_then(|slot| program.code.get(slot))) {
            (Rule::MapType, _) => map.and_then(|map| map.kind.replacement()).map(|other| other.advice),
            (Rule::UnsupportedHelper, Some(Insn::CallHelper { helper })) => {
                helper.replacement().map(Replacement::advice)
            }
            _ => None,
        };
        special.unwrap_or(&self.rule.guide().fix)
    }
}
