"""A server with the admin routes, and small adapters that need no trainer to write."""

import json
import urllib.error
import urllib.request

import torch
from safetensors.torch import save_file

KEY = "admin-secret"
HEAD_WIDTH = 128


def admin_flags(root):
    return ["--enable-lora", "--enable-admin-routes", "--admin-key", KEY, "--lora-root", root]


def call(server, path, body=None, method="POST", key=KEY):
    """The status, and the answer as JSON or else as text."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Authorization": f"Bearer {key}"}, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=600)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text


def ask(server, path, body=None, method="POST"):
    status, answer = call(server, path, body, method)
    assert status == 200, answer
    return answer


def load(server, name, path, **fields):
    return ask(
        server, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), "load_inplace": True} | fields
    )


def value_adapter(model, seed, rank=4):
    """The config and the tensors of an adapter on each layer's values."""
    text = json.loads((model / "config.json").read_text())["text_config"]
    random = torch.Generator().manual_seed(seed)
    tensors = {}
    for layer in range(text["num_hidden_layers"]):
        module = f"base_model.model.model.language_model.layers.{layer}.self_attn.v_proj"
        tensors[f"{module}.lora_A.weight"] = torch.randn(rank, text["hidden_size"], generator=random) / 16
        tensors[f"{module}.lora_B.weight"] = torch.randn(
            text["num_key_value_heads"] * HEAD_WIDTH, rank, generator=random
        )
    return {"peft_type": "LORA", "r": rank, "lora_alpha": rank}, tensors


def save_adapter(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    return folder
