"""Building one of transformers' architectures from its checked settings and its weights."""

import copy
import inspect
import threading
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from dopafed_common.inputs.backbones.architectures import ARCHITECTURES
from dopafed_common.inputs.backbones.readouts import MAX_NUMBERS, LastNorm, Layout, PlainBlocks, Readout, States

# A file need not hold the pooling layer, which is not used, nor the tables of positions that the network computes.
_MAX_UNSAVED = 2**26
# transformers changes torch's global settings while it loads, and a node may serve one study while it prepares another.
_LOADING = threading.Lock()


class TransformersNetwork:
    """One of transformers' models as a `Network`, in evaluation mode and with its weights frozen."""

    def __init__(self, config: dict[str, Any], path: Path, readout: Readout, last_norm: LastNorm | None = None) -> None:
        self._readout = readout
        with _LOADING:
            weights = load_file(path)
            self.model = _load(config, weights)
            if last_norm:
                self.model.last_norm = _load_last_norm(last_norm, self.model, weights)
        # In evaluation mode, batch normalisation is a fixed affine layer.
        self.model.eval().requires_grad_(False)
        accepted = inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}

    def states(self, scaled: torch.Tensor, with_inner: bool) -> States:
        options = dict(self._options)
        if with_inner:
            options["output_hidden_states"] = True
        output = self.model(pixel_values=scaled.to(self.model.dtype), **options)
        return self._readout(self.model, output)._replace(inner=output.hidden_states)

    def plain_blocks(self) -> PlainBlocks | None:
        config = self.model.config
        class_tokens = ARCHITECTURES[config.model_type].class_tokens
        if class_tokens is None:
            return None
        # The name of the list of blocks differs between architectures, and between versions of transformers.
        (blocks,) = (part for part in self.model.modules() if isinstance(part, torch.nn.ModuleList))
        return PlainBlocks(blocks, Layout(class_tokens + getattr(config, "num_register_tokens", 0)))


def import_transformers() -> None:
    """Import now what building the default backbone would, for a process that is about to fork."""
    import transformers

    transformers.MODEL_MAPPING[type(transformers.AutoConfig.for_model("dinov2"))]


def _load_last_norm(last_norm: LastNorm, model: Any, weights: dict[str, torch.Tensor]) -> torch.nn.Module:
    norm = last_norm.build(torch.nn, model)
    for prefix in (f"{last_norm.name}.", f"{model.base_model_prefix}.{last_norm.name}."):
        own = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
        if own:
            norm.load_state_dict(own)
    return norm


def _load(settings: dict[str, Any], weights: dict[str, torch.Tensor]) -> Any:
    import transformers  # Slow, and not needed when every feature is cached.

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**settings)
    # Given the tensors and not a folder, transformers reads no file of its own choosing.
    architecture: Any = transformers.MODEL_MAPPING[type(config)]
    _refuse_oversized(architecture, config, weights)
    model, report = architecture.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise ValueError(f"its weights lack {missing[0]}")
    return model


def _refuse_oversized(architecture: Any, config: Any, weights: dict[str, torch.Tensor]) -> None:
    """Refuse settings that the weights cannot fill. transformers would make room for them before it noticed."""
    with torch.device("meta"):  # Tensors on this device have a shape and take no memory.
        skeleton = architecture(copy.deepcopy(config))
    asked = sum(tensor.numel() for tensor in (*skeleton.parameters(), *skeleton.buffers()))
    limit = min(sum(tensor.numel() for tensor in weights.values()) + _MAX_UNSAVED, MAX_NUMBERS)
    if asked > limit:
        raise ValueError(f"its settings ask for {asked:,} numbers, and its weights allow at most {limit:,}")
