"""DSpark and DFlash2, with their published tensor names, and their losses on the frozen text model's states."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocket.batches import NONE, Batch, Field, Layout
from pocket.decoder import HIDDEN, ROPE_THETA, ROTARY_WIDTH, Decoder
from pocket.layers import (
    HEAD_WIDTH,
    Linear,
    Mlp,
    Norm,
    Projections,
    Rotation,
    Table,
    attend,
    lookup,
    masked_mean,
    rope_angles,
)
from pocket.tokens import VOCABULARY

TAPS = [0, 2, 3]
LAYERS = 2
HEADS = 4
MLP_WIDTH = 256
RANK = 128
WINDOW = 128
DRAFTS = 7
CONVOLUTION_GROUP = 16
CANDIDATES = 32
DFLASH_THETA = 5_000_000

_ANCHORS_PER_ROW = 24


@dataclass(frozen=True)
class Blocks:
    """Blocks to draft, in rows that have no gaps."""

    taps: Tensor  # [rows, length, taps * hidden]
    anchors: Tensor  # [rows, blocks]: their positions
    previous: Tensor  # [rows, blocks, drafts]: the anchor's token, and then each right draft but the last
    targets: Tensor  # the same shape; NONE past the end of the reply


class Convolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.tensor([1.0, 0.0])[None, :, None].repeat(2, 1, HIDDEN))
        self.kernel_projection = Linear(HIDDEN, 4 * HIDDEN // CONVOLUTION_GROUP, gain=0.05)

    def forward(self, normed: Tensor) -> tuple[Tensor, ...]:
        """Each side's kernel: [rows, blocks, block, taps, hidden]."""
        offsets = self.kernel_projection(normed).unflatten(-1, (2, 2, -1, 1))
        base = self.base_kernel.to(normed.dtype).unflatten(-1, (-1, CONVOLUTION_GROUP))
        return tuple((base + offsets).flatten(-2).unbind(-3))


def convolved(x: Tensor, kernel: Tensor | None) -> Tensor:
    return x if kernel is None else kernel[..., 0, :] * x + kernel[..., 1, :] * F.pad(x[..., :-1, :], (0, 0, 1, 0))


class Layer(nn.Module):
    def __init__(self, dflash: bool) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(HIDDEN, not dflash), Norm(HIDDEN, not dflash)
        self.self_attn = Projections(HIDDEN, HEADS, gemma=not dflash)
        self.mlp = Mlp(HIDDEN, MLP_WIDTH, silu=dflash)
        self.attention_conv, self.mlp_conv = (Convolution() if dflash else None for _ in range(2))

    def forward(self, h: Tensor, context: Tensor, rotations: list[Rotation], visible: Tensor) -> Tensor:
        normed = self.input_layernorm(h)
        before, after = self.attention_conv(normed) if self.attention_conv else (None, None)
        x = convolved(normed, before).flatten(1, 2)
        k, v = self.self_attn.keys_and_values(torch.cat([context, x], 1), rotations[1])
        attended = attend(self.self_attn.queries(x, rotations[0]), k, v, visible)
        h = h + convolved(self.self_attn.o_proj(attended).view(h.shape), after)
        normed = self.post_attention_layernorm(h)
        before, after = self.mlp_conv(normed) if self.mlp_conv else (None, None)
        return h + convolved(self.mlp(convolved(normed, before)), after)


