//! The main table of `size`, and what it shows in words.

use xdpfit_nfp::Profile;

use super::measure::Measured;
use crate::cli::report::table::{Column, Table, figure, percent};

pub(super) fn table(programs: &[Measured], profile: &Profile) -> Table {
    let share = |words: Option<u32>| figure(words.map(|words| percent(words, profile.code_store)));
    let row = |program: &Measured| {
        let Measured { subject, ours, .. } = program;
        vec![
            subject.file.clone(),
            subject.name.clone(),
            if program.alu32 { "on" } else { "off" }.to_owned(),
            program.bpf_insns.to_string(),
            figure(subject.driver_insns),
            share(subject.driver_insns),
            figure(program.opt_insns),
            figure(ours.nfp_insns),
            figure(
                ours.zext_kept
                    .zip(ours.zext_possible)
                    .map(|(kept, possible)| format!("{kept} of {possible}")),
            ),
            figure(program.driver_insns_zext_all),
            figure(ours.nfp_insns_zext_marked),
            figure(ours.nfp_insns_zext_all),
        ]
    };
    let names = ["File", "Program", "alu32"].map(Column::Text);
    let sizes = ["BPF\ninsns", "Driver\nwords", "of code\nstore", "Driver\nafter opt", "jit\nwords"];
    let extension =
        ["Zero-extensions\nneeded", "Driver\nextending all", "jit -O0\nwords", "jit -O0\nextending all"];
    let figures = sizes.into_iter().chain(extension).map(Column::Number);
    Table { columns: names.into_iter().chain(figures).collect(), rows: programs.iter().map(row).collect() }
}

/// The paragraphs under the table.
pub(super) fn remarks(programs: &[Measured], profile: &Profile) -> Vec<String> {
    let legend = format!(
        "A word is an NFP instruction, and the code store holds {}. A card runs the driver's words. Before\n\
         Linux 5.3 the driver zero-extended all 32-bit results, and not only those that need it.",
        profile.code_store
    );
    [Some(legend), zero_extension(programs), unrolling(programs)].into_iter().flatten().collect()
}

/// A figure with every zero-extension and with only the marked ones, summed over programs.
#[derive(Clone, Copy, Default)]
struct Total {
    all: f64,
    marked: f64,
}

impl Total {
    fn plus(self, all: Option<u32>, marked: Option<u32>) -> Option<Self> {
        Some(Self { all: self.all + f64::from(all?), marked: self.marked + f64::from(marked?) })
    }

    fn saving(self) -> f64 {
        100.0 * (self.all - self.marked) / self.all
    }
}

/// This counts the programs that use alu32 and have every figure.
fn zero_extension(programs: &[Measured]) -> Option<String> {
    let add = |[marks, driver, ours]: [Total; 3], program: &Measured| {
        Some([
            marks.plus(program.ours.zext_possible, program.ours.zext_kept)?,
            driver.plus(program.driver_insns_zext_all, program.subject.driver_insns)?,
            ours.plus(program.ours.nfp_insns_zext_all, program.ours.nfp_insns_zext_marked)?,
        ])
    };
    let with_alu32 = programs.iter().filter(|program| program.alu32);
    let [marks, driver, ours] =
        with_alu32.fold(Default::default(), |totals, program| add(totals, program).unwrap_or(totals));
    (marks.all > 0.0).then(|| {
        format!(
            "With alu32, {} of {} zero-extensions are needed. Marks save {:.1}% of the driver's words,\n\
             and {:.1}% of xdpfit's before it optimizes.",
            marks.marked,
            marks.all,
            driver.saving(),
            ours.saving()
        )
    })
}

/// The built-in checksum as a loop, beside its unrolled form.
fn unrolling(programs: &[Measured]) -> Option<String> {
    let describe = |file: &str| {
        let program = programs.iter().find(|program| program.subject.file == file)?;
        Some(format!("{} words (driver: {})", program.ours.nfp_insns?, program.subject.driver_insns?))
    };
    let (as_loop, unrolled) = (describe("checksum_loop.v3")?, describe("checksum_unrolled.v3")?);
    Some(format!("The checksum takes {as_loop} as a loop, and {unrolled} unrolled\nfor 64 bytes."))
}
