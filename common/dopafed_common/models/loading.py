"""Building a backbone from its settings and its weights."""

import threading
from typing import Any

import torch
from safetensors.torch import load_file

from dopafed_common.models.backbone_files import BackboneFiles

# Through these settings, transformers would fetch or run code that the backbone's hash does not cover.
_LOADS_CODE = ("auto_map", "implementation", "quantization", "kernel", "transformers_weights", "backbone")
# transformers changes torch's global settings while it loads, and a node may serve one study while it prepares another.
_LOADING = threading.Lock()


def load_backbone(files: BackboneFiles) -> Any:
    with _LOADING:
        return _load(files)


def _load(files: BackboneFiles) -> Any:
    import transformers  # Slow, and not needed when every feature is cached.

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _refuse_code(files.config)
    config = transformers.AutoConfig.for_model(**files.config)
    # Given the tensors and not a folder, transformers reads no file of its own choosing.
    architecture: Any = transformers.MODEL_MAPPING[type(config)]
    model, report = architecture.from_pretrained(
        None, config=config, state_dict=load_file(files.weights), dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"its weights lack {missing[0]}")
    # In evaluation mode, batch normalisation is a fixed affine layer.
    return model.eval().requires_grad_(False)


def _refuse_code(config: dict[str, Any]) -> None:
    for key, value in config.items():
        is_text = isinstance(value, str | dict) and key != "label2id"
        if (is_text and any(word in key for word in _LOADS_CODE)) or (key == "model_type" and "timm" in str(value)):
            raise ValueError(f"its setting {key} could load code from outside")
        if isinstance(value, dict) and key != "label2id":
            _refuse_code(value)
