//! `xdpfit load`.

mod compiled;
mod diagnose;
mod ported;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xdpfit_bpf::{MapKind, Object, Program, ProgramKind};
use xdpfit_loader::{Build, BuiltIn, Error, Interface, LoadRequest, Loaded, Messages, Mode};

use self::ported::{Ported, ServeOptions};
use crate::ObjectFile;
use crate::cli::apply::rules::RulesOption;
use crate::cli::common::input;
use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::{Failure, Status};
use crate::cli::common::terminal::{safe, warning};
use crate::cli::opt::{PortOptions, rewrite_first};
use crate::cli::replay::{advise, read_entries};
use crate::cli::status::Row;
use crate::cli::{device, jit};
use crate::run::Deployment;

const EXAMPLES: &str = "\
Examples:
  xdpfit load --iface eth0                         The built-in filter
  xdpfit load --iface eth0 --rules rules.toml      The same, with its rules in force from the start
  xdpfit load filter.v2 --iface eth0               The same, built without alu32
  xdpfit load --iface eth0 --log                   The same, and show each drop
  xdpfit load prog.o --iface eth0 --mode offload   Your program, on the card
  xdpfit load prog.o --iface eth0 --mode offload --port --approximate --split --serve";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// An object, or the name of a built-in program [default: filter]
    file: Option<PathBuf>,
    /// The network interface
    #[arg(long, value_name = "IF")]
    iface: String,
    /// Where the program runs [default: as the one it replaces; else native, or generic if the driver has no XDP]
    #[arg(long, value_parser = device::mode_parser())]
    mode: Option<Mode>,
    /// Also replace a program that xdpfit did not load
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    rules: RulesOption,
    /// With --rules, let an address file that has become blank lift its rules
    #[arg(long, requires = "rules")]
    allow_empty: bool,
    /// Entries to put in the maps before the program is attached, as for `xdpfit run`
    #[arg(long, value_name = "FILE", conflicts_with = "rules")]
    maps: Option<PathBuf>,
    /// Keep each map of the program that is replaced whose definition is unchanged, with its entries
    #[arg(long)]
    keep_maps: bool,
    /// Rewrite the program first, as `xdpfit opt` does
    #[arg(long)]
    opt: bool,
    /// Load the code of xdpfit's compiler, through the driver's addition; untried on hardware
    #[arg(long)]
    jit: bool,
    /// Follow the program's aya-log messages, and the records of ported ring buffers, until stopped; for the filter, load its logging build
    #[arg(long, conflicts_with = "format")]
    log: bool,
    #[command(flatten)]
    serving: ServeOptions,
    #[command(flatten)]
    ports: PortOptions,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let format = args.format;
    let result = load(args).map_err(device::advise);
    if let (Err(error), Format::Json) = (&result, format)
        && error.is::<Failure>()
    {
        print_json(&serde_json::json!({ "programs": [], "error": format!("{error:#}") }))?;
    }
    result
}

