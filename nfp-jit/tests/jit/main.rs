//! The compiler through its public interface. `tests/engines` in the root package adds the semantic tests.

mod carrier;
mod corpus;
mod files;
mod forms;
mod limits;
mod mutants;
mod pointers;
mod tangles;

use xdpfit_bpf::Program;
use xdpfit_nfp::Profile;
use xdpfit_nfp_jit::{Compiled, Error, Options};
use xdpfit_verifier_sim::{Facts, verify};

fn facts(program: &Program) -> Facts {
    verify(program, &Default::default()).unwrap_or_else(|refusal| panic!("{refusal}\n{program}"))
}

fn compile(program: &Program, options: &Options) -> Result<Compiled, Error> {
    xdpfit_nfp_jit::compile(program, &facts(program), &Profile::default(), options)
}

fn words(program: &Program, options: &Options) -> usize {
    compile(program, options).unwrap().image.words().len()
}
