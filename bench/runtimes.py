"""The default backbone in torch, onnxruntime and OpenVINO, and dopafed's own reading beside the fastest.

    python bench/runtimes.py DATA_FOLDER/aptos

Each runtime gets the same network and images that are decoded already, in the way that suits it best: torch at its best
batch size, and the other two with one image on each thread. dopafed's time is from files to features, with its cache
empty. Each figure is the least of three tries, in milliseconds an image.
"""

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import torch

from computing import BY_IMAGE, min_seconds, pixels_of
from dopafed_common.data.listing import read_listing
from dopafed_common.data.parallel import CORES
from dopafed_common.inputs.backbones.embedding import Embedding, inner_layers, merged_from
from dopafed_common.inputs.backbones.files import BackboneFiles, find_backbone
from dopafed_common.inputs.backbones.openvino_network import OpenVinoNetwork, compiled, graph_of
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE, Layers
from dopafed_common.inputs.machine import Machine, has_bfloat16
from dopafed_common.inputs.reader import InputReader
from dopafed_server.planning.models import model_spec

IMAGES, SIZE = 48, 224
Work = Callable[[], object]


def on_each_thread(run: Callable[[torch.Tensor], object], pixels: torch.Tensor) -> Work:
    def work() -> None:
        with ThreadPoolExecutor(CORES) as threads:
            list(threads.map(run, pixels.split(1)))

    return work


def in_torch(files: BackboneFiles, layers: Layers, pixels: torch.Tensor, bfloat16: bool) -> list[Work]:
    network = Embedding(files, layers=layers)
    if bfloat16:
        network.model.bfloat16().set_attn_implementation("eager")  # That is faster here than the fused kernel.
    run = torch.inference_mode()(network)
    return [lambda size=size: list(map(run, pixels.split(size))) for size in (1, 8)]


def in_onnxruntime(files: BackboneFiles, layers: Layers, pixels: torch.Tensor, bfloat16: bool) -> list[Work]:
    if bfloat16:  # It has no kernels for that on a processor.
        return []
    exported = torch.onnx.export(Embedding(files, layers=layers).eval(), (pixels[:1],), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    name = session.get_inputs()[0].name
    return [on_each_thread(lambda image: session.run(None, {name: image.numpy()}), pixels)]


def in_openvino(files: BackboneFiles, layers: Layers, pixels: torch.Tensor, bfloat16: bool) -> list[Work]:
    depth = files.config["num_hidden_layers"]
    inner = inner_layers(layers, depth)
    graph = graph_of(files.config, files.weights, SIZE, inner, merged_from(layers, depth))
    network = OpenVinoNetwork(compiled(graph, bfloat16, CORES, CORES), depth, inner, CORES)
    return [on_each_thread(lambda image: network.states(image, True), pixels)]


def main(data: Path) -> None:
    paths = [record.path for record in read_listing(data).records[:IMAGES]]
    files, pixels = find_backbone(DEFAULT_BACKBONE), pixels_of(paths)
    print("| Layers | Precision | torch | onnxruntime | OpenVINO | dopafed, from files |")
    for layers in ("merged", "mixed"):
        kind = model_spec(BY_IMAGE.changed({"model.layers": layers}), 0, Machine()).input
        for bfloat16 in sorted({False, has_bfloat16("cpu")}):
            tried = (runtime(files, layers, pixels, bfloat16) for runtime in (in_torch, in_onnxruntime, in_openvino))
            times = [min(min_seconds(*works), default=None) for works in tried]
            with tempfile.TemporaryDirectory() as cache:
                reader = InputReader(kind, Machine(Path(cache)), quick=bfloat16)

                def read(reader: InputReader = reader, cache: str = cache) -> None:
                    for path in Path(cache).glob("*.sqlite*"):
                        path.unlink()
                    reader.read(paths)

                times += min_seconds(read)
            cells = [f"{1000 * seconds / IMAGES:.1f}" if seconds else "" for seconds in times]
            print(f"| {layers} | {'bfloat16' if bfloat16 else 'float32'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
