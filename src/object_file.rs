//! Reading the programs that everything else works on.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use xdpfit_bpf::{CodeError, Object, ObjectError, Program, TextError};
use xdpfit_loader::BuiltIn;
use xdpfit_offload::view::{Layout, LayoutError};

/// A file's bytes, and the XDP and TC programs in it. There is at least one.
///
/// ```
/// use xdpfit::ObjectFile;
///
/// let object = ObjectFile::open("tests/corpus/objects/nat44.v3.o")?;
/// assert_eq!(object.program()?.kind, xdpfit::bpf::ProgramKind::Xdp);
///
/// let error = object.select("main").unwrap_err();
/// assert!(error.to_string().contains("nat44.v3.o: there is no XDP or TC program `main`"));
/// # Ok::<(), xdpfit::ReadError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ObjectFile {
    name: String,
    bytes: Vec<u8>,
    programs: Vec<Program>,
}

/// Why a file gives no program.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {kind}")]
#[non_exhaustive]
pub struct ReadError {
    /// The file's name.
    pub file: String,
    /// What is wrong with it.
    pub kind: ReadErrorKind,
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadErrorKind {
    /// It cannot be opened or read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is not a usable BPF object.
    #[error(transparent)]
    Object(#[from] ObjectError),
    /// It is not valid BPF text.
    #[error(transparent)]
    Text(#[from] TextError),
    /// It is not valid bytecode.
    #[error(transparent)]
    Bytecode(#[from] CodeError),
    /// Its record of ported maps cannot be read.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// It has no program for any hook.
    #[error("there is no XDP or TC program; put the entry function in a section such as `xdp`")]
    NoProgram,
    /// Its programs are all for other hooks.
    #[error("there is no XDP or TC program; `{name}` is in section `{section}`")]
    OtherHook {
        /// The first of them.
        name: String,
        /// Its section.
        section: String,
    },
    /// It lacks the program that was asked for.
    #[error("there is no XDP or TC program `{wanted}`, only {}", quoted(known))]
    NoSuchProgram {
        /// The name that was given.
        wanted: String,
        /// The names that it has.
        known: Vec<String>,
    },
    /// One program is needed, and it has these.
    #[error("there are several programs; choose one of {}", quoted(.0))]
    SeveralPrograms(Vec<String>),
}

impl ReadError {
    fn new(file: &str, kind: impl Into<ReadErrorKind>) -> Self {
        Self { file: file.to_owned(), kind: kind.into() }
    }
}

fn quoted(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("`{name}`"))).join(", ")
}

impl ObjectFile {
    /// Reads an ELF object from clang or aya.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let (name, mut bytes) = (path.as_ref().display().to_string(), Vec::new());
        // One byte past the limit is enough to have it refused.
        let read =
            File::open(path).and_then(|file| file.take(Object::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| ReadError::new(&name, error))?;
        Self::parse(&name, &bytes)
    }

    /// An ELF object that is already in memory. Messages call it `name`.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, ReadError> {
        let object = Object::parse(bytes).map_err(|error| ReadError::new(name, error))?;
        if object.programs.is_empty() {
            let other = object.other_programs.into_iter().next();
            let other = other.map(|(name, section)| ReadErrorKind::OtherHook { name, section });
            return Err(ReadError::new(name, other.unwrap_or(ReadErrorKind::NoProgram)));
        }
        Ok(Self::new(name, bytes, object.programs))
    }

    /// One program in the C-like syntax of the kernel's listings.
    pub fn from_text(name: &str, text: &str) -> Result<Self, ReadError> {
        let program = text.parse().map_err(|error: TextError| ReadError::new(name, error))?;
        Ok(Self::new(name, text.as_bytes(), vec![program]))
    }

    /// Plain XDP bytecode, with no maps. The program is named after the file.
    pub fn from_bytecode(name: &str, bytes: &[u8]) -> Result<Self, ReadError> {
        let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
        let program = Program::from_bytecode(&stem, bytes).map_err(|error| ReadError::new(name, error))?;
        Ok(Self::new(name, bytes, vec![program]))
    }

    /// A program that ships with xdpfit, such as `filter` or `checksum_loop.v2`.
    pub fn built_in(name: &str) -> Option<Self> {
        let (program, build) = BuiltIn::find(name)?;
        Self::parse(name, program.object(build)).ok()
    }

    fn new(name: &str, bytes: &[u8], programs: Vec<Program>) -> Self {
        Self { name: name.to_owned(), bytes: bytes.to_vec(), programs }
    }

    /// Keeps only the program with this function name or, failing that, those in the section of this name.
    pub fn select(mut self, wanted: &str) -> Result<Self, ReadError> {
        let known = self.program_names();
        let is_function = known.iter().any(|name| name == wanted);
        self.programs.retain(|program| wanted == if is_function { &program.name } else { &program.section });
        if self.programs.is_empty() {
            let kind = ReadErrorKind::NoSuchProgram { wanted: wanted.to_owned(), known };
            return Err(ReadError::new(&self.name, kind));
        }
        Ok(self)
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The whole file, whichever programs are selected.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The programs, each linked as libbpf would link it.
    pub fn programs(&self) -> &[Program] {
        &self.programs
    }

    /// As [`Self::programs`], giving up the rest.
    pub fn into_programs(self) -> Vec<Program> {
        self.programs
    }

    /// The only program. Where there are several, [`Self::select`] one first.
    pub fn program(&self) -> Result<&Program, ReadError> {
        match &self.programs[..] {
            [program] => Ok(program),
            _ => Err(ReadError::new(&self.name, ReadErrorKind::SeveralPrograms(self.program_names()))),
        }
    }

    /// How `opt` has ported its maps and split its programs. For any other file it is empty.
    pub fn layout(&self) -> Result<Layout, ReadError> {
        Layout::of_file(&self.bytes).map_err(|error| ReadError::new(&self.name, error))
    }

    fn program_names(&self) -> Vec<String> {
        self.programs.iter().map(|program| program.name.clone()).collect()
    }
}