fn load(args: Args) -> Result<Status> {
    let input = Input::read(args.file.clone(), args.log)?;
    if let Some((interface, loaded)) = compiled::try_load(&input, &args)? {
        report(&loaded, &interface, &args)?;
        if args.log {
            compiled::follow_messages(interface.name(), loaded.attachment.id())?;
        }
        return Ok(Status::Success);
    }

    let (file, deployment) = prepare(&input, &args)?;
    let ported = Ported { program: &deployment.program, layout: deployment.layout.clone() };
    ported.require_server(&input.path, &args.serving)?;
    ensure!(
        !args.log
            || ported.has_events()
            || [&deployment.program].into_iter().chain(&deployment.host_half).any(logs),
        "{}: `{}` does not use aya-log, so --log has nothing to follow",
        input.path.display(),
        deployment.program.name
    );
    let entries = read_entries(args.maps.as_deref(), &deployment.original_maps())?;

    let interface = Interface::find(&args.iface)?;
    let (contents, for_kept_maps) = ported.entries(entries, &interface, args.keep_maps)?;
    let notes = ported.note();
    let mut request = LoadRequest::new(&deployment.program, &input.name);
    (request.object, request.host_half) =
        (Object::is_elf(file.bytes()).then_some(file.bytes()), deployment.host_half.as_ref());
    (request.contents, request.keep_maps) = (Some(&contents), args.keep_maps);
    (request.notes, request.all_maps) = (&notes, !ported.layout.is_empty());
    request.mode = if request.host_half.is_some() {
        args.mode.or(Some(Mode::Offload))
    } else {
        mode(&args, &interface)?
    };
    request.force = args.force;
    ensure!(
        !args.jit || request.mode == Some(Mode::Offload),
        "--jit makes code for a card, so it needs --mode offload"
    );
    let profile = args.target.profile()?;
    let precompile = || jit::on_the_way_in(file.clone().select(&deployment.program.name)?, &profile);
    let precompiled = args.jit.then(precompile).transpose()?;
    if let Some((program, carrier)) = &precompiled {
        (request.program, request.image) = (program, Some(carrier.image()));
    }
    let loaded = diagnose::load(&input.path, &interface, &request, &profile)?;

    ported.add_to_kept_maps(&loaded.attachment, &for_kept_maps)?;
    report(&loaded, &interface, &args)?;
    if args.log && BuiltIn::find(&input.name).is_some() && ported.layout.is_empty() {
        compiled::follow_messages(interface.name(), loaded.attachment.id())?;
    } else {
        ported.attend(&interface, &loaded.attachment, &args.serving, args.log)?;
    }
    Ok(Status::Success)
}

/// The object, rewritten if that was asked for, and what of it is to be loaded.
fn prepare(input: &Input, args: &Args) -> Result<(ObjectFile, Deployment)> {
    let whole = Selection { prog: None, ..args.selection }.parse(&input.path, &input.object)?;
    let splits = whole.layout()?.splits().to_vec();
    let is_split = |name: &String| splits.contains(name);
    let name = match args.selection.prog.clone().filter(is_split) {
        Some(name) => name,
        None => xdp_program(&args.selection.parse(&input.path, &input.object)?, &splits)?,
    };
    let mut file = whole;
    if (args.opt || args.ports.port || args.ports.split) && !is_split(&name) {
        let mut options = args.ports.options(args.target.profile()?);
        (options.alone, options.for_jit) = (true, args.jit);
        file = rewrite_first(&file.select(&name)?, &options)?;
    }
    let deployment = Deployment::new(&file, Some(&name)).map_err(advise)?;
    Ok((file, deployment))
}

/// The name of the one XDP program. Either half of a split program stands for the whole.
fn xdp_program(file: &ObjectFile, splits: &[String]) -> Result<String> {
    let whole_name = |program: &Program| {
        let stem = program.name.strip_suffix("_card").or(program.name.strip_suffix("_host"));
        stem.filter(|stem| splits.iter().any(|split| split == stem)).unwrap_or(&program.name).to_owned()
    };
    let mut names = BTreeSet::from_iter(
        file.programs().iter().filter(|program| program.kind == ProgramKind::Xdp).map(whole_name),
    );
    ensure!(
        names.len() <= 1,
        "{}: there are several programs; choose one of `{}` with --prog",
        file.name(),
        Vec::from_iter(names).join("`, `")
    );
    names
        .pop_first()
        .with_context(|| format!("{}: this is a TC program; attach it with `tc filter add`", file.name()))
}

/// Whether it uses aya-log's ring buffer.
fn logs(program: &Program) -> bool {
    let mut used = program.used_maps().into_iter().filter_map(|id| program.maps.get(id.index()));
    used.any(|map| map.name == Messages::MAP && map.kind == MapKind::RINGBUF)
}

