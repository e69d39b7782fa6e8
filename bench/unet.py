"""A small U-Net on polyps, trained centrally from random weights and with no privacy.

    python bench/unet.py DATA_FOLDER [--epochs 40]

It sees images of 96 pixels, which are mirrored and turned, and is scored on the test split in each mask's own size.
Nothing of it was tuned, and its last epoch is the one that is scored.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate, max_pool2d

from dopafed_common.data.images import load_image, resized

SIZE, WIDTHS, BATCH = 96, (12, 24, 48, 96), 16


def block(before: int, after: int) -> nn.Module:
    layers = (
        (nn.Conv2d(width, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        for width in (before, after)
    )
    return nn.Sequential(*(layer for three in layers for layer in three))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(block, (3, *WIDTHS), (*WIDTHS, WIDTHS[-1])))
        self.up = nn.ModuleList(
            block(below + own, own) for below, own in zip((WIDTHS[-1], *WIDTHS[:0:-1]), WIDTHS[::-1], strict=True)
        )
        self.last = nn.Conv2d(WIDTHS[0], 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        kept: list[Tensor] = []
        for layer in self.down:
            kept.append(maps := layer(max_pool2d(maps, 2) if kept else maps))
        for layer, beside in zip(self.up, kept[-2::-1], strict=True):
            maps = layer(torch.cat([interpolate(maps, scale_factor=2), beside], dim=1))
        return self.last(maps)


def split(folder: Path, name: str) -> tuple[Tensor, Tensor]:
    rows = [row for row in csv.DictReader((folder / "labels.csv").open()) if row["split"] == name]
    images = np.stack([resized(load_image(folder / row["file"]), SIZE) for row in rows])
    masks = np.stack([np.asarray(Image.open(folder / row["mask"]).convert("L")) > 127 for row in rows])
    return torch.from_numpy(images), torch.from_numpy(masks)[:, None].float()


def dice(said: Tensor, true: Tensor) -> Tensor:
    return (2 * (said * true).sum(dim=(1, 2, 3)) / (said + true).sum(dim=(1, 2, 3))).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=40)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    (images, masks), network = split(arguments.data / "polyps", "train"), UNet().to(memory_format=torch.channels_last)
    both = torch.cat([images, interpolate(masks, SIZE, mode="area")], dim=1)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 4e-3, total_steps=arguments.epochs * -(-len(both) // BATCH)
    )
    for places in (part for _ in range(arguments.epochs) for part in torch.randperm(len(both)).split(BATCH)):
        batch = both[places].rot90(int(torch.randint(4, ())), (2, 3))
        pixels, true = (batch.flip(3) if torch.rand(()) < 0.5 else batch).split([3, 1], dim=1)
        logits = network(pixels.contiguous(memory_format=torch.channels_last))
        optimiser.zero_grad()
        (binary_cross_entropy_with_logits(logits, true) - dice(logits.sigmoid(), true)).backward()
        optimiser.step()
        schedule.step()
    images, masks = split(arguments.data / "polyps", "test")
    with torch.no_grad():
        said = interpolate(network.eval()(images), masks.shape[2:], mode="bilinear") >= 0
    print(f"{sum(one.numel() for one in network.parameters()):,} weights; test Dice {dice(said.float(), masks):.3f}")


if __name__ == "__main__":
    main()
