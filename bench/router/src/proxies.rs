//! The contenders, each one process with one busy thread.

use std::{
    fs,
    net::{SocketAddr, TcpListener, TcpStream},
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tempfile::TempDir;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Router,
    RoundRobin,
    LeastConnections,
}

pub struct Proxy {
    pub address: SocketAddr,
    child: Child,
    _folder: TempDir,
}

impl Proxy {
    pub fn start(kind: Kind, nginx: &Path, backends: &[SocketAddr], target: Duration) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let settings = folder.path().join("settings");
        let mut command;
        if kind == Kind::Router {
            let backend = |address| json!({"pod": address, "address": address, "cores": 1});
            let backends: Vec<_> = backends.iter().map(backend).collect();
            fs::write(
                &settings,
                json!({"version": 1, "backends": backends, "target": format!("{target:?}")}).to_string(),
            )?;
            command = Command::new(std::env::current_exe()?.with_file_name("gleaner-router"));
            command.args([&format!("--listen={address}"), "--metrics-listen=127.0.0.1:0", "--backends-file"]);
        } else {
            fs::write(&settings, nginx_settings(kind, address, backends))?;
            command = Command::new(nginx);
            command.arg("-p").arg(folder.path()).args(["-e", "stderr", "-c"]);
        }
        let mut proxy = Self { address, child: command.arg(settings).spawn()?, _folder: folder };
        while TcpStream::connect(address).is_err() {
            ensure!(proxy.child.try_wait()?.is_none(), "{command:?} has stopped");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(proxy)
    }

    /// Returns the proxy's CPU time in user space and in the kernel, over all its threads.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let seconds = |task: std::io::Result<fs::DirEntry>| {
            let text = fs::read_to_string(task?.path().join("schedstat"))?;
            Ok(text.split(' ').next().context("no time")?.parse::<f64>()? / 1e9)
        };
        fs::read_dir(format!("/proc/{}/task", self.child.id()))?.map(seconds).sum()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Returns an nginx configuration with keep-alive on both sides, and no access log.
fn nginx_settings(kind: Kind, address: SocketAddr, backends: &[SocketAddr]) -> String {
    let servers: String = backends.iter().map(|backend| format!("server {backend};")).collect();
    let method = if kind == Kind::LeastConnections { "least_conn;" } else { "" };
    let folders =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {it};")).concat();
    format!(
        "user root; daemon off; master_process off; pid pid; error_log stderr;
        events {{ worker_connections 1000; }}
        http {{
            access_log off; keepalive_requests 100000000; {folders}
            upstream backends {{ {method} {servers} keepalive 512; keepalive_requests 100000000; }}
            server {{
                listen {address};
                location / {{ proxy_pass http://backends; proxy_http_version 1.1; proxy_set_header Connection ''; }}
            }}
        }}"
    )
}
