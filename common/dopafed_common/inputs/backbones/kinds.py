"""The closed table of the kinds of backbone. A kind says which files a backbone has, checks them and builds it."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones import settings
from dopafed_common.inputs.backbones.architectures import ARCHITECTURES
from dopafed_common.inputs.backbones.readouts import Network, plain
from dopafed_common.inputs.backbones.settings import Scaling
from dopafed_common.inputs.backbones.timm_settings import checked_timm_config, needs_quickgelu, timm_scaling

CONFIG, PREPROCESSING, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
GRAPH = "model.onnx"
# A config.json that names the 21,843 classes of ImageNet-21k has about 2 MB.
_MAX_MB = {CONFIG: 8, PREPROCESSING: 1, WEIGHTS: 8_000, GRAPH: 2_000}
# With these keys of config.json, timm and transformers name an architecture.
_NAMING_KEYS = {"architecture", "model_type"}


class BackboneKind(ABC):
    """One way in which a folder of files becomes a network."""

    name: str | None
    """Its name in a pin."""
    files: tuple[str, ...]
    """Its files, in the order in which they are hashed. The last has the weights."""
    words: str | None = None
    """What a review says of it, beyond its name and hash."""

    @property
    def cache_name(self) -> str | None:
        """Its name in the feature cache, which changes when the kind comes to compute other bits."""
        return self.name

    @abstractmethod
    def claims(self, folder: Path) -> bool:
        """Return whether a new study reads this folder as this kind, unless one earlier in the table claims it."""

    @abstractmethod
    def config(self, folder: Path, name: str) -> dict[str, Any]:
        """Return the settings of the backbone `name` that passed their checks. Refuse one that is not allowed."""

    @abstractmethod
    def scaling(self, folder: Path, name: str) -> Scaling:
        """Return how pixels in [0, 1] are scaled for the backbone `name`."""

    @abstractmethod
    def network(self, config: dict[str, Any], weights: Path) -> Network:
        """Build the network from its checked settings and its file of weights."""

    def why_frozen(self, config: dict[str, Any]) -> tuple[str, str] | None:
        """Return the architecture's name and the reason if it cannot be tuned, and otherwise None."""
        return None


class _Transformers(BackboneKind):
    """One of transformers' architectures, with its authors' preprocessing and readout."""

    name: str | None = "transformers"
    files = (CONFIG, PREPROCESSING, WEIGHTS)

    def claims(self, folder: Path) -> bool:
        return True

    def config(self, folder: Path, name: str) -> dict[str, Any]:
        return settings.checked_config(settings.vision_tower(_json(folder / CONFIG), name), name)

    def scaling(self, folder: Path, name: str) -> Scaling:
        preprocessing, model_type = _json(folder / PREPROCESSING), str(_json(folder / CONFIG).get("model_type"))
        return settings.authors_scaling(preprocessing, model_type, name)

    def network(self, config: dict[str, Any], weights: Path) -> Network:
        from dopafed_common.inputs.backbones.transformers_network import TransformersNetwork

        architecture = ARCHITECTURES[config["model_type"]]
        return TransformersNetwork(config, weights, architecture.readout, architecture.last_norm)

    def why_frozen(self, config: dict[str, Any]) -> tuple[str, str] | None:
        reason = ARCHITECTURES[config["model_type"]].why_frozen
        return (config["model_type"], reason) if reason else None


class _Plain(_Transformers):
    """The same files, with the plain readout and no preprocessing but the mean and the std.

    This is what a pin without a kind means, and saved models rely on every bit of it. A new study has it only where it
    is also the authors' way, so that such a study shares the cache of earlier ones.
    """

    name = None

    def claims(self, folder: Path) -> bool:
        try:
            architecture = ARCHITECTURES.get(str(_json(folder / CONFIG).get("model_type")))
            has_same_scaling = self.scaling(folder, "") == super().scaling(folder, "")
        except (UserError, OSError):  # The next kind says what is wrong.
            return False
        return architecture is not None and architecture.readout is plain and has_same_scaling

    def config(self, folder: Path, name: str) -> dict[str, Any]:
        return settings.checked_config(_json(folder / CONFIG), name)

    def scaling(self, folder: Path, name: str) -> Scaling:
        return settings.normalisation(_json(folder / PREPROCESSING), name)

    def network(self, config: dict[str, Any], weights: Path) -> Network:
        from dopafed_common.inputs.backbones.transformers_network import TransformersNetwork

        return TransformersNetwork(config, weights, plain)


