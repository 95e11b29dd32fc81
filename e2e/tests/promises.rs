use std::fs::read_to_string;

#[test]
fn each_promise_of_the_failure_modes_page_names_a_test_that_exists() {
    let docs = gleaner_e2e::repository().join("docs");
    let page = read_to_string(docs.join("failures.md")).unwrap();
    let (promises, _) = page.split_once("## Stored formats").unwrap();
    let rows: Vec<_> = promises.lines().filter(|line| line.starts_with("| ") && !line.starts_with("| When")).collect();
    assert!(!rows.is_empty());
    for row in rows {
        let (_, links) = row.trim_end_matches(" |").rsplit_once(" | ").unwrap();
        for link in links.split(", ") {
            let (name, file) = link.trim_matches(['[', '`', ')']).split_once("`](").expect(row);
            assert!(read_to_string(docs.join(file)).expect(file).contains(&format!("fn {name}(")), "{link}");
        }
    }
}
