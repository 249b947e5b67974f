//! The words and cycles of every corpus program, from the driver, `opt` and `jit`, against a snapshot.
//!
//! Any change to the code that is generated shows in `tests/corpus/sizes.txt`. Its head says how to bless it.

use std::fmt::Write;

use xdpfit_nfp::{Image, Profile, Trust};
use xdpfit_testkit::corpus::{self, Entry};
use xdpfit_testkit::differential::simulate;
use xdpfit_testkit::rewritten::{rewrite, with_program};
use xdpfit_testkit::{Case, filetest, nfp_ref, skip};

const HEADER: [&str; 7] = ["program", "driver", "cycles", "opt", "cycles", "jit", "cycles"];
const OPT_CYCLES: usize = 4;

/// The image's words, and the cycles that it takes for all the packets of `case`.
fn measure(case: &Case, image: &Image, trust: Trust) -> [String; 2] {
    let (_, cost) = simulate(case, image, trust).unwrap();
    [image.words().len().to_string(), cost.cycles.to_string()]
}

fn by_driver(entry: &Entry) -> [String; 2] {
    match entry.driver() {
        offload if offload.accepted => {
            measure(&entry.case(), &Image::from_words(offload.image), Trust::Inferred)
        }
        _ => ["-", "-"].map(String::from),
    }
}

fn by_jit(entry: &Entry) -> [String; 2] {
    let case = entry.case();
    let facts = xdpfit_verifier_sim::verify(&case.program, &Default::default()).unwrap();
    let compiled = xdpfit_nfp_jit::compile(&case.program, &facts, &Profile::default(), &Default::default());
    measure(&case, &compiled.unwrap().image, Trust::Settled)
}

/// The words are the model's. The cycles are those of the real driver's image, and so are taken over from
/// the snapshot when nfp-ref is not to be run.
fn by_opt(entries: &[Entry], snapshot: &str) -> Vec<[String; 2]> {
    let optimize = |entry: &Entry| {
        let result = rewrite(&entry.case(), entry.is_refused).unwrap();
        (result.after.size.unwrap().words.to_string(), with_program(&entry.case(), result.program))
    };
    let (words, cases): (Vec<String>, Vec<Case>) = entries.iter().map(optimize).unzip();
    let cycles: Vec<String> = if skip::without_nfp_ref() {
        let recorded = |entry: &Entry| {
            let row = snapshot.lines().find(|row| row.starts_with(&entry.label()));
            row.and_then(|row| row.split_whitespace().nth(OPT_CYCLES)).unwrap_or("?").to_owned()
        };
        entries.iter().map(recorded).collect()
    } else {
        let offloads = nfp_ref::offload_programs(cases.iter().map(|case| &case.program), false);
        let images = offloads.into_iter().map(|offload| Image::from_words(offload.image));
        cases
            .iter()
            .zip(images)
            .map(|(case, image)| measure(case, &image, Trust::Inferred)[1].clone())
            .collect()
    };
    words.into_iter().zip(cycles).map(<[String; 2]>::from).collect()
}

#[test]
fn words_and_cycles_are_those_of_the_snapshot() {
    filetest::each(corpus::folder(), "txt", |snapshot| {
        let entries = corpus::all();
        let mut rows = vec![HEADER.map(String::from).to_vec()];
        for (entry, opt) in entries.iter().zip(by_opt(&entries, &snapshot.expected)) {
            rows.push([&[entry.label()][..], &by_driver(entry), &opt, &by_jit(entry)].concat());
        }
        let mut table = String::new();
        for row in rows {
            write!(table, "{:24}", row[0]).unwrap();
            row[1..].iter().for_each(|cell| write!(table, "{cell:>8}").unwrap());
            table.push('\n');
        }
        snapshot.check(&table)
    });
}
