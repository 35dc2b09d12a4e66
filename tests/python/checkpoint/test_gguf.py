"""GGUF: each type against the gguf package, and files from llama.cpp's converter against transformers."""

import gzip
import itertools
import json
import random
import shutil
import struct
import subprocess

import numpy as np
import pytest
from safetensors.torch import save_file

from conftest import ROOT, ServerExitedError
from gguf_files import TYPES, Gguf, convert, drafter_as_gguf, gguf, pack_nvfp4, random_blocks
from media_client import asking, image_part, saved
from reference.weights import read_modules
from test_against_transformers import assert_scores_as_transformers_does, reference_runs, scored_reply
from test_drafts import ACCEPTED, VERIFIED
from test_tower import IMAGE, SAMPLING, SCORING, parts_that_differ

SHAPE = ["--layers", 3, "--kv-heads", 1, "--experts", 5, "--expert-width", 512]
FLAGS = ["--device", "cpu", "--max-model-len", 1024]
PROMPT = random.Random(1).choices(range(512), k=200)
TEXT = "]~b]the user's  café\r\n<mm:think>cafe\u0301 12345 你好 🙂</mm:think>[PAD511][e~["
PIXELS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


def prepare_for_the_converter(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | json.loads((folder / "generation_config.json").read_text()))
    )
    return folder


@pytest.fixture(scope="module")
def source(synth):
    """The converter can name the projector's second matrix only in a tower of three layers or more."""
    path = synth(*SHAPE, "--format", "bf16") / "config.json"
    config = json.loads(path.read_text())
    config["vision_config"]["num_hidden_layers"] = 3
    path.write_text(json.dumps(config))
    return prepare_for_the_converter(synth("--config", path, "--format", "bf16"))


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    """The last of a split set whose first part has no tensors, in a folder of its own below the vision file."""
    folder = tmp_path_factory.mktemp("converted") / "BF16"
    folder.mkdir()
    splits = ["--split-max-tensors", "30", "--no-tensor-first-split"]
    convert(source, folder / "M3-BF16.gguf", "--outtype", "bf16", *splits)
    convert(source, folder.parent / "mmproj-BF16.gguf", "--outtype", "bf16", "--mmproj")
    return max(folder.iterdir())


@pytest.fixture
def model(converted):
    return Gguf.read(*sorted(converted.parent.iterdir()))


@pytest.fixture
def check(sluice):
    """`check(path)` is the message with which `sluice check` refuses it, or None."""

    def run(path):
        result = subprocess.run([sluice, "check", path], capture_output=True, text=True, timeout=60)
        assert result.returncode in (0, 1), result.stderr
        return result.stderr if result.returncode else None

    return run


@pytest.mark.parametrize("type_name", TYPES)
def test_each_type_decodes_as_in_the_gguf_package(bin_dir, type_name):
    generator = np.random.default_rng(1)

    def scales(count):  # from the subnormals up, of either sign
        return generator.choice([-1, 1], count) * 2 ** generator.uniform(-24, 11, count)

    blocks = random_blocks(type_name, (128, 512), scales, generator)
    run = subprocess.run([bin_dir / "ggml_probe", type_name], input=blocks.tobytes(), capture_output=True, check=True)
    expected = gguf().dequantize(blocks, gguf().GGMLQuantizationType[type_name])
    for weights in np.frombuffer(run.stdout, np.float32).reshape(2, 512, 128):
        assert np.array_equal(weights.T, expected)


def test_a_converted_model_sees_and_tokenizes_as_its_source_and_transformers_do(source, converted, serve):
    text = {"type": "text", "text": "What is this? "}
    question = asking(text, image_part(saved(IMAGE[0].numpy())), text, **SAMPLING, **SCORING, prompt_logprobs=0)
    answers = []
    for path in (converted, source):
        with serve(path, *FLAGS) as server:
            assert "lossy" not in server.log
            answer = server.post("/v1/chat/completions", question)
            answers.append((answer["choices"], answer["prompt_logprobs"], server.post("/tokenize", {"prompt": TEXT})))
    assert answers[0] == answers[1]
    assert parts_that_differ(source, answer, [IMAGE]) == []


