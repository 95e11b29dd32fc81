"""A plain DistributedDataParallel job on Gloo, with a timed wait in place of the GPU: `ddp.py STEP_LOG GPU_SECONDS`.

It has no counter. The step log is only the benchmark's ground truth, and Gleaner never reads it.
"""

import struct
import sys
import time

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    with open(sys.argv[1], "ab", buffering=0) as truth:
        for step in range(1, sys.maxsize):
            inputs = torch.randn(32, 256)
            loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(dim=1))
            time.sleep(float(sys.argv[2]))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if distributed.get_rank() == 0:
                truth.write(struct.pack("<dd", time.time(), 0))
                print(f"step: {step}  loss: {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
