//! Recognises a training step in one line of a log, or in one redraw of a progress bar.

use std::{
    hash::{DefaultHasher, Hasher},
    sync::LazyLock,
    time::Duration,
};

use regex::{Captures, Regex};

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:expr;)*) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
    )*};
}

patterns! {
    ANSI_ESCAPE = r"\x1b\[[0-?]*[ -/]*[@-~]";
    MEGATRON = r"iteration +([0-9]+)/ *[0-9]+ \|";
    /// torchtitan's validation line differs from its training line only by a leading word.
    TORCHTITAN = r"(?<validation>validate )?step: +(?<step>[0-9]+) +loss: ";
    TRAINER_METRICS = r"\{'loss': [^{}]*'learning_rate': ";
    /// Lightning draws this in place of tqdm if Rich is installed.
    RICH_BAR = r"Epoch [0-9]+(?:/-?[0-9]+)? [^0-9]*([0-9]+)/(?:[0-9]+|--) +[0-9:]+ •";
    /// Only these units match, since bars that count bytes, examples, files or epochs have others.
    TQDM_BAR = &r"(?x)
        (?: (?:[0-9]+%)? (?:\|[^|]*\|)? \x20 (?<step>[0-9]+) / (?:(?<length>[0-9]+)|\?) | (?:^|\x20) (?<count>[0-9]+) UNIT )
        \x20\[ (?<elapsed>[0-9:]+) (?:<[0-9:?]+)? ,\x20+ [0-9.?]+ (?:UNIT/s|s/UNIT[,\]])"
        .replace("UNIT", r"\x20?(?:it|iters?|iterations?|steps?|batch|batches|updates?)");
    /// Launchers put a prefix such as `[rank0]:` before each line.
    LAUNCHER_PREFIX = r"^\s*(?:\[[^\]]*\]:?\s*|\([^)]*\)\s*)*";
    TRAINING_LABEL = r"(?i-u)train|epoch|\bep\b|step|iter|batch|loss|tuning|update";
    OTHER_LABEL = r"(?ix-u)
        \b(?: val | valid | validat[a-z]+ | eval | evaluat[a-z]+ | test | testing | dev | sanity | predict[a-z]*
            | inference | sampling | generating | (?:down|up)?loading | fetching | saving | writing | map | filter
            | tokeni[sz][a-z]+ | (?:pre)?processing | preparing | caching | packing | skipping | finding )\b
        | ^\s*epochs?[\s:]*$";
}

/// Tells one sequence of step numbers from the others in a log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Custom,
    Megatron,
    Torchtitan,
    /// Transformers' Trainer prints its metrics every `logging_steps`, with no step number.
    TrainerMetrics,
    RichBar,
    Tqdm {
        /// The label is a hash of the bar's description without its numbers, if it has one.
        label: Option<u64>,
        length: Option<u64>,
    },
}

/// Holds what one line or redraw says of training.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoggedStep {
    pub format: Format,
    pub step: Option<u64>,
    /// The bar has run for this long, in whole seconds.
    pub elapsed: Option<Duration>,
}

impl Format {
    /// Returns true if both formats belong to one sequence. Epochs can differ a little in length, but bars with no
    /// description have only their length to tell them apart.
    pub fn continues(self, earlier: Self) -> bool {
        match (self, earlier) {
            (Self::Tqdm { label: Some(a), length: Some(new) }, Self::Tqdm { label: Some(b), length: Some(old) }) => {
                a == b && new.abs_diff(old) <= old / 10
            }
            _ => self == earlier,
        }
    }

    pub fn length(self) -> Option<u64> {
        if let Self::Tqdm { length, .. } = self { length } else { None }
    }
}

/// Returns the step that a line reports. If there is a `pattern`, only that is tried, and its first
/// group is the step number.
pub fn recognise(line: &str, pattern: Option<&Regex>) -> Option<LoggedStep> {
    let line = &*ANSI_ESCAPE.replace_all(line, "");
    let numbered = |format, step| LoggedStep { format, step: Some(step), elapsed: None };
    let first_group = |pattern: &Regex, format| Some(numbered(format, step_number(pattern.captures(line)?.get(1)?)?));
    if let Some(pattern) = pattern {
        return first_group(pattern, Format::Custom);
    }
    let torchtitan = || {
        let groups = TORCHTITAN.captures(line).filter(|groups| groups.name("validation").is_none())?;
        Some(numbered(Format::Torchtitan, number(&groups, "step")?))
    };
    let metrics = LoggedStep { format: Format::TrainerMetrics, step: None, elapsed: None };
    first_group(&MEGATRON, Format::Megatron)
        .or_else(torchtitan)
        .or_else(|| tqdm(line))
        .or_else(|| first_group(&RICH_BAR, Format::RichBar))
        .or_else(|| TRAINER_METRICS.is_match(line).then_some(metrics))
}

