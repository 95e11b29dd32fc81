import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import write_json
from test_batch import command, read, succeed

from support import models
from support.process import run

RELEASED = Path(__file__).parents[2] / "released/version-1/batch"


@pytest.mark.parametrize("state", ["half-done", "finished"])
def test_the_first_releases_output_is_resumed(tmp_path, state):
    output = shutil.copytree(RELEASED / state, tmp_path / "out")
    parts = {path: path.stat().st_ino for path in output.glob("part-*")}
    succeed(models.MINILM, RELEASED / "in.jsonl", output, "--rows-per-part", 4)

    assert {path: path.stat().st_ino for path in parts} == parts, "a finished part was written again"
    results, expected = read(output), read(RELEASED / "finished")
    np.testing.assert_allclose(*([row.pop("embedding") for row in rows] for rows in (results, expected)), atol=1e-4)
    assert results == expected
    assert json.loads((output / "_SUCCESS").read_text()) == {"rows": 12, "rejected": 1}
    assert [row["line"] for row in read(output, "_rejected-*")] == [6] and not list(output.glob("rejected-*"))


def test_a_part_that_the_first_release_cut_short_is_written_again(tmp_path):
    output = shutil.copytree(RELEASED / "half-done", tmp_path / "out")
    part = output / "part-000000-00000000.jsonl"
    part.write_text("".join(part.read_text().splitlines(keepends=True)[:2]))
    assert part.name in succeed(models.MINILM, RELEASED / "in.jsonl", output, "--rows-per-part", 4).stderr
    assert [row["id"] for row in read(output)] == [row["id"] for row in read(RELEASED / "finished")]


def test_the_first_releases_vectors_of_hex_digits_are_refused(tmp_path):
    source, output = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.table({"text": [b"a ferry"]}), source)
    succeed(models.MINILM, source, tmp_path / "new", "--rows-per-part", 4)
    digest = json.loads((tmp_path / "new/_manifest.json").read_text())["inputSha256"]
    manifest = shutil.copytree(RELEASED / "half-done", output) / "_manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"inputSha256": digest}))
    done = run(*command(models.MINILM, source, output, "--rows-per-part", 4))
    assert done.returncode == 1 and "hex digits" in done.stderr


def test_output_for_which_the_first_release_ignored_a_setting_is_refused(tmp_path):
    model = shutil.copytree(models.MINILM, tmp_path / "model", copy_function=os.symlink)
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    (model / "config_sentence_transformers.json").unlink(missing_ok=True)
    write_json(model / "config_sentence_transformers.json", prompts)
    output = shutil.copytree(RELEASED / "half-done", tmp_path / "out")
    done = run(*command(model, RELEASED / "in.jsonl", output, "--rows-per-part", 4))
    assert done.returncode == 1 and "ignored some of this model's settings" in done.stderr


def test_a_shard_that_the_first_release_finished_is_checked_by_the_last(tmp_path):
    output = shutil.copytree(RELEASED / "half-done", tmp_path / "out")
    write_json(output / "_shards/0-of-2.json", {"job": "its old digest", "parts": 2, "rows": 8, "rejected": 0})
    succeed(models.MINILM, RELEASED / "in.jsonl", output, "--rows-per-part", 4, "--shards", 2, "--shard", 1)
    assert [row["id"] for row in read(output)] == [row["id"] for row in read(RELEASED / "finished")]
    assert json.loads((output / "_SUCCESS").read_text()) == {"rows": 12, "rejected": 1}
