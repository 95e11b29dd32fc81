"""Users' data comes out as it went in, and their tools can read it."""

import base64
import datetime
import decimal
import json
import lzma
import math
import uuid

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import CreateEmbeddingResponse
from test_batch import command, read, succeed, write_rows

from support.process import run

PARQUET = ("--format", "parquet")
NOON = datetime.datetime(2030, 1, 1, 12, 0, 0, 1)
ID = uuid.UUID("12345678-9abc-def0-1234-56789abcdef0")


def write_tables(folder, tables):
    for name, columns in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name)
    return folder


def kept(output):
    return pq.read_table(output).drop_columns("embedding")


def test_every_parquet_type_is_kept(tiny, tmp_path):
    # Each column has a value, its type, and what JSONL makes of it.
    cases = {
        "uint64": (2**64 - 1, pa.uint64(), 2**64 - 1),
        "half": (1.5, pa.float16(), 1.5),
        "single": (0.1, pa.float32(), 0.1),
        "double": ([-math.inf, 5e-324, 1e300], pa.list_(pa.float64()), [-math.inf, 5e-324, 1e300]),
        "decimal": (decimal.Decimal(10**40 + 1), pa.decimal256(50, 0), 10**40 + 1),
        "date": (datetime.date(1, 1, 1), pa.date32(), "0001-01-01"),
        "time": (NOON.time(), pa.time64("us"), "12:00:00.000001"),
        "seconds": (0, pa.timestamp("s"), "1970-01-01T00:00:00"),
        "nanoseconds": (1, pa.timestamp("ns", "Europe/Paris"), "1970-01-01T01:00:00.000000001+01:00"),
        "never": (2**63 - 1, pa.timestamp("us"), 2**63 - 1),
        "duration": (90, pa.duration("s"), "PT90S"),
        "bytes": (b"\xff\x00", pa.binary(), "ff00"),
        "uuid": (ID.bytes, pa.uuid(), str(ID)),
        "json": ('{"a": 1}', pa.json_(), '{"a": 1}'),
        "category": ("red", pa.dictionary(pa.int8(), pa.string()), "red"),
        "large": ("é\r\n", pa.large_string(), "é\r\n"),
        "view": ("a", pa.string_view(), "a"),
        "pair": ([1, None], pa.list_(pa.int16(), 2), [1, None]),
        "map": ([(7, "a"), (8, None)], pa.map_(pa.int32(), pa.string()), {"7": "a", "8": None}),
        "struct": ({"a": None, "b": [True]}, pa.struct({"a": pa.int8(), "b": pa.list_(pa.bool_())}), None),
        "nothing": (None, pa.null(), None),
    }
    columns = {name: pa.array([value, None] * 150, kind) for name, (value, kind, _) in cases.items()}
    source = write_tables(tmp_path / "in", {"a.parquet": {"text": ["a"] * 300, **columns}})
    succeed(tiny, source, tmp_path / "parquet", *PARQUET)
    result, original = kept(tmp_path / "parquet"), pq.read_table(source)
    assert [name for name in original.column_names if not result[name].equals(original[name])] == []
    types = "select typeof(uuid), typeof(json) from read_parquet(?) limit 1"
    assert duckdb.execute(types, [f"{tmp_path}/parquet/*.parquet"]).fetchall() == [("UUID", "JSON")]
    assert "again" not in succeed(tiny, source, tmp_path / "parquet", *PARQUET).stderr

    succeed(tiny, source, tmp_path / "jsonl")
    first, second, *_ = ({name: row[name] for name in cases} for row in read(tmp_path / "jsonl"))
    assert first == {name: as_json or value for name, (value, _, as_json) in cases.items()}
    assert second == dict.fromkeys(cases)


@pytest.mark.parametrize("at", [pa.array([datetime.datetime(9999, 12, 31), NOON]), pa.array([1, 2], "timestamp[ns]")])
def test_sparks_old_timestamps_keep_their_years_or_their_nanoseconds(tiny, tmp_path, at):
    table = pa.table({"text": ["a", "b"], "at": at, "nested": pa.ListArray.from_arrays([0, 1, 2], at)})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    succeed(tiny, tmp_path / "in.parquet", tmp_path / "out", *PARQUET)
    assert kept(tmp_path / "out").equals(table)


