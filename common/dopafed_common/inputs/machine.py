"""What belongs to one machine, and so is no part of a study."""

from dataclasses import dataclass
from pathlib import Path

from dopafed_common.data.parallel import CORES
from dopafed_common.errors import UserError


@dataclass(frozen=True)
class Machine:
    """The folders and the device that one computer works with."""

    cache: Path | None = None
    device: str = "cpu"
    """The device is cpu, cuda or auto."""
    public_cache: Path | None = None
    """The cache for a server's images. In the hospital's own, a quick answer would tell that it has one of them."""
    backbones: Path | None = None
    """Where backbones are kept for a machine that cannot fetch them."""


def device_named(name: str) -> str:
    """Return cpu or cuda. Only the process that will use the device may ask, since CUDA does not survive a fork.

    This also sets torch up for the machine, since everything that computes asks here first.
    """
    import torch

    if name not in ("cpu", "cuda", "auto"):
        raise UserError(f"The device should be cpu, cuda or auto, not {name!r}.")
    if torch.get_num_threads() > CORES:  # torch counts the host's cores, whatever a container's quota.
        torch.set_num_threads(CORES)
    if name != "cpu" and torch.cuda.is_available():
        # By default a GPU's convolutions keep only ten bits of each number.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        return "cuda"
    if name == "cuda":
        raise UserError("PyTorch finds no CUDA device. Install a CUDA build of torch, or use the device cpu.")
    return "cpu"


def has_bfloat16(device: str) -> bool:
    """Return whether the device is a processor with instructions for bfloat16. Without them, float32 is faster."""
    import torch

    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # Older versions of torch lack it.
    return device_named(device) == "cpu" and bool(capabilities.get("avx512_bf16"))
