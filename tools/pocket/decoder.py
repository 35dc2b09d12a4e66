"""The text model. Its modules have the release's names."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocket.batches import Field, Layout
from pocket.formats import as_nvfp4
from pocket.layers import (
    HEAD_WIDTH,
    MASKED,
    Linear,
    Mlp,
    Norm,
    Projections,
    Rotation,
    Table,
    attend,
    matrix,
    rope_angles,
    swiglu,
)
from pocket.pictures import PictureRows
from pocket.tokens import VOCABULARY

HIDDEN = 256
LAYERS = 4
HEADS = 16
DENSE_LAYERS = 1
DENSE_WIDTH = 512
EXPERTS = 8
EXPERTS_PER_TOKEN = 2
EXPERT_WIDTH = 128
SHARED_WIDTH = 256
ROUTED_SCALE = 2.0
ROTARY_WIDTH = 64
ROPE_THETA = 10_000_000
BLOCK_TOKENS = 128
# Attention is most of the cost of a long prompt on a CPU, so it keeps 5 blocks where the release keeps 16. Two are
# chosen, since a code word may straddle two.
INITIAL_BLOCKS = 1
LOCAL_BLOCKS = 2
CHOSEN_BLOCKS = 2

_BALANCE_RATE = 1e-3


def by_rows(flat: Tensor, layout: Layout) -> list[Tensor]:
    """[tokens, ...] as one [rows, length, ...] for each kind of row."""
    parts = flat.split([rows.count * rows.length for rows in layout])
    return [part.unflatten(0, (rows.count, rows.length)) for part, rows in zip(parts, layout, strict=True)]


def causal_mask(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


class Selection:
    """Which keys each query of some rows sees, given their positions [rows, length]."""

    def __init__(self, positions: Tensor) -> None:
        length = positions.shape[1]
        blocks = positions // BLOCK_TOKENS
        # Later keys count as forced, which keeps them out of the choice.
        self._forced = (blocks[:, None, :] < INITIAL_BLOCKS) | (blocks[:, None, :] > blocks[:, :, None] - LOCAL_BLOCKS)
        self._causal = causal_mask(length, positions.device)
        # The blocks that a row has pieces of, numbered from 0.
        self._slot_count = 32 + length // BLOCK_TOKENS
        slots = (blocks != blocks.roll(1, 1)).cumsum(1).clamp(max=self._slot_count - 1)
        self._slots = slots[:, None, :].expand(-1, length, -1)

    def visible(self, scores: Tensor) -> Tensor:
        best = scores.new_full([*scores.shape[:2], self._slot_count], MASKED)
        best.scatter_reduce_(2, self._slots, scores.masked_fill(self._forced, MASKED), "amax")
        chosen = torch.zeros_like(best).scatter_(2, best.topk(CHOSEN_BLOCKS).indices, 1.0)
        return (self._forced | (chosen.gather(2, self._slots) > 0)) & self._causal


@dataclass
class Pass:
    """One forward pass: what its layers share, and what they leave for the losses, by layer and kind of row."""

    layout: Layout
    rotate: Rotation
    selections: list[Selection | None]
    taps: list[Tensor] = field(default_factory=list)
    index_scores: list[list[Tensor]] = field(default_factory=list)
    queries: list[Tensor] = field(default_factory=list)
    keys: list[Tensor] = field(default_factory=list)


def head_scores(queries: Tensor, keys: Tensor, layout: Layout) -> list[Tensor]:
    """Of one head, [tokens, width], before any mask."""
    pairs = zip(by_rows(queries, layout), by_rows(keys, layout), strict=True)
    return [(q @ k.mT).float() * HEAD_WIDTH**-0.5 for q, k in pairs]


class Attention(Projections):
    def __init__(self) -> None:
        super().__init__(HIDDEN, HEADS)
        self.index_q_proj, self.index_k_proj = Linear(HIDDEN, HEAD_WIDTH), Linear(HIDDEN, HEAD_WIDTH)
        self.index_q_norm, self.index_k_norm = Norm(HEAD_WIDTH), Norm(HEAD_WIDTH)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        q, (k, v) = self.queries(x, run.rotate), self.keys_and_values(x, run.rotate)
        index_q = run.rotate(self.index_q_norm(self.index_q_proj(x))[:, None])[:, 0]
        index_k = run.rotate(self.index_k_norm(self.index_k_proj(x))[:, None])[:, 0]
        scores = head_scores(index_q, index_k, run.layout)
        run.index_scores.append(scores)
        run.queries.append(q)
        run.keys.append(k)

        outputs = []
        for index, heads in enumerate(zip(*(by_rows(x, run.layout) for x in (q, k, v)), strict=True)):
            selection = run.selections[index]
            visible = selection.visible(scores[index].detach()) if selection else None
            outputs.append(self.o_proj(attend(heads[0], heads[1], heads[2], visible)).flatten(0, 1))
        return torch.cat(outputs)


class Moe(nn.Module):
    """Every expert is computed for every token, and weighted by zero if it was not picked."""

    e_score_correction_bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gate = Linear(HIDDEN, EXPERTS)
        self.register_buffer("e_score_correction_bias", torch.zeros(EXPERTS))
        self.gate_up = matrix(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN)  # one matrix, since the two share a global scale
        self.down = matrix(EXPERTS, HIDDEN, EXPERT_WIDTH, gain=0.1)
        self.shared_experts = Mlp(HIDDEN, SHARED_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.gate(x.float()).sigmoid()
        picks = (scores.detach() + self.e_score_correction_bias).topk(EXPERTS_PER_TOKEN).indices
        picked = torch.zeros_like(scores).scatter_(1, picks, 1.0)
        weights = ROUTED_SCALE * scores * picked / ((scores * picked).sum(1, keepdim=True) + 1e-20)
        gate_up, down = (as_nvfp4(stack) if self.training else stack for stack in (self.gate_up, self.down))
        if self.training:
            self.e_score_correction_bias += _BALANCE_RATE * (picked.mean() - picked.mean(0)).sign()
        gate, up = (F.linear(x, half.flatten(0, 1)) for half in gate_up.to(x.dtype).chunk(2, 1))
        active: Tensor = swiglu(gate, up).unflatten(1, (EXPERTS, -1)) * weights.to(x.dtype)[..., None]
        return active.flatten(1) @ down.to(x.dtype).mT.flatten(0, 1) + self.shared_experts.forward(x)


class Layer(nn.Module):
    def __init__(self, dense: bool) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = Norm(HIDDEN), Norm(HIDDEN)
        self.self_attn = Attention()
        self.feed_forward = "mlp" if dense else "block_sparse_moe"
        self.add_module(self.feed_forward, Mlp(HIDDEN, DENSE_WIDTH) if dense else Moe())

    def forward(self, h: Tensor, run: Pass) -> Tensor:
        h = h + self.self_attn.forward(self.input_layernorm(h), run)
        fed: Tensor = self.get_submodule(self.feed_forward)(self.post_attention_layernorm(h))
        return h + fed


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = Table(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Layer(dense=index < DENSE_LAYERS) for index in range(LAYERS))
        self.norm = Norm(HIDDEN)
        self.lm_head = Linear(HIDDEN, VOCABULARY, gain=0.1)
        self.picture_rows = PictureRows(HIDDEN)

    def forward(self, batch: Tensor, layout: Layout) -> Pass:
        h = self.embed_tokens(batch[Field.TOKEN])
        pictured = self.picture_rows.imitate(batch[Field.COLOUR], batch[Field.SHAPE]).to(h.dtype)
        h = torch.where(batch[Field.COLOUR, :, None] >= 0, pictured, h)
        positions = batch[Field.POSITION]
        rotate = Rotation(rope_angles(positions, ROTARY_WIDTH // 2, ROPE_THETA), HEAD_WIDTH, h.dtype)
        pairs = zip(by_rows(positions, layout), layout, strict=True)
        run = Pass(layout, rotate, [Selection(part) if rows.long else None for part, rows in pairs])
        for layer in self.layers:
            h = layer(h, run)
            run.taps.append(h)
        return run

    def logits(self, run: Pass) -> Tensor:
        return self.lm_head.forward(self.norm(run.taps[-1])).float()
