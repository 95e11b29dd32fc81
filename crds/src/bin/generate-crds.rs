//! Rewrites the generated manifests under the current folder, which is the repository's root.

fn main() -> anyhow::Result<()> {
    for (path, text) in gleaner_crds::manifests::files()? {
        std::fs::write(&path, text)?;
        println!("{path}");
    }
    Ok(())
}
