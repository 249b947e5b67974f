//! `xdpfit disasm`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use xdpfit_nfp::{asm, gnu};

use crate::cli::common::input::read_image;
use crate::cli::common::options::{Format, Target};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Syntax {
    /// Source with labels, which `xdpfit asm` turns back into the same bits
    #[default]
    Source,
    /// One line for each word, exactly as GNU's disassembler prints it
    Gnu,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  xdpfit jit prog.o -o prog.bin && xdpfit disasm prog.bin > prog.uc")]
pub(crate) struct Args {
    /// Little-endian 64-bit words, as from `xdpfit jit -o` or `xdpfit asm`
    image: PathBuf,
    /// The kind of text
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    syntax: Syntax,
    /// How to print the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let (profile, image) = (args.target.profile()?, read_image(&args.image)?);
    let text = match args.syntax {
        Syntax::Source => asm::to_source(&image, &profile),
        Syntax::Gnu => image.words().iter().map(|&word| gnu::disassemble(word) + "\n").collect(),
    };
    match args.format {
        Format::Text => stdout().write_all(text.as_bytes())?,
        Format::Json => print_json(&json!({
            "file": args.image.display().to_string(),
            "nfp_insns": image.words().len(),
            "lines": text.lines().collect::<Vec<_>>(),
        }))?,
    }
    Ok(Status::Success)
}
