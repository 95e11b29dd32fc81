//! `gleaner-server` names its flags in its errors. Whoever wrote a manifest knows them as fields.

/// Each of the server's flags is set from this field.
const FIELDS: [(&str, &str); 20] = [
    ("column", "spec.input.column"),
    ("encoding", "spec.input.encoding"),
    ("file", "spec.model.file"),
    ("format", "spec.output.format"),
    ("incremental", "spec.output.incremental"),
    ("input", "spec.input.uri"),
    ("keep", "spec.output.keepColumns"),
    ("matryoshka", "spec.model.matryoshka"),
    ("max-length", "spec.model.maxLength"),
    ("max-rejected", "spec.output.maxRejected"),
    ("model", "spec.model.uri"),
    ("output", "spec.output.uri"),
    ("pooling", "spec.model.pooling"),
    ("precision", "spec.model.precision"),
    ("prompt", "spec.model.prompts"),
    ("prompt-name", "spec.model.promptName"),
    ("query-column", "spec.input.queryColumn"),
    ("rows-per-part", "spec.output.rowsPerPart"),
    ("shards", "spec.shards"),
    ("task", "spec.model.task"),
];

/// Someone who wrote a manifest knows these values, places and remedies by other words.
const PHRASES: [(&str, &str); 9] = [
    ("/mnt/gleaner/", "pvc://"),
    ("run the same command", "run the job again"),
    ("--task embedding", "--task Embedding"),
    ("--task text-classification", "--task TextClassification"),
    ("--task reranking", "--task Reranking"),
    ("--task image-classification", "--task ImageClassification"),
    ("--task tensors", "--task Tensors"),
    ("--format jsonl", "--format JSONL"),
    ("--prompt NAME=TEXT", "--prompt"),
];

/// Returns one of the server's messages with fields in place of flags.
pub fn in_place_of_flags(message: &str) -> String {
    let message = PHRASES.iter().fold(message.to_owned(), |message, (flag, field)| message.replace(flag, field));
    let word = |word: &str| {
        let flag = word.strip_prefix("--")?;
        let (name, rest) =
            flag.split_at(flag.find(|it: char| !it.is_ascii_lowercase() && it != '-').unwrap_or(flag.len()));
        FIELDS.iter().find(|(flag, _)| *flag == name).map(|(_, field)| format!("{field}{rest}"))
    };
    message.split(' ').map(|it| word(it).unwrap_or_else(|| it.into())).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_become_fields_and_other_text_stays() {
        let cases = [
            ("/mnt/gleaner/data/out is full; run the same command", "pvc://data/out is full; run the job again"),
            ("check --model, or use --file", "check spec.model.uri, or use spec.model.file"),
            (
                "--prompt-name does not apply to --task tensors",
                "spec.model.promptName does not apply to spec.model.task Tensors",
            ),
            ("no models--file in a--model, --models or --other", "no models--file in a--model, --models or --other"),
        ];
        cases.into_iter().for_each(|(said, shown)| assert_eq!(in_place_of_flags(said), shown));
    }

    #[test]
    fn every_field_exists() {
        let definitions = gleaner_crds::manifests::definitions().unwrap();
        let offline = definitions.iter().find(|it| it["spec"]["names"]["kind"] == "OfflineInference").unwrap();
        let root = &offline["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        let missing =
            FIELDS.iter().filter(|(_, it)| it.split('.').fold(root, |at, name| &at["properties"][name]).is_null());
        assert_eq!(Vec::from_iter(missing), [&("", ""); 0]);
    }
}