def test_the_releases_tokenizer_survives_the_converter(real_dir, synth, serve, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(gzip.decompress((real_dir / "tokenizer.json.gz").read_bytes()))
    template = real_dir / "MiniMax-M3.1-Flash/chat_template.jinja"
    shape = ["--layers", 2, "--hidden", 128, "--kv-heads", 1, "--format", "bf16"]
    folder = synth(*shape, "--tokenizer", tmp_path / "tokenizer.json", "--chat-template", template)
    convert(prepare_for_the_converter(folder), tmp_path / "m3.gguf", "--outtype", "f16", own_tokenizer=False)
    request = {"messages": [{"role": "user", "content": TEXT + (ROOT / "README.md").read_text()}]}
    tokens = []
    for path in (tmp_path / "m3.gguf", folder):
        with serve(path, *FLAGS) as server:
            tokens.append([server.post("/tokenize", body)["tokens"] for body in (request, {"prompt": TEXT})])
    assert tokens[0] == tokens[1]


def in_every_type(model):
    """Gives the matrices random blocks of each type in turn, with scales that keep their deviations."""
    generator = np.random.default_rng(2)
    types, chosen = itertools.cycle(TYPES), {}
    for name, (data, _) in list(model.tensors.items()):
        if data.ndim == 1 or "ffn_gate_inp" in name:
            continue
        values = model.decoded(name)
        if name == "token_embd.weight":
            model.tensors[name] = (gguf().quantize(values, gguf().GGMLQuantizationType.Q8_0), "Q8_0")
            continue
        pair = name.replace("ffn_up", "ffn_gate")
        type_name = chosen[pair] = chosen.get(pair) or next(types)
        blocks = random_blocks(type_name, values.shape, lambda count: generator.uniform(0.01, 0.02, count), generator)
        model.tensors[name] = (blocks, type_name)
        scales = values.std() / model.decoded(name).std() * generator.uniform(0.7, 1.3, values.shape[:-2] or 1)
        model.tensors[name.replace(".weight", ".scale")] = (scales.astype(np.float32), "F32")
    assert set(chosen.values()) == set(TYPES)
    return model


def test_a_copy_in_every_type_matches_transformers_on_one_rank_and_on_two(source, model, serve, tmp_path):
    path = in_every_type(model).write(tmp_path / "mixed.gguf")
    runs = reference_runs(model.write_decoded(source, tmp_path / "decoded"), PROMPT)
    for ranks in (1, 2):
        with serve(path, *FLAGS, "--tensor-parallel-size", ranks) as server:
            assert "lossy" in server.log
            assert_scores_as_transformers_does(server, PROMPT, runs)


def test_nvfp4_experts_give_the_bits_of_their_source(source, model, synth, serve, tmp_path):
    """The pinned converter does not know MiniMax's names for such experts, so only its packing is used."""
    experts = read_modules(synth(*SHAPE, "--format", "modelopt"))
    modules = read_modules(source) | {name: parts for name, parts in experts.items() if ".experts." in name}
    folder = shutil.copytree(source, tmp_path / "source", ignore=shutil.ignore_patterns("model*"))
    tensors = {f"{name}.{leaf}": part for name, parts in modules.items() for leaf, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    for layer, (leaf, name) in itertools.product((1, 2), {"w1": "gate", "w2": "down", "w3": "up"}.items()):
        stack = [experts[f"language_model.model.layers.{layer}.block_sparse_moe.experts.{e}.{leaf}"] for e in range(5)]
        blocks = [pack_nvfp4(parts["weight"], parts["weight_scale"]) for parts in stack]
        model.tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = (np.stack(blocks), "NVFP4")
        scales = np.array([parts["weight_scale_2"].item() for parts in stack], np.float32)
        for suffix in ("scale", "input_scale"):
            model.tensors[f"blk.{layer}.ffn_{name}_exps.{suffix}"] = (scales, "F32")
    replies = []
    for path in (model.write(tmp_path / "m3.gguf"), folder):
        with serve(path, *FLAGS) as server:
            replies.append([list(part) for part in scored_reply(server, PROMPT, 16)])
    assert replies[0] == replies[1]


def test_synth_writes_a_published_mix_that_the_gguf_package_reads(source, synth, serve, tmp_path):
    folder = synth(*SHAPE, "--format", "ud-q2_k_xl", "--shard-size", "2MB")
    model = Gguf.read(*sorted(folder.iterdir()))
    assert len(list(folder.iterdir())) > 1
    assert [model.tensors[f"blk.{layer}.ffn_up_exps.weight"][1] for layer in (1, 2)] == ["IQ2_XS", "IQ3_XXS"]
    with serve(folder, *FLAGS) as server:
        assert "random weights" in server.log
        assert_scores_as_transformers_does(
            server, PROMPT, reference_runs(model.write_decoded(source, tmp_path / "a"), PROMPT)
        )


def test_a_dspark_file_beside_the_model_drafts_as_well_as_its_source(serve, tmp_path):
    pocket = prepare_for_the_converter(shutil.copytree(ROOT / "models/pocket", tmp_path / "pocket"))
    drafter = drafter_as_gguf(pocket / "dspark").write(tmp_path / "dspark-pocket-Q8_0.gguf")
    request = {"messages": [{"role": "user", "content": "Who are you?"}], "temperature": 0}
    shares = []
    for choice in (drafter, "dspark"):
        with serve(pocket, *FLAGS, "--drafter", choice) as server:
            server.post("/v1/chat/completions", request)
            shares.append(server.metric(ACCEPTED) / server.metric(VERIFIED))
    assert shares[0] > 0.8 * shares[1] > 0.2


def test_side_files_are_found_and_one_that_does_not_suit_is_left_out(synth, model, serve, check, tmp_path):
    indexers = Gguf({"general.architecture": model.keys["general.architecture"]}, {})
    for name in [name for name in model.tensors if name.startswith("blk.0.indexer.")]:
        indexers.tensors[name] = model.tensors.pop(name)
    path = model.write(tmp_path / "Maya-S.gguf")
    assert "lacks the indexer tensors of layer 0" in check(path)
    indexers.write(tmp_path / "m3-maya-indexers.bin")
    drafter_as_gguf(synth(*SHAPE, "--drafters", "dspark") / "dspark").write(tmp_path / "dspark-Q8_0.gguf")
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF\3\0")
    with serve(tmp_path, *FLAGS) as server:
        assert "dspark-Q8_0.gguf" in server.log
        assert "the vision file is left out" in server.log
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})["model"] == "Maya-S"


