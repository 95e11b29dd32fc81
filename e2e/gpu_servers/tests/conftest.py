import tempfile
from pathlib import Path

import pytest

from harness.node import Node


@pytest.fixture(scope="session")
def node():
    # The path of a Unix socket must be short, which pytest's own folders are not.
    with tempfile.TemporaryDirectory(prefix="gleaner-") as folder, Node(Path(folder)) as node:
        yield node
