"""Jobs on SeaweedFS, behind a relay that misbehaves as S3 and networks can."""

import contextlib
import http.client
import http.server
import itertools
import json
import threading

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from conftest import tiny_text_model
from test_batch import command, read, succeed, write_rows
from test_batch_integrity import short_rows, start

from support.process import run


@contextlib.contextmanager
def relay(variables, interfere):
    """Variables that lead through a relay. `interfere` gets each request and a function that passes it on, and returns
    a status and an error code, what that function returned, or None to drop the connection."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))

            def forward():
                upstream = http.client.HTTPConnection(variables["AWS_ENDPOINT_URL"].removeprefix("http://"))
                upstream.request(self.command, self.path, body, dict(self.headers))
                answer = upstream.getresponse()
                return answer.status, answer.getheaders(), answer.read()

            match interfere(self, forward):
                case (status, code):
                    headers, content = [], f"<Error><Code>{code}</Code></Error>".encode()
                case (status, headers, content):
                    pass
                case None:
                    return
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_PUT = do_DELETE = handle_any

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()


def download(client, prefix, folder):
    folder.mkdir()
    pa.fs.copy_files(f"data/{prefix}", str(folder), source_filesystem=client)
    return folder


def test_a_job_goes_on_through_an_outage_and_through_lost_answers(tiny, s3, tmp_path):
    client, variables = s3
    pq.write_table(pa.Table.from_pylist(short_rows(8)), "data/outage-in/lang=en/a.parquet", filesystem=client)
    count, seen = itertools.count(), set()

    def interfere(request, forward):
        if 12 <= next(count) < 19:
            return 503, "SlowDown"
        # The first answer to each kind of request for each object is lost, or cut short, after S3 has acted on it.
        answer, key = forward(), (request.command, request.path)
        if key in seen:
            return answer
        seen.add(key)
        return (*answer[:2], answer[2][:-1]) if request.command == "GET" and "?" not in request.path else None

    with relay(variables, interfere) as relayed:
        flags = ("--rows-per-part", 4, "--format", "parquet", "--cache", tmp_path)
        assert "waiting up to" in succeed(tiny, "s3://data/outage-in", "s3://data/outage", *flags, **relayed).stderr
    table = pq.read_table(download(client, "outage", tmp_path / "out"), columns=["id", "lang"])
    assert table.to_pydict() == {"id": list(range(8)), "lang": ["en"] * 8}


def test_of_two_jobs_that_claim_a_folder_at_once_one_is_refused(tiny, s3, tmp_path):
    client, variables = s3
    both, words = threading.Barrier(2, timeout=100), ["one", "two"]

    def interfere(request, forward):
        if request.command == "PUT" and request.path.endswith("_manifest.json"):
            both.wait()
        return forward()

    with relay(variables, interfere) as relayed:
        sources = [write_rows(tmp_path / f"{word}.jsonl", short_rows(1, word)) for word in words]
        jobs = [start(tiny, source, "s3://data/rivals", **relayed) for source in sources]
        logs = [job.communicate()[1] for job in jobs]
    codes = [job.returncode for job in jobs]
    assert sorted(codes) == [0, 1] and "another job has taken it" in logs[codes.index(1)]
    assert [row["text"] for row in read(download(client, "rivals", tmp_path / "out"))] == [f"{words[codes.index(0)]} 0"]


def test_a_server_without_conditional_writes_serves(tiny, s3, tmp_path):
    client, variables = s3

    def interfere(request, forward):
        return (501, "NotImplemented") if "if-none-match" in request.headers else forward()

    with relay(variables, interfere) as relayed:
        arguments = (tiny, write_rows(tmp_path / "in.jsonl", short_rows(3)), "s3://data/plain", "--rows-per-part", 1)
        logs = [succeed(*arguments, "--shards", 2, "--shard", shard, **relayed).stderr for shard in (0, 1)]
    assert "checking shard" not in "".join(logs)
    assert json.loads((download(client, "plain", tmp_path / "out") / "_SUCCESS").read_text())["rows"] == 3


def test_a_role_with_only_get_object_loads_a_model(tiny, s3, tmp_path):
    client, variables = s3
    pyarrow.fs.copy_files(str(tiny), "data/unlisted/tiny", destination_filesystem=client)

    def interfere(request, forward):
        answer = forward()
        return (403, "AccessDenied") if answer[0] == 404 or (answer[0] == 200 and "?" in request.path) else answer

    source = write_rows(tmp_path / "in.jsonl", short_rows(2))
    with relay(variables, interfere) as relayed:
        arguments = ("s3://data/unlisted/tiny", source, tmp_path / "out", "--cache")
        succeed(*arguments, tmp_path / "cache", **relayed)
        refused = run(*command(*arguments, tmp_path / "empty"), **relayed | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    succeed(tiny, source, tmp_path / "local")
    assert read(tmp_path / "out") == read(tmp_path / "local")
    assert refused.returncode == 1 and "SignatureDoesNotMatch" in refused.stderr


def test_a_models_download_goes_on_where_it_stopped(s3, tmp_path):
    client, variables = s3
    model = tiny_text_model(tmp_path / "model", vocabulary=150_000)
    pyarrow.fs.copy_files(str(model), "data/large", destination_filesystem=client)
    starts = []

    def interfere(request, forward):
        if request.command == "GET" and request.path.endswith("model.onnx"):
            starts.append(request.headers["Range"].split("-")[0])
            if len(starts) == 2:
                return 400, "ExpiredToken"
        return forward()

    source = write_rows(tmp_path / "in.jsonl", short_rows(2))
    arguments = ("s3://data/large", source, tmp_path / "out", "--cache", tmp_path / "cache")
    with relay(variables, interfere) as relayed:
        assert "ExpiredToken" in run(*command(*arguments), **relayed).stderr
        succeed(*arguments, **relayed)
    assert starts == ["bytes=0", "bytes=4194304", "bytes=4194304"]
    # The manifest has the model's digest, so this goes on only if the download is the same as the original.
    succeed(model, source, tmp_path / "out")


@pytest.mark.parametrize("folder", ["delta", "delta/lang=en"])
def test_a_delta_table_is_refused(tiny, s3, tmp_path, folder):
    client, variables = s3
    pq.write_table(pa.table({"text": ["a"]}), "data/delta/lang=en/a.parquet", filesystem=client)
    client.open_output_stream("data/delta/_delta_log/00000000000000000000.json").close()
    done = run(*command(tiny, f"s3://data/{folder}", tmp_path), **variables)
    assert done.returncode == 1 and "a Delta table" in done.stderr