class _Timm(BackboneKind):
    """A ViT or a ResNet in timm's layout."""

    name = "timm"
    files = (CONFIG, WEIGHTS)
    words = "weights in timm's layout, which dopafed runs with its own code"

    def claims(self, folder: Path) -> bool:
        return (folder / CONFIG).is_file() and _json(folder / CONFIG).keys() & _NAMING_KEYS == {"architecture"}

    def config(self, folder: Path, name: str) -> dict[str, Any]:
        return checked_timm_config(_json(folder / CONFIG), name)

    def scaling(self, folder: Path, name: str) -> Scaling:
        return timm_scaling(_json(folder / CONFIG), name)

    def network(self, config: dict[str, Any], weights: Path) -> Network:
        from dopafed_common.inputs.backbones.timm_network import TimmNetwork

        return TimmNetwork(config, weights)


class _TimmQuickGelu(_Timm):
    """CLIP weights that need QuickGELU, although their config.json does not say so.

    This is a kind of its own because a saved model that pins such files as "timm" was trained on features from GELU.
    """

    name = "timm-quickgelu"
    words = f"{_Timm.words}, and with QuickGELU"

    def claims(self, folder: Path) -> bool:
        try:
            return super().claims(folder) and needs_quickgelu(_json(folder / CONFIG), "")
        except UserError:  # The next kind says what is wrong.
            return False

    def config(self, folder: Path, name: str) -> dict[str, Any]:
        return super().config(folder, name) | {"act_layer": "quick_gelu"}


class _Onnx(BackboneKind):
    """A consortium's own network, as an ONNX graph."""

    name = "onnx"
    files = (PREPROCESSING, GRAPH)
    words = "an ONNX graph of allowed operators, which onnxruntime runs on one image at a time"
    cache_name = "onnxruntime"  # The features under "onnx" were computed with torch.

    def claims(self, folder: Path) -> bool:
        return (folder / GRAPH).is_file() and not (folder / WEIGHTS).exists()

    def config(self, folder: Path, name: str) -> dict[str, Any]:
        from dopafed_common.inputs.backbones.onnx_graph import read_graph

        read_graph(folder / GRAPH, name)
        return {}

    def scaling(self, folder: Path, name: str) -> Scaling:
        return settings.authors_scaling(_json(folder / PREPROCESSING), "onnx", name)

    def network(self, config: dict[str, Any], weights: Path) -> Network:
        from dopafed_common.inputs.backbones.onnx_network import OnnxNetwork

        return OnnxNetwork(weights)

    def why_frozen(self, config: dict[str, Any]) -> tuple[str, str]:
        return "ONNX", "a graph's weights are constants"


KINDS = {kind.name: kind for kind in (_Onnx(), _TimmQuickGelu(), _Timm(), _Plain(), _Transformers())}


def kind_of(folder: Path) -> BackboneKind:
    """Return the kind that a new study gives to the backbone in a folder."""
    return next(kind for kind in KINDS.values() if kind.claims(folder))


def max_bytes(file: str) -> int:
    """Return the largest size that a backbone's file of this name may have."""
    return _MAX_MB[file] * 10**6


def require_allowed_size(file: str, size: int, shown_as: str) -> None:
    """Refuse a backbone's file that has more bytes than its name allows."""
    if size > max_bytes(file):
        raise UserError(
            f"{shown_as} is larger than the {_MAX_MB[file]:,} MB that are allowed. Choose another backbone."
        )


def bounded(path: Path) -> Path:
    """Return the path of a backbone's file, after checking its size."""
    require_allowed_size(path.name, path.stat().st_size, str(path))
    return path


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(bounded(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"The backbone's settings in {path} are not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"The backbone's settings in {path} should be a JSON object. Restore the original file.")
    return content
