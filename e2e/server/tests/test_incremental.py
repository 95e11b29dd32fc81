"""--incremental: only what changed is processed, and the latest snapshot is always one whole set of results."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import threading

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from conftest import tiny_text_model
from test_batch import command, read, succeed, write_rows
from test_batch_integrity import short_rows, start
from test_batch_s3 import download, relay

from support import models, samples
from support.process import PROGRAM, environment, run, wait_until

FLAGS = ("--incremental", "--rows-per-part", 2)


def latest(output):
    return json.loads(max(output.glob("_snapshots/*.json")).read_text())


def results(output):
    """What a reader gets, by the rule in the docs."""
    return [json.loads(line) for part in latest(output)["parts"] for line in (output / part).read_text().splitlines()]


def texts(output):
    return [row["text"] for row in results(output)]


def put(source, **counts):
    for word, count in counts.items():
        write_rows(source / f"{word}.jsonl", short_rows(count, word))


def words(**counts):
    return [row["text"] for word, count in counts.items() for row in short_rows(count, word)]


def exported(output, *more, **variables):
    line = [PROGRAM, "export", "--output", output, *more]
    done = subprocess.run(line, env=environment(**variables), capture_output=True)
    assert done.returncode == 0, done.stderr
    listing, content = done.stdout.split(b"\n", 1)
    files = json.loads(listing)
    ends = list(itertools.accumulate(files.values()))
    assert ends[-1] == len(content)
    return {name: content[end - files[name] : end] for name, end in zip(files, ends, strict=True)}


def test_only_new_and_changed_files_are_processed_and_the_whole_equals_a_full_run(tiny, tmp_path):
    source, output, report = tmp_path / "in", tmp_path / "in/out", tmp_path / "report"
    put(source, kept=3, changed=3, deleted=3)
    write_rows(source / "kept.jsonl", [*short_rows(3, "kept"), {"id": 3}])
    succeed(tiny, source, output, *FLAGS)
    first = latest(output)

    (source / "deleted.jsonl").unlink()
    (source / "empty.jsonl").touch()
    put(source, added=1)
    before = (source / "changed.jsonl").stat()
    write_rows(source / "changed.jsonl", short_rows(3, "altered"))
    os.utime(source / "changed.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime(source / "kept.jsonl")
    assert "3 of 4 files are to be processed" in succeed(tiny, source, output, *FLAGS, "--report", report).stdout
    assert json.loads(report.read_text()).items() >= {"rows": 4, "reused": 3, "isWhole": True}.items()
    assert (latest(output)["rows"], latest(output)["rejected"]) == (8, 1)
    assert latest(output)["rejections"] == first["rejections"]
    assert all((output / part).exists() for part in first["parts"]), "a reader of the last snapshot was cut off"

    assert "0 of 4 files" in succeed(tiny, source, output, *FLAGS).stdout
    assert {str(part.relative_to(output)) for part in output.rglob("part-*")} == set(latest(output)["parts"])
    assert len(list(output.glob("_snapshots/*"))) == 2
    output = output.rename(tmp_path / "moved")
    succeed(tiny, source, tmp_path / "full", "--max-rejected", "20%")
    assert results(output) == read(tmp_path / "full")

    (output / latest(output)["parts"][0]).unlink()
    assert "1 of 4 files" in succeed(tiny, source, output, *FLAGS).stdout
    assert results(output) == read(tmp_path / "full")


def test_a_run_that_fails_leaves_the_results_as_they_were(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    put(source, a=40, b=1)
    succeed(tiny, source, output, *FLAGS)
    (source / "b.jsonl").write_text('{"text": null}\n')
    assert "1 of 1 rows were rejected" in run(*command(tiny, source, output, *FLAGS)).stderr
    assert "was made with --incremental" in run(*command(tiny, source, output)).stderr
    shutil.rmtree(source)
    source.mkdir()
    assert "has no files" in run(*command(tiny, source, output, *FLAGS)).stderr
    assert texts(output) == words(a=40, b=1)

    put(source, c=1)
    succeed(tiny, source, tmp_path / "plain")
    assert "was made without --incremental" in run(*command(tiny, source, tmp_path / "plain", *FLAGS)).stderr
    (output / "_snapshots/0000000009.json").write_text('{"version": 2}')
    assert "format version 2" in run(*command(tiny, source, output, *FLAGS)).stderr


def test_another_model_or_setting_replaces_every_result_and_cannot_join_a_run(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    other = tiny_text_model(tmp_path / "other", vocabulary=30600)
    put(source, a=2, b=2)
    succeed(tiny, source, output, *FLAGS)
    old = results(output)
    succeed(other, source, output, *FLAGS, "--plan")
    assert "planned with another model" in run(*command(tiny, source, output, *FLAGS, "--shards", 2)).stderr
    succeed(other, source, output, *FLAGS, "--shards", 2, "--shard", 0)
    assert results(output) == old
    succeed(other, source, output, *FLAGS, "--shards", 2, "--shard", 1)
    succeed(other, source, tmp_path / "full")
    assert results(output) == read(tmp_path / "full") != old

    assert "has been published" in succeed(other, source, output, *FLAGS, "--shards", 2).stdout
    assert "results of another model" in run(*command(tiny, source, output, *FLAGS, "--shards", 2)).stderr
    assert "0 of 2 files" in succeed(other, source, output, "--incremental", "--rows-per-part", 1).stdout
    assert "2 of 2 files" in succeed(other, source, output, *FLAGS, "--pooling", "max").stdout


def test_a_job_does_not_report_the_run_of_another_as_its_own(tiny, tmp_path):
    ours, theirs, output = tmp_path / "ours", tmp_path / "theirs", tmp_path / "out"
    put(ours, a=2)
    put(theirs, b=1)

    def refusal(source, *flags):
        return run(*command(tiny, source, output, *FLAGS, "--run", "ours", *flags)).stderr

    succeed(tiny, ours, output, *FLAGS, "--plan")
    succeed(tiny, theirs, output, *FLAGS)
    assert f"another job, over {theirs}" in refusal(ours)
    assert "0 of 1 files" in succeed(tiny, theirs, output, *FLAGS, "--plan").stdout
    assert f"another job, over {theirs}" in refusal(ours)
    assert "another model or other settings" in refusal(theirs, "--pooling", "max")
    assert "0 of 1 files" in succeed(tiny, theirs.rename(tmp_path / "moved"), output, *FLAGS).stdout


def test_a_run_that_was_given_up_passes_on_its_parts_and_cannot_publish(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    put(source, b=2, c=1500)
    with start(tiny, source, output, *FLAGS) as frozen:
        try:
            wait_until(lambda: len(list(output.glob("_runs/*/part-*"))) >= 4, "the run has begun")
            frozen.send_signal(signal.SIGSTOP)
            os.waitpid(frozen.pid, os.WUNTRACED)
            # A mark in a result shows whether its part is made again.
            part = output / "_runs/0000000001/part-000001-00000000.jsonl"
            part.write_text(
                "".join(
                    json.dumps(row | {"embedding": []}, separators=",:") + "\n" for row in read(part.parent, part.name)
                )
            )
            put(source, a=1)
            write_rows(source / "b.jsonl", short_rows(2, "x"))
            succeed(tiny, source, output, *FLAGS)
        finally:
            frozen.send_signal(signal.SIGCONT)
        frozen.communicate()
    assert frozen.returncode == 1 and latest(output)["run"] == 2
    assert texts(output) == words(a=1, x=2, c=1500)
    assert [row["text"] for row in results(output) if not row["embedding"]] == words(c=2)


def test_parts_of_another_size_are_not_passed_on(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    write_rows(source / "a.jsonl", [*short_rows(5), {"id": 5}])
    assert "1 of 6 rows were rejected" in run(*command(tiny, source, output, *FLAGS)).stderr
    succeed(tiny, source, output, "--incremental", "--max-rejected", "20%")
    assert texts(output) == words(one=5)


def test_in_a_bucket_a_reader_sees_old_or_new_results_whichever_write_is_the_last(tiny, s3, tmp_path):
    client, variables = s3
    source, output = tmp_path / "in", "s3://data/nightly"
    reads = itertools.count()

    def seen():
        return texts(download(client, "nightly", tmp_path / f"read-{next(reads)}"))

    def ends_within(writes):
        """Kills a run once S3 has acted on so many of its writes."""
        count, lock = itertools.count(1), threading.Lock()

        def interfere(request, forward):
            with lock:
                if job.poll() is not None:
                    return None
                answer = forward()
                if request.command in ("PUT", "DELETE") and answer[0] < 300 and next(count) == writes:
                    job.kill()
                    job.wait()
                    return None
                return answer

        with relay(variables, interfere) as relayed:
            with lock:
                job = start(tiny, "s3://data/nightly-in", output, *FLAGS, **relayed)
            log = job.communicate()[1]
        assert job.returncode in (0, -signal.SIGKILL), log
        return job.returncode == 0

    def upload(**counts):
        shutil.rmtree(source, ignore_errors=True)
        put(source, **counts)
        client.delete_dir_contents("data/nightly-in", missing_dir_ok=True)
        pyarrow.fs.copy_files(str(source), "data/nightly-in", destination_filesystem=client)
        return words(**counts)

    old = upload(kept=1, night0=3)
    assert ends_within(0)
    kept = latest(download(client, "nightly", tmp_path / "first"))["parts"][0]
    outcomes = []
    # Each night is killed one write later than the last. Every other one is then given up for a changed input.
    for night in range(1, 100):
        new = upload(kept=1, **{f"night{night}": 3})
        has_ended = ends_within(night)
        outcomes.append([old, new].index(seen()))
        old = upload(added=1, kept=1, **{f"night{night}": 3}) if night % 2 else new
        assert ends_within(0) and seen() == old
        if has_ended:
            break
    assert has_ended and outcomes == sorted(outcomes) and outcomes.count(0) >= 5 and outcomes.count(1) >= 3
    assert kept in latest(download(client, "nightly", tmp_path / "last"))["parts"]
    assert [json.loads(line)["text"] for line in b"".join(exported(output, **variables).values()).splitlines()] == old


def test_a_worker_takes_every_shard_and_a_late_one_only_reports(tiny, tmp_path):
    source, output, report = tmp_path / "in", tmp_path / "out", tmp_path / "report"
    for night, counts in enumerate([{"a": 5, "b": 5}, {"c": 3}, {}]):
        put(source, **counts)
        succeed(tiny, source, output, *FLAGS, "--plan")
        for shard in (1, 0):
            succeed(tiny, source, output, *FLAGS, "--shards", 3, "--shard", shard, "--run", night, "--report", report)
            expected = {"rows": sum(counts.values()), "reused": [0, 10, 13][night], "isWhole": True}
            assert json.loads(report.read_text()).items() >= expected.items()
    assert texts(output) == words(a=5, b=5, c=3)


def test_workers_fail_if_the_input_has_changed_and_nobody_has_planned_their_run(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    put(source, a=1)
    # The second run has nothing to process, and so no tickets.
    for night in ("first", "second"):
        succeed(tiny, source, output, *FLAGS, "--plan")
        succeed(tiny, source, output, *FLAGS, "--shards", 2, "--run", night)
    put(source, b=1)
    succeed(tiny, source, output, *FLAGS, "--shards", 2, "--shard", 1, "--run", "second")
    for flags in [("--shards", 2), ("--shards", 2, "--run", "third"), ("--run", "third")]:
        done = run(*command(tiny, source, output, *FLAGS, *flags))
        assert done.returncode == 1 and "start with --plan" in done.stderr
    assert texts(output) == words(a=1)


def test_int8_results_never_stand_beside_fp32_ones(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    put(source, a=1)
    succeed(models.MINILM, source, output, *FLAGS)
    put(source, b=1)
    flags = (*FLAGS, "--cache", tmp_path / "cache", "--precision", "int8", "--plan")
    assert "2 of 2 files" in succeed(models.MINILM, source, output, *flags).stdout
    assert "planned with another model" in run(*command(models.MINILM, source, output, *FLAGS, "--shards", 2)).stderr
    assert texts(output) == words(a=1)


def test_parquet_parts_keep_one_schema(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.mkdir()

    def add(name, **fields):
        write_rows(source / name, [{"text": "a", **fields}])
        processed = succeed(tiny, source, output, *FLAGS, "--format", "parquet").stdout.split()[0]
        tables = [pq.ParquetFile(output / part).read() for part in latest(output)["parts"]]
        return int(processed), pa.concat_tables(tables).drop_columns(["text", "embedding"]).to_pydict()

    assert add("day=1/a.jsonl", price=0.5) == (1, {"price": [0.5], "day": [1]})
    assert add("day=2/a.jsonl", price=2) == (1, {"price": [0.5, 2.0], "day": [1, 2]})
    assert add("day=3/a.jsonl") == (1, {"price": [0.5, 2.0, None], "day": [1, 2, 3]})
    assert add("day=3/a.jsonl", new=True)[0] == 3
    assert add("day=3/a.jsonl") == (1, {"price": [0.5, 2.0, None], "day": [1, 2, 3], "new": [None] * 3})


def test_a_partition_column_keeps_one_type(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    for value, column in [(1, [1]), ("x", ["1", "x"]), (2, ["1", "2", "x"])]:
        put(source / f"day={value}", a=1)
        succeed(tiny, source, output, *FLAGS)
        assert [row["day"] for row in results(output)] == column


def test_openais_ids_do_not_repeat_from_run_to_run(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    for name in "ab":
        requests = [{"custom_id": name, "url": "/v1/embeddings", "body": {"input": it}} for it in (name, 7)]
        write_rows(source / f"{name}.jsonl", requests)
        succeed(tiny, source, output, *FLAGS, "--max-rejected", "50%")
    rejections = [json.loads((output / path).read_text()) for path in latest(output)["rejections"]]
    assert len({row["id"] for row in results(output) + rejections}) == 4


def test_images_are_replaced_a_part_at_a_time(tmp_path):
    source, output, model = tmp_path / "in", tmp_path / "out", tmp_path / "model"
    models.save_pixel_sampler(model, 5000)
    (model / "preprocessor_config.json").write_text('{"size": 224, "image_processor_type": "ViTImageProcessor"}')
    source.mkdir()
    pictures = samples.jpegs(7)
    for name, picture in zip("abcde", pictures, strict=False):
        (source / f"{name}.jpg").write_bytes(picture)

    def classify(folder, *flags):
        done = run(
            "batch", "--model", model, "--task", "image-classification", "--input", source, "--output", folder, *flags
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    classify(output, *FLAGS)
    (source / "c.jpg").unlink()
    (source / "e.jpg").write_bytes(pictures[5])
    (source / "f.jpg").write_bytes(pictures[6])
    assert "3 of 5 files" in classify(output, *FLAGS)
    classify(tmp_path / "full")
    assert results(output) == read(tmp_path / "full")

    for processed in (5, 0):
        assert f"{processed} of 5 files" in classify(output, *FLAGS, "--format", "parquet")


@pytest.mark.parametrize("flags", [(), FLAGS])
def test_only_whole_results_are_exported(tiny, tmp_path, flags):
    source, output = tmp_path / "in", tmp_path / "out"
    write_rows(source / "a.jsonl", [*short_rows(3), {"id": 3}])
    assert run(*command(tiny, source, output, *flags)).returncode == 1
    assert "no job has finished" in run("export", "--output", output).stderr
    assert len(exported(output, "--all")) >= 3
    succeed(tiny, source, output, *flags, "--max-rejected", "25%")
    files = exported(output)
    parts = b"".join(files.pop(name) for name in sorted(files) if name.startswith("part-"))
    assert [json.loads(line)["id"] for line in parts.splitlines()] == [0, 1, 2]
    assert [(name[:10], json.loads(content)["line"]) for name, content in files.items()] == [("_rejected-", 4)]
