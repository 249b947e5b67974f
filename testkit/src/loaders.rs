//! Other people's loaders, as the reference for the objects that we write.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use aya::Ebpf;
use aya::programs::Program;

use crate::{read, root, skip};

/// Where Debian's `golang-github-cilium-ebpf-dev` puts its source.
const GO_PATH: &str = "/usr/share/gocode";

/// A library or tool that loads objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is named after its project")]
pub enum Loader {
    Libbpf,
    Iproute2,
    Aya,
    Cilium,
}

/// Whether to skip a test that uses the loaders.
pub fn are_missing() -> bool {
    skip::without_root()
        || ["bpftool", "ip", "go"].into_iter().any(skip::without_tool)
        || skip::without_file(&format!("{GO_PATH}/src/github.com/cilium/ebpf"))
}

/// Panics unless every loader takes the object.
pub fn check_all(object: &Path) {
    for loader in Loader::ALL {
        loader.load(object).unwrap_or_else(|why| panic!("{loader:?} refuses {}: {why}", object.display()));
    }
}

impl Loader {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Libbpf, Self::Iproute2, Self::Aya, Self::Cilium];

    /// Loads the object into the kernel, and unloads it. iproute2 attaches its first XDP program, to a device in a
    /// new namespace; the others load every program.
    pub fn load(self, object: &Path) -> Result<(), String> {
        match self {
            Self::Libbpf => in_new_namespaces(r#"bpftool prog loadall "$0" /sys/fs/bpf/all"#, &[object]),
            Self::Iproute2 => {
                let programs =
                    xdpfit_bpf::Object::parse(&read(object)).map_err(|error| error.to_string())?.programs;
                let first = programs.iter().find(|program| program.kind == xdpfit_bpf::ProgramKind::Xdp);
                let script = r#"ip link add one type veth peer name two
                    ip link set dev one xdpgeneric obj "$0" program "$1""#;
                in_new_namespaces(script, &[object, first.ok_or("it has no XDP program")?.name.as_ref()])
            }
            Self::Aya => load_with_aya(object).map_err(|error| format!("{error:?}")),
            Self::Cilium => in_new_namespaces(r#""$1" "$0""#, &[object, cilium_loader()]),
        }
    }
}

fn load_with_aya(object: &Path) -> Result<(), Box<dyn std::error::Error>> {
    for (_, program) in Ebpf::load(&read(object))?.programs_mut() {
        match program {
            Program::Xdp(program) => program.load()?,
            Program::SchedClassifier(program) => program.load()?,
            _ => {}
        }
    }
    Ok(())
}

/// Whatever the script pins or attaches ends with it.
fn in_new_namespaces(script: &str, arguments: &[&Path]) -> Result<(), String> {
    let script = format!("mount -t bpf bpf /sys/fs/bpf\n{script}");
    succeed(Command::new("unshare").args(["--net", "--mount", "sh", "-ec", &script]).args(arguments))
}

fn succeed(command: &mut Command) -> Result<(), String> {
    let output = command.output().map_err(|error| error.to_string())?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

/// Builds `cilium_load.go`, once for each process. Go's cache makes that quick after the first time.
fn cilium_loader() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| {
        let binary = std::env::current_exe().expect("a test has a path").with_extension("cilium");
        let mut go = Command::new("go");
        go.envs([("GOPATH", GO_PATH), ("GO111MODULE", "off"), ("CGO_ENABLED", "0")]);
        go.env("GOCACHE", binary.with_file_name("go-cache"));
        succeed(go.args(["build", "-o"]).arg(&binary).arg(root().join("testkit/cilium_load.go"))).unwrap();
        binary
    })
}
