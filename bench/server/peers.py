"""The servers that ours is set against, each in several arrangements."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from bench.server.setup import CPUS, Setup
from harness.process import Program
from harness.servers import triton_server
from support import models, reference
from support.process import free_port

# A peer runs for the length of a `with` block, and gives its URL.
Peer = Callable[[], AbstractContextManager[str]]


def arrangements(setup: Setup) -> dict[str, dict[str, Peer]]:
    shapes = [(len(CPUS), 1, 1), (len(CPUS), 1, 4), (len(CPUS), 1, 16), (1, len(CPUS), 16)]
    return {
        "kserve": {name: partial(kserve, setup, name) for name in ("processes", "threads", "wide")},
        "triton": {"x".join(map(str, shape)): partial(triton, setup, *shape) for shape in shapes},
    }


@contextmanager
def kserve(setup: Setup, arrangement: str) -> Iterator[str]:
    port = free_port()
    command = [sys.executable, "-m", "bench.server.kserve_peer", port, arrangement]
    with Program(setup.folder / f"kserve-{arrangement}.log", command, os.environ) as server:
        server.wait_until_ready(port, "/v2/models/m/ready")
        yield f"http://127.0.0.1:{port}"


@cache
def install_triton() -> None:
    """Gives Triton's Python the same ONNX Runtime as every other contender has."""
    subprocess.run(["scripts/install-server", "triton"], check=True)
    pip = [f"{os.environ['GLEANER_CACHE']}/triton/bin/pip", "install", "--quiet", "--root-user-action=ignore"]
    packages = [f"{name}=={version(name)}" for name in ("onnxruntime", "pillow", "tokenizers")]
    subprocess.run([*pip, "--disable-pip-version-check", "--no-deps", *packages], check=True)


@contextmanager
def triton(setup: Setup, instances: int, threads: int, batch: int) -> Iterator[str]:
    install_triton()
    repository = setup.folder / f"triton-{instances}x{threads}x{batch}"
    (repository / "m/1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_model.py"), repository / "m/1/model.py")
    # The Python backend ignores PYTHONPATH, and imports from the model's folder.
    shutil.copytree(Path(reference.__file__).parent, repository / "m/1/support")
    (repository / "m/config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: {batch}
        dynamic_batching {{}}
        instance_group [{{ kind: KIND_CPU, count: {instances} }}]
        input [{{ name: "text", data_type: TYPE_STRING, dims: [1] }}]
        output [{{ name: "embedding", data_type: TYPE_FP32, dims: [-1] }}]
        parameters {{ key: "folder", value {{ string_value: {json.dumps(str(models.MINILM))} }} }}
        parameters {{ key: "threads", value {{ string_value: "{threads}" }} }}
    """)
    port = free_port()
    command, variables = triton_server(repository)
    command += [f"--http-port={port}", "--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"]
    with Program(repository.with_suffix(".log"), command, variables | {"OPENBLAS_NUM_THREADS": "1"}) as server:
        server.wait_until_ready(port, "/v2/models/m/ready")
        yield f"http://127.0.0.1:{port}"
