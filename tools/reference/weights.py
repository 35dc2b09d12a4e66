"""Reads a checkpoint in MiniMax's published layout, and decodes its weights to fp32."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E8M0_BIAS = 127
MXFP8_GROUP = 32
NVFP4_GROUP = 16

Tensors = dict[str, torch.Tensor]


def decode_mxfp8(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    scales = torch.exp2(exponents.double() - E8M0_BIAS)
    return (codes.double() * scales.repeat_interleave(MXFP8_GROUP, dim=1)).float()


def decode_nvfp4(packed: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    values = torch.tensor(E2M1_MAGNITUDES + [-magnitude for magnitude in E2M1_MAGNITUDES])
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1)
    return values[codes.long()] * scales.float().repeat_interleave(NVFP4_GROUP, dim=1) / global_scale


def weight_map(folder: Path) -> dict[str, str]:
    """The shard of each tensor."""
    return dict(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])


def read_text_weights(folder: Path) -> Tensors:
    """The text model under its published names, with each quantised module decoded to one `.weight`."""
    stored: Tensors = {}
    for shard in sorted(set(weight_map(folder).values())):
        stored |= load_file(folder / shard)

    weights = {}
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if not name.startswith("language_model.") or "_scale" in leaf:
            continue
        if leaf == "weight_packed":
            scales, global_scale = stored[f"{module}.weight_scale"], stored[f"{module}.weight_global_scale"]
            weights[f"{module}.weight"] = decode_nvfp4(tensor, scales, global_scale)
        elif tensor.dtype == torch.float8_e4m3fn:
            weights[name] = decode_mxfp8(tensor, stored[f"{module}.weight_scale_inv"])
        else:
            weights[name] = tensor.float()
    return weights
