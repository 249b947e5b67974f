//! The image in address order, under the source lines and BPF instructions that each word comes from.

use std::collections::BTreeSet;

use xdpfit_bpf::{Program, Slot};
use xdpfit_nfp::{Profile, gnu};
use xdpfit_nfp_jit::Compiled;

use crate::cli::common::terminal::safe;

pub(super) fn text(program: &Program, compiled: &Compiled, profile: &Profile) -> String {
    let mut lines = vec![format!("; {}", safe(&program.name))];
    // An instruction that has no words of its own is shown once, before the next one that has.
    let mut placed: BTreeSet<Slot> = compiled.origins.iter().filter_map(|origin| origin.slot).collect();
    let (mut last_slot, mut last_line) = (None, None);
    for ((word, origin), address) in
        compiled.image.words().iter().zip(&compiled.origins).zip(profile.start.0..)
    {
        let slot = origin.slot.filter(|_| origin.slot != last_slot);
        if origin.slot.is_none() && last_slot.is_some() {
            lines.push("; entry, exit or padding".to_owned());
            last_line = None;
        }
        last_slot = origin.slot;
        if let Some(slot) = slot {
            let earlier = program.code.range(program.function_at(slot).slots.start..slot).rev();
            let absorbed: Vec<Slot> =
                earlier.map(|(slot, _)| slot).take_while(|&slot| placed.insert(slot)).collect();
            for slot in absorbed.into_iter().rev().chain([slot]) {
                let source = program.line_at(slot);
                let place = source.map(|source| (&source.file, source.line));
                if let Some(source) = source.filter(|_| std::mem::replace(&mut last_line, place) != place) {
                    let file = source.file.rsplit('/').next().unwrap_or_default();
                    lines.push(
                        format!("; {}:{}: {}", safe(file), source.line, safe(source.text.trim()))
                            .trim_end()
                            .to_owned(),
                    );
                }
                lines.push(format!(
                    "{:>8}: {}",
                    slot.0,
                    safe(&program.describe(program.code[slot]).to_string())
                ));
            }
        }
        lines.push(format!("{:>16}  {}", format!(".{address}"), gnu::disassemble(*word)));
    }
    lines.join("\n") + "\n"
}
