//! Completion for shells, and for kubectl, which asks a plugin's helper for the candidates.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

use crate::output;

/// This directive tells kubectl not to offer file names as well.
const NO_FILES: &str = ":4";

pub fn script(shell: Shell, mut command: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gleaner", &mut script);
    output::write(&String::from_utf8_lossy(&script))
}

/// Prints the completions for a command line whose last word is the one being typed.
pub fn candidates(words: &[String], mut root: Command) -> Result<()> {
    root.build();
    let (typed, before) = words.split_last().map_or(("", words), |(typed, before)| (typed, before));
    let command = before.iter().fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    let commands = command.get_subcommands().filter(|it| !it.is_hide_set()).map(|it| it.get_name().to_owned());
    let flags = command
        .get_arguments()
        .filter(|_| typed.starts_with('-'))
        .filter_map(|it| Some(format!("--{}", it.get_long()?)));
    let lines: String = commands.chain(flags).filter(|it| it.starts_with(typed)).map(|it| it + "\n").collect();
    output::write(&format!("{lines}{}\n", if lines.is_empty() { ":0" } else { NO_FILES }))
}
