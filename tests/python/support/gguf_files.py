"""GGUF files by way of llama.cpp's own converter and its gguf package, from the source package that the set-up pins."""

import functools
import importlib
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from reference.decoders import decode_module
from reference.weights import read_modules, weight_map

LLAMA_CPP = Path(__file__).resolve().parents[3] / ".deps/jinja"
# Where a block has its fp16 scale, and what makes the minimums' scale that follows it centre random codes.
SCALES = {
    **dict.fromkeys(["Q8_0", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"], (0, None)),
    **{"Q2_K": (80, 1.5), "Q3_K": (108, None), "Q4_K": (0, 7.5), "Q5_K": (0, 15.5), "Q6_K": (208, None)},
}
TYPES = [*SCALES, "IQ1_M", "NVFP4"]


@functools.cache
def gguf():
    """Imported late, since a GPU's test machine has no set-up."""
    sys.path[:0] = [str(LLAMA_CPP / "gguf-py"), str(LLAMA_CPP)]
    return importlib.import_module("gguf")


def convert(folder, out, *flags, own_tokenizer=True):
    """The converter knows a tokenizer by a hash of its ids, so it is told the name of one with another vocabulary."""
    gguf()
    converter = importlib.import_module("convert_hf_to_gguf")
    text_model = importlib.import_module("conversion.base").TextModel
    name = (lambda *_: "minimax-m2") if own_tokenizer else text_model.get_vocab_base_pre
    with (
        mock.patch.object(sys, "argv", ["convert", str(folder), "--outfile", str(out), *flags]),
        # transformers' config class respells the keys that the converter wants, so it must read the file itself.
        mock.patch("conversion.base.AutoConfig", None),
        mock.patch.object(text_model, "get_vocab_base_pre", name),
    ):
        converter.main()


def pack_nvfp4(codes, scales):
    gguf()
    return importlib.import_module("conversion.base").ModelBase._nvfp4_pack(codes, scales)[0]


def random_blocks(type_name, shape, scales, generator):
    """Rows of that shape. `scales(count)` gives the blocks' fp16 scales."""
    length, size = gguf().GGML_QUANT_SIZES[gguf().GGMLQuantizationType[type_name]]
    blocks = generator.integers(256, size=(np.prod(shape) // length, size), dtype=np.uint8)
    halves, d = blocks.view(np.uint16), scales(len(blocks)).astype(np.float16)
    if type_name == "NVFP4":
        blocks[:, :4] &= 0x7F
    elif type_name == "IQ1_M":
        halves[:, 24:] = halves[:, 24:] & 0xFFF | (d.view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15) << 12
    else:
        offset, mean = SCALES[type_name]
        halves[:, offset // 2] = d.view(np.uint16)
        if mean:
            halves[:, offset // 2 + 1] = (d * mean).view(np.uint16)
    return blocks.reshape(*shape[:-1], -1)


@dataclass
class Gguf:
    """A model's keys, each with its types, and its tensors, each with its type's name."""

    keys: dict
    tensors: dict

    @classmethod
    def read(cls, *paths):
        readers = [gguf().GGUFReader(path) for path in paths]
        fields = [field for field in readers[0].fields.values() if not field.name.startswith(("GGUF.", "split."))]
        tensors = [tensor for reader in readers for tensor in reader.tensors]
        return cls(
            {field.name: (field.contents(), field.types) for field in fields},
            {tensor.name: (np.array(tensor.data), tensor.tensor_type.name) for tensor in tensors},
        )

    def set(self, key, value):
        types = [gguf().GGUFValueType.get_type(value)]
        self.keys[key] = (
            value,
            types + [gguf().GGUFValueType.get_type(value[0])] if isinstance(value, list) else types,
        )

    def write(self, path, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf().GGUFWriter(path, self.keys["general.architecture"][0], **options)
        for name, (value, types) in self.keys.items():
            if name != "general.architecture":
                writer.add_key_value(name, value, *types)
        for name, (data, type_name) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=gguf().GGMLQuantizationType[type_name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def decoded(self, name):
        data, type_name = self.tensors[name]
        values = gguf().dequantize(data, gguf().GGMLQuantizationType[type_name])
        if name.endswith(".weight") and (scale := self.tensors.get(name.replace(".weight", ".scale"))):
            values = values * scale[0].reshape(-1, *[1] * (values.ndim - 1))
        return values

    def write_decoded(self, like, folder):
        """Writes the text model in fp32, with the config and the tensors' names of the checkpoint `like`."""
        names = gguf().get_tensor_name_map(gguf().MODEL_ARCH.MINIMAXM3, self.keys["minimax-m3.block_count"][0])
        weights = {}
        for name in weight_map(like):
            if not name.startswith("language_model."):
                continue
            own = re.sub(r"experts\.\d+\.", "experts.", name.removeprefix("language_model."))
            values = self.decoded(names.get_name(own.replace("_bias", ".bias"), try_suffixes=(".weight", ".bias")))
            if expert := re.search(r"\.experts\.(\d+)\.", name):
                values = values[int(expert[1])]
            weights[name] = torch.tensor(values - 1 if name.endswith("norm.weight") else values)
        folder.mkdir()
        save_file(weights, folder / "model.safetensors")
        index = {"weight_map": dict.fromkeys(weights, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "config.json").write_text((like / "config.json").read_text())
        return folder


def drafter_as_gguf(folder):
    """A DSpark folder with the names and keys of llama.cpp's `dflash` architecture, and Q8_0 matrices."""

    config = json.loads((folder / "config.json").read_text())["text_config"]
    names = gguf().get_tensor_name_map(gguf().MODEL_ARCH.DFLASH, config["num_hidden_layers"])
    file = Gguf({}, {})
    for module, parts in read_modules(folder).items():
        own = module.replace("language_model.model.dspark.", "model.").replace("decoder_layer.", "")
        name = names.get_name(own.replace("final_norm", "norm"))
        values = decode_module({key: part for key, part in parts.items() if key != "bias"}, parts["weight"].shape[-1])
        if values.ndim == 2 and len(values) > 1:
            file.tensors[name + ".weight"] = (gguf().quantize(values.numpy(), gguf().GGMLQuantizationType.Q8_0), "Q8_0")
        else:
            file.tensors[name + ".weight"] = (values.numpy() + name.endswith("norm"), "F32")
        if "bias" in parts:
            file.tensors[name + ".bias"] = (parts["bias"].float().numpy(), "F32")
    file.set("general.architecture", "dflash")
    file.set("tokenizer.ggml.mask_token_id", config["dspark_noise_token_id"])
    file.set("dflash.target_layers", [layer + 1 for layer in config["dspark_target_layer_ids"]])
    file.set("dflash.rope.freq_base", float(config["rope_theta"]))
    for key, name in {
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "block_size": "dspark_block_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.sliding_window": "sliding_window",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    }.items():
        file.set("dflash." + key, config[name])
    return file
