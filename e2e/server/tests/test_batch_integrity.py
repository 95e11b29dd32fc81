"""_SUCCESS means that every row is there, once, from one model and one input."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pyarrow.parquet as pq
import pytest
from test_batch import command, read, succeed, write_rows

from support.process import PROGRAM, environment, run, wait_until

ROWS = 3000


def short_rows(count=ROWS, word="one"):
    return [{"id": index, "text": f"{word} {index}"} for index in range(count)]


def ids(output):
    return [row["id"] for row in read(output)]


def start(*arguments, **variables):
    line = [PROGRAM, *map(str, command(*arguments))]
    return subprocess.Popen(line, env=environment(**variables), stderr=subprocess.PIPE, text=True)


@contextlib.contextmanager
def frozen_midway(model, source, output, *more):
    """A job that is frozen for the length of the block, and has ended after it."""
    with start(model, source, output, *more) as job:
        wait_until(lambda: len(list(output.glob("part-*"))) >= 3, "the job has begun")
        job.send_signal(signal.SIGSTOP)
        os.waitpid(job.pid, os.WUNTRACED)
        try:
            assert not (output / "_SUCCESS").exists()
            yield job
        finally:
            job.send_signal(signal.SIGCONT)
        job.log = job.communicate()[1]


@pytest.mark.parametrize("change", ["emptied", "overwritten", "appended", "overwritten under its old time"])
def test_an_input_that_changes_fails_the_run_and_leaves_no_damage(tiny, tmp_path, change):
    source, output = write_rows(tmp_path / "in.jsonl", short_rows()), tmp_path / "out"
    arguments, before = (tiny, source, output, "--rows-per-part", 4), source.stat()
    with frozen_midway(*arguments) as job:
        rows = {"emptied": [], "appended": short_rows(ROWS + 1)}.get(change, short_rows(word="two"))
        write_rows(source, rows)
        if "old time" in change:
            os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job.returncode == 1 and "changed while the job ran" in job.log and not (output / "_SUCCESS").exists()

    write_rows(source, short_rows())
    succeed(*arguments)
    assert [{"id": row["id"], "text": row["text"]} for row in read(output)] == short_rows()


def test_of_two_jobs_on_one_folder_one_is_refused(tiny, tmp_path):
    words, output = ["one", "two"], tmp_path / "out"
    sources = [write_rows(tmp_path / f"{word}.jsonl", short_rows(word=word)) for word in words]
    jobs = [start(tiny, source, output) for source in sources]
    logs = [job.communicate()[1] for job in jobs]
    codes = [job.returncode for job in jobs]
    assert sorted(codes) == [0, 1] and "another input" in logs[codes.index(1)]
    assert [row["text"] for row in read(output)] == [row["text"] for row in short_rows(word=words[codes.index(0)])]


def test_two_workers_on_one_shard_both_succeed(tiny, tmp_path):
    arguments = (tiny, write_rows(tmp_path / "in.jsonl", short_rows()), tmp_path / "out", "--rows-per-part", 4)
    with frozen_midway(*arguments) as slow:
        succeed(*arguments)
    assert slow.returncode == 0, slow.log
    assert ids(tmp_path / "out") == list(range(ROWS)) and (tmp_path / "out/_SUCCESS").exists()


def test_a_job_whose_folder_was_emptied_and_taken_stops(tiny, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", short_rows()), tmp_path / "out"
    with frozen_midway(tiny, source, output, "--rows-per-part", 4) as job:
        shutil.rmtree(output)
        succeed(tiny, write_rows(tmp_path / "other.jsonl", short_rows(5, "two")), output)
    assert job.returncode == 1 and [row["text"] for row in read(output)] == [f"two {index}" for index in range(5)]


def test_parts_that_are_disturbed_during_a_run_are_written_again(tiny, tmp_path):
    output = tmp_path / "out"
    with frozen_midway(tiny, write_rows(tmp_path / "in.jsonl", short_rows()), output, "--rows-per-part", 4) as job:
        first, second, third = sorted(output.glob("part-*"))[:3]
        first.unlink()
        shutil.copy(third, second)
    assert job.returncode == 0 and ids(output) == list(range(ROWS))


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_the_last_shard_mends_what_another_lost_and_refuses_a_stray_part(tiny, tmp_path, form):
    rows = [row | {"text": None} if row["id"] == 1 else row for row in short_rows(40)]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out"
    arguments = (tiny, source, output, "--rows-per-part", 4, "--format", form, "--shards", 2, "--shard")
    succeed(*arguments, 0)
    _, gone, cut, kept, *_ = sorted(output.glob("part-*"))
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-9])
    next(output.glob("_rejected-*")).unlink()
    untouched = kept.stat().st_ino

    assert "39 rows written" in succeed(*arguments, 1).stdout
    found = ids(output) if form == "jsonl" else pq.read_table(output)["id"].to_pylist()
    assert found == [0, *range(2, 40)] and kept.stat().st_ino == untouched
    assert [row["line"] for row in read(output, "_rejected-*")] == [2]
    assert json.loads((output / "_SUCCESS").read_text()) == {"rows": 40, "rejected": 1}

    shutil.copy(kept, output / f"part-copy.{form}")
    done = run(*command(*arguments, 1))
    assert done.returncode == 1 and "part-copy" in done.stderr and not (output / "_SUCCESS").exists()