/// The mode that was asked for, or else that of the program which is replaced.
fn mode(args: &Args, interface: &Interface) -> Result<Option<Mode>, Error> {
    args.mode.map_or_else(|| interface.current_mode(), |mode| Ok(Some(mode)))
}

fn report(loaded: &Loaded, interface: &Interface, args: &Args) -> Result<()> {
    warn_about(loaded, interface, args.keep_maps);
    let rows = Row::all(interface, [&loaded.attachment].into_iter().chain(&loaded.host_half));
    match args.format {
        Format::Json => print_json(&serde_json::json!({ "programs": rows })),
        Format::Text => {
            Ok(writeln!(stdout(), "{}", safe(&summary(loaded, interface, args.rules.rules.is_some())))?)
        }
    }
}

/// The object to load.
struct Input {
    path: PathBuf,
    /// What `status` will call it.
    name: String,
    object: Cow<'static, [u8]>,
}

impl Input {
    fn read(file: Option<PathBuf>, log: bool) -> Result<Self> {
        let (mut program, build) = match file {
            None => (BuiltIn::filter(), Build::default()),
            Some(path) => match path.to_str().and_then(BuiltIn::find) {
                Some(built_in) if !path.is_file() => built_in,
                _ => {
                    let object = input::read_object(&path)?;
                    return Ok(Self {
                        name: std::path::absolute(&path)?.display().to_string(),
                        path,
                        object,
                    });
                }
            },
        };
        if log && program.name() == BuiltIn::filter().name() {
            program = BuiltIn::logging_filter();
        }
        let name = program.full_name(build);
        Ok(Self { path: name.clone().into(), name, object: program.object(build).into() })
    }
}

fn warn_about(loaded: &Loaded, interface: &Interface, keeps_maps: bool) {
    let name = interface.name();
    if loaded.fell_back {
        warning(format_args!(
            "the driver of {name} has no native XDP, so the program runs in generic mode, which is slower"
        ));
    }
    if let Some(obstacle) = &loaded.without_aya {
        warning(format_args!("the program was loaded without its BTF, and no map was pinned: {obstacle}"));
    } else if !loaded.unpinned.is_empty() && loaded.attachment.mode() != Mode::Offload {
        // For a card, that is among the driver's warnings.
        warning(format_args!(
            "the pinning of `{}` is ignored when maps are kept, or filled from the object: no pin was made or used\n\
             help: reach the maps with `xdpfit map`, and keep them across loads with --keep-maps",
            loaded.unpinned.join("`, `")
        ));
    }
    if !loaded.discarded.is_empty() {
        let total: usize = loaded.discarded.iter().map(|(_, count)| count).sum();
        let each = Vec::from_iter(loaded.discarded.iter().map(|(map, count)| format!("{count} of `{map}`")))
            .join(", ");
        let advice = match keeps_maps {
            true => "note: the new program has no map with the same name and definition",
            false => "help: --keep-maps keeps each map whose definition is unchanged",
        };
        warning(format_args!(
            "discarded {total} {} of the old program: {each}\n{advice}",
            if total == 1 { "entry" } else { "entries" }
        ));
    }
}

fn summary(loaded: &Loaded, interface: &Interface, has_new_rules: bool) -> String {
    let new = &loaded.attachment;
    let mut text =
        format!("loaded {} on {} in {} mode (id {})", new.name(), interface.name(), new.mode(), new.id());
    if let Some(host) = &loaded.host_half {
        text += &format!(", split with a host half in {} mode (id {})", host.mode(), host.id());
    }
    for old in Row::all(interface, &loaded.replaced) {
        text += &format!(", replacing {}", old.program());
    }
    if !loaded.kept_maps.is_empty() {
        text += &format!("; kept `{}`", loaded.kept_maps.join("`, `"));
    }
    text + match (loaded.kept_state, has_new_rules) {
        (false, _) => "",
        (true, false) => "; kept its rules and counters",
        (true, true) => "; kept its counters",
    }
}
