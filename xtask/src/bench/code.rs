//! The quality of the compiler's output. These are counts, and the same on every machine.

use std::fs;

use anyhow::{Context, Result, anyhow};
use xdpfit_nfp::asm::{Source, assemble};
use xdpfit_nfp::sim::Cost;
use xdpfit_nfp::{Image, Profile, Trust};
use xdpfit_nfp_jit::{Options, Pass, ZeroExtension, compile};
use xdpfit_testkit::corpus::{self, Entry};
use xdpfit_testkit::differential::simulate;
use xdpfit_testkit::root;
use xdpfit_verifier_sim::verify;

use super::{chart, geometric_mean, print_table};

/// An image's size, and what it takes for the program's capture.
#[derive(Clone, Copy)]
struct Figures {
    words: usize,
    cost: Cost,
}

impl Figures {
    /// Only an image that gives the kernel's results gets figures.
    fn of(entry: &Entry, image: &Image, trust: Trust) -> Result<Self> {
        let failed = |message| anyhow!("{}: {message}", entry.label());
        let (outcome, cost) = simulate(&entry.case(), image, trust).map_err(failed)?;
        outcome.check(&entry.kernel().on_card()).map_err(failed)?;
        Ok(Self { words: image.words().len(), cost })
    }

    fn compiled(entry: &Entry, options: &Options) -> Result<Self> {
        Self::of(entry, &image_of(entry, options)?, Trust::Settled)
    }

    /// Words and cycles, each as a share of `other`'s.
    fn against(self, other: Self) -> [f64; 2] {
        [self.words as f64 / other.words as f64, self.cost.cycles as f64 / other.cost.cycles as f64]
    }
}

fn image_of(entry: &Entry, options: &Options) -> Result<Image> {
    let program = entry.program();
    let facts = verify(&program, &Default::default())?;
    Ok(compile(&program, &facts, &Profile::default(), options)?.image)
}

/// The instructions that our image executes for its capture, averaged over many rounds of it: the first
/// may fill tables, and so differ from the rest.
pub(super) fn steady_instructions(entry: &Entry) -> Result<u64> {
    const ROUNDS: usize = 100;
    let mut case = entry.case();
    case.packets = vec![case.packets; ROUNDS].concat();
    let (_, cost) = simulate(&case, &image_of(entry, &Options::default())?, Trust::Settled)
        .map_err(anyhow::Error::msg)?;
    Ok(cost.instructions / ROUNDS as u64)
}

/// The v3 builds that the driver accepts, smallest first.
pub(super) fn v3_corpus() -> Vec<Entry> {
    let mut entries: Vec<_> = corpus::accepted().into_iter().filter(|entry| entry.cpu == "v3").collect();
    entries.sort_by_cached_key(|entry| entry.driver().nfp_insns);
    entries
}

fn means(ratios: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|index| geometric_mean(ratios.iter().map(|pair| pair[index])))
}

