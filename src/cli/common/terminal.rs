//! Messages and progress on standard error, and text that is safe to show.
//!
//! Names and source lines come from files that anyone may have written, so they must not be able to
//! move the cursor, or to reorder what is displayed.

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

/// Writes text that is already safe, and a newline. If standard error is gone there is nobody to tell.
pub(crate) fn show(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Writes a message of one or more lines, made safe.
pub(crate) fn note(message: impl Display) {
    show(message.to_string().lines().map(safe).collect::<Vec<_>>().join("\n"));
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
