"""Builds transformers' text model from a published checkpoint, and scores tokens with it."""

import copy
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache, MiniMaxM3VLTextConfig

from reference.decoders import Tensors
from reference.weights import read_text_config, read_text_weights

# transformers masks attention with a dense [heads, rows, keys] tensor, which is gigabytes for a whole prompt.
CHUNK_TOKENS = 256

RENAMES = [
    (r"^language_model\.", ""),
    (r"\.index_([qk]_(proj|norm))", r".indexer.\1"),
    (r"\.e_score_correction_bias", ".gate.e_score_correction_bias"),
    (r"\.block_sparse_moe\.", ".mlp."),
]


def to_transformers_layout(published: Tensors, experts: int) -> Tensors:
    """Renames the weights, joins each gate with its up projection, and stacks each layer's experts."""
    state = {}
    for name, tensor in published.items():
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        state[name] = tensor

    def modules_with(suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in state if name.endswith(suffix)]

    def take(module: str, *parts: str) -> torch.Tensor:
        return torch.cat([state.pop(f"{module}.{part}.weight") for part in parts])

    for mlp in modules_with(".gate_proj.weight"):
        state[f"{mlp}.gate_up_proj.weight"] = take(mlp, "gate_proj", "up_proj")
    for layer in modules_with(".0.w1.weight"):
        state[f"{layer}.gate_up_proj"] = torch.stack([take(f"{layer}.{e}", "w1", "w3") for e in range(experts)])
        state[f"{layer}.down_proj"] = torch.stack([take(f"{layer}.{e}", "w2") for e in range(experts)])
    return state


def load_model(folder: Path, dtype: torch.dtype) -> torch.nn.Module:
    """The routers stay in fp32, as published, and so do the RoPE frequencies."""
    text_config = {key: value for key, value in read_text_config(folder).items() if key != "model_type"}
    config = MiniMaxM3VLTextConfig(**text_config | {"bos_token_id": None, "eos_token_id": None})
    model: torch.nn.Module = AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="sdpa", experts_implementation="eager"
    )
    state = to_transformers_layout(read_text_weights(folder), config.num_local_experts)
    state = {name: tensor if ".mlp.gate." in name else tensor.to(dtype) for name, tensor in state.items()}
    model.load_state_dict(state, assign=True)
    return model.eval()


class ScoredPrompt:
    """A prompt that has been through the model once, after which any number of replies can be scored.

    `media` has the rows that replace the embeddings at some positions.
    """

    def __init__(self, model: torch.nn.Module, prompt: list[int], media: dict[int, torch.Tensor] | None = None) -> None:
        self._model = model
        self._cache = DynamicCache(config=model.config)
        self._last_token = prompt[-1]
        self.logprobs = self._score(prompt, self._cache, media or {})  # of prompt[1:]

    def reply_logprobs(self, reply: list[int]) -> torch.Tensor:
        return self._score([self._last_token, *reply], copy.deepcopy(self._cache), {})

    @torch.no_grad()
    def _score(self, tokens: list[int], cache: DynamicCache, media: dict[int, torch.Tensor]) -> torch.Tensor:
        """Adds all but the last token to the cache, and returns the log-probabilities of all but the first."""
        ids = torch.tensor(tokens)
        embeddings = self._model.get_submodule("model.embed_tokens")(ids)
        for position, row in media.items():
            embeddings[position] = row
        logprobs = []
        for inputs, targets in zip(embeddings[:-1].split(CHUNK_TOKENS), ids[1:].split(CHUNK_TOKENS), strict=True):
            logits = self._model(inputs_embeds=inputs[None], past_key_values=cache, use_cache=True).logits[0]
            logprobs.append(logits.double().log_softmax(-1).gather(1, targets[:, None])[:, 0])
        return torch.cat(logprobs)