pub(super) fn against_driver() -> Result<()> {
    let (mut sizes, mut costs, mut ratios, mut twins) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let entries = v3_corpus();
    for entry in &entries {
        let (name, recorded) = (&entry.name, entry.driver());
        let driver = Figures::of(entry, &Image::from_words(recorded.image), Trust::Inferred)?;
        let ours = Figures::compiled(entry, &Options::default())?;
        let unoptimized = Figures::compiled(entry, &Options::unoptimized())?;
        let twin = Figures::compiled(&Entry { cpu: "v2", ..entry.clone() }, &Options::default())?;
        let ([words, cycles], [v2, _]) = (ours.against(driver), twin.against(ours));
        sizes.push(format!(
            "{name} | {} | {} | {} | {} | {words:.2} | {} | {v2:.3}",
            recorded.bpf_insns, driver.words, unoptimized.words, ours.words, twin.words
        ));
        let (driver, ours) = (driver.cost, ours.cost);
        costs.push(format!(
            "{name} | {} | {} | {cycles:.2} | {} | {} | {} | {}",
            driver.cycles, ours.cycles, driver.commands, ours.commands, driver.waits, ours.waits
        ));
        ratios.push([words, cycles]);
        twins.push(v2);
    }
    let [words, cycles] = means(&ratios);
    sizes.push(format!("Geometric mean | | | | | **{words:.3}** | | **{:.3}**", geometric_mean(twins)));
    costs.push(format!("Geometric mean | | | **{cycles:.3}** | | | |"));
    print_table("Words | BPF v3 | Driver | `-O0` | xdpfit | Ratio | xdpfit, v2 | v2 / v3", sizes);
    print_table(
        "Over the capture | Driver's cycles | Ours | Ratio | Driver's commands | Ours | Driver's waits | Ours",
        costs,
    );

    let mut refused = Vec::new();
    for entry in corpus::refused().iter().filter(|entry| entry.cpu != "v2") {
        let words = Figures::compiled(entry, &Options::default())?.words;
        refused.push(format!("{} | {} | {words}", entry.name, entry.program().code.len()));
    }
    print_table("Refused by the driver | BPF | Words", refused);

    let bars: Vec<_> = entries.iter().map(|entry| &*entry.name).zip(ratios).collect();
    chart::draw(&root().join("docs/benchmarks.svg"), &bars)
}

/// The programs of `examples/microcode`, which show how small their jobs can get.
pub(super) fn against_assembly() -> Result<()> {
    let source = |name: &str| {
        let text = fs::read_to_string(root().join("examples/microcode").join(name));
        text.map(|text| Source { name: name.to_owned(), text }).map_err(|error| error.to_string())
    };
    let mut rows = Vec::new();
    for entry in v3_corpus() {
        let Ok(main) = source(&format!("{}.uc", entry.name)) else { continue };
        let image = assemble([main], &Profile::default(), &mut |name, _| source(name)).image;
        let image = image.with_context(|| format!("{}.uc does not assemble", entry.name))?;
        let all = [
            Figures::of(&entry, &Image::from_words(entry.driver().image), Trust::Inferred)?,
            Figures::compiled(&entry, &Options::default())?,
            Figures::of(&entry, &image, Trust::Inferred)?,
        ];
        let cells = [all.map(|one| one.words.to_string()), all.map(|one| one.cost.cycles.to_string())];
        rows.push(format!("{} | {}", entry.name, cells.concat().join(" | ")));
    }
    print_table("Program | Driver's words | `jit` | Assembly | Driver's cycles | `jit` | Assembly", rows);
    Ok(())
}

/// Each pass is left out alone, so the savings overlap and do not add up to that over `-O0`.
pub(super) fn passes() -> Result<()> {
    let entries = v3_corpus();
    let measure = |options: &Options| {
        entries.iter().map(|entry| Figures::compiled(entry, options)).collect::<Result<Vec<_>>>()
    };
    let mut variants = Vec::new();
    for &pass in Pass::ALL {
        let mut options = Options::default();
        options.without.push(pass);
        variants.push((format!("--without {}", pass.name()), options));
    }
    variants.extend([
        ("--zext all".to_owned(), Options::default().with_zero_extension(ZeroExtension::All)),
        ("-O0".to_owned(), Options::unoptimized()),
        ("-O0 --zext all".to_owned(), Options::unoptimized().with_zero_extension(ZeroExtension::All)),
    ]);
    let (best, mut rows) = (measure(&Options::default())?, Vec::new());
    for (flags, options) in variants {
        let ratios: Vec<_> =
            measure(&options)?.iter().zip(&best).map(|(worse, &best)| worse.against(best)).collect();
        let [words, cycles] = means(&ratios).map(|ratio| 100.0 * (ratio - 1.0));
        rows.push(format!("`{flags}` | {words:+.1}% | {cycles:+.1}%"));
    }
    print_table("Against the default, geometric mean | Words | Cycles", rows);
    Ok(())
}
