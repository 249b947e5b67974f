//! Tables for the terminal and for Markdown. Cells are plain text, and are escaped here.

use crate::cli::common::output;
use crate::cli::common::terminal::safe;

/// A column's heading, of one or two lines, and its alignment.
#[derive(Clone, Copy)]
pub(crate) enum Column {
    Text(&'static str),
    Number(&'static str),
}

impl Column {
    pub(crate) fn heading(self) -> &'static str {
        let (Self::Text(heading) | Self::Number(heading)) = self;
        heading
    }

    pub(crate) fn is_number(self) -> bool {
        matches!(self, Self::Number(_))
    }
}

pub(crate) struct Table {
    /// Those with numbers stand together.
    pub(crate) columns: Vec<Column>,
    pub(crate) rows: Vec<Vec<String>>,
}

impl Table {
    pub(crate) fn text(&self) -> String {
        let first = self.columns.iter().position(|column| column.is_number()).unwrap_or(0);
        let numbers = first..first + self.columns.iter().filter(|column| column.is_number()).count();
        let line = |index| {
            Vec::from_iter(
                self.columns
                    .iter()
                    .map(|column| column.heading().rsplit('\n').nth(index).unwrap_or("").to_owned()),
            )
        };
        let mut lines =
            [line(1), line(0)].into_iter().filter(|cells| cells.iter().any(|cell| !cell.is_empty()));
        let top = lines.next().unwrap_or_default();
        output::table(top, numbers, Vec::from_iter(lines).iter().chain(&self.rows)).trim_end().to_owned()
    }

    pub(crate) fn markdown(&self) -> String {
        let headings = self.columns.iter().map(|column| column.heading().replace('\n', " ")).collect();
        let rule = self
            .columns
            .iter()
            .map(|column| if column.is_number() { "--:" } else { "---" }.to_owned())
            .collect();
        let rows = self.rows.iter().map(|row| row.iter().map(|cell| markdown(cell)).collect());
        let lines = [headings, rule]
            .into_iter()
            .chain(rows)
            .map(|cells: Vec<_>| format!("| {} |", cells.join(" | ")));
        Vec::from_iter(lines).join("\n")
    }
}

/// `text` on one line, such that Markdown shows it as it is.
pub(crate) fn markdown(text: &str) -> String {
    let characters = Vec::from_iter(safe(text).chars());
    let is_word = |index: usize| characters.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (index, &character) in characters.iter().enumerate() {
        match character {
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '&' => escaped.push_str("&amp;"),
            // Inside a word it has no meaning, and names are easier to search for without the backslash.
            '_' if is_word(index.wrapping_sub(1)) && is_word(index + 1) => escaped.push('_'),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' | '@' => {
                escaped.extend(['\\', character])
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// A figure, or a dash where there is none.
pub(crate) fn figure(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// `part` as a whole percentage of `whole`. Only what is exactly the whole shows as 100%.
pub(crate) fn percent(part: u32, whole: usize) -> String {
    let exact = 100.0 * f64::from(part) / whole as f64;
    let shown = if exact > 100.0 {
        exact.round().max(101.0)
    } else if exact < 100.0 {
        exact.round().min(99.0)
    } else {
        exact
    };
    format!("{shown}%")
}
