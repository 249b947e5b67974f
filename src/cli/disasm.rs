//! `xdpfit disasm`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;
use xdpfit_bpf::Object;
use xdpfit_nfp::{Image, Profile, asm, gnu};

use crate::cli::common::input::read_image;
use crate::cli::common::options::{Format, Selection, Target, with_advice};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::jit::embedded_image;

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
    /// Little-endian 64-bit words, as from `xdpfit jit -o` or `xdpfit asm`; or an object from `xdpfit jit --embed`
    image: PathBuf,
    /// The kind of text
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    syntax: Syntax,
    /// How to print the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let profile = args.target.profile()?;
    let image = read(&args, &profile)?;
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

fn read(args: &Args, profile: &Profile) -> Result<Image> {
    let (path, mut start) = (&args.image, [0; 4]);
    // A pipe can be read only once, and is taken to hold an image.
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    if !is_read || !Object::is_elf(&start) {
        return read_image(path);
    }
    let file = args.selection.read(path)?;
    let image = embedded_image(path, file.program().map_err(with_advice)?, profile)?;
    image.with_context(|| format!("{}: this object carries no image; `xdpfit jit` makes one", path.display()))
}
