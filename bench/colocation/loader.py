"""A real DataLoader that decodes and augments JPEGs, with a timed wait in place of the GPU: `loader.py STEP_LOG`."""

import io
import struct
import sys
import time

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

GPU_SECONDS = 0.009
AUGMENT = transforms.Compose(
    [
        transforms.RandomResizedCrop(112),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


def jpeg() -> bytes:
    file = io.BytesIO()
    transforms.ToPILImage()(torch.rand(3, 48, 64)).resize((320, 240)).save(file, "JPEG", quality=90)
    return file.getvalue()


class Pictures(Dataset[torch.Tensor]):
    def __init__(self) -> None:
        self.files = [jpeg() for _ in range(256)]

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> torch.Tensor:
        return AUGMENT(Image.open(io.BytesIO(self.files[index % len(self.files)])))


def main() -> None:
    torch.manual_seed(1)
    torch.set_num_threads(1)
    loader = DataLoader(Pictures(), batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)
    with open(sys.argv[1], "ab", buffering=0) as log:
        while True:
            for _ in loader:
                time.sleep(GPU_SECONDS)
                log.write(struct.pack("<dd", time.time(), 0))


if __name__ == "__main__":
    main()
