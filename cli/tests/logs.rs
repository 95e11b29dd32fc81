//! `gleaner logs`, against a double of the API server.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

fn pod(name: &str, container_id: Option<&str>) -> Value {
    let status = json!({
        "name": "server", "containerID": container_id, "image": "", "imageID": "", "ready": true, "restartCount": 0,
    });
    let containers = json!([{"name": "server"}, {"name": "sidecar"}]);
    json!({"metadata": {"name": name}, "spec": {"containers": containers}, "status": {"containerStatuses": [status]}})
}

/// Returns the status and the body for a request. The pod `b` starts after the first list of pods, and by then many
/// others have finished.
fn answer(request: &str, lists: &mut u32) -> (u16, Vec<u8>) {
    let has = |part| request.contains(part);
    let json = |code, value: Value| (code, value.to_string().into_bytes());
    if has("/onlineinferences/web") {
        json(200, json!({"metadata": {"name": "web"}, "spec": {"slo": [], "cpu": {}}}))
    } else if has("/pods?") && has("online-inference%3Dweb") && has("role%21%3Drouter") {
        *lists += 1;
        let mut pods = vec![pod("a", Some("1")), pod("b", (*lists > 1).then_some("2"))];
        if *lists > 1 {
            let finished =
                |index: u32| json!({"metadata": {"name": format!("old-{index}")}, "status": {"phase": "Succeeded"}});
            pods.extend((0..60).map(finished));
        }
        json(200, json!({"metadata": {}, "items": pods}))
    } else if has("/pods/a/log") && has("container=server") {
        (200, b"one\ncaf\xe9\nunfinished".into())
    } else if has("/pods/b/log") && has("follow=true") {
        (200, b"late\n".into())
    } else {
        json(400, json!({"status": "Failure", "code": 400, "message": "it is waiting to start"}))
    }
}

fn logs() -> Command {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gleaner"));
    command.env_clear().args(["logs", "gon/web", "--server", &format!("http://{}", listener.local_addr().unwrap())]);
    std::thread::spawn(move || {
        let mut lists = 0;
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let (code, body) = answer(&head[0], &mut lists);
            _ = write!(stream, "HTTP/1.1 {code} \r\nconnection: close\r\n\r\n").and_then(|()| stream.write_all(&body));
        }
    });
    command
}

#[test]
fn each_line_has_its_pods_name_and_a_pod_with_no_log_hides_no_other() {
    let output = logs().output().unwrap();
    assert_eq!(
        String::from_utf8(output.stderr).unwrap(),
        "warning: cannot read the log of b: it is waiting to start\n"
    );
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "[a] one\n[a] caf\u{fffd}\n[a] unfinished\n");
    assert!(output.status.success());
}

#[test]
fn following_takes_up_a_pod_that_starts_later_and_repeats_no_log() {
    let mut child = logs().arg("--follow").stdout(Stdio::piped()).spawn().unwrap();
    let lines: Vec<_> = BufReader::new(child.stdout.take().unwrap()).lines().take(4).map_while(Result::ok).collect();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(lines, ["[a] one", "[a] caf\u{fffd}", "[a] unfinished", "[b] late"]);
}
