//! `xdpfit explain`.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use xdpfit_nfp::Profile;
use xdpfit_offload::{Effect, Guide, Rule};

use crate::cli::common::options::Format;
use crate::cli::common::output::{print_json, stdout};
use crate::cli::common::status::Status;
use crate::cli::report::budget;

const WIDTH: usize = 100;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  xdpfit explain E0101\n  xdpfit explain                           List every code"
)]
pub(crate) struct Args {
    /// Codes, such as E0101 [default: list them all]
    #[arg(value_name = "CODE")]
    codes: Vec<String>,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
}

/// What there is to say of one code.
#[derive(Serialize)]
pub(crate) struct Topic {
    pub(crate) code: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) why: &'static str,
    pub(crate) fix: &'static str,
    c: Option<&'static str>,
    rust: Option<&'static str>,
    /// The subcommand that gives the code.
    command: &'static str,
    /// The options under which the examples are refused and accepted.
    options: Vec<String>,
    refused: String,
    mended: String,
}

impl Topic {
    /// Every code, in order.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let mut topics = Vec::from_iter(Guide::all().map(Self::from_guide).chain(Self::of_budgets()));
        topics.sort_by_key(|topic| topic.code);
        topics.into_iter()
    }

    fn from_guide(guide: &'static Guide) -> Self {
        let (profile, usual) = (guide.example_profile(), Profile::default());
        let target = (profile.name != usual.name).then(|| format!("--target={}", profile.name));
        let code_store =
            (profile.code_store != usual.code_store).then(|| format!("--code-store={}", profile.code_store));
        Self {
            code: &guide.code,
            summary: &guide.summary,
            why: &guide.why,
            fix: &guide.fix,
            c: guide.c.as_deref(),
            rust: guide.rust.as_deref(),
            command: "check",
            options: target.into_iter().chain(code_store).collect(),
            refused: guide.faulty_example(),
            mended: guide.mended_example(),
        }
    }

    /// A budget is a shorter code store, and is met in the same ways.
    fn of_budgets() -> [Self; 3] {
        let guide = Rule::CodeStore.guide();
        let over_limit = Self {
            code: budget::OVER_LIMIT,
            summary: "a program that is longer than `--max-insns`",
            why: "The driver's image, with its exit code and padding, has more words than the option allows.",
            options: vec![format!("--max-insns={}", guide.example_profile().code_store)],
            ..Self::from_guide(guide)
        };
        let grew = Self {
            code: budget::GREW,
            summary: "a program that has grown since the baseline",
            why: "The driver's image has grown by more than `--tolerance` percent since `--save-baseline` recorded it. \
                  In the example, the baseline was saved from the fixed program. If the growth is meant, save it again.",
            options: vec!["--baseline=sizes.json".to_owned()],
            ..Self::from_guide(guide)
        };
        let too_slow = Self {
            code: budget::TOO_SLOW,
            summary: "a program that carries fewer packets than `--min-rate`",
            why: "The model of the card gives a lower rate than `xdpfit rate --min-rate` asks for: on the capture if \
                  there is one, and otherwise for the slowest packet. Fewer words on that path mean fewer cycles.",
            fix: "see the worst path's lines with `xdpfit rate`, and shorten it with `xdpfit opt`",
            command: "rate",
            options: ["--engines=1", "--min-rate=3.36M"].map(str::to_owned).into(),
            ..Self::from_guide(guide)
        };
        [over_limit, grew, too_slow]
    }

    fn write(&self, out: &mut impl Write) -> Result<()> {
        writeln!(out, "{}: {}\n\n{}\n", self.code, self.summary, wrap(self.why))?;
        let advice = [("Fix", Some(self.fix)), ("In C", self.c), ("In Rust", self.rust)];
        for (label, text) in advice.into_iter().filter_map(|(label, text)| Some((label, text?))) {
            writeln!(out, "{}", wrap(&format!("{label}: {text}")))?;
        }
        let outcome = match Rule::from_code(self.code).map(Rule::effect) {
            _ if self.code.starts_with('W') => "Warned of",
            Some(Effect::WrongCode) => "Refused by `check`, as the driver translates it wrongly",
            Some(Effect::Crash) => "Refused by `check`, as it crashes the kernel",
            _ => "Refused",
        };
        let command =
            [&[format!("xdpfit {} example.bpf", self.command)], &self.options[..]].concat().join(" ");
        for (heading, example) in [(outcome, &self.refused), ("Fixed", &self.mended)] {
            writeln!(
                out,
                "\n{heading}:\n\n{}",
                textwrap::indent(textwrap::dedent(example).trim_end(), "    ")
            )?;
        }
        Ok(writeln!(out, "\nTo try one, save it and run `{command}`.")?)
    }
}

fn wrap(text: &str) -> String {
    textwrap::fill(text, textwrap::Options::new(WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation))
}

pub(crate) fn main(args: Args) -> Result<Status> {
    let find = |code: &String| {
        let topic = Topic::all().find(|topic| topic.code.eq_ignore_ascii_case(code.trim()));
        topic.with_context(|| format!("there is no code `{code}`; `xdpfit explain` lists them"))
    };
    let topics: Vec<_> = if args.codes.is_empty() {
        Topic::all().collect()
    } else {
        args.codes.iter().map(find).collect::<Result<_>>()?
    };
    if args.format == Format::Json {
        print_json(&serde_json::json!({"codes": topics}))?;
        return Ok(Status::Success);
    }

    let mut out = BufWriter::new(stdout());
    for (index, topic) in topics.iter().enumerate() {
        if args.codes.is_empty() {
            writeln!(out, "{}  {}", topic.code, topic.summary)?;
        } else {
            write!(out, "{}", if index == 0 { "" } else { "\n\n" })?;
            topic.write(&mut out)?;
        }
    }
    out.flush()?;
    Ok(Status::Success)
}
