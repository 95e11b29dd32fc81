//! What the commands do with no cluster.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
};

use serde_json::{Value, json};

fn run(program: &str, arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(program).args(arguments).env_clear().output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn gleaner(arguments: &[&str]) -> Result<String, String> {
    run(env!("CARGO_BIN_EXE_gleaner"), arguments)
}

/// Starts a server that answers each request by its request line, and returns its URL.
fn serve(answer: fn(&str) -> String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://user:hunter2@{}/prefix", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            _ = write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{}", answer(&head[0]));
        }
    });
    url
}

#[test]
fn the_plugin_has_its_own_name_and_shells_complete_commands() {
    assert!(
        run(env!("CARGO_BIN_EXE_kubectl-gleaner"), &["top", "--help"]).unwrap().contains("Usage: kubectl gleaner top")
    );
    assert_eq!(gleaner(&["candidates", "--", "-n", "a", "report", "--pe"]).unwrap(), "--period\n:4\n");
    for shell in ["bash", "zsh", "fish"] {
        assert!(gleaner(&["completion", shell]).unwrap().contains("doctor"), "{shell}");
    }
}

#[test]
fn bad_input_is_named() {
    for (arguments, cause) in [
        (&["-n", "a", "doctor"][..], "no cluster"),
        (&["top", "--kubeconfig", "/no/such/file"], "/no/such/file"),
        (&["explain", "minilm"], "KIND/NAME"),
        (&["explain", "pod", "a"], "the kinds are"),
        (&["explain", "gon/a,b=c"], "not an object's name"),
        (&["simulate", "/no/\u{1b}[2J"], "cannot read /no/\u{fffd}[2J"),
        (&["report", "--period", "5s"], "at least a minute"),
        (&["report", "--price-per-kwh", "0,25"], "a plain number"),
        (&["report", "--price-per-gpu-hour", "-1"], "not negative"),
        (&["report", "--prometheus", "localhost:9090"], "must start with http"),
    ] {
        let error = gleaner(arguments).unwrap_err();
        assert!(error.contains(cause), "{arguments:?}: {error}");
    }
}

#[test]
fn a_report_keeps_the_urls_prefix_and_leaves_unknown_figures_empty() {
    let url = serve(|request| {
        assert!(request.starts_with("GET /prefix/api/v1/query"), "{request}");
        let series = |value: &str, name: &str| json!({"metric": {"inference_namespace": name}, "value": [0, value]});
        let result = match request {
            _ if request.contains("vector") => vec![series("0.0167", "")],
            _ if request.contains("service_gpu_energy") => vec![series("2", "a"), series("3", "b"), series("NaN", "c")],
            _ if request.contains("stock_window") => vec![series("0", "b")],
            _ => Vec::new(),
        };
        json!({"status": "success", "data": {"result": result}}).to_string()
    });
    let report = |format| gleaner(&["report", "--period", "1d", "-o", format, "--prometheus", &url]).unwrap();
    let all: Value = report("json").parse().unwrap();
    assert_eq!(all["total"]["gpuKwh"], 5.0);
    assert!(all["namespaces"]["b"]["measuredSavingPercent"].is_null() && all["total"]["onlineCoreHours"].is_null());
    assert!(report("table").contains("data for only 1 minute of these 24 hours (under 0.1%)"));
}

#[test]
fn a_report_refuses_a_source_with_nothing_to_say_and_hides_its_password() {
    let empty = serve(|_| r#"{"status": "success", "data": {"result": []}}"#.into());
    for (url, cause) in [(empty, "no metric of Gleaner's"), (serve(|_| "<html>".into()), "not from Prometheus")] {
        let error = gleaner(&["report", "--prometheus", &url]).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
