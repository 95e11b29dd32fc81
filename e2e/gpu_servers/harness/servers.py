"""The real Triton and vLLM, as `scripts/install-server` leaves them."""

import os
import shutil
from pathlib import Path

from support.process import free_port

from .node import Node, Replica
from .process import HERE, Program

CACHE = Path(os.environ["GLEANER_CACHE"])
# Only its tokenizer and its configuration are read.
CHAT_MODEL = Path(os.environ["MODELS"]) / "HuggingFaceTB/SmolLM2-135M-Instruct"


def triton_server(repository: Path) -> tuple[list[object], dict[str, str]]:
    """Returns the start of Triton's command, and the variables with which it finds its Python."""
    prefix = CACHE / "triton"
    flags = [f"--model-repository={repository}", f"--backend-directory={prefix / 'tritonserver/backends'}"]
    python = {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(prefix / "libpython")}
    return [prefix / "tritonserver/bin/tritonserver", *flags], python


class Triton(Program):
    """Triton with these models of `triton_models/`."""

    def __init__(self, node: Node, index: int, *models: str) -> None:
        self.replica = replica = Replica("triton", index, free_port(), free_port(), free_port())
        folder = node.new_folder("triton")
        for model in models:
            version = folder / "models" / model / "1"
            version.mkdir(parents=True)
            # The Python backend ignores PYTHONPATH, and imports from the model's folder.
            (version / "harness").symlink_to(HERE / "harness")
            for file in (HERE / "triton_models").glob(f"{model}.*"):
                shutil.copy(file, version / "model.py" if file.suffix == ".py" else version.parent / "config.pbtxt")
        ports = {"http": replica.port, "grpc": replica.grpc_port, "metrics": replica.metrics_port}
        command, python = triton_server(folder / "models")
        command += [
            *(f"--{name}-port={port}" for name, port in ports.items()),
            *(f"--{name}-address=127.0.0.1" for name in ports),
            "--allow-gpu-metrics=false",
            # The operator adds these two to a template.
            "--metrics-config",
            "summary_latencies=true",
            "--exit-timeout-secs=2",
        ]
        super().__init__(folder / "triton.log", command, python | node.gpu_variables(index))

    def ready(self) -> Replica:
        self.wait_until_ready(self.replica.port, "/v2/health/ready")
        return self.replica


def vllm(folder: Path, host: str, port: int) -> tuple[list[object], dict[str, str]]:
    """Returns the command and the variables of `vllm serve`, in which only the executor is not vLLM's own."""
    command: list[object] = [CACHE / "vllm/bin/vllm", "serve", CHAT_MODEL, "--served-model-name=chat"]
    command += [f"--host={host}", f"--port={port}", "--block-size=32", "--enforce-eager", "--no-async-scheduling"]
    command += ["--distributed-executor-backend=harness.vllm_executor.SimulatedGpuExecutor"]
    return command, {
        "HOME": str(folder),
        "OMP_NUM_THREADS": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        # These keep vLLM from calling out.
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }


class Vllm(Program):
    def __init__(self, node: Node, index: int) -> None:
        port = free_port()
        self.replica = Replica("vllm", index, port, port)
        folder = node.new_folder("vllm")
        command, variables = vllm(folder, "127.0.0.1", port)
        super().__init__(folder / "vllm.log", command, variables | node.gpu_variables(index))

    def ready(self) -> Replica:
        self.wait_until_ready(self.replica.port, "/health")
        return self.replica

    def metrics_reads(self) -> int:
        return self.log.read_text().count("GET /metrics")

    def api_cpu_seconds(self) -> float:
        """Returns the CPU time of the API process, without that of the engine."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
