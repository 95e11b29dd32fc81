//! The command line of a template's main container. One that a shell runs is a single word, and so is never matched.

use super::{Template, literal};

impl Template {
    /// Returns the main container's command and then its arguments.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        let main = self.spec.containers.first().into_iter();
        main.flat_map(|main| main.command.iter().chain(&main.args).flatten()).map(String::as_str)
    }

    /// Returns true if the first word is this program, in any folder.
    pub fn runs(&self, program: &str) -> bool {
        self.words().next().is_some_and(|first| first.rsplit('/').next() == Some(program))
    }

    pub fn has_flag(&self, name: &str) -> bool {
        self.words().any(|word| word.strip_prefix("--").and_then(|flag| flag.split('=').next()) == Some(name))
    }

    /// Adds a flag to the main container. It is joined by `=`, so that a value that starts with a dash is still a
    /// value.
    pub fn flag(&mut self, name: &str, value: impl ToString) {
        self.argument(&format!("--{name}={}", value.to_string()));
    }

    /// Adds a flag unless the template has it already.
    pub fn default_flag(&mut self, name: &str, value: impl ToString) {
        if !self.has_flag(name) {
            self.flag(name, value);
        }
    }

    pub fn argument(&mut self, word: &str) {
        self.main().args.get_or_insert_default().push(literal(word));
    }

    /// Adds an argument directly after the first word that equals `subcommand`.
    pub fn argument_after(&mut self, subcommand: &str, word: &str) {
        let main = self.main();
        let mut lists = main.command.iter_mut().chain(&mut main.args);
        if let Some((place, list)) = lists.find_map(|list| Some((list.iter().position(|it| it == subcommand)?, list))) {
            list.insert(place + 1, literal(word));
        }
    }
}
