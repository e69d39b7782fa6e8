"""Pretrained vision networks from outside.

A study names a backbone by a `pin`, which has a hash and one of the `kinds`. `files` finds the pinned files, and the
kind checks them against what it allows. Only then does the kind build a network, whose states `embedding` makes into
features or tokens, for one image at a time. `runtimes` chooses how a machine runs it, which for the default backbone
is through `openvino_network` or `slots`.

    Kind            Checked, without torch, by       Built by
    transformers    settings, architectures          transformers_network, readouts
    timm            timm_settings                    timm_network
    ONNX            onnx_graph                       onnx_network, onnx_plan, onnx_runtime
"""
