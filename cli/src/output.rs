//! Tables for people, and JSON for programs.

use std::{
    fmt::Display,
    io::{ErrorKind, Write},
};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

impl Format {
    pub fn render(self, value: &(impl Serialize + Display)) -> Result<String> {
        Ok(match self {
            Self::Table => printable(&value.to_string()),
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
        })
    }

    pub fn print(self, value: &(impl Serialize + Display)) -> Result<()> {
        write(&self.render(value)?)
    }
}

/// Replaces control characters. Statuses and errors quote pods' logs, which must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() && it != '\n', "\u{fffd}")
}

/// Writes to standard output, and ends the program quietly if the reader has closed the pipe, as `head` does.
pub fn write(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(141),
        outcome => Ok(outcome?),
    }
}

/// Formats rows in aligned columns. Returns an empty string if there are no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns(header.map(String::from).into(), rows.into_iter().map(Vec::from))
}

/// Does as [`table`] does, when the columns are not known beforehand.
pub fn columns(header: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = [header].into_iter().chain(rows).collect();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{:width$}   ", cell.replace('\n', " ")));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().filter(|_| rows.len() > 1).map(line).collect()
}

/// Formats a number, or a dash if it is not known.
pub fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".into(), |value| format!("{value:.decimals$}"))
}

pub fn count(number: i32, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_neither_breaks_a_row_nor_drives_the_terminal() {
        let text = table(["A", "B"], [["één".into(), "x\ny\u{1b}[2J".into()]]);
        assert_eq!(Format::Table.render(&text).unwrap(), "A     B\néén   x y\u{fffd}[2J\n");
    }
}
