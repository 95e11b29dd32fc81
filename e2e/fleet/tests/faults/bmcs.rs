//! BMCs on loopback: sushy-tools' emulator, and a mock for the faults that it cannot show.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use anyhow::{Context, Result};
use gleaner_e2e::{eventually, process::run};
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const USERNAME: &str = "lab";
pub const PASSWORD: &str = "lab-password";
const AUTHORIZATION: &str = "Basic bGFiOmxhYi1wYXNzd29yZA==";

pub fn uuid(number: usize) -> String {
    format!("00112233-4455-4677-8899-{number:012}")
}

pub struct Certificate {
    pub file: String,
    key: String,
    folder: TempDir,
}

impl Certificate {
    /// A stock one is its own CA and names no address, as in `constructX509` of openbmc/bmcweb's ssl_key_handler.cpp.
    pub fn stock() -> Result<Self> {
        Self::with("basicConstraints=critical,CA:TRUE", "DNS:testhost")
    }

    pub fn valid() -> Result<Self> {
        Self::with("basicConstraints=CA:FALSE", "IP:127.0.0.1")
    }

    fn with(constraints: &str, name: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let [file, key] = ["crt", "key"].map(|name| folder.path().join(name).display().to_string());
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=testhost \
             -addext {constraints} -addext subjectAltName={name} -keyout {key} -out {file}"
        );
        run("openssl", &Vec::from_iter(arguments.split(' ')), "")?;
        Ok(Self { file, key, folder })
    }

    pub fn fingerprint(&self) -> Result<String> {
        let line = run("openssl", &["x509", "-noout", "-fingerprint", "-sha256", "-in", &self.file], "")?;
        Ok(line.split_once('=').context("no fingerprint")?.1.into())
    }
}

pub struct Emulator {
    process: Child,
    port: u16,
    pub certificate: Certificate,
}

impl Emulator {
    pub fn start(systems: usize) -> Result<Self> {
        let certificate = Certificate::valid()?;
        let folder = certificate.folder.path();
        let system = |number| json!({"uuid": uuid(number), "name": uuid(number), "power_state": "On", "nics": []});
        // The settings are Python.
        let settings = format!(
            "import bcrypt\nopen('users', 'w').write('{USERNAME}:' + bcrypt.hashpw(b'{PASSWORD}', bcrypt.gensalt(4)).decode())
SUSHY_EMULATOR_AUTH_FILE = 'users'\nSUSHY_EMULATOR_STATE_DIR = '{}'\nSUSHY_EMULATOR_FAKE_SYSTEMS = {}",
            folder.display(),
            Value::from_iter((0..systems).map(system))
        );
        fs::write(folder.join("settings"), settings)?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let mut command = Command::new(std::env::var("GLEANER_CACHE")? + "/python-redfish/bin/sushy-emulator");
        command.args(["--fake", "--interface", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["--ssl-certificate", &certificate.file, "--ssl-key", &certificate.key]);
        command.arg("--config").arg(folder.join("settings")).current_dir(folder);
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let emulator = Self { process: process.context("`make test-power` installs sushy-tools")?, port, certificate };
        eventually("the emulator answers", || emulator.is_powered(0))?;
        Ok(emulator)
    }

    pub fn url(&self, number: usize) -> String {
        format!("https://127.0.0.1:{}/redfish/v1/Systems/{}", self.port, uuid(number))
    }

    pub fn is_powered(&self, number: usize) -> Result<bool> {
        let login = format!("{USERNAME}:{PASSWORD}");
        let arguments = ["--silent", "--fail", "--user", &login, "--cacert", &self.certificate.file, &self.url(number)];
        Ok(run("curl", &arguments, "")?.parse::<Value>()?["PowerState"] != "Off")
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        _ = (self.process.kill(), self.process.wait());
    }
}

#[derive(Clone, Default)]
pub struct System {
    pub uuid: String,
    pub is_off: bool,
    /// Each request is left unanswered for as long as this is set.
    pub hangs: bool,
    pub is_busy: bool,
    pub requests: usize,
    pub refused_logins: usize,
    pub resets: Vec<String>,
}

/// The mock's systems are keyed by the last part of their URL. It serves until the process ends.
#[derive(Clone)]
pub struct Mock {
    port: u16,
    systems: Arc<Mutex<BTreeMap<String, System>>>,
}

impl Mock {
    pub fn start(certificate: &Certificate) -> Result<Self> {
        let chain = vec![CertificateDer::from_pem_file(&certificate.file)?];
        #[expect(deprecated, reason = "the workspace builds only ring")]
        let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        let tls = Arc::new(builder.with_single_cert(chain, PrivateKeyDer::from_pem_file(&certificate.key)?)?);
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mock = Self { port: listener.local_addr()?.port(), systems: Arc::default() };
        let server = mock.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (server, tls) = (server.clone(), tls.clone());
                thread::spawn(move || server.serve(stream, tls));
            }
        });
        Ok(mock)
    }

    pub fn url(&self, name: &str) -> String {
        format!("https://127.0.0.1:{}/redfish/v1/Systems/{name}", self.port)
    }

    pub fn systems(&self) -> MutexGuard<'_, BTreeMap<String, System>> {
        self.systems.lock().unwrap()
    }

    pub fn system(&self, name: &str) -> System {
        self.systems()[name].clone()
    }

    fn serve(&self, stream: TcpStream, tls: Arc<ServerConfig>) -> Result<()> {
        let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls)?, stream));
        let head: Vec<_> = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        let mut body = vec![0; header("content-length").map_or(Ok(0), str::parse)?];
        stream.read_exact(&mut body)?;
        let name = head.first().and_then(|line| line.split([' ', '/']).nth(5)).context("no system is named")?;
        let reset = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let answer = self.systems().get_mut(name).context("no such system")?.answer(header("authorization"), &reset);
        let Some((status, reply)) = answer else { return Ok(stream.read_to_end(&mut body).map(drop)?) };
        let reply = reply.to_string();
        let stream = stream.get_mut();
        write!(stream, "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n\r\n{reply}", reply.len())?;
        Ok(stream.flush()?)
    }
}

impl System {
    fn answer(&mut self, authorization: Option<&str>, reset: &Value) -> Option<(u16, Value)> {
        self.requests += 1;
        if self.hangs {
            return None;
        }
        Some(match reset["ResetType"].as_str() {
            _ if authorization != Some(AUTHORIZATION) => {
                self.refused_logins += 1;
                (401, json!({}))
            }
            // An iDRAC answers like this for a while after a power on.
            _ if self.is_busy => {
                let message = json!({"MessageId": "IDRAC.2.8.SYS518", "Message": "Data sources are unavailable."});
                (503, json!({"error": {"@Message.ExtendedInfo": [message]}}))
            }
            Some(kind) => {
                self.resets.push(kind.into());
                self.is_off = kind == "GracefulShutdown";
                (200, json!({}))
            }
            None => (200, json!({"UUID": self.uuid, "PowerState": if self.is_off { "Off" } else { "On" }})),
        })
    }
}
