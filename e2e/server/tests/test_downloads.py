"""A hub that moves, limits its rate and cuts downloads short."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from conftest import tiny_text_model
from test_batch import read, succeed, write_rows
from test_batch_integrity import ids, short_rows
from test_settings import batch
from test_sources import embedding_from, failure

from support.process import run

FIRST, SECOND = "1" * 40, "2" * 40
URI = "hf://team/model"


class Hub(BaseHTTPRequestHandler):
    """Tells its commit only in a redirect to another host, as the real one does for large files."""

    def do_HEAD(self):
        hub, (*_, revision, name) = self.server, self.path.split("/", 5)
        hub.requests.append((self.command, revision, name, self.headers["Range"]))
        if hub.refusals:
            return self.answer(429, hub.refusals.pop())
        if revision == "main":
            commit, hub.main = hub.main, hub.next_main or hub.main
            location = f"http://localhost:{hub.server_port}/team/model/resolve/{commit}/{name}"
            return self.answer(302, {"X-Repo-Commit": commit, "Location": location})
        if (content := hub.commits[revision].get(name)) is None:
            return self.answer(404, {})
        start = int((self.headers["Range"] or "0").strip("bytes=-"))
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "Content-Length": len(content) - start}
        headers |= {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        self.answer(206 if start else 200, headers)
        if self.command == "GET":
            self.wfile.write(content[start : hub.cut_at])

    do_GET = do_HEAD

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {FIRST: files, SECOND: files | {"1_Pooling/config.json": b'{"pooling_mode": "cls"}'}}
        server.main, server.next_main, server.cut_at, server.refusals, server.requests = FIRST, None, None, [], []
        server.reach = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def downloads(hub, file):
    return [asked for method, _, name, asked in hub.requests if (method, name) == ("GET", file)]


def test_every_file_comes_from_one_commit_even_if_the_branch_moves(hub, tiny, tmp_path):
    hub.next_main = SECOND
    assert embedding_from(URI, tmp_path, **hub.reach) == (first := embedding_from(tiny, tmp_path))
    assert embedding_from(URI, tmp_path, **hub.reach) != first
    hub.requests.clear()
    assert embedding_from(f"{URI}@{FIRST}", tmp_path, **hub.reach) == first and not hub.requests


def test_a_revision_is_resolved_to_its_commit_with_no_download(hub, tmp_path):
    assert run("resolve", "--model", URI, "--report", tmp_path / "commit", **hub.reach).returncode == 0
    assert (tmp_path / "commit").read_text() == FIRST and {request[0] for request in hub.requests} == {"HEAD"}


def test_a_planned_job_keeps_its_commit_through_a_push_and_through_a_second_plan(hub, tiny, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", short_rows(4))
    job = (URI, source, tmp_path / "out", "--shards", 2, "--rows-per-part", 1)
    hub.next_main = SECOND
    for shard in (0, 1):
        succeed(*job, "--plan", **hub.reach)
        succeed(*job, "--shard", shard, "--cache", tmp_path / f"pod-{shard}", **hub.reach)
    succeed(tiny, source, tmp_path / "expected")
    assert hub.main == SECOND and read(tmp_path / "out") == read(tmp_path / "expected")


def test_incremental_runs_keep_their_commit_until_the_uri_names_another(hub, tmp_path):
    job = (write_rows(tmp_path / "in.jsonl", short_rows(1)), tmp_path / "out", "--incremental", "--cache")
    succeed(URI, *job, tmp_path / "first", **hub.reach)
    hub.main = SECOND
    assert "0 of 1 files" in succeed(URI, *job, tmp_path / "second", **hub.reach).stdout
    assert "1 of 1 files" in succeed(f"{URI}@{SECOND}", *job, tmp_path / "third", **hub.reach).stdout


def test_a_worker_downloads_once_for_all_the_shards_that_it_takes(hub, tmp_path):
    job = (URI, write_rows(tmp_path / "in.jsonl", short_rows(16)), tmp_path / "out", "--rows-per-part", 1)

    def work(shard):
        report = tmp_path / f"report-{shard}"
        flags = (
            "--run",
            "a",
            "--shards",
            8,
            "--shard",
            shard,
            "--cache",
            tmp_path / f"pod-{shard}",
            "--report",
            report,
        )
        succeed(*job, *flags, **hub.reach)
        return json.loads(report.read_text())

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(work, range(8)))
    assert len(downloads(hub, "model.onnx")) <= 2 and ids(tmp_path / "out") == list(range(16))
    assert sum(report["finishedShards"] for report in reports) == 8
    assert {report["rows"] for report in reports if report["isWhole"]} == {16}


def test_a_download_waits_out_a_rate_limit_and_goes_on_where_it_was_cut(hub, tiny, tmp_path):
    hub.cut_at = 1000
    assert "cannot fetch" in failure("--model", URI, "--cache", tmp_path, **hub.reach)
    hub.cut_at, hub.refusals = None, [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": 1}, {"Retry-After": 0}]
    hub.requests.clear()
    assert embedding_from(URI, tmp_path, **hub.reach) == embedding_from(tiny, tmp_path)
    assert downloads(hub, "model.onnx") == ["bytes=1000-"]


def test_processes_that_share_a_cache_download_each_file_once(hub, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: embedding_from(URI, tmp_path, **hub.reach), range(3)))
    assert downloads(hub, "model.onnx") == downloads(hub, "tokenizer.json") == [None]


def test_the_weights_that_a_graph_lists_are_fetched_and_are_in_its_digest(hub, tiny, tmp_path):
    folder = tiny_text_model(tmp_path / "model")
    split = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(onnx.load(folder / "model.onnx"), folder / "model.onnx", **split)
    hub.commits[FIRST] = {path.name: path.read_bytes() for path in folder.iterdir()}
    flags = ["--cache", tmp_path / "cache", "--model-endpoint", hub.reach["HF_ENDPOINT"]]
    vector, digest = batch(URI, tmp_path, *flags)
    assert (vector, digest) == batch(folder, tmp_path) and vector == batch(tiny, tmp_path)[0]

    np.zeros(16, np.float32).tofile(folder / "segments")
    assert batch(folder, tmp_path)[1] != digest
    (folder / "segments").unlink()
    assert "segments, which does not exist" in failure("--model", folder)
