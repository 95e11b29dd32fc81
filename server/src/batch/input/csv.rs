//! Delimited text with a header.

use std::io::Read;

use anyhow::{Result, bail, ensure};
use gleaner_table::{Error, Reader};

use crate::batch::{
    columns::Columns,
    json,
    row::{Fields, NOT_UTF8, Row, Rows, find_column},
};

pub(super) fn rows<'a>(text: impl Read + 'a, columns: Columns) -> Result<Rows<'a>> {
    let column = columns.text;
    let reader = match Reader::new(text, |names| find_column(names.iter().map(String::as_str), column).is_some()) {
        Err(error @ Error::NoHeader(_)) => {
            bail!("it has no header with a column {column:?}; {error}. Name the column with --column")
        }
        Err(error @ Error::UnclearHeader { .. }) => {
            bail!("it has no clear header with a column {column:?}: {error}. Or name another column with --column")
        }
        reader => reader?,
    };
    let is_unnamed: Vec<_> = reader.names.iter().map(String::is_empty).collect();
    let named = |(index, name): (usize, &String)| match name.as_str() {
        "" => format!("column_{}", index + 1),
        name => name.to_owned(),
    };
    let names: Vec<_> = reader.names.iter().enumerate().map(named).collect();
    let used = columns.used(names.iter().map(String::as_str));
    if let Some(name) = columns.repeated(names.iter().map(String::as_str)) {
        bail!("its header has two columns named {name:?}");
    }
    ensure!(
        names.iter().zip(&used).all(|(name, used)| !used || !name.contains('\u{fffd}')),
        "in its header, {NOT_UTF8}"
    );

    let fields = move |cells: &[Vec<u8>]| {
        let present = cells.iter().take(names.len()).enumerate();
        let field = |(index, cell): (usize, &Vec<u8>)| {
            let text = || std::str::from_utf8(cell).map(json::string).map_err(|_| NOT_UTF8);
            Ok((names[index].clone(), if used[index] { text()? } else { "null".into() }))
        };
        let present = present.filter(|(index, cell)| !(is_unnamed[*index] && cell.is_empty()));
        present.map(field).collect::<Result<_, String>>().map(Fields)
    };
    Ok(Box::new(reader.map(move |row| {
        let gleaner_table::Row { line, cells, fault } = row?;
        let size = cells.iter().map(Vec::len).sum();
        Ok(Row::new(line, size, fault.map_or_else(|| fields(&cells), |fault| Err(fault.to_string()))))
    })))
}
