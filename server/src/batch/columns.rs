//! Which of the input's columns a job reads and keeps, and which it adds.

use std::collections::HashSet;

use super::{Options, row::find_column};
use crate::model::Task;

#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub text: &'a str,
    pub query: Option<&'a str>,
    /// If the list is empty, every column is kept.
    pub keep: &'a [String],
    /// The results have these names.
    pub gained: &'static [&'static str],
}

impl<'a> Columns<'a> {
    pub fn of(options: &'a Options) -> Self {
        let task = options.model.task;
        Self {
            text: &options.column,
            query: (task == Task::Reranking).then_some(&options.query_column),
            keep: &options.keep,
            gained: match task {
                Task::Embedding => &["embedding"],
                Task::Reranking => &["score"],
                _ => &["label", "score"],
            },
        }
    }

    /// Returns the indexes of the columns that the model reads.
    pub fn read<'n>(&self, names: impl Iterator<Item = &'n str> + Clone) -> Vec<usize> {
        std::iter::once(self.text).chain(self.query).filter_map(|column| find_column(names.clone(), column)).collect()
    }

    /// Returns the indexes of the columns that are copied to the output, in order.
    pub fn kept<'n>(&self, names: impl Iterator<Item = &'n str> + Clone) -> Vec<usize> {
        let named: Vec<_> = self.keep.iter().filter_map(|column| find_column(names.clone(), column)).collect();
        (0..names.count()).filter(|index| self.keep.is_empty() || named.contains(index)).collect()
    }

    /// Returns whether each column is read or kept. The others cannot spoil a row.
    pub fn used<'n>(&self, names: impl Iterator<Item = &'n str> + Clone) -> Vec<bool> {
        let mut used = vec![false; names.clone().count()];
        self.read(names.clone()).into_iter().chain(self.kept(names)).for_each(|index| used[index] = true);
        used
    }

    /// Returns the name of a used column that occurs twice, if there is one.
    pub fn repeated<'n>(&self, names: impl Iterator<Item = &'n str> + Clone) -> Option<&'n str> {
        let mut seen = HashSet::new();
        let used = self.used(names.clone());
        names.zip(used).find_map(|(name, is_used)| {
            let is_repeat = seen.contains(name);
            seen.extend(is_used.then_some(name));
            (is_repeat && !name.is_empty()).then_some(name)
        })
    }

    /// Returns true if a result has this name. Letter case does not count, since it does not in Spark and DuckDB.
    pub fn is_gained(&self, name: &str) -> bool {
        self.gained.iter().any(|gained| gained.eq_ignore_ascii_case(name))
    }

    /// Returns a kept column's name in the output. One whose name a result needs, such as a true `label`, is kept as
    /// `input_label`.
    pub fn output_name<'n>(&self, name: &str, names: impl Iterator<Item = &'n str> + Clone) -> String {
        let mut name = name.to_owned();
        if self.is_gained(&name) {
            while names.clone().any(|taken| taken == name) {
                name.insert_str(0, "input_");
            }
        }
        name
    }
}
