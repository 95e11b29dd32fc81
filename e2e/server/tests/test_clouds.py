"""Jobs on Cloud Storage, and workload identity on Google's cloud and on AWS. Every endpoint is on loopback."""

import contextlib
import hashlib
import http.server
import json
import ssl
import subprocess
import threading
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest
from test_batch import command, succeed, write_rows
from test_batch_integrity import short_rows, start

from support.process import run, wait_until

DATE = "Tue, 01 Jan 2030 00:00:00 GMT"


@contextlib.contextmanager
def serving(answer, tls=None):
    """Yields the address of a server. `answer` gets a request and its body, and returns status, headers and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle_any(self):
            status, headers, body = answer(self, self.rfile.read(int(self.headers.get("content-length", 0))))
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def certificate(folder):
    """The files of a certificate for loopback, and of its key."""
    files = folder / "certificate.pem", folder / "key.pem"
    line = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    line += f" -addext basicConstraints=critical,CA:FALSE -out {files[0]} -keyout {files[1]}"
    subprocess.run(line.split(), check=True, capture_output=True)
    return files


class CloudStorage:
    """A bucket named data, and GKE's metadata server.

    No emulator has the XML API that object_store speaks (github.com/fsouza/fake-gcs-server/issues/331), so this follows
    cloud.google.com/storage/docs/xml-api/reference-headers and /put-object.
    """

    def __init__(self):
        self.objects, self.tokens, self.lock = {}, set(), threading.Lock()
        self.before_put = lambda _: None
        self.put, self.get = self.objects.__setitem__, self.objects.get

    def answer(self, request, body):
        url = urlsplit(request.path)
        if url.path == "/computeMetadata/v1/instance/service-accounts/default/token":
            token = b'{"access_token": "of-the-pod", "expires_in": 3600, "token_type": "Bearer"}'
            return (200, {}, token) if request.headers["Metadata-Flavor"] == "Google" else (403, {}, b"")
        if not request.headers["Authorization"]:
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        self.tokens.add(request.headers["Authorization"].removeprefix("Bearer "))
        name = unquote(url.path).removeprefix("/data").removeprefix("/")
        if request.command == "PUT":
            self.before_put(name)
        with self.lock:
            return self.act(request, name, body) if name else self.list(**dict(parse_qsl(url.query)))

    def describe(self, name):
        tag = f'"{hashlib.md5(self.objects[name]).hexdigest()}"'
        return {"ETag": tag, "Last-Modified": DATE, "x-goog-generation": 1}

    def act(self, request, name, body):
        if request.command == "PUT":
            if request.headers["x-goog-if-generation-match"] == "0" and name in self.objects:
                return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
            self.objects[name] = body
            return 200, self.describe(name), b""
        if name not in self.objects:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        content, headers = self.objects[name], self.describe(name)
        if request.command == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if request.headers["If-Match"] not in (None, headers["ETag"]):
            return 412, {}, b""
        if not request.headers["Range"]:
            return 200, headers, content
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]

    def list(self, prefix="", **query):
        names = sorted(it for it in self.objects if it.startswith(prefix) and it > query.get("continuation-token", ""))
        page = "".join(
            f"<Contents><Key>{escape(name)}</Key><LastModified>2030-01-01T00:00:00.000Z</LastModified>"
            f"<ETag>{self.describe(name)['ETag']}</ETag><Size>{len(self.objects[name])}</Size></Contents>"
            for name in names[:5]
        )
        page += f"<NextContinuationToken>{escape(names[4])}</NextContinuationToken>" if names[5:] else ""
        return 200, {}, f"<ListBucketResult>{page}</ListBucketResult>".encode()


@pytest.fixture
def gcs(tmp_path):
    bucket = CloudStorage()
    with serving(bucket.answer) as address:
        # A home of its own hides any credentials that gcloud has saved.
        bucket.variables = {"HOME": str(tmp_path), "GCE_METADATA_HOST": address, "GCE_METADATA_IP": address}
        bucket.variables |= {f"GLEANER_{it}_ENDPOINT": f"http://{address}" for it in ("MODEL", "INPUT", "OUTPUT")}
        yield bucket


def check_a_whole_job(root, store, tiny, tmp_path):
    """A job whose model, input and output are under `root` answers each row once, and mends its output."""
    for file in tiny.iterdir():
        store.put(f"model/{file.name}", file.read_bytes())
    store.put("in/lang=en us/a.jsonl", write_rows(tmp_path / "in.jsonl", short_rows(6)).read_bytes())
    arguments = (f"{root}/model", f"{root}/in", f"{root}/out", "--cache", tmp_path, "--rows-per-part", 2)
    parts = [f"out/part-000000-0000000{index}.jsonl" for index in range(3)]

    def work():
        log = succeed(*arguments, "--shards", 2, "--run", "first", **store.variables).stderr
        rows = [json.loads(line) for part in parts for line in store.get(part).splitlines()]
        assert [(row["id"], row["lang"]) for row in rows] == [(index, "en us") for index in range(6)]
        assert json.loads(store.get("out/_SUCCESS")) == {"rows": 6, "rejected": 0}
        return log

    assert "checking shard" not in work()
    for part in parts:
        store.put(part, b"damaged")
    assert "downloading" not in work()
    store.put("in/lang=en us/a.jsonl", b'{"text": "another"}')
    refused = run(*command(*arguments), **store.variables)
    assert refused.returncode == 1 and "another input" in refused.stderr


def test_a_job_runs_on_cloud_storage_with_gkes_workload_identity(gcs, tiny, tmp_path):
    check_a_whole_job("gs://data", gcs, tiny, tmp_path)
    assert gcs.tokens == {"of-the-pod"}


def test_a_secrets_key_is_used_in_place_of_the_shared_credentials(gcs, tiny, tmp_path):
    key = {"private_key": certificate(tmp_path)[1].read_text(), "private_key_id": "1", "client_email": "job@example"}
    variables = {"GLEANER_OUTPUT_GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key), "GOOGLE_BEARER_TOKEN": "shared"}
    succeed(tiny, write_rows(tmp_path / "in.jsonl", short_rows(1)), "gs://data/out", **gcs.variables, **variables)
    assert [token.count(".") for token in gcs.tokens] == [2], "the one token is a JWT that the key has signed"


def test_of_two_jobs_that_claim_a_folder_of_cloud_storage_at_once_one_is_refused(gcs, tiny, tmp_path):
    both, words, claims = threading.Barrier(2, timeout=100), ["one", "two"], []

    def before_put(name):
        # The second claim arrives only once the first job has finished, so that nothing but its condition can stop it.
        if name.endswith("_manifest.json") and both.wait():
            claims.append(wait_until(lambda: gcs.get("out/_SUCCESS") and gcs.get(name), "the first job ends"))

    gcs.before_put = before_put
    sources = [write_rows(tmp_path / f"{word}.jsonl", short_rows(1, word)) for word in words]
    jobs = [start(tiny, source, "gs://data/out", **gcs.variables) for source in sources]
    logs = [job.communicate()[1] for job in jobs]
    codes = [job.returncode for job in jobs]
    assert sorted(codes) == [0, 1] and "another job has taken it" in logs[codes.index(1)]
    assert claims == [gcs.get("out/_manifest.json")]
    assert json.loads(gcs.get("out/part-000000-00000000.jsonl"))["text"] == f"{words[codes.index(0)]} 0"


@pytest.mark.parametrize("identity", ["irsa", "pod-identity"])
def test_requests_to_s3_are_signed_with_the_role_of_the_pod(tiny, tmp_path, identity):
    """The variables are those that github.com/aws/amazon-eks-pod-identity-webhook gives a pod."""
    token, tls = tmp_path / "token", certificate(tmp_path)
    token.write_text("of-the-pod")
    role = {"AccessKeyId": "of-the-role", "SecretAccessKey": "secret", "Expiration": "2100-01-01T00:00:00Z"}

    def answer(request, body):
        if request.headers["Authorization"] == "of-the-pod":
            return 200, {}, json.dumps(role | {"Token": "session"}).encode()
        if "WebIdentityToken=of-the-pod" not in request.path + body.decode():
            return 403, {}, b""
        text = "".join(f"<{name}>{value}</{name}>" for name, value in (role | {"SessionToken": "session"}).items())
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
            text = f"<{tag}>{text}</{tag}>"
        return 200, {}, text.encode()

    signers = set()

    def store(request, _):
        signers.add((request.headers["Authorization"].split("/")[0], request.headers["x-amz-security-token"]))
        return 400, {}, b""

    with serving(answer, tls if identity == "irsa" else None) as address, serving(store) as bucket:
        variables = {"AWS_ENDPOINT_URL": f"http://{bucket}", "SSL_CERT_FILE": str(tls[0])}
        if identity == "irsa":
            variables |= {"AWS_ROLE_ARN": "arn:aws:iam::1:role/job", "AWS_WEB_IDENTITY_TOKEN_FILE": str(token)}
            variables |= {"AWS_ENDPOINT_URL_STS": f"https://{address}"}
        else:
            variables |= {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://{address}/v1/credentials"}
            variables |= {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(token)}
        run(*command(tiny, "s3://data/in", tmp_path / "out"), **variables)
    assert signers == {("AWS4-HMAC-SHA256 Credential=of-the-role", "session")}
