"""A volume's three views beside all its slices as single images: the time to embed it, and the AUC.

    python bench/slices.py DATA_FOLDER [--healthy 150]

The tasks and the two AUCs are those of bench/views.py. Both sides have the same backbone and image size, and take the
mean of their images' features. The slices are those along the first axis, and a blank one is embedded only once.

| Volumes | Slices in each | Three means | Every slice | Three means are |
|---|---|---|---|---|
| 300 vessels | 64 | 0.881, 0.802 | 0.807, 0.694 | 11.6 times as fast |
| 349 boxes of glioma | 12 | 0.851, 0.761 | 0.869, 0.746 | 4.0 times as fast |
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.volume import Volume
from dopafed_common.data.images import resized
from dopafed_common.data.volume_instances import volume_instances
from dopafed_common.inputs.backbones.embedding import Backbone
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from views import SIZE, areas, glioma, vessels

WAYS: dict[str, Callable[[Volume], list[NDArray]]] = {
    "Three views": lambda volume: [view.pixels for view in volume_instances(volume, "", SIZE)],
    "Every slice": lambda volume: [resized(np.atleast_3d(image), SIZE) for image in volume.voxels],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--healthy", type=int, default=150, help="How many healthy vessels stand beside the aneurysms.")
    arguments, backbone = parser.parse_args(), Backbone(find_backbone(DEFAULT_BACKBONE), SIZE, "cpu")
    blank = backbone.embed(np.zeros((3, SIZE, SIZE), np.float32))
    print("| Task | Volumes | Images | ms a volume | Logistic head | Difference of means |\n" + "|---" * 6 + "|")
    for task, volumes in {
        "vessels": vessels(arguments.data, arguments.healthy),
        "glioma": glioma(arguments.data),
    }.items():
        features, seconds, cases = defaultdict(list), Counter[str](), []
        for volume, *case in volumes:
            cases.append(case)
            for name, way in WAYS.items():
                started = time.process_time()
                features[name].append(np.mean([backbone.embed(one) if one.any() else blank for one in way(volume)], 0))
                seconds[name] += time.process_time() - started
        for name in WAYS:
            fitted, plain = areas(np.array(features[name]), *np.transpose(cases))
            each = 1000 * seconds[name] / len(cases)
            print(f"| {task} | {len(cases)} | {name} | {each:,.0f} | {fitted:.3f} | {plain:.3f} |", flush=True)


if __name__ == "__main__":
    main()
