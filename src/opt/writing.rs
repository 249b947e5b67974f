//! The new file, in the format of the old.

use std::collections::BTreeSet;

use xdpfit_bpf::{Code, MapDef, MapId, ObjectError};
use xdpfit_offload::rewrite::Layout;

use super::{Error, Job};

use crate::{ObjectFile, Program};

fn unwritable(reason: impl ToString) -> ObjectError {
    ObjectError::Unwritable(reason.to_string())
}

impl Job<'_> {
    /// The maps in which an earlier rewrite has laid out the original ones. They stay as they are.
    pub(super) fn maps_of_earlier_ports(&self) -> Result<BTreeSet<MapId>, Error> {
        let layout = self.earlier_layout()?;
        let is_ported = |def: &MapDef| layout.map_names().any(|name| name == def.name);
        Ok((0..)
            .map(MapId)
            .zip(&self.programs[0].maps)
            .filter(|(_, def)| is_ported(def))
            .map(|(id, _)| id)
            .collect())
    }

    fn earlier_layout(&self) -> Result<Layout, Error> {
        Ok(Layout::of_file(self.file.bytes()).map_err(unwritable)?)
    }

    /// The file with `results` in it, and without the programs that are `left_out`.
    pub(super) fn write_programs(
        &self,
        results: &[Program],
        changes: &Layout,
        left_out: &[String],
    ) -> Result<ObjectFile, Error> {
        let (name, mut layout) = (self.file.name(), self.earlier_layout()?);
        layout.extend(changes.clone());
        let json = (!layout.is_empty()).then(|| layout.to_json());

        let is_bytecode = || Code::decode(self.file.bytes()).is_ok_and(|code| code == self.programs[0].code);
        let written = match &self.editor {
            Some(editor) => {
                let removed = Vec::from_iter(left_out.iter().map(String::as_str));
                let sections = Vec::from_iter(json.iter().map(|json| (Layout::SECTION, json.as_bytes())));
                ObjectFile::parse(name, &editor.rewrite(results, &removed, &sections)?)
            }
            None if is_bytecode() => {
                ObjectFile::from_bytecode(name, &results[0].code.encode().map_err(unwritable)?)
            }
            None => {
                let comment = json.map(|json| format!("{}{json}\n", Layout::COMMENT)).unwrap_or_default();
                ObjectFile::from_text(name, &format!("{}{comment}", results[0]))
            }
        };
        let written =
            written.map_err(|error| unwritable(format_args!("it cannot be read back: {}", error.kind)))?;
        // The editor has checked an ELF object itself.
        if self.editor.is_none() {
            check_linked(&written, results)?;
        }
        Ok(match results {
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
