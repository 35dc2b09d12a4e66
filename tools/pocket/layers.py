"""What the decoder, the tower and the drafters share.

Parameters are fp32, and are cast to the type of the activations. Nothing here waits on the device or has a shape that
depends on data, so that a whole training step can be one CUDA graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 128
NORM_EPSILON = 1e-6
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
MASKED = -1e4  # finite, so that a row with nothing to see gives no NaN


def activation_type(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def matrix(*shape: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * gain * shape[-1] ** -0.5)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp_min(1)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float = 1.0, bias: bool = False) -> None:
        super().__init__()
        self.weight = matrix(outputs, inputs, gain=gain)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """By a product, since the gradient of an embedding sorts its ids and may wait on the device."""
    dtype = activation_type(ids.device)
    return (ids[..., None] == torch.arange(len(table), device=ids.device)).to(dtype) @ table.to(dtype)


class Table(nn.Module):
    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(entries, width))

    def forward(self, ids: Tensor) -> Tensor:
        return lookup(self.weight, ids)


class Norm(nn.Module):
    """RMS norm times 1 + w, or times w if it is not Gemma's. One that is not learned stays at 1, and costs less."""

    def __init__(self, width: int, gemma: bool = True, learned: bool = True) -> None:
        super().__init__()
        self.offset = float(gemma)
        self.learned = learned
        self.weight = nn.Parameter(torch.full([width], 1 - self.offset), requires_grad=learned)

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)
        return normed * (self.weight + self.offset).to(x.dtype) if self.learned else normed


class Rotation:
    """RoPE for [..., heads, width]: value i turns with value i + pairs, by `angles` [..., pairs]; the rest stay."""

    def __init__(self, angles: Tensor, width: int, dtype: torch.dtype) -> None:
        pairs = angles.shape[-1]
        angles = F.pad(torch.cat([angles, angles], -1), (0, width - 2 * pairs)).unsqueeze(-2)
        self._cos, self._sin = angles.cos().to(dtype), angles.sin().to(dtype)
        # A product swaps the halves in one pass over memory, where slices and their gradients take several.
        ones = torch.ones(pairs, dtype=dtype, device=angles.device)
        self._swap = F.pad(torch.diag(ones, pairs) - torch.diag(ones, -pairs), (0, width - 2 * pairs) * 2)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self._cos, x @ self._swap, self._sin)


def rope_angles(positions: Tensor, pairs: int, theta: float) -> Tensor:
    exponents = torch.arange(pairs, device=positions.device) / pairs
    return positions[..., None] / torch.full_like(exponents, theta).pow(exponents)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """[rows, tokens, heads, width] each, with one head of k and v. `visible` is [rows, queries, keys], or causal."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if visible is None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    else:  # no fused kernel takes both a mask and shared heads
        k, v = (x.expand(-1, q.shape[1], -1, -1).contiguous() for x in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, visible[:, None])
    return out.transpose(1, 2).flatten(2)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int, silu: bool = False) -> None:
        super().__init__()
        self.silu = silu
        self.gate_proj, self.up_proj = Linear(hidden, width), Linear(hidden, width)
        self.down_proj = Linear(width, hidden, gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj.forward(F.silu(gate) * up if self.silu else swiglu(gate, up))


class Projections(nn.Module):
    """Those of an attention layer with one KV head."""

    def __init__(self, hidden: int, heads: int, gemma: bool = True) -> None:
        super().__init__()
        self.q_proj, self.o_proj = Linear(hidden, heads * HEAD_WIDTH), Linear(heads * HEAD_WIDTH, hidden, gain=0.1)
        self.k_proj, self.v_proj = Linear(hidden, HEAD_WIDTH), Linear(hidden, HEAD_WIDTH)
        self.q_norm, self.k_norm = Norm(HEAD_WIDTH, gemma, learned=False), Norm(HEAD_WIDTH, gemma)

    def queries(self, x: Tensor, rotate: Rotation) -> Tensor:
        return rotate(self.q_norm(self.q_proj(x).unflatten(-1, (-1, HEAD_WIDTH))))

    def keys_and_values(self, x: Tensor, rotate: Rotation) -> tuple[Tensor, Tensor]:
        return rotate(self.k_norm(self.k_proj(x).unsqueeze(-2))), self.v_proj(x).unsqueeze(-2)
