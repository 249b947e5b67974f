//! Messages and progress on standard error, and text that is safe to show.
//!
//! Names and source lines come from files that anyone may have written, so they must not be able to
//! move the cursor, to reorder what is displayed, or to start a line of their own.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// `text` on one line, with tabs as spaces and other control characters as escapes.
pub(crate) fn safe(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        match c {
            '\t' => shown.push_str("    "),
            _ if is_unsafe(c) => shown.extend(c.escape_default()),
            _ => shown.push(c),
        }
    }
    shown.into()
}

/// `text` with a backslash wherever a CI runner would see a command: `::` at the start of a line, or `##[`.
pub(crate) fn inert(text: &str) -> String {
    // A diagnostic has `::: FILE` before a second excerpt, which is no command.
    let is_command = |line: &str| line.starts_with("::") && !line.starts_with(":::");
    let lines = text.split_inclusive('\n').map(|line| match is_command(line.trim_start()) {
        true => line.replacen("::", r"\::", 1),
        false => line.to_owned(),
    });
    lines.collect::<String>().replace("##[", r"##\[")
}

/// Writes text that is already safe, and a newline. If standard error is gone there is nobody to tell.
pub(crate) fn show(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", inert(&text.to_string()));
}

/// Writes a message, made safe. It goes on to another line only for a `help: ` or a `note: `. Any other line break
/// comes from a name, and is shown as an escape.
pub(crate) fn note(message: impl Display) {
    let mut shown = String::new();
    for (index, line) in message.to_string().trim_end().split('\n').enumerate() {
        if index > 0 {
            shown += if line.starts_with("help: ") || line.starts_with("note: ") { "\n" } else { r"\n" };
        }
        shown += &safe(line);
    }
    show(shown);
}

pub(crate) fn warning(message: impl Display) {
    note(format_args!("warning: {message}"));
}

pub(crate) fn error(message: impl Display) {
    note(format_args!("error: {message}"));
}

/// A bar that counts to `total`, drawn only on a terminal and cleared when dropped. `counter` is an
/// indicatif template such as `{pos}/{len} files`.
pub(crate) fn progress_bar(total: u64, counter: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counter}, {{eta}} left"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
