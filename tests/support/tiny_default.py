"""A small DINOv2 in the place of the default backbone, which alone has the faster runtimes."""

import pytest

from dopafed_common.inputs.backbones import runtimes
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE, PUBLISHED_BACKBONES
from dopafed_common.inputs.machine import has_bfloat16


def take_as_default(backbone, monkeypatch, bfloat16=False):
    if not runtimes.has_openvino() or (bfloat16 and not has_bfloat16("cpu")):
        pytest.skip("needs OpenVINO, and for bfloat16 a processor that has it")
    monkeypatch.setitem(PUBLISHED_BACKBONES, DEFAULT_BACKBONE, find_backbone(str(backbone)).pin.sha256)
    monkeypatch.setattr(runtimes, "has_bfloat16", lambda device: bfloat16)
