"""Writes each trained part in the release's layout, and reads it back. Training saves no other state."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from pocket import configs, tokens
from pocket.chats import Json
from pocket.decoder import EXPERTS, Decoder
from pocket.drafters import DFlash2, DSpark
from pocket.formats import mxfp8_tensors, nvfp4_global_scale, nvfp4_tensors
from pocket.pictures import PATCH
from pocket.tower import Tower
from reference.decoders import Tensors
from reference.weights import read_text_weights

TEXT_SHARD = "model-00001-of-00002.safetensors"
TOWER_SHARD = "model-00002-of-00002.safetensors"

# From the names of the modules here to the published ones, applied in order.
Renames = list[tuple[str, str]]
_TEXT: Renames = [(r"^(?!lm_head)", "model."), ("^", "language_model.")]
_TOWER: Renames = [
    (r"\.mlp\.linear_", ".mlp.fc"),
    ("^layers", "encoder.layers"),
    ("^patch_embedding", "embeddings.patch_embedding"),
    ("^(?=encoder|embeddings|pre_layrnorm)", "vision_tower.vision_model."),
]
_DSPARK: Renames = [
    (r"^(layers\.\d+)", r"\1.decoder_layer"),
    ("^markov", "markov_head.markov"),
    ("^confidence", "confidence_head.proj"),
    ("^", "language_model.model.dspark."),
]
_DFLASH2: Renames = [(r"^(?=hidden_projection|\w+_codebook)", "candidate_selector.")]
_PATCH_WEIGHT = "vision_tower.vision_model.embeddings.patch_embedding.weight"


def _published(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _weights(model: nn.Module, renames: Renames) -> Tensors:
    return {_published(name, renames): tensor.cpu() for name, tensor in model.state_dict().items()}


def _module(name: str, parts: Tensors) -> Tensors:
    return {f"{name}.{leaf}": tensor for leaf, tensor in parts.items()}


def _stored(name: str, weight: Tensor) -> Tensors:
    """One weight of the text model or of DSpark, in the format that the release has for it."""
    module = name.rpartition(".")[0]
    if name.endswith("_proj.weight"):
        return _module(module, mxfp8_tensors(weight))
    if name.endswith((".gate_up", ".down")):
        leaves = ["w2"] if name.endswith(".down") else ["w1", "w3"]
        stored: Tensors = {}
        for index, expert in enumerate(weight):
            for leaf, part in zip(leaves, expert.chunk(len(leaves)), strict=True):
                stored |= _module(f"{module}.experts.{index}.{leaf}", nvfp4_tensors(part, nvfp4_global_scale(expert)))
        return stored
    return {name: weight if name.endswith((".gate.weight", "correction_bias")) else weight.bfloat16()}


def _quantised(weights: Tensors) -> Tensors:
    return {name: tensor for weight in weights.items() for name, tensor in _stored(*weight).items()}


def _write_json(file: Path, value: Json) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def _write_shard(file: Path, tensors: Tensors, indexed: bool = True) -> None:
    file.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    file.chmod(0o644)
    if indexed:
        shards = {shard.name: load_file(shard) for shard in sorted(file.parent.glob("*.safetensors"))}
        size = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
        weight_map = {name: shard for shard, held in shards.items() for name in sorted(held)}
        _write_json(
            file.with_name("model.safetensors.index.json"), {"metadata": {"total_size": size}, "weight_map": weight_map}
        )


def write_description(folder: Path, tokenizer: Tokenizer) -> None:
    """Everything but the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    shutil.copyfile(tokens.TEMPLATE_FILE, folder / tokens.TEMPLATE_FILE.name)
    _write_json(folder / "config.json", configs.model_config(tokenizer))
    _write_json(folder / "generation_config.json", configs.generation_config(tokenizer))
    _write_json(folder / "preprocessor_config.json", configs.preprocessor_config())


def write_decoder(folder: Path, decoder: Decoder) -> None:
    _write_shard(folder / TEXT_SHARD, _quantised(_weights(decoder, _TEXT)))


def read_decoder(folder: Path) -> Decoder:
    weights, decoder = read_text_weights(folder), Decoder()

    def weight(name: str) -> Tensor:
        module, _, stack = name.rpartition(".")
        if leaves := {"gate_up": ["w1", "w3"], "down": ["w2"]}.get(stack):
            experts = (
                [weights[f"{module}.experts.{index}.{leaf}.weight"] for leaf in leaves] for index in range(EXPERTS)
            )
            return torch.stack([torch.cat(parts) for parts in experts])
        return weights[name]

    decoder.load_state_dict({name: weight(_published(name, _TEXT)) for name in decoder.state_dict()})
    return decoder.eval()


def write_tower(folder: Path, tower: Tower) -> None:
    weights = _weights(tower, _TOWER)
    frames = weights[_PATCH_WEIGHT].view(-1, 3, 1, PATCH, PATCH).repeat(1, 1, 2, 1, 1) / 2
    _write_shard(
        folder / TOWER_SHARD, {name: tensor.bfloat16() for name, tensor in weights.items()} | {_PATCH_WEIGHT: frames}
    )


def read_tower(folder: Path) -> Tower:
    weights, tower = load_file(folder / TOWER_SHARD), Tower()
    weights[_PATCH_WEIGHT] = weights[_PATCH_WEIGHT].sum(2).flatten(1)
    tower.load_state_dict({name: weights[_published(name, _TOWER)] for name in tower.state_dict()})
    return tower.eval()


def write_drafters(folder: Path, dspark: DSpark, dflash2: DFlash2) -> None:
    _write_shard(folder / "dspark/model-dspark-00001.safetensors", _quantised(_weights(dspark, _DSPARK)))
    _write_json(folder / "dspark/config.json", configs.dspark_config(dspark.mask_token))
    plain = {name: tensor.bfloat16() for name, tensor in _weights(dflash2, _DFLASH2).items()}
    _write_shard(folder / "dflash2/model.safetensors", plain, indexed=False)
    _write_json(folder / "dflash2/config.json", configs.dflash2_config(dflash2.mask_token))