def test_a_set_that_cannot_be_served_is_refused_with_the_cause(converted, model, check, serve, tmp_path):
    folder = shutil.copytree(converted.parent, tmp_path / "parts")
    first, second, *_ = sorted(folder.iterdir())
    assert check(folder) is None
    whole = second.read_bytes()
    place = whole.index(b".weight") + len(b".weight")
    place += 4 + 8 * whole[place]  # the first such tensor's type
    for damaged, cause in [
        (whole[:-100], "is truncated at tensor"),
        (whole[:200], "ends inside its header"),
        (whole + bytes(64), "its header describes"),
        (b"<html>" + whole, "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "big-endian"),
        (whole[:8] + struct.pack("<Q", 2**60) + whole[16:], "tensors, and the limit is"),
        (whole[:16] + struct.pack("<Q", 2**60) + whole[24:], "keys, and the limit is"),
        (whole[:place] + struct.pack("<I", 153) + whole[place + 4 :], "of type 153, which is private"),
        (whole[:place] + struct.pack("<I", 35) + whole[place + 4 :], "TQ2_0, which Sluice does not support"),
        (first.read_bytes(), "says that it is part 1 of"),
    ]:
        second.write_bytes(damaged)
        assert cause in check(first)
    second.unlink()
    assert f"{second} is missing" in check(first)
    assert "is a side file" in check(converted.parents[1] / "mmproj-BF16.gguf")

    path = tmp_path / "one/m3.gguf"
    without = {name: tensor for name, tensor in model.tensors.items() if ".indexer." not in name}
    assert "has no indexer tensors" in check(Gguf(model.keys, without).write(path))
    extra = model.tensors | {"blk.0.attn_sinks.weight": model.tensors["output_norm.weight"]}
    assert "blk.0.attn_sinks.weight" in check(Gguf(model.keys, extra).write(path))
    blocks = random_blocks("Q4_K", (512, 256), lambda count: np.full(count, np.inf), np.random.default_rng(1))
    Gguf(model.keys, model.tensors | {"output.weight": (blocks, "Q4_K")}).write(path)
    with pytest.raises(ServerExitedError, match=r"output\.weight.*not finite"), serve(path, *FLAGS):
        pass
    model.set("general.architecture", "llama")
    assert 'general.architecture is "llama"' in check(model.write(path))
    model.write(path.with_name("other.gguf"))
    assert "give one of m3.gguf, other.gguf" in check(path.parent)
