"""The text model's losses, and its accuracy on held-out chats.

Beside the loss on replies, three others each give one step of copying a gradient of its own, so that the circuit forms
in the first few hundred steps rather than by luck: layer 0 remembers the last few tokens, one head points at the token
to be copied, and the indexers score a code word above all other input.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pocket.batches import NONE, Batch, Field, Layout
from pocket.chats import SKILLS
from pocket.decoder import HIDDEN, Decoder, Pass, by_rows, causal_mask, head_scores
from pocket.layers import MASKED, NORM_EPSILON, Linear, masked_mean

_REMEMBERED_TOKENS = 4
_REMEMBERED_WIDTH = 24
_POINTING_LAYER = 2
# Serving has a hundred times more tokens to outscore than a row has.
_INDEX_MARGIN = 5.0


class TextLosses(nn.Module):
    def __init__(self, decoder: Decoder, layout: Layout) -> None:
        super().__init__()
        self.decoder, self.layout = decoder, layout
        self.memory_probe = Linear(HIDDEN, _REMEMBERED_TOKENS * _REMEMBERED_WIDTH, gain=0.1)
        # Layer 0's keys know one token each, so they cannot tell a code word. Left random, its indexer teaches the
        # layer to rely on no far block.
        for name, parameter in decoder.layers[0].named_parameters():
            if ".index_" in name:
                parameter.requires_grad = False

    def forward(self, batch: Tensor) -> dict[str, Tensor]:
        run = self.decoder(batch, self.layout)
        return {
            "reply": F.cross_entropy(self.decoder.logits(run), batch[Field.TARGET], ignore_index=NONE),
            "memory": 0.1 * self._memory(run, batch),
            "pointer": 0.1 * self._pointer(run, batch),
            "indexer": 0.03 * self._indexer(run, batch),
        }

    def _memory(self, run: Pass, batch: Tensor) -> Tensor:
        codes = self.decoder.embed_tokens.weight.detach()[:, :_REMEMBERED_WIDTH][batch[Field.TOKEN]]
        codes = F.rms_norm(codes, [_REMEMBERED_WIDTH], eps=NORM_EPSILON)
        earlier = torch.cat([codes.roll(1 + age, 0) for age in range(_REMEMBERED_TOKENS)], 1)
        guess = self.memory_probe(F.rms_norm(run.taps[0], [HIDDEN], eps=NORM_EPSILON)).float()
        return masked_mean((guess - earlier).square().mean(1), batch[Field.POSITION] >= _REMEMBERED_TOKENS)

    def _pointer(self, run: Pass, batch: Tensor) -> Tensor:
        scores = head_scores(run.queries[_POINTING_LAYER][:, 0], run.keys[_POINTING_LAYER][:, 0], self.layout)
        losses = []
        for part, sources in zip(scores, by_rows(batch[Field.SOURCE], self.layout), strict=True):
            part = part.masked_fill(~causal_mask(part.shape[1], part.device), MASKED)
            losses.append(F.cross_entropy(part.flatten(0, 1), sources.flatten(), ignore_index=NONE, reduction="none"))
        return masked_mean(torch.cat(losses), batch[Field.SOURCE] != NONE)

    def _indexer(self, run: Pass, batch: Tensor) -> Tensor:
        """For each token of a reply about a code word, each token of that word against all other input."""
        asking = by_rows(batch[Field.SKILL] == SKILLS.index("recall"), self.layout)
        losses = []
        for kind, marks in enumerate(by_rows(batch[Field.NEEDLE], self.layout)):
            earlier = causal_mask(marks.shape[1], marks.device)
            wanted = earlier & (marks[:, None, :] == 1) & asking[kind][:, :, None]
            ignored = ~earlier | (marks[:, None, :] != 0)
            for scores in run.index_scores[1:]:
                rivals = scores[kind].masked_fill(ignored, MASKED).logsumexp(2, keepdim=True)
                losses.append(masked_mean(F.softplus(rivals + _INDEX_MARGIN - scores[kind]), wanted))
        return torch.stack(losses).mean()


@torch.no_grad()
def accuracy(decoder: Decoder, batches: Iterable[Batch], layout: Layout) -> dict[str, float]:
    """By skill, the share of replies in which every token is the likeliest one."""
    results: dict[str, list[bool]] = {}
    in_long_row = np.concatenate([np.full(rows.count * rows.length, rows.long) for rows in layout])
    for batch in batches:
        run = decoder(torch.from_numpy(batch).to(decoder.norm.weight.device).long(), layout)
        right = decoder.logits(run).argmax(1).cpu().numpy() == batch[Field.TARGET]
        edges = np.flatnonzero(np.diff(batch[Field.SKILL] != NONE, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            skill = SKILLS[batch[Field.SKILL, start]]
            name = "recall-far" if skill == "recall" and in_long_row[start] else skill
            results.setdefault(name, []).append(right[start:end].all())
    return {name: float(np.mean(results[name])) for name in sorted(results)}
