"""Encoders for the release's two quantised formats. reference.decoders reads them back."""

import torch
from torch import Tensor

from reference.decoders import E2M1_MAGNITUDES, E8M0_BIAS, MX_GROUP, NVFP4_GROUP, Tensors

_LARGEST_E4M3 = 448.0
_LARGEST_E2M1 = 6.0


def mxfp8_tensors(weight: Tensor) -> Tensors:
    groups = weight.unflatten(-1, (-1, MX_GROUP))
    exponents = (groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / _LARGEST_E4M3).log2().ceil()
    codes = (groups / exponents.exp2()).flatten(-2).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": (exponents[..., 0] + E8M0_BIAS).to(torch.uint8)}


def nvfp4_global_scale(weight: Tensor) -> Tensor:
    """One for each matrix of a stack."""
    return _LARGEST_E4M3 * _LARGEST_E2M1 / weight.abs().amax((-2, -1), keepdim=True)


def _nvfp4_parts(weight: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The E2M1 values in their groups, and each group's E4M3 scale."""
    groups = (weight * global_scale).unflatten(-1, (-1, NVFP4_GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / _LARGEST_E2M1).clamp(2**-9, _LARGEST_E4M3).to(torch.float8_e4m3fn)
    values = (groups / scales.float()).clamp(-_LARGEST_E2M1, _LARGEST_E2M1)
    step = 0.5 + 0.5 * (values.abs() >= 2) + (values.abs() >= 4)
    return (values / step).round() * step, scales


def nvfp4_tensors(weight: Tensor, global_scale: Tensor) -> Tensors:
    values, scales = _nvfp4_parts(weight, global_scale)
    values = values.flatten(-2)
    codes = torch.bucketize(values.abs(), torch.tensor(E2M1_MAGNITUDES)) + 8 * (values < 0)
    return {
        "weight_packed": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8),
        "weight_scale": scales[..., 0],
        "weight_global_scale": global_scale.reshape(()).clone(),
        "input_global_scale": torch.tensor(1.0),
    }


def as_nvfp4(weight: Tensor) -> Tensor:
    """The stack as it will be stored, with a gradient that passes straight through."""
    plain = weight.detach()
    global_scale = nvfp4_global_scale(plain)
    values, scales = _nvfp4_parts(plain, global_scale)
    return weight + ((values * scales.float()).flatten(-2) / global_scale - plain)
