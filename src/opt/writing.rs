//! The new file, in the format of the old.

use std::collections::BTreeSet;

use xdpfit_bpf::{Code, MapId, ObjectError};
use xdpfit_offload::rewrite::Optimized;

use super::{Error, Job};
use crate::{ObjectFile, Program};

fn unwritable(reason: impl ToString) -> ObjectError {
    ObjectError::Unwritable(reason.to_string())
}

impl Job<'_> {
    /// The maps in which an earlier rewrite has laid out the original ones. They stay as they are.
    pub(super) fn maps_of_earlier_ports(&self) -> Result<BTreeSet<MapId>, Error> {
        Ok(BTreeSet::new())
    }

    pub(super) fn write(&self, optimized: &Optimized, _left_out: &[String]) -> Result<ObjectFile, Error> {
        let (name, results) = (
            self.file.name(),
            Vec::from_iter(optimized.programs.iter().map(|result| result.program.clone())),
        );
        let is_bytecode = || Code::decode(self.file.bytes()).is_ok_and(|code| code == self.programs[0].code);
        let written = match &self.editor {
            Some(editor) => ObjectFile::parse(name, &editor.write(&results, &results[0].maps)?),
            None if is_bytecode() => {
                ObjectFile::from_bytecode(name, &results[0].code.encode().map_err(unwritable)?)
            }
            None => ObjectFile::from_text(name, &results[0].to_string()),
        };
        let written =
            written.map_err(|error| unwritable(format_args!("it cannot be read back: {}", error.kind)))?;
        check_linked(&written, &results)?;
        Ok(match &results[..] {
            [only] if written.programs().len() > 1 => written.select(&only.name).map_err(unwritable)?,
            _ => written,
        })
    }
}

/// Makes sure that the new file, linked as a loader will link it, holds the programs that were verified.
fn check_linked(written: &ObjectFile, results: &[Program]) -> Result<(), ObjectError> {
    for result in results {
        let is_same = |linked: &Program| {
            (&linked.name, &linked.code, &linked.maps) == (&result.name, &result.code, &result.maps)
        };
        if !written.programs().iter().any(is_same) {
            return Err(unwritable(format_args!("`{}` does not link as it was written", result.name)));
        }
    }
    Ok(())
}
