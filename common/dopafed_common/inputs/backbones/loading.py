"""Building a backbone from its checked settings and its weights."""

import copy
import threading
from typing import Any

import torch
from safetensors.torch import load_file

from dopafed_common.inputs.backbones.files import BackboneFiles

_MOST_NUMBERS = 2 * 10**9
# A file need not hold the pooling layer, which is not used, nor the tables of positions that the network computes.
_MOST_UNSAVED = 2**26
# transformers changes torch's global settings while it loads, and a node may serve one study while it prepares another.
_LOADING = threading.Lock()


def load_backbone(files: BackboneFiles) -> Any:
    with _LOADING:
        return _load(files)


def _load(files: BackboneFiles) -> Any:
    import transformers  # Slow, and not needed when every feature is cached.

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**files.config)
    # Given the tensors and not a folder, transformers reads no file of its own choosing.
    architecture: Any = transformers.MODEL_MAPPING[type(config)]
    weights = load_file(files.weights)
    _refuse_oversized(architecture, config, weights)
    model, report = architecture.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"its weights lack {missing[0]}")
    # In evaluation mode, batch normalisation is a fixed affine layer.
    return model.eval().requires_grad_(False)


def _refuse_oversized(architecture: Any, config: Any, weights: dict[str, torch.Tensor]) -> None:
    """transformers makes room for what the settings ask before it says what the weights lack."""
    with torch.device("meta"):  # Tensors on this device have a shape and take no memory.
        outline = architecture(copy.deepcopy(config))
    asked = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    most = min(sum(tensor.numel() for tensor in weights.values()) + _MOST_UNSAVED, _MOST_NUMBERS)
    if asked > most:
        raise ValueError(f"its settings ask for {asked:,} numbers, and its weights allow at most {most:,}")
