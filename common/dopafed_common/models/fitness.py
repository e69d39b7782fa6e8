"""Whether a backbone can be tuned. That its layers treat images apart follows from the table of its kind."""

import torch

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Embedding


def require_tunable(embedding: Embedding, name: str, image_size: int) -> None:
    """The size is tried on a blank, or a study would spend its budget on gradients that all fail and count as zero."""
    if embedding.why_frozen:
        kind, reason = embedding.why_frozen
        raise UserError(f"{name} ({kind}) cannot be tuned: {reason}. Leave out model.tune, or choose another backbone.")
    try:
        with torch.no_grad():
            if not embedding(torch.zeros(1, 3, image_size, image_size)).isfinite().all():
                raise ValueError("its features are not finite")
    except Exception as error:  # An unsuitable model can fail anywhere in transformers.
        raise UserError(f"{name} cannot be trained on images of {image_size} pixels: {error!r:.300}") from None
