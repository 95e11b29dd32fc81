import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_batch import read, succeed

from support import models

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
