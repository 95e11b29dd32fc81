fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["device_plugin.proto", "pod_resources.proto", "lender.proto"], ["proto"])?;
    Ok(tonic_prost_build::compile_fds(files)?)
}
