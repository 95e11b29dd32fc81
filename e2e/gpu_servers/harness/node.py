"""A node with simulated GPUs, and Gleaner's real agent and router on it."""

import contextlib
import json
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from support.process import free_port

from .process import BINARIES, HERE, Page, Program, wait_until

GPUS = 3
STOCK_MHZ = 1410

# An objective is as in an OnlineInference's `slo`.
Objective = Mapping[str, object]


@dataclass(frozen=True)
class Replica:
    """A server that holds the GPU with this index. `kind` names its file in `mappings/`."""

    kind: str
    index: int
    port: int
    metrics_port: int
    grpc_port: int | None = None

    @property
    def pod(self) -> str:
        return f"replica-{self.index}"

    def page(self) -> Page:
        return Page(self.metrics_port)


def uuid(index: int) -> str:
    return f"GPU-00000000-0000-0000-0000-{index:012}"


class Node(Program):
    """`gpu-double`, as the driver and as the kubelet's list of who holds each GPU."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        command = [BINARIES / "gpu-double", "--root", folder, "--kubelet-root", folder]
        command += ["--library", BINARIES / "libnvidia_ml.so", *(f"--holder=test/replica-{it}" for it in range(GPUS))]
        super().__init__(folder / "gpu-double.log", command)
        wait_until((folder / "pod-resources/kubelet.sock").exists, "the driver is there")

    def gpu_variables(self, index: int) -> dict[str, str]:
        return {"GPU_DOUBLE_SOCKET": str(self.folder / "gpu.sock"), "NVIDIA_VISIBLE_DEVICES": uuid(index)}

    def lock(self, replica: Replica) -> int | None:
        """Returns the MHz at which the replica's GPU is locked."""
        locks: dict[str, int] = json.loads((self.folder / "locks.json").read_text())
        return locks.get(uuid(replica.index))

    def clock(self, replica: Replica) -> int:
        return self.lock(replica) or STOCK_MHZ

    def new_folder(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))


class StatusSink(ThreadingHTTPServer):
    """An API server that keeps the agent's last status and refuses all else, so the agent runs on its stored plan."""

    devices: Sequence[Mapping[str, str]] = ()
    profiles: Sequence[Mapping[str, Any]] = ()

    class Handler(BaseHTTPRequestHandler):
        server: "StatusSink"

        def do_PATCH(self) -> None:
            plan = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.devices = plan["status"]["gpus"]["devices"]
            self.server.profiles = plan["status"]["gpus"].get("profiles", ())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(plan | {"metadata": {"name": "node"}, "spec": {}}).encode())

        def log_message(self, *_: object) -> None:
            pass

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), self.Handler)


@dataclass(frozen=True)
class Agent:
    port: int
    sink: StatusSink

    def page(self) -> Page:
        return Page(self.port)

    def reason(self, replica: Replica) -> str | None:
        return next((it["reason"] for it in self.sink.devices if it["uuid"] == uuid(replica.index)), None)

    def learned(self, replica: Replica) -> Mapping[str, Any] | None:
        return next((it.get("learned") for it in self.sink.profiles if it["pod"]["name"] == replica.pod), None)


def planned_server(replica: Replica, slo: Sequence[Objective]) -> dict[str, Any]:
    """Returns what the operator would plan. One of its unit tests holds the files in `mappings/` to that."""
    server: dict[str, Any] = json.loads((HERE / f"mappings/{replica.kind}.json").read_text())
    server["metrics"]["port"] = replica.metrics_port
    if "tritonPort" in server:
        server["tritonPort"] = replica.port
    pod = {"namespace": "test", "name": replica.pod, "uid": replica.pod}
    return server | {"pod": pod, "service": "service", "address": "127.0.0.1", "mode": "Enforce", "slo": slo}


@contextlib.contextmanager
def agent(node: Node, replicas: Sequence[Replica], slo: Sequence[Objective]) -> Iterator[Agent]:
    """Runs `gleaner-agent gpus` with no profile, from when it governs these replicas."""
    folder, port = node.new_folder("agent"), free_port()
    plan = {"uid": "plan", "generation": 1, "spec": {"gpuServers": [planned_server(it, slo) for it in replicas]}}
    (folder / "plan.json").write_text(json.dumps({"version": 1, "data": plan}))
    command: list[object] = [BINARIES / "gleaner-agent", "gpus", "--node-name=node", "--state", folder]
    command += ["--kubelet-root", node.folder, "--driver-root", node.folder, f"--metrics-listen=127.0.0.1:{port}"]
    with StatusSink() as sink, contextlib.ExitStack() as stack:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        kubeconfig = {
            "clusters": [{"name": "sink", "cluster": {"server": f"http://127.0.0.1:{sink.server_port}"}}],
            "contexts": [{"name": "sink", "context": {"cluster": "sink"}}],
            "current-context": "sink",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        program = Program(folder / "agent.log", command, {"KUBECONFIG": str(folder / "kubeconfig")})
        stack.enter_context(program).wait_until_ready(port, "/readyz")
        running = Agent(port, sink)
        try:
            wait_until(lambda: all(running.reason(it) == "Governed" for it in replicas), "the GPUs are governed")
            yield running
        except BaseException as error:
            error.add_note(f"The agent's status: {sink.devices}")
            raise


class Router(Program):
    def __init__(self, node: Node, replicas: Sequence[Replica], slo: Sequence[Objective]) -> None:
        folder, self.port, self.metrics_port = node.new_folder("router"), free_port(), free_port()
        backends = [{"pod": it.pod, "address": f"127.0.0.1:{it.port}", "grpcPort": it.grpc_port} for it in replicas]
        target = next((it["target"] for it in slo if it["metric"] == "Latency"), None)
        listing = {"version": 1, "backends": backends, "target": target, "objectives": slo}
        (folder / "backends.json").write_text(json.dumps(listing))
        command = [BINARIES / "gleaner-router", "--backends-file", folder / "backends.json", "--linger=0s"]
        command += [f"--listen=127.0.0.1:{self.port}", f"--metrics-listen=127.0.0.1:{self.metrics_port}"]
        super().__init__(folder / "router.log", command)
        self.wait_until_ready(self.metrics_port, "/readyz")

    def page(self) -> Page:
        return Page(self.metrics_port)
