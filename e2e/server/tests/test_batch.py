import datetime
import gzip
import json
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import tiny_text_model

from support import models, samples
from support.process import PROGRAM, environment, run, wait_until

TEXTS = samples.paragraphs()


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(count, start=0):
    return [{"id": index, "text": TEXTS[index % len(TEXTS)]} for index in range(start, start + count)]


def read(folder, pattern="part-*.jsonl"):
    return [json.loads(line) for path in sorted(folder.glob(pattern)) for line in path.read_text().splitlines()]


def command(model, source, output, *more):
    return ["batch", "--model", model, "--task", "embedding", "--input", source, "--output", output, *more]


def succeed(*arguments, **variables):
    done = run(*command(*arguments), **variables)
    assert done.returncode == 0, done.stderr
    return done


def test_rows_keep_their_fields_and_match_python(tmp_path, expected_embeddings):
    rows = [row | {"big": 2**70 + 1, "nested": {"a": [1, None]}, "embedding": "old"} for row in numbered(200)]
    succeed(models.MINILM, write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out")
    results = read(tmp_path / "out")
    np.testing.assert_allclose([row.pop("embedding") for row in results], expected_embeddings(TEXTS[:200]), atol=1e-4)
    assert results == [
        {"input_embedding" if name == "embedding" else name: it for name, it in row.items()} for row in rows
    ]
    assert json.loads((tmp_path / "out/_SUCCESS").read_text()) == {"rows": 200, "rejected": 0}


def test_each_row_appears_once_however_often_it_is_killed(tiny, tmp_path):
    rows = [{"id": row["id"]} if row["id"] % 97 == 5 else row for row in numbered(12_000)]
    output = tmp_path / "out"
    arguments = (tiny, write_rows(tmp_path / "in.jsonl", rows), output, "--rows-per-part", 20)
    for kill in range(1, 7):
        with subprocess.Popen([PROGRAM, *map(str, command(*arguments))], env=environment()) as process:
            wait_until(lambda: len(list(output.glob("part-*"))) >= 30 * kill, "more parts exist")  # noqa: B023
            process.send_signal(9 if kill % 3 else 15)
        assert process.returncode != 0 and not (output / "_SUCCESS").exists()
    kept = {path: path.stat().st_mtime_ns for path in output.glob("part-*")}

    assert "11876 rows written" in succeed(*arguments).stdout
    assert [row["id"] for row in read(output)] == [row["id"] for row in rows if "text" in row]
    assert [row["line"] for row in read(output, "_rejected-*")] == [row["id"] + 1 for row in rows if "text" not in row]
    assert kept == {path: path.stat().st_mtime_ns for path in kept} and not list(output.glob(".*"))


def test_resuming_over_other_results_is_refused(tiny, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", numbered(5)), tmp_path / "out"
    assert 'no field "body"' in run(*command(tiny, source, output, "--column", "body")).stderr
    succeed(tiny, source, output)
    before = read(output)
    other_model = tiny_text_model(tmp_path / "other", vocabulary=30600)
    for arguments, cause in [
        ((other_model, source, output), "another model"),
        ((tiny, write_rows(tmp_path / "other.jsonl", numbered(6)), output), "another input"),
        ((tiny, source, output, "--keep", "id"), "another --keep"),
    ]:
        done = run(*command(*arguments))
        assert done.returncode == 1 and cause in done.stderr
    succeed(tiny, source.rename(tmp_path / "moved.jsonl"), output)
    assert read(output) == before


def test_too_many_rejections_fail_the_run_and_say_where(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out"
    source.write_text('{"text": "a"}\n\n{"text": null}\nnonsense\n')
    done = run(*command(tiny, source, output))
    assert done.returncode == 1 and "2 of 3 rows were rejected" in done.stderr and not (output / "_SUCCESS").exists()
    rejections = read(output, "_rejected-*")
    assert [(row["file"], row["line"]) for row in rejections] == [(str(source), 3), (str(source), 4)]
    assert "null" in rejections[0]["reason"] and len(read(output)) == 1
    assert "2 rejected" in succeed(tiny, source, output, "--max-rejected", "70%").stdout


@pytest.mark.parametrize("files", [1, 13])
def test_shards_divide_the_work_and_the_last_marks_success(tiny, tmp_path, files):
    for index in range(files):
        write_rows(tmp_path / f"in/{index:02}.jsonl", numbered(25, start=25 * index))
    for shard in (2, 0, 1):
        assert not (tmp_path / "in/out/_SUCCESS").exists()
        succeed(
            tiny,
            tmp_path / "in",
            tmp_path / "in/out",
            "--rows-per-part",
            4,
            GLEANER_SHARDS="3",
            GLEANER_SHARD=str(shard),
        )
    assert [row["id"] for row in read(tmp_path / "in/out")] == list(range(25 * files))
    assert json.loads((tmp_path / "in/out/_SUCCESS").read_text())["rows"] == 25 * files


def test_a_plan_fixes_the_files_and_needs_no_model(tiny, tmp_path):
    source, output, report = tmp_path / "in", tmp_path / "out", tmp_path / "report"
    for index in range(3):
        write_rows(source / f"{index}.jsonl", numbered(5, start=5 * index))
    mistyped = run(*command(tmp_path / "no-model", source, output, "--plan", "--column", "body"))
    assert mistyped.returncode == 1 and 'has no field "body"' in mistyped.stderr
    succeed(tmp_path / "no-model", source, output, "--plan", "--report", report)
    assert 3 <= json.loads(report.read_text())["chunks"] <= 6

    write_rows(source / "0-late.jsonl", numbered(1, start=99))
    succeed(tiny, source, output, "--report", report)
    assert [row["id"] for row in read(output)] == list(range(15))
    assert json.loads(report.read_text()).items() >= {"rows": 15, "isWhole": True}.items()
    assert "results of another input" in run(*command(tiny, source, output, "--plan")).stderr
    (source / "1.jsonl").unlink()
    assert "changed or gone since the job was planned" in run(*command(tiny, source, output)).stderr


def test_an_old_shard_marker_or_a_mistyped_column_does_not_spoil_the_next_run(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"

    def shard(index, *more):
        return run(*command(tiny, source, output, "--shards", 2, "--shard", index, *more)).returncode

    write_rows(source / "0.jsonl", [])
    assert [shard(0), shard(1)] == [0, 1]
    for index in range(8):
        write_rows(source / f"{index}.jsonl", numbered(1, start=index))
    assert shard(1, "--column", "body") == 1
    assert shard(0) == 0 and not (output / "_SUCCESS").exists()
    assert shard(1) == 0 and len(read(output)) == 8 and (output / "_SUCCESS").exists()


def test_parquet_keeps_its_types(tiny, tmp_path):
    noon = datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)
    columns = {
        "Text": ["a", None, "c"],
        "at": [noon] * 3,
        "blob": [b"\xff", b"", None],
        "n": pa.array([1, 2, 3], pa.uint8()),
    }
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "in.parquet", compression="zstd")
    for form in ("parquet", "jsonl"):
        succeed(tiny, tmp_path / "in.parquet", tmp_path / form, "--format", form, "--max-rejected", "50%")
    result = pq.read_table(sorted((tmp_path / "parquet").glob("part-*"))[0])
    assert result.drop_columns("embedding").equals(table.take([0, 2]))
    np.testing.assert_allclose(
        result["embedding"].to_pylist(), [row["embedding"] for row in read(tmp_path / "jsonl")], atol=1e-6
    )


def test_jsonl_becomes_typed_parquet(tiny, tmp_path):
    rows = [{"text": "a", "n": 1, "tags": ["x"], "odd": {"k": 1}, "big": 2**64}, {"text": "b", "n": 2, "odd": 5}]
    succeed(tiny, write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", "--format", "parquet")
    assert pq.read_table(tmp_path / "out").drop_columns("embedding").to_pydict() == {
        "text": ["a", "b"],
        "n": [1, 2],
        "tags": [["x"], None],
        "odd": ['{"k": 1}', "5"],
        "big": [2**64, None],
    }


def test_a_spreadsheets_csv_with_a_named_encoding(tiny, tmp_path):
    (tmp_path / "in.csv").write_bytes("Export\r\n\r\nID;TEXT;Note\r\n007;café, noir;x\r\n".encode("cp1252"))
    succeed(tiny, tmp_path / "in.csv", tmp_path / "out", "--encoding", "windows-1252", "--keep", "id", "--keep", "text")
    assert [list(row.items())[:-1] for row in read(tmp_path / "out")] == [[("ID", "007"), ("TEXT", "café, noir")]]


def test_s3_in_and_out_with_credentials_for_each(tiny, s3, tmp_path):
    client, variables = s3
    # Over 4 MiB, so that it is read in several ranges.
    wide = [row | {"filler": "x" * 5000} for row in numbered(1000)]
    files = {
        "a b.jsonl": write_rows(tmp_path / "a", wide).read_bytes(),
        "b.jsonl.gz": gzip.compress(write_rows(tmp_path / "b", numbered(5, start=1000)).read_bytes()),
    }
    for name, content in files.items():
        with client.open_output_stream(f"data/in/{name}", compression=None) as stream:
            stream.write(content)
    pq.write_table(pa.Table.from_pylist(numbered(5, start=1005)), "data/in/c.parquet", filesystem=client)

    prefixed = {f"GLEANER_{side}_{name}": value for side in ("INPUT", "OUTPUT") for name, value in variables.items()}
    arguments = (tiny, "s3://data/in", "s3://data/out/", "--keep", "id", "--cache", tmp_path)
    for _ in range(2):
        assert "1010 rows written" in succeed(*arguments, **prefixed).stdout
    (tmp_path / "out").mkdir()
    pa.fs.copy_files("data/out", str(tmp_path / "out"), source_filesystem=client)
    assert [row["id"] for row in read(tmp_path / "out")] == list(range(1010)) and (tmp_path / "out/_SUCCESS").exists()

    refused = run(*command(*arguments), **prefixed | {"GLEANER_INPUT_AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    assert refused.returncode == 1 and "s3://data/in" in refused.stderr and "wrong-secret" not in refused.stderr
