fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["inference.proto"], ["proto"])?;
    let raw = [".inference.ModelInferRequest.raw_input_contents", ".inference.ModelInferResponse.raw_output_contents"];
    Ok(tonic_prost_build::configure().build_client(false).bytes(raw[0]).bytes(raw[1]).compile_fds(files)?)
}
