//! SeaweedFS, in the lab's network. Workers use its S3 port with a key, and the test its plain file port.

use std::process::{Child, Command, Stdio};

use anyhow::Result;
use gleaner_e2e::{client, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;

const HOST: &str = "10.77.0.1";
pub const ENDPOINT: &str = "http://10.77.0.1:8333";
pub const KEY: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test-key"), ("AWS_SECRET_ACCESS_KEY", "test-secret")];
pub const ACCESS: &str = "endpoint: 'http://10.77.0.1:8333', secretRef: {name: s3}";
pub const SECRET: &str = "
apiVersion: v1
kind: Secret
metadata: {name: s3}
stringData: {AWS_ACCESS_KEY_ID: test-key, AWS_SECRET_ACCESS_KEY: test-secret, AWS_EC2_METADATA_DISABLED: 'true'}
";

pub struct S3 {
    server: Child,
    _folder: TempDir,
}

impl S3 {
    /// Starts the server. The key may write to the bucket `data`, and only read any other.
    pub fn start() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let key = json!({"accessKey": KEY[0].1, "secretKey": KEY[1].1});
        let identity = json!({"name": "test", "credentials": [key], "actions": ["Read", "List", "Write:data"]});
        std::fs::write(folder.path().join("s3.json"), json!({"identities": [identity]}).to_string())?;
        let mut command = Command::new(std::env::var("SEAWEEDFS")? + "/bin/weed");
        command.args(["server", "-dir=.", &format!("-ip={HOST}"), &format!("-ip.bind={HOST}"), "-volume.port=8081"]);
        command.args([
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=16",
            "-volume.max=64",
            "-volume.minFreeSpace=0",
        ]);
        command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        let server = command.current_dir(&folder).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let s3 = Self { server, _folder: folder };
        eventually("SeaweedFS takes files", || s3.write("locked/readme", "Read only."))?;
        Ok(s3)
    }

    pub fn write(&self, path: &str, content: &str) -> Result<()> {
        client::agent().put(url(path)).send(content)?;
        Ok(())
    }

    pub fn read(&self, path: &str) -> Result<String> {
        client::get(&url(path))
    }

    pub fn read_bytes(&self, path: &str) -> Result<Vec<u8>> {
        Ok(client::agent().get(url(path)).call()?.body_mut().read_to_vec()?)
    }

    pub fn remove(&self, path: &str) -> Result<()> {
        client::agent().delete(url(path)).call()?;
        Ok(())
    }

    /// Returns the joined content of the files in this folder whose names start with `prefix`.
    pub fn read_all(&self, folder: &str, prefix: &str) -> Result<String> {
        let request = client::agent().get(url(&format!("{folder}/?limit=10000"))).header("accept", "application/json");
        let listing: Value = request.call()?.body_mut().read_json()?;
        let paths = listing["Entries"].as_array().into_iter().flatten().filter_map(|entry| entry["FullPath"].as_str());
        let paths = paths.filter_map(|path| path.strip_prefix("/buckets/"));
        paths.filter(|path| path.starts_with(&format!("{folder}/{prefix}"))).map(|path| self.read(path)).collect()
    }
}

fn url(path: &str) -> String {
    format!("http://{HOST}:8888/buckets/{path}")
}

impl Drop for S3 {
    fn drop(&mut self) {
        _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
