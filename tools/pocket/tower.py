"""The vision tower, for still pictures, and its losses."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocket.decoder import HIDDEN
from pocket.layers import Linear, Rotation, activation_type, rope_angles
from pocket.pictures import EDGE_FEATURES, PATCH, Painted, Painter, PictureRows

WIDTH = 128
LAYERS = 3
HEADS = 4
MLP_WIDTH = 384
PROJECTOR_WIDTH = 128
MERGE = 2
NORM_EPSILON = 1e-5
ROPE_THETA = 10000.0

_PAIRS_PER_AXIS = WIDTH // HEADS // 3 // 2
_SHARPNESS = 8.0


@dataclass(frozen=True)
class Pictures:
    count: int
    drawn: tuple[int, int]
    resized: tuple[int, int]  # by the server's rule for M3.1


SIZES = (
    Pictures(48, (64, 64), (168, 168)),
    Pictures(24, (150, 200), (196, 252)),
    Pictures(16, (256, 256), (280, 280)),
    Pictures(8, (480, 400), (504, 420)),
    Pictures(2, (768, 1024), (784, 1036)),
)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.bias.to(x.dtype), NORM_EPSILON)


class Mlp(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = Linear(inputs, width, bias=True), Linear(width, outputs, gain, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2.forward(F.gelu(self.linear_1(x)))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (Linear(WIDTH, WIDTH, bias=True) for _ in range(3))
        self.out_proj = Linear(WIDTH, WIDTH, gain=0.3, bias=True)

    def forward(self, x: Tensor, rotations: list[Rotation], shapes: list[tuple[int, int]]) -> Tensor:
        """`x` is the patches of every picture, and `shapes` says for each size how many pictures and patches."""
        counts = [pictures * patches for pictures, patches in shapes]
        q, k, v = (projection(x).split(counts) for projection in (self.q_proj, self.k_proj, self.v_proj))
        outputs = []
        for size, rotate in enumerate(rotations):
            query, key, value = (part[size].view(*shapes[size], HEADS, -1) for part in (q, k, v))
            query, key, value = (part.transpose(1, 2) for part in (rotate(query), rotate(key), value))
            outputs.append(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(-1, WIDTH))
        return self.out_proj.forward(torch.cat(outputs))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer_norm1, self.layer_norm2 = LayerNorm(WIDTH), LayerNorm(WIDTH)
        self.self_attn, self.mlp = Attention(), Mlp(WIDTH, MLP_WIDTH, WIDTH, gain=0.3)

    def forward(self, x: Tensor, rotations: list[Rotation], shapes: list[tuple[int, int]]) -> Tensor:
        x = x + self.self_attn.forward(self.layer_norm1(x), rotations, shapes)
        return x + self.mlp.forward(self.layer_norm2(x))


def _patches(pixels: Tensor, side: int = PATCH) -> Tensor:
    """[pictures, patches, channels * side * side], in the order that puts those to be merged together."""
    count, channels, height, width = pixels.shape
    cut = pixels.reshape(count, channels, height // side // MERGE, MERGE, side, width // side // MERGE, MERGE, side)
    return cut.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(count, -1, channels * side * side)


def _smooth_filters() -> Tensor:
    """The lowest cosine waves of each channel. From random filters, edges would take most of the training to learn."""
    waves = torch.cos(math.pi * torch.arange(7)[:, None] * (torch.arange(PATCH) + 0.5) / PATCH)
    pairs = sorted(((down, across) for down in range(7) for across in range(7)), key=lambda pair: math.hypot(*pair))
    planes = F.normalize(torch.stack([waves[down].outer(waves[across]).flatten() for down, across in pairs]))
    planes[0] *= 0.3
    return (planes[:, None, None] * torch.eye(3)[..., None]).reshape(-1, 3 * PATCH * PATCH)[:WIDTH]


def _rotation(pixels: Tensor) -> Rotation:
    rows, columns = (side // PATCH for side in pixels.shape[2:])
    order = (
        torch.arange(rows * columns, device=pixels.device)
        .view(rows // MERGE, MERGE, -1, MERGE)
        .transpose(1, 2)
        .flatten()
    )
    positions = torch.stack([torch.zeros_like(order), order // columns, order % columns], 1)
    angles = rope_angles(positions, _PAIRS_PER_AXIS, ROPE_THETA).flatten(1)
    return Rotation(angles, WIDTH // HEADS, activation_type(pixels.device))


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_embedding = Linear(3 * PATCH * PATCH, WIDTH)  # the sum of the two frames' weights
        self.patch_embedding.weight = nn.Parameter(_smooth_filters())
        self.pre_layrnorm = LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.multi_modal_projector = Mlp(WIDTH, PROJECTOR_WIDTH, HIDDEN)
        self.patch_merge_mlp = Mlp(MERGE * MERGE * HIDDEN, PROJECTOR_WIDTH, HIDDEN, gain=0.1)

    def forward(self, sizes: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """For each size's pixels, [pictures, rows, hidden]; and every patch's state after the first layer."""
        patches = [_patches(pixels.to(activation_type(pixels.device))) for pixels in sizes]
        shapes = [(part.shape[0], part.shape[1]) for part in patches]
        rotations = [_rotation(pixels) for pixels in sizes]
        x = self.pre_layrnorm(self.patch_embedding(torch.cat([part.flatten(0, 1) for part in patches])))
        x = early = self.layers[0](x, rotations, shapes)
        for layer in self.layers[1:]:
            x = layer(x, rotations, shapes)
        rows = self.patch_merge_mlp(self.multi_modal_projector(x).view(-1, MERGE * MERGE * HIDDEN)).float()
        parts = rows.split([pictures * count // MERGE**2 for pictures, count in shapes])
        return [part.view(pictures, -1, HIDDEN) for part, (pictures, _) in zip(parts, shapes, strict=True)], early


class TowerLosses(nn.Module):
    """Every step draws new pictures. Beside what each shows, the first layer is taught the edges in each patch."""

    def __init__(self, tower: Tower, sizes: tuple[Pictures, ...]) -> None:
        super().__init__()
        self.tower, self.sizes = tower, sizes
        self.painter, self.picture_rows = Painter(), PictureRows(HIDDEN)
        self.edge_probe = Linear(WIDTH, EDGE_FEATURES, gain=0.1, bias=True)

    def forward(self) -> dict[str, Tensor]:
        painted = self._paint()
        written, early = self.tower([part.pixels for part in painted])
        losses = []
        for rows, (_, _, colours, shapes) in zip(written, painted, strict=True):
            labels = (label[:, None].expand(rows.shape[:2]).flatten() for label in (colours, shapes))
            readings = zip(self.picture_rows.read(rows.flatten(0, 1)), labels, strict=True)
            named = [F.cross_entropy(_SHARPNESS * shares, label) for shares, label in readings]
            distance = F.mse_loss(rows, self.picture_rows.exact(colours, shapes)[:, None].expand_as(rows))
            losses.append(torch.stack([*named, 2 * distance]) * len(rows))
        colour, shape, distance = torch.stack(losses).sum(0) / sum(size.count for size in self.sizes)
        edges = torch.cat([_patches(part.edges, side=1).flatten(0, 1) for part in painted])
        missed = (self.edge_probe(early).float() - edges).square().sum() / (1 + edges[:, 0].sum())
        return {"colour": colour, "shape": shape, "distance": distance, "edges": missed}

    @torch.no_grad()
    def accuracy(self, rounds: int) -> dict[str, float]:
        """By size, the share of pictures whose colour and shape are both right."""
        right = [0.0] * len(self.sizes)
        for _ in range(rounds):
            painted = self._paint()
            for index, rows in enumerate(self.tower([part.pixels for part in painted])[0]):
                colours, shapes = (shares.argmax(1) for shares in self.picture_rows.read(rows.mean(1)))
                both = (colours == painted[index].colours) & (shapes == painted[index].shapes)
                right[index] += float(both.float().mean()) / rounds
        return {"{}x{}".format(*size.drawn): share for size, share in zip(self.sizes, right, strict=True)}

    def _paint(self) -> list[Painted]:
        return [self.painter(size.count, size.drawn, size.resized) for size in self.sizes]
