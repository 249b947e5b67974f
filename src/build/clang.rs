//! Compiling C.

use std::env;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;

use xdpfit_loader::Build;

use super::{BuildError, Result, output};

/// Debian's `clang-N` packages give no plain `clang`.
const VERSIONS: RangeInclusive<u32> = 11..=30;

/// A C compiler for BPF.
#[derive(Clone, Debug)]
pub struct Clang {
    program: OsString,
}

impl Clang {
    /// `$CLANG`, or `clang`, or the newest `clang-N` on the search path.
    pub fn find() -> Result<Self> {
        let folders = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        let mut names =
            ["clang".to_owned()].into_iter().chain(VERSIONS.rev().map(|version| format!("clang-{version}")));
        let installed = names.find(|name| folders.iter().any(|folder| folder.join(name).is_file()));
        let missing = "there is no clang\nhelp: on Debian, run `apt-get install clang libbpf-dev`; or set CLANG to its path";
        let program = env::var_os("CLANG").or(installed.map(OsString::from));
        Ok(Self { program: program.ok_or_else(|| BuildError::Tool(missing.to_owned()))? })
    }

    /// The object for `source`, which is relative to the project's `root`. Further flags come from `$BPF_CFLAGS`.
    pub fn compile(&self, root: &Path, source: &Path, build: Build) -> Result<Vec<u8>> {
        let flags = shlex::split(&env::var("BPF_CFLAGS").unwrap_or_default());
        let flags =
            flags.ok_or_else(|| BuildError::Tool("BPF_CFLAGS has an open quotation mark".to_owned()))?;
        let mut clang = Command::new(&self.program);
        clang.args(["-O2", "-g", "-Wall", "-target", "bpfel", &format!("-mcpu={build}")]);
        // Debian keeps <asm/types.h> here, where clang looks only when it compiles for the host.
        clang.args(["-idirafter", &format!("/usr/include/{}-linux-gnu", env::consts::ARCH)]);
        clang.args(flags).args(["-o", "-", "-c"]).arg(Path::new(".").join(source)).current_dir(root);
        output(&mut clang)?.ok_or_else(|| BuildError::NotCompiled(source.display().to_string()))
    }
}
