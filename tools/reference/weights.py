"""Reads a checkpoint in any published layout, and decodes its weights to fp32."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from reference.decoders import Tensors, decode_module

HEAD_WIDTH = 128


def weight_map(folder: Path) -> dict[str, str]:
    """The shard of each tensor."""
    return dict(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])


def read_modules(folder: Path) -> dict[str, Tensors]:
    """Every tensor, by its module and then by its last name."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for shard in sorted(set(weight_map(folder).values())):
        for name, tensor in load_file(folder / shard).items():
            module, _, leaf = name.rpartition(".")
            modules[module][leaf] = tensor
    return modules


def read_text_config(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_text())
    return dict(config.get("text_config", config))


def input_width(module: str, config: dict[str, Any]) -> int:
    if module.endswith("o_proj"):
        return int(config["num_attention_heads"]) * HEAD_WIDTH
    if module.endswith("shared_experts.down_proj"):
        return int(config["shared_intermediate_size"])
    if module.endswith((".w2", "switch_mlp.down_proj")):
        return int(config["intermediate_size"])
    return int(config["dense_intermediate_size" if module.endswith("down_proj") else "hidden_size"])


def unstacked(name: str, weights: torch.Tensor, config: dict[str, Any]) -> Tensors:
    """One tensor of an MLX conversion, as MiniMax names and divides it."""
    name = "language_model." + name
    if ".mlp." in name and config["moe_layer_freq"][int(name.split(".")[3])]:
        name = name.replace(".mlp.", ".block_sparse_moe.")
    if ".qkv_proj." in name:
        heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 3]
        parts = weights.tensor_split((torch.tensor(heads).cumsum(0) * HEAD_WIDTH).tolist())
        names = (name.replace("qkv", part) for part in ["q", "k", "v", "index_q", "index_k"])
        return {name: part for name, part in zip(names, parts, strict=True) if len(part)}
    if ".switch_mlp." in name:
        prefix = name.partition("switch_mlp")[0]
        leaves = ["w2"] if "down_proj" in name else ["w1", "w3"]
        return {
            f"{prefix}experts.{index}.{leaf}.weight": part
            for index, expert in enumerate(weights)
            for leaf, part in zip(leaves, expert.chunk(len(leaves)), strict=True)
        }
    if ".gate_up_proj." in name:
        return dict(zip((name.replace("gate_up", part) for part in ["gate", "up"]), weights.chunk(2), strict=True))
    return {name: weights}


def read_text_weights(folder: Path) -> Tensors:
    """The text model under its published names, with each quantised module decoded to one `.weight`."""
    config = read_text_config(folder)
    weights: Tensors = {}
    for module, parts in read_modules(folder).items():
        if not module.startswith(("language_model.", "model.", "lm_head")):
            continue
        if "e_score_correction_bias" in parts:
            name, values = f"{module}.e_score_correction_bias", parts["e_score_correction_bias"].float()
        else:
            name, values = f"{module}.weight", decode_module(parts, input_width(module, config))
        weights |= {name: values} if name.startswith("language_model.") else unstacked(name, values, config)
    return weights