fn tqdm(line: &str) -> Option<LoggedStep> {
    let groups = TQDM_BAR.captures(line)?;
    let before = &line[..groups.get(0)?.start()];
    let description = LAUNCHER_PREFIX.replace(before, "");
    let is_other = OTHER_LABEL.is_match(before) || OTHER_LABEL.is_match(&description);
    if is_other || !(description.is_empty() || TRAINING_LABEL.is_match(&description)) {
        return None;
    }
    let label = (!description.is_empty()).then(|| hash_letters(&description));
    let add_field = |sum: u64, field: &str| sum.checked_mul(60)?.checked_add(field.parse().ok()?);
    Some(LoggedStep {
        format: Format::Tqdm { label, length: number(&groups, "length") },
        step: Some(number(&groups, "step").or_else(|| number(&groups, "count"))?),
        elapsed: groups["elapsed"].split(':').try_fold(0, add_field).map(Duration::from_secs),
    })
}

/// Hashes a description without its numbers, since it often holds the epoch or the loss.
fn hash_letters(description: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    description.bytes().filter(u8::is_ascii_alphabetic).for_each(|letter| hasher.write_u8(letter));
    hasher.finish()
}

/// Parses a step number. A user's capture group may include padding and thousands separators.
fn step_number(group: regex::Match) -> Option<u64> {
    group.as_str().replace([',', '_', ' '], "").parse().ok()
}

fn number(groups: &Captures, name: &str) -> Option<u64> {
    groups.name(name)?.as_str().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_step_in_each_frameworks_line() {
        for line in [
            " 12%|█▏        | 120/1000 [00:30<03:40,  4.00it/s]",
            " 12%|#2        | 120/1000 [1:00:30<7:03:40, 30.25s/it, loss=0.3]\x1b[A",
            " 12% 120/1000 [00:30<03:40,  4.00it/s]",
            "120it [00:30,  4.00it/s]",
            "Training: 120batch [00:30,  4.00batch/s]",
            "[rank3]: 12%|\x1b[32m█▏        \x1b[0m| 120/1000 [00:30<03:40,  4.00it/s]",
            "Epoch 3:  12%|█▏        | 120/1000 [00:30<03:40,  4.00it/s, v_num=0, val_loss=0.4]",
            "Epoch 3: |          | 120/? [00:30<00:00,  4.00it/s, v_num=0]",
            "Epoch 3/9  ━━╸━━━━━━━━━━━━ 120/1000 0:00:30 • 0:03:40 4.00it/s v_num: 0.000",
            " [2026-01-02 03:04:05.678901] iteration      120/    1000 | consumed samples:         3840 |",
            "[rank0]:[titan] 2026-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: 120  \x1b[32mloss:  7.12345  ",
        ] {
            assert_eq!(recognise(line, None).and_then(|report| report.step), Some(120), "{line}");
        }
    }

    #[test]
    fn ignores_what_is_not_training() {
        let labels = [
            "Validation DataLoader 0",
            "Sanity Checking DataLoader 0",
            "Testing",
            "Predicting",
            "Epoch 3 [val]",
            "[Eval] step",
            "Epoch",
            "Loading checkpoint shards",
            "Loading weights",
            "Fetching 4 files",
            "Resolving data files",
            "Tokenizing train dataset",
            "Finding best initial lr",
        ];
        let bars = labels.map(|label| format!("{label}:  50%|█████     | 2/4 [00:01<00:01,  2.00it/s]"));
        let others = [
            "Map:  50%|█████     | 500/1000 [00:01<00:01, 500.00 examples/s]",
            " 50%|█████     | 500/1000 [00:01<00:01, 500B/s]",
            " 50%|█████     | 2.50G/5.00G [00:10<00:10, 250MB/s]",
            " 50%|█████     | 5/10 [10:00<10:00, 120.00s/epoch]",
            " 50%|█████     | 5/10 [00:10<00:10,  2.00s/item]",
            " 50%|█████     | 500/10",
            "\x1b[33mvalidate step: 120  \x1b[32mloss:  7.1234",
            " validation loss at iteration 120 | lm loss value: 7.1E+00 |",
            "Evaluating iter 10/100",
            "{'eval_loss': 0.5, 'eval_runtime': 3.0, 'epoch': 1.0}",
        ];
        for line in bars.iter().map(String::as_str).chain(others) {
            assert_eq!(recognise(line, None), None, "{line}");
        }
    }

    #[test]
    fn uses_only_the_users_pattern() {
        let pattern = Regex::new(r"update (\S+) done").unwrap();
        let lines = ["update \x1b[1m1,200\x1b[0m done", "update x done", "120it [00:30,  4.00it/s]"];
        let steps = lines.map(|line| recognise(line, Some(&pattern)).and_then(|report| report.step));
        assert_eq!(steps, [Some(1200), None, None]);
    }
}
