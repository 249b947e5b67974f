//! The option that chooses a kernel.

use xdpfit_verifier_sim::Kernel;

// (A doc comment here would become the subcommand's help.)
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct KernelOption {
    /// The Linux whose verifier the programs must pass: 6.12, or 7.3 (`latest`)
    #[arg(long, value_name = "VERSION", default_value = "6.12")]
    pub(crate) kernel: Kernel,
}
