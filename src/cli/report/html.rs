//! What the HTML pages share. Each is one file, with no scripts and nothing to fetch.

use std::io::{self, Write};

use super::batch::Unreadable;
use super::table::{Column, Table};
use crate::cli::common::terminal::safe;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#;

pub(crate) fn escape(text: &str) -> String {
    html_escape::encode_quoted_attribute(&safe(text)).into_owned()
}

/// Everything up to the heading, and the files that are missing from the page.
pub(crate) fn write_start(out: &mut impl Write, title: &str, unreadable: &[Unreadable]) -> io::Result<()> {
    let style = include_str!("page.css");
    writeln!(out, "{HEAD}\n<title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>")?;
    unreadable
        .iter()
        .try_for_each(|file| writeln!(out, r#"<p class="problem">{}</p>"#, escape(&file.message)))
}

pub(crate) fn write_table(out: &mut impl Write, table: &Table) -> io::Result<()> {
    let class = |column: &Column| if column.is_number() { r#" class="number""# } else { "" };
    write!(out, r#"<div class="scroll"><table><tr>"#)?;
    for column in &table.columns {
        write!(out, "<th{}>{}</th>", class(column), column.heading())?;
    }
    for row in &table.rows {
        write!(out, "</tr>\n<tr>")?;
        for (cell, column) in row.iter().zip(&table.columns) {
            write!(out, "<td{}>{}</td>", class(column), escape(cell))?;
        }
    }
    writeln!(out, "</tr></table></div>")
}
