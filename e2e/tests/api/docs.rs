//! Every block of YAML in the docs, and every example.

use std::path::Path;

use anyhow::{Context, Result, bail};
use gleaner_e2e::{cluster::Namespace, process::run};

#[test]
fn every_manifest_is_accepted() -> Result<()> {
    crate::with_crds(|| check_all(Namespace("default"), &gleaner_e2e::repository()))
}

fn check_all(namespace: Namespace, repository: &Path) -> Result<()> {
    // The chart makes this one.
    namespace.apply(
        "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: gleaner-borrower}, value: -1}",
    )?;
    namespace.kubectl("apply --dry-run=server --recursive --filename examples/")?;
    let mut manifests = 0;
    let [top, docs, guides] = ["", "docs", "docs/guides"].map(|folder| repository.join(folder).read_dir());
    for entry in top?.chain(docs?).chain(guides?) {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let page = std::fs::read_to_string(&path)?;
        for (block, _) in page.split("```yaml\n").skip(1).filter_map(|rest| rest.split_once("```")) {
            manifests += check(namespace, block).with_context(|| format!("in {}:\n{block}", path.display()))?;
        }
    }
    assert!(manifests >= 10, "only {manifests} manifests were found");
    Ok(())
}

/// Validates a block of YAML, and returns how many manifests it has.
fn check(namespace: Namespace, block: &str) -> Result<usize> {
    match block.lines().next().unwrap_or_default() {
        "# values.yaml" => run("helm", &["template", "charts/gleaner", "--values", "-"], block).map(|_| 0),
        first if first.starts_with("apiVersion:") => {
            let applied = run("kubectl", &["-n", namespace.0, "apply", "--dry-run=server", "--filename", "-"], block)?;
            Ok(applied.lines().count())
        }
        _ => bail!("a block of YAML must be a whole manifest, or start with # values.yaml"),
    }
}
