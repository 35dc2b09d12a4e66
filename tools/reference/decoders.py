"""Each weight format's tensors, decoded to one [outputs, inputs] matrix in fp32."""

import math

import torch

E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E8M0_BIAS = 127
MX_GROUP = 32
NVFP4_GROUP = 16
HADAMARD_WIDTH = 128

Tensors = dict[str, torch.Tensor]


def e2m1_values(packed: torch.Tensor) -> torch.Tensor:
    values = torch.tensor(E2M1_MAGNITUDES + [-magnitude for magnitude in E2M1_MAGNITUDES])
    return values[torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1).long()]


def decode_mxfp8(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    scales = torch.exp2(exponents.double() - E8M0_BIAS)
    return (codes.double() * scales.repeat_interleave(MX_GROUP, dim=1)).float()


def decode_nvfp4(packed: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    return e2m1_values(packed) * scales.float().repeat_interleave(NVFP4_GROUP, dim=1) / global_scale


def bits_of(words: torch.Tensor) -> torch.Tensor:
    """[..., words, 32], from each 32-bit word's lowest bit up."""
    return (words.view(torch.int32)[..., None] >> torch.arange(32, dtype=torch.int32)) & 1


def decode_affine(words: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor, columns: int) -> torch.Tensor:
    stream = bits_of(words).reshape(*words.shape[:-1], columns, -1)
    codes = (stream << torch.arange(stream.shape[-1], dtype=torch.int32)).sum(-1)
    groups = codes.reshape(*scales.shape, -1) * scales.double()[..., None] + biases.double()[..., None]
    return groups.flatten(-2).float()


def codebook_values(states: torch.Tensor) -> torch.Tensor:
    mixed = states * 0x83DCD12D
    level = 1024 + sum((mixed >> shift) & 0xFF for shift in (0, 8, 16, 24))
    return (torch.as_tensor(level).double() * 0.00676727294921875 - 10.3828125).half().double()


def rotate(values: torch.Tensor) -> torch.Tensor:
    """Multiplies each row by the block-diagonal Hadamard matrix."""
    index = range(HADAMARD_WIDTH)
    signs = torch.tensor([[(-1) ** (a & c).bit_count() for c in index] for a in index], dtype=torch.float64)
    return (values.reshape(-1, HADAMARD_WIDTH) @ signs / math.sqrt(HADAMARD_WIDTH)).reshape(values.shape)


def decode_exl3(trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor) -> torch.Tensor:
    bits = trellis.shape[-1] // 16
    stream = bits_of(trellis).flip(-1).flatten(-2).long()
    t = torch.arange(256)
    states = sum(stream[..., ((t + 1) * bits - 1 - age) % (256 * bits)] << age for age in range(16))
    lane, r = t // 8, t % 8
    blocks = torch.empty(*trellis.shape[:2], 16, 16, dtype=torch.float64)
    inputs, outputs = 2 * (lane % 4) + (r & 1) + 8 * ((r >> 1) & 1), lane // 4 + 8 * (r >> 2)
    blocks[:, :, inputs, outputs] = codebook_values(torch.as_tensor(states))
    quantised = blocks.transpose(1, 2).reshape(len(suh), len(svh))
    return (rotate(rotate(quantised).T) * suh.double() * svh.double()[:, None]).float()


def decode_module(parts: Tensors, columns: int) -> torch.Tensor:
    """`parts` are a module's tensors by their last names. Only the affine format needs to be told its width."""
    if "trellis" in parts:
        return decode_exl3(parts["trellis"], parts["suh"], parts["svh"])
    if "weight_packed" in parts:
        return decode_nvfp4(parts["weight_packed"], parts["weight_scale"], parts["weight_global_scale"])
    codes = parts["weight"]
    if "scales" in parts:
        return decode_affine(codes, parts["scales"], parts["biases"], columns)
    if "weight_scale_2" in parts:
        return decode_nvfp4(codes, parts["weight_scale"], torch.tensor(1.0)) * parts["weight_scale_2"]
    if "weight_scale_inv" in parts:
        return decode_mxfp8(codes, parts["weight_scale_inv"])
    if codes.dtype == torch.uint8:
        return decode_mxfp8(e2m1_values(codes), parts["weight_scale"])
    return codes.float() * parts.get("weight_scale", 1)
