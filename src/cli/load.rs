//! `xdpfit load`.

mod compiled;
mod diagnose;

use std::borrow::Cow;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xdpfit_bpf::{Object, Program, ProgramKind};
use xdpfit_loader::{Build, BuiltIn, Error, Interface, LoadRequest, Loaded, Messages, Mode};
use xdpfit_world::{Contents, Maps};

use crate::cli::apply::rules::RulesOption;
use crate::cli::common::input;
use crate::cli::common::options::{Format, Selection, Target};
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::{Failure, Status};
use crate::cli::common::terminal::{note, safe, warning};
use crate::cli::device;
use crate::cli::opt::{PortOptions, rewrite_first};
use crate::cli::status::Row;

/// How often `--log` looks whether the program is still attached.
const LOG_PERIOD: Duration = Duration::from_millis(250);

const EXAMPLES: &str = "\
Examples:
  xdpfit load --iface eth0                         The built-in filter
  xdpfit load --iface eth0 --rules rules.toml      The same, with its rules in force from the start
  xdpfit load filter.v2 --iface eth0               The same, built without alu32
  xdpfit load --iface eth0 --log                   The same, and show each drop
  xdpfit load prog.o --iface eth0 --mode offload   Your program, on the card";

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
    /// Follow the program's aya-log messages until stopped; for the filter, load its logging build
    #[arg(long, conflicts_with = "format")]
    log: bool,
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
    let (interface, loaded) = match compiled::try_load(&input, &args)? {
        Some(done) => done,
        None => load_object(input, &args)?,
    };
    warn_about(&loaded, &interface, args.keep_maps);
    match args.format {
        Format::Json => {
            print_json(&serde_json::json!({ "programs": [Row::new(&interface, &loaded.attachment)] }))?
        }
        Format::Text => {
            writeln!(stdout(), "{}", safe(&summary(&loaded, &interface, args.rules.rules.is_some())))?
        }
    }
    if args.log {
        follow_messages(interface.name(), loaded.attachment.id())?;
    }
    Ok(Status::Success)
}

/// The mode that was asked for, or else that of the program which is replaced.
fn mode(args: &Args, interface: &Interface) -> Result<Option<Mode>, Error> {
    args.mode.map_or_else(|| interface.current_mode(), |mode| Ok(Some(mode)))
}

fn load_object(Input { path, name: source, mut object }: Input, args: &Args) -> Result<(Interface, Loaded)> {
    let mut program = xdp_program(&args.selection, &path, &object)?;
    let profile = args.target.profile()?;
    let interface = Interface::find(&args.iface)?;
    if args.opt || args.ports.port {
        let mut options = args.ports.options(profile.clone());
        options.alone = true;
        if options.port {
            // It goes first, so that the user's own `--set` wins.
            options.settings.insert(
                0,
                format!("ingress_ifindex={}", interface.index()).parse().map_err(anyhow::Error::msg)?,
            );
        }
        let rewritten =
            rewrite_first(&args.selection.parse(&path, &object)?.select(&program.name)?, &options)?;
        (object, program) = (rewritten.bytes().to_vec().into(), rewritten.program()?.clone());
    }
    let logs = program
        .used_maps()
        .iter()
        .filter_map(|id| program.maps.get(id.index()))
        .any(|map| map.name == Messages::MAP);
    ensure!(
        logs || !args.log,
        "{}: `{}` does not use aya-log, so --log has nothing to follow",
        path.display(),
        program.name
    );

    let contents = args.maps.as_deref().map(|path| read_entries(&program, path)).transpose()?;

    let mode = mode(args, &interface)?;
    let problems = match mode {
        Some(Mode::Offload) => diagnose::before_offload(&path, &program, &profile, logs)?,
        _ => Vec::new(),
    };
    let mut request = LoadRequest::new(&program, &source);
    request.object = Object::is_elf(&object).then_some(&object);
    (request.mode, request.force) = (mode, args.force);
    (request.contents, request.keep_maps) = (contents.as_ref(), args.keep_maps);
    let loaded = xdpfit_loader::load(&interface, &request).inspect_err(|error| {
        if device::is_refusal(error) {
            diagnose::after_refusal(&path, &program, &problems, error);
        }
    })?;

    diagnose::after_offload(&problems);
    // No built-in program writes or transmits, and finding that out would take longer than the load.
    if BuiltIn::find(&source).is_none() {
        diagnose::warn_of_veth(&program, &interface, loaded.attachment.mode());
    }
    Ok((interface, loaded))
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

fn xdp_program(selection: &Selection, path: &Path, object: &[u8]) -> Result<Program> {
    let mut programs = selection.programs_in(path, object)?;
    programs.retain(|program| program.kind == ProgramKind::Xdp);
    let names: Vec<_> = programs.iter().map(|program| format!("`{}`", program.name)).collect();
    match programs.len() {
        0 => bail!("{}: this is a TC program; attach it with `tc filter add`", path.display()),
        1 => Ok(programs.remove(0)),
        _ => bail!(
            "{}: there are several programs; choose one of {} with --prog",
            path.display(),
            names.join(", ")
        ),
    }
}

/// The entries as they are written, since one of zeros must overwrite what a kept map has.
fn read_entries(program: &Program, path: &Path) -> Result<Contents> {
    let shape = r#"expected {"map name": [{"key": "HEX", "value": "HEX"}]}"#;
    let text = input::read_text(path)?;
    let read = || {
        let contents = serde_json::from_str(&text).context(shape)?;
        Maps::new(&program.maps)?.fill(&contents)?;
        anyhow::Ok(contents)
    };
    read().with_context(|| path.display().to_string())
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
    } else if !loaded.unpinned.is_empty() {
        let maps = loaded.unpinned.join("`, `");
        let when = if loaded.attachment.mode() == Mode::Offload {
            "in offload mode"
        } else {
            "when maps are kept, or filled from the object"
        };
        warning(format_args!(
            "the pinning of `{maps}` is ignored {when}: no pin was made, and none that exists was used\n\
             help: reach the maps with `xdpfit map`, and keep them across loads with --keep-maps"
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
    for old in &loaded.replaced {
        text += &format!(", replacing {} (id {})", old.name(), old.id());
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

/// Follows the successor too if that logs, since a change of rules may replace the filter.
fn follow_messages(interface: &str, mut program_id: u32) -> Result<()> {
    device::stop_on_signal()?;
    let mut messages = Messages::open(program_id)?;
    note("following its messages; Ctrl-C stops that, and leaves the program attached");
    loop {
        for message in messages.wait(LOG_PERIOD) {
            writeln!(stdout(), "{}", safe(&message))?;
        }
        match Interface::find(interface) {
            Ok(interface) if interface.runs(program_id) => {}
            Ok(interface) => {
                match interface.attachments()?.iter().find(|new| new.map(Messages::MAP).is_some()) {
                    Some(new) => (messages, program_id) = (Messages::open(new.id())?, new.id()),
                    None => break,
                }
            }
            Err(Error::NoSuchInterface { .. }) => break,
            Err(error) => return Err(error.into()),
        }
    }
    note(format_args!("the program is no longer attached to {interface}"));
    Ok(())
}