def test_a_timestamp_from_spark_stays_an_instant(tiny, tmp_path):
    table, source = pa.table({"text": ["a"], "at": [NOON]}), tmp_path / "in.parquet"
    with pq.ParquetWriter(source, table.schema, use_deprecated_int96_timestamps=True, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.version": "4.0.0"})
    succeed(tiny, source, tmp_path / "out", *PARQUET)
    assert kept(tmp_path / "out")["at"].to_pylist() == [NOON.replace(tzinfo=datetime.UTC)]


def test_text_that_is_stored_as_bytes_is_read_as_text(tiny, tmp_path):
    source = write_tables(tmp_path / "in", {"a.parquet": {"text": ["café".encode(), b"\xff"]}})
    succeed(tiny, source, tmp_path / "out", "--max-rejected", "50%")
    succeed(tiny, write_rows(tmp_path / "in.jsonl", [{"text": "café"}]), tmp_path / "expected")
    assert read(tmp_path / "out") == read(tmp_path / "expected")
    assert "not UTF-8" in read(tmp_path / "out", "_rejected-*")[0]["reason"]


def test_a_column_that_cannot_be_kept_is_named_and_stops_only_a_job_that_keeps_it(tiny, tmp_path):
    source = tmp_path / "in.parquet"
    duckdb.execute("copy (select 1 id, 'a' as text, interval 2 month span) to ?", [str(source)])
    done = run(*command(tiny, source, tmp_path / "out"))
    assert done.returncode == 1 and '"span" has the type INTERVAL' in done.stderr
    succeed(tiny, source, tmp_path / "out", "--keep", "id", *PARQUET)
    assert kept(tmp_path / "out").to_pylist() == [{"id": 1}]


def test_parts_from_jsonl_share_one_schema_that_holds_every_number(tiny, tmp_path):
    rows = [
        {"text": "a", "n": 1, "late": None, "meta": {"hash": 2**64 - 1}, "mixed": 2**53 + 1, "tags": []},
        {"text": 7, "n": "this row is rejected, so it has no say"},
        {"text": "b", "n": 2.5, "late": 3, "meta": {"hash": 1, "ok": True}, "mixed": 0.5, "tags": [{"k": -(2**70)}]},
        {"text": "c", "n": math.inf, "new": "x"},
        {"text": "d", "new": "half an emoji \ud83d"},
    ]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out"
    for shard in (0, 1):
        flags = ("--rows-per-part", 1, "--max-rejected", "40%", "--shards", 2, "--shard", shard)
        succeed(tiny, source, output, *PARQUET, *flags)
    assert len({pq.read_schema(part) for part in output.glob("part-*")}) == 1
    assert kept(output).to_pydict() == {
        "text": ["a", "b", "c"],
        "n": [1, 2.5, math.inf],
        "late": [None, 3, None],
        "meta": [{"hash": 2**64 - 1, "ok": None}, {"hash": 1, "ok": True}, None],
        "mixed": [str(2**53 + 1), "0.5", None],
        "tags": [[], [{"k": -(2**70)}], None],
        "new": [None, None, "x"],
    }
    assert list(pd.read_parquet(output)["text"]) == ["a", "b", "c"]
    assert duckdb.execute("select sum(late), count(*) from read_parquet(?)", [str(output)]).fetchall() == [(3, 3)]


def test_files_whose_columns_differ_get_one_schema_or_a_reason(tiny, tmp_path):
    tables = {
        "a.parquet": {"text": ["a"], "n": pa.array([1], pa.int8()), "note": [None], "odd": [1]},
        "b.parquet": {"text": pa.array(["b"], pa.large_string()), "note": ["x"], "n": [2**60], "odd": ["one"]},
    }
    source = write_tables(tmp_path / "in", tables)
    write_rows(source / "c.jsonl", [{"text": "c", "n": 3}])
    assert '"odd" is Int64 in one file and Utf8' in run(*command(tiny, source, tmp_path / "out", *PARQUET)).stderr
    succeed(tiny, source, tmp_path / "out", *PARQUET, "--keep", "n", "--keep", "note")
    assert kept(tmp_path / "out").to_pydict() == {"n": [1, 2**60, 3], "note": [None, "x", None]}

    write_tables(source, {"d.parquet": {"text": ["d"], "n": [0.5]}})
    write_tables(source, {"e.parquet": {"text": ["e"], "n": [2**60 + 1]}})
    done = run(*command(tiny, source, tmp_path / "floats", *PARQUET, "--keep", "n"))
    assert done.returncode == 1 and "would change some of its values" in done.stderr


def test_pandas_gets_its_own_types_back(tiny, tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"], "id": pd.array([2**60 + 1, None], "Int64")}, pd.Index([7, 3], name="key"))
    frame.to_parquet(tmp_path / "in.parquet")
    succeed(tiny, tmp_path / "in.parquet", tmp_path / "out", *PARQUET, "--rows-per-part", 1)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out").drop(columns="embedding"), frame)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_partition_columns_are_kept(tiny, tmp_path, form):
    table = pa.table({"text": ["a", "b"], "_year": [2029, 2030], "zip": ["01234", "5"], "place": ["a/b é", None]})
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["_year", "zip", "place"])
    output = tmp_path / "out"
    succeed(tiny, tmp_path / "in", output, "--format", form)
    rows = read(output) if form == "jsonl" else pq.read_table(output).to_pylist()
    assert [{name: row[name] for name in table.column_names} for row in rows] == table.to_pylist()


@pytest.mark.parametrize(
    "log, folder, name",
    [
        ("_delta_log/00000000000000000000.json", ".", "Delta"),
        ("metadata/v1.metadata.json", "table", "Iceberg"),
        ("metadata/v1.metadata.json", "table/data/lang=en", "Iceberg"),
        (".hoodie/hoodie.properties", "table", "Hudi"),
    ],
)
def test_a_table_with_a_log_is_refused_by_name(tiny, tmp_path, log, folder, name):
    write_tables(tmp_path / "in/table", {"data/lang=en/a.parquet": {"text": ["deleted"]}})
    write_rows(tmp_path / "in/table" / log, [{}])
    done = run(*command(tiny, tmp_path / "in" / folder, tmp_path / "out"))
    assert done.returncode == 1 and f"{name} table" in done.stderr


def test_zstd_is_read_and_a_file_that_is_cut_short_is_not(tiny, tmp_path):
    (tmp_path / "in").mkdir()
    packed = tmp_path / "in/a.csv.zst"
    packed.write_bytes(pa.compress(b"text\na\n", "zstd", asbytes=True) + pa.compress(b"b\n", "zstd", asbytes=True))
    succeed(tiny, tmp_path / "in", tmp_path / "out")
    assert [row["text"] for row in read(tmp_path / "out")] == ["a", "b"]
    packed.write_bytes(packed.read_bytes()[:-1])
    assert "cannot read" in run(*command(tiny, tmp_path / "in", tmp_path / "cut")).stderr


def test_openais_batch_requests_get_its_answers(tiny, tmp_path):
    bodies = {
        "one": {"input": "a ferry"},
        "two": {"input": ["a boat", "a ferry"], "encoding_format": "base64", "dimensions": 8},
        "tokens": {"input": [[1, 2]]},
        "short": {"input": "a ferry", "dimensions": 4},
        "wide": {"input": "a", "dimensions": 9},
    }
    requests = [
        {"custom_id": name, "method": "POST", "url": "/v1/embeddings", "body": it} for name, it in bodies.items()
    ]
    requests.append(requests[0] | {"custom_id": "chat", "url": "/v1/chat/completions"})
    arguments = (tiny, write_rows(tmp_path / "in.jsonl", requests), tmp_path / "out", "--max-rejected", "50%")
    arguments += ("--matryoshka",)
    succeed(*arguments)
    assert "again" not in succeed(*arguments).stderr
    succeed(tiny, write_rows(tmp_path / "plain.jsonl", [{"text": "a boat"}, {"text": "a ferry"}]), tmp_path / "plain")
    boat, ferry = (row["embedding"] for row in read(tmp_path / "plain"))

    one, two, short = read(tmp_path / "out")
    assert [(it["custom_id"], it["error"], it["response"]["status_code"]) for it in (one, two)] == [
        ("one", None, 200),
        ("two", None, 200),
    ]
    answer = CreateEmbeddingResponse.model_validate(one["response"]["body"])
    assert answer.usage.prompt_tokens == 4 and answer.data[0].embedding == pytest.approx(ferry)
    vectors = [np.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in two["response"]["body"]["data"]]
    np.testing.assert_allclose(vectors, [boat, ferry], atol=1e-6)
    cut = np.array(ferry[:4])
    assert short["response"]["body"]["data"][0]["embedding"] == pytest.approx(cut / np.linalg.norm(cut), abs=1e-6)
    errors = {row["custom_id"]: row["error"]["message"] for row in read(tmp_path / "out", "_rejected-*")}
    assert "token IDs" in errors["tokens"] and "8" in errors["wide"] and "/v1/chat" in errors["chat"]
    assert json.loads((tmp_path / "out/_SUCCESS").read_text()) == {"rows": 6, "rejected": 3}


@pytest.mark.parametrize("flags", [(), PARQUET])
def test_a_column_that_differs_from_a_result_only_in_letter_case_is_renamed(tiny, tmp_path, flags):
    succeed(tiny, write_rows(tmp_path / "in.jsonl", [{"text": "a", "Embedding": 5}]), tmp_path / "out", *flags)
    [part] = (tmp_path / "out").glob("part-*")
    assert duckdb.sql(f"select input_Embedding, len(embedding) from '{part}'").fetchall() == [(5, 8)]


def test_a_table_in_a_compression_that_cannot_be_read_is_not_passed_over(tiny, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", [{"text": "a"}])
    pq.write_table(pa.table({"text": ["b"]}), tmp_path / "in/b.parquet.gzip", compression="gzip")
    succeed(tiny, tmp_path / "in", tmp_path / "out")
    assert [row["text"] for row in read(tmp_path / "out")] == ["a", "b"]
    (tmp_path / "in/c.jsonl.xz").write_bytes(lzma.compress(b'{"text": "c"}'))
    done = run(*command(tiny, tmp_path / "in", tmp_path / "again"))
    assert done.returncode == 1 and "c.jsonl.xz" in done.stderr and not (tmp_path / "again/_SUCCESS").exists()


def test_an_integer_in_json_is_not_rounded_to_fit_another_files_doubles(tiny, tmp_path):
    write_rows(
        write_tables(tmp_path / "in", {"a.parquet": {"text": ["a"], "n": [0.5]}}) / "b.jsonl",
        [{"text": "b", "n": 2**53 + 1}],
    )
    done = run(*command(tiny, tmp_path / "in", tmp_path / "out", *PARQUET))
    assert done.returncode == 1 and f"would change {2**53 + 1}" in done.stderr


def test_categories_are_kept_though_each_row_group_has_its_own(tiny, tmp_path):
    names = [[f"{group} {index}" for index in range(100)] for group in "abc"]
    tables = [pa.Table.from_pandas(pd.DataFrame({"text": "a", "kind": pd.Categorical(it)})) for it in names]
    write_tables(tmp_path / "in", {"b.parquet": pa.concat_tables(tables[:1] * 11)})
    with pq.ParquetWriter(tmp_path / "in/a.parquet", tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    succeed(tiny, tmp_path / "in", tmp_path / "out", *PARQUET)
    kinds = pd.read_parquet(tmp_path / "out")["kind"]
    assert kinds.dtype == "category" and kinds.tolist() == sum(names, []) + names[0] * 11
