"""Work on a GPU of `gpu-double`. The servers import this, so it needs nothing but the standard library."""

import os
import socket
import time


def work(compute_seconds: float, memory_seconds: float = 0.0) -> None:
    """Keeps this process's GPU busy. A lower clock lengthens the time to compute, and not the wait on memory."""
    began = time.monotonic()
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect(os.environ["GPU_DOUBLE_SOCKET"])
        gpu = os.environ["NVIDIA_VISIBLE_DEVICES"]
        driver.sendall(f"step {gpu} {compute_seconds * 1e6:.0f} {memory_seconds * 1e6:.0f}\n".encode())
        microseconds = int(driver.makefile().read().removeprefix("ok "))
    time.sleep(max(0.0, began + microseconds / 1e6 - time.monotonic()))
