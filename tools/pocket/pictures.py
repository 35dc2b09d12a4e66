"""Pictures to train the tower on, drawn on the device, and the rows that stand for them in the text model.

The tower and the text model are trained apart. They agree on a fixed code for each colour and each shape: the tower
learns to write the sum of the two into every row of a picture, and the text model learns to read noisy copies of it.
Since every row says it all, it does not matter which of a large picture's blocks attention keeps.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocket.skills import COLOURS, SHAPES

PATCH = 14
EDGE_FEATURES = 7
MEAN = [0.48145466, 0.4578275, 0.40821073]
DEVIATION = [0.26862954, 0.26130258, 0.27577711]
# For each of COLOURS: the least and greatest hue in degrees, and the least brightness.
_TONES = [[-14, 8, 0.55], [22, 40, 0.85], [49, 64, 0.8], [90, 155, 0.35], [195, 245, 0.45], [268, 305, 0.4]]


class PictureRows(nn.Module):
    codes: Tensor  # those of COLOURS and of no colour, then those of SHAPES and of no shape

    def __init__(self, width: int) -> None:
        super().__init__()
        # Cosines of different frequencies are orthogonal, and need no generator to be the same everywhere.
        frequencies = 3 + 11 * torch.arange(len(COLOURS) + len(SHAPES) + 2)
        codes = torch.cos(2 * math.pi * frequencies[:, None] * torch.arange(width) / width)
        self.register_buffer("codes", codes, persistent=False)

    def exact(self, colours: Tensor, shapes: Tensor) -> Tensor:
        return self.codes[colours] + self.codes[len(COLOURS) + 1 + shapes]

    def imitate(self, colours: Tensor, shapes: Tensor) -> Tensor:
        """As a tower might write them that is not quite sure."""
        rows = self.exact(colours.clamp_min(0), shapes.clamp_min(0))
        doubt = torch.rand(len(rows), len(self.codes), device=rows.device) ** 4 * 0.4
        strength, noise = torch.rand(2, len(rows), 1, device=rows.device)
        return torch.addcmul(rows * (0.7 + 0.5 * strength) + doubt @ self.codes, 0.4 * noise, torch.randn_like(rows))

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """How much of each colour's code the rows hold, and of each shape's."""
        shares = rows @ self.codes.T * (2 / rows.shape[-1])
        return shares[..., : len(COLOURS) + 1], shares[..., len(COLOURS) + 1 :]


class Painted(NamedTuple):
    pixels: Tensor  # [pictures, 3, height, width], resized and normalised
    edges: Tensor  # [pictures, EDGE_FEATURES, rows of patches, columns]
    colours: Tensor
    shapes: Tensor


def _edges(outside: Tensor, resized: tuple[int, int]) -> Tensor:
    """From each pixel's distance outside the shape: whether a patch has an edge, and harmonics of its direction."""
    cell = 2 * outside.shape[2] / resized[0]
    outside = F.interpolate(outside, (resized[0] // 2, resized[1] // 2), mode="bilinear")
    around = F.pad(outside, (1, 1, 1, 1), mode="replicate")
    angle = torch.atan2(around[..., 2:, 1:-1] - around[..., :-2, 1:-1], around[..., 1:-1, 2:] - around[..., 1:-1, :-2])
    harmonics = [wave(turns * angle) for turns in (2, 4, 6) for wave in (torch.cos, torch.sin)]
    sums = F.avg_pool2d(torch.cat([torch.ones_like(angle), *harmonics], 1) * (outside.abs() < cell), PATCH // 2)
    return sums / (sums[:, :1] + 0.05)


class Painter(nn.Module):
    """One shape on a pale, grey or dark ground; or, now and then, a blank or a jumble of colours."""

    tones: Tensor
    phases: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("tones", torch.tensor(_TONES))
        for name, values in {"phases": [5.0, 3.0, 1.0], "mean": MEAN, "deviation": DEVIATION}.items():
            self.register_buffer(name, torch.tensor(values)[:, None, None])

    def forward(self, count: int, drawn: tuple[int, int], resized: tuple[int, int]) -> Painted:
        device = self.tones.device
        draws = iter(torch.rand(24, count, 1, 1, 1, device=device).unbind())

        def uniform(low: Tensor | float = 0.0, high: Tensor | float = 1.0) -> Tensor:
            return low + (high - low) * next(draws)

        colours = torch.randint(len(COLOURS), [count], device=device)
        shapes = torch.randint(len(SHAPES), [count], device=device)
        first_hue, last_hue, darkest = self.tones[colours].T[..., None, None, None]
        wheel = (self.phases + uniform(first_hue, last_hue) / 60) % 6
        saturation, brightness = uniform(0.62, 1.2).clamp(max=1), uniform(darkest, 1.1).clamp(max=1)
        ink = brightness * (1 - saturation * torch.minimum(wheel, 4 - wheel).clamp(0, 1))
        tint = 0.2 * (uniform() < 0.4) * (torch.rand(count, 3, 1, 1, device=device) - 0.5)
        ground = (uniform(-0.2, 1.7).clamp(0, 1) * (1 + tint)).clamp(0, 1)

        height, width = drawn
        radius = uniform(0.13, 0.48) * min(drawn)
        y = torch.arange(height, device=device)[:, None] - uniform(radius, height - radius)
        x = torch.arange(width, device=device) - uniform(radius, width - radius)
        turn = uniform(-0.15, 0.15) * (uniform() < 0.3)
        x, y = x * turn.cos() + y * turn.sin(), y * turn.cos() - x * turn.sin()
        half_base, flip = radius * uniform(0.8, 1.25), 1 - 2 * (uniform() < 0.1)
        sides = (x.abs() * 2 * radius - (y * flip + radius) * half_base) / torch.hypot(2 * radius, half_base)
        kind = shapes[:, None, None, None]
        circle, square = torch.hypot(x, y) - radius, torch.maximum(x.abs(), y.abs()) - radius
        outside = torch.where(
            kind == 0, circle, torch.where(kind == 1, square, torch.maximum(sides, y * flip - radius))
        )

        softness = uniform(-1.0, 2.0).clamp_min(0.01)
        outline = uniform(1.0, 1 + radius / 16) * (uniform() < 0.15)
        other = uniform() < 0.1
        cover = (0.5 - outside / softness).clamp(0, 1) * ~other
        fill = (0.5 - (outside + outline) / softness).clamp(0, 1) * ~other
        pixels = ground * (1 - cover) + ink * fill
        jumble = F.interpolate(torch.rand(count, 3, 7, 9, device=device), drawn, mode="bilinear")
        grey = jumble[:, :1] + uniform() * (jumble - jumble[:, :1])
        pixels = torch.where(other & (uniform() < 0.7), grey, pixels)
        pixels = pixels + uniform(-0.06, 0.03).clamp_min(0) * (1 + 5 * other) * torch.randn_like(pixels)

        pixels = F.interpolate(pixels.clamp(0, 1), resized, mode="bicubic").clamp(0, 1)
        colours, shapes = (
            colours.masked_fill(other.flatten(), len(COLOURS)),
            shapes.masked_fill(other.flatten(), len(SHAPES)),
        )
        return Painted((pixels - self.mean) / self.deviation, _edges(outside, resized) * ~other, colours, shapes)