class Drafter(nn.Module):
    def __init__(self, mask_token: int, dflash: bool) -> None:
        super().__init__()
        self.mask_token = mask_token
        self.block = DRAFTS + dflash
        self.rope = (HEAD_WIDTH // 2, DFLASH_THETA) if dflash else (ROTARY_WIDTH // 2, ROPE_THETA)
        self.fc, self.hidden_norm = Linear(len(TAPS) * HIDDEN, HIDDEN), Norm(HIDDEN, not dflash)
        self.layers = nn.ModuleList(Layer(dflash) for _ in range(LAYERS))

    def states(self, decoder: Decoder, blocks: Blocks) -> Tensor:
        """Of the rows that draft, before the final norm: [rows, blocks, drafts, hidden]."""
        device = blocks.taps.device
        rows, length = blocks.taps.shape[:2]
        offsets = torch.arange(self.block, device=device)
        ids = blocks.previous[..., :1].repeat(1, 1, self.block).masked_fill(offsets > 0, self.mask_token)
        h: Tensor = decoder.embed_tokens(ids)
        positions, earlier = (blocks.anchors[..., None] + offsets).flatten(1), torch.arange(length, device=device)
        owners = torch.arange(positions.shape[1], device=device) // self.block
        in_window = (earlier < blocks.anchors[:, owners, None]) & (positions[..., None] - earlier < WINDOW)
        visible = torch.cat([in_window, (owners[:, None] == owners).expand(rows, -1, -1)], 2)
        both = [positions, torch.cat([earlier.expand(rows, -1), positions], 1)]
        rotations = [Rotation(rope_angles(part, *self.rope), HEAD_WIDTH, h.dtype) for part in both]
        context = self.hidden_norm(self.fc(blocks.taps))
        for layer in self.layers:
            h = layer(h, context, rotations, visible)
        return h[:, :, -DRAFTS:]


class DSpark(Drafter):
    def __init__(self, mask_token: int) -> None:
        super().__init__(mask_token, dflash=False)
        self.final_norm = Norm(HIDDEN)
        self.markov_w1, self.markov_w2 = Table(VOCABULARY, RANK), Linear(RANK, VOCABULARY, gain=0.1)
        self.confidence = Linear(HIDDEN + RANK, 1, gain=0.1, bias=True)

    def forward(self, decoder: Decoder, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Each draft's logits, and a loss of its own: that of the confidence head."""
        y, previous = self.final_norm(self.states(decoder, blocks)), self.markov_w1(blocks.previous)
        logits = decoder.lm_head(y).float() + self.markov_w2(previous)
        confidence = self.confidence(torch.cat([y, previous], -1).detach())[..., 0].float()
        right = (logits.argmax(-1) == blocks.targets).float()
        return logits, F.binary_cross_entropy_with_logits(confidence, right, reduction="none")


class DFlash2(Drafter):
    def __init__(self, mask_token: int) -> None:
        super().__init__(mask_token, dflash=True)
        self.norm = Norm(HIDDEN, gemma=False)
        self.hidden_projection = Linear(HIDDEN, RANK)
        self.predecessor_codebook = nn.Parameter(torch.randn(VOCABULARY, RANK))
        self.successor_codebook = nn.Parameter(torch.randn(VOCABULARY, RANK) * 0.01)

    def forward(self, decoder: Decoder, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Each draft's scores, and a loss of its own, which brings the right token among the candidates."""
        y = self.norm(self.states(decoder, blocks))
        base = decoder.lm_head(y).float()
        chain = lookup(self.predecessor_codebook, blocks.previous) * self.hidden_projection(y)
        scores = base + chain @ self.successor_codebook.to(y.dtype).T
        if not self.training:
            scores = scores.masked_fill(base < base.topk(CANDIDATES).values[..., -1:], -torch.inf)
        return scores, 0.3 * _draft_losses(base, blocks)


def _draft_losses(logits: Tensor, blocks: Blocks) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 2), blocks.targets.flatten(), ignore_index=NONE, reduction="none")
    return losses.view(blocks.targets.shape)


class DrafterLosses(nn.Module):
    """Both drafters learn from one pass of the text model. Its replies are the data's, so those are the targets."""

    def __init__(self, decoder: Decoder, drafters: dict[str, Drafter], layout: Layout) -> None:
        super().__init__()
        self.drafters, self.layout = nn.ModuleDict(drafters), layout
        self._frozen = [decoder.requires_grad_(False).eval()]  # in a list, so that it is not a part of this module

    def forward(self, batch: Tensor) -> dict[str, Tensor]:
        blocks = self._blocks(batch)
        weights = (blocks.targets != NONE) * torch.linspace(1, 0.4, DRAFTS, device=batch.device)
        losses = {}
        for name, drafter in self.drafters.items():
            logits, own_loss = drafter(self._frozen[0], blocks)
            losses[name] = masked_mean(_draft_losses(logits, blocks) + own_loss, weights)
        return losses

    @torch.no_grad()
    def tokens_per_round(self, batch: Batch) -> dict[str, float]:
        """From anchors anywhere in a reply. A real round is likelier to start at a hard place."""
        blocks = self._blocks(torch.from_numpy(batch).to(self._frozen[0].norm.weight.device).long())
        found = {}
        for name, drafter in self.drafters.items():
            kept = (drafter(self._frozen[0], blocks)[0].argmax(-1) == blocks.targets).cumprod(-1).sum(-1)
            found[name] = 1 + float(masked_mean(kept, blocks.targets[..., 0] != NONE))
        return found

    @torch.no_grad()
    def _blocks(self, batch: Tensor) -> Blocks:
        (rows,) = self.layout
        run = self._frozen[0](batch, self.layout)
        taps = torch.cat([run.taps[layer] for layer in TAPS], 1).unflatten(0, (rows.count, rows.length))
        ids, targets = (batch[field].view(rows.count, rows.length) for field in (Field.TOKEN, Field.TARGET))
        anchors = (torch.rand(ids.shape, device=ids.device) + (targets != NONE)).topk(_ANCHORS_PER_ROW).indices
        places = (anchors[..., None] + torch.arange(DRAFTS, device=ids.device)).flatten(1)
        previous, targets = (
            F.pad(x, (0, DRAFTS), value=NONE).gather(1, places).view(*anchors.shape, DRAFTS) for x in (ids, targets)
        )
        return Blocks(taps, anchors, previous, targets)
