"""`serve --routing-trace`, `sluice replay`, and the tool that records a trained router."""

import gzip
import json
import resource
import stat
import struct
import subprocess
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import GraniteMoeConfig, GraniteMoeModel

from admin import admin_flags, ask
from routing.record import router_scores
from routing.trace_file import write_conversation, write_header
from routing.workloads import WORKLOADS
from short_memory import LAYER_EXPERTS, OFFLOADED_MODEL, offloading_flags
from watching import wait_until

PREFILL, DECODE = 0, 1
LAYERS, EXPERTS, PICKS = 4, LAYER_EXPERTS, 4  # of OFFLOADED_MODEL, without its dense layer
SMALL = ["--max-model-len", 1024, "--max-num-seqs", 2, "--max-num-batched-tokens", 512]
PROMPT = [(index * index * 7 + index // 9) % 250 for index in range(300)]
REPLY_TOKENS = 12

Record = namedtuple("Record", "kind layer sequences picks margins")


def read_trace(path):
    """As docs/routing-traces.md defines it. Every byte must belong to a record, which leaves no room for a token."""
    data = path.read_bytes()
    magic, version, layers, experts, picks = struct.unpack_from("<8s4I", data)
    assert (magic, version) == (b"SLROUTES", 1)
    records, offset = [], 24
    while offset < len(data):
        kind, layer, rows, sequences = struct.unpack_from("<4I", data, offset)
        words = np.frombuffer(data, "<u2", rows * (picks + experts), offset + 16)
        margins = (words[rows * picks :].astype("<u4") << 16).view("<f4")
        records.append(
            Record(kind, layer, sequences, words[: rows * picks].reshape(rows, -1), margins.reshape(rows, -1))
        )
        offset += 16 + words.nbytes
    return (layers, experts, picks), records


def run(sluice, *arguments):
    return subprocess.run([sluice, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def replay(sluice, *arguments):
    result = run(sluice, "replay", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def complete(server, prompt=PROMPT, **fields):
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "seed": 1, "logprobs": 3, "ignore_eos": True}
    return server.post("/v1/completions", body | fields)["choices"]


@pytest.fixture(scope="module")
def folder(synth):
    return synth(*OFFLOADED_MODEL)


@pytest.fixture(scope="module")
def unrecorded(serve, folder, device):
    with serve(folder, "--device", device, *SMALL) as server:
        return complete(server)


@pytest.fixture(scope="module")
def recorded(serve, folder, device, tmp_path_factory):
    """A reply, the records of it, and those of two replies at once, the first of them to the prompt's start."""
    path = tmp_path_factory.mktemp("trace") / "routing.trace"
    flags = [*SMALL, "--routing-trace", path, *admin_flags(path.parent)]
    with serve(folder, "--device", device, *flags) as server, ThreadPoolExecutor() as pool:
        reply = complete(server)
        first = read_trace(path)[1]
        ask(server, "/pause")  # or one reply could end before the other begins
        replies = pool.map(complete, [server] * 2, [PROMPT[:100], PROMPT[-101:]])
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2)
        ask(server, "/resume")
        assert all(replies)
        assert "may infer the conversations" in server.log
    return path, reply, first, read_trace(path)[1][len(first) :]


def test_recording_changes_no_bit_of_a_reply(recorded, unrecorded):
    assert recorded[1] == unrecorded


def test_a_trace_has_each_layer_of_each_step_and_is_private(recorded):
    path, _, first, second = recorded
    assert read_trace(path)[0] == (LAYERS, EXPERTS, PICKS)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    passes = [(PREFILL, 256)] + [(DECODE, 1)] * (REPLY_TOKENS - 1)
    assert [(record.kind, len(record.picks), record.layer) for record in first] == [
        (*each, layer) for each in passes for layer in range(LAYERS)
    ]
    assert (2, 2) in {(record.sequences, len(record.picks)) for record in second}


def test_the_recorded_scores_are_those_that_made_the_picks(recorded):
    for record in recorded[2] + recorded[3]:
        picked = np.take_along_axis(record.margins, record.picks.astype(int), 1)
        assert (picked == -np.sort(-record.margins)[:, :PICKS]).all()
        assert (picked[:, -1] == 0).all()
        assert (record.margins.min(1) < 0).all()


def test_a_long_prompt_is_recorded_by_its_last_rows(recorded):
    whole, start = recorded[2][0], recorded[3][0]
    assert (whole.margins[: 100 - 44] == start.margins[44:]).all()


def test_a_trace_is_the_same_wherever_the_experts_are(sluice, serve, folder, device, recorded, unrecorded, tmp_path):
    tight = offloading_flags(sluice, device, folder, *SMALL)
    path = tmp_path / "tight.trace"
    with serve(folder, "--device", device, *SMALL, *tight, "--routing-trace", path) as server:
        assert complete(server) == unrecorded
        assert server.metric("sluice:expert_misses_total") > 0
    assert len(read_trace(path)[1]) == len(recorded[2])
    assert recorded[0].read_bytes().startswith(path.read_bytes())


def test_a_full_disk_ends_the_trace_and_not_the_server(sluice, serve, folder, device, unrecorded, tmp_path):
    path = tmp_path / "routing.trace"
    prompt_bytes = 24 + LAYERS * (16 + 256 * 2 * (PICKS + EXPERTS))
    step_bytes = LAYERS * (16 + 2 * (PICKS + EXPERTS))
    with serve(folder, "--device", device, *SMALL, "--routing-trace", path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, [prompt_bytes + 3 * step_bytes + 30] * 2)
        assert complete(server) == unrecorded
    assert server.log.count(f"the routing trace ends here: cannot write {path}: File too large") == 1
    assert replay(sluice, path)["steps"] == 3


def test_serve_refuses_a_trace_that_it_cannot_record(sluice, serve, light_model, tmp_path):
    def refusal(*flags):
        result = run(sluice, "serve", light_model, "--device", "cpu", "--port", 0, *SMALL, "--routing-trace", *flags)
        assert result.returncode != 0
        return result.stderr

    notes, empty = tmp_path / "notes", tmp_path / "empty"
    notes.write_text("mine")
    assert f"{notes} already exists" in refusal(notes)
    assert notes.read_text() == "mine"
    assert "No such file or directory" in refusal(tmp_path / "absent" / "trace")
    assert "needs a single rank" in refusal(empty, "--pipeline-parallel-size", 2)
    empty.touch(0o644)
    with serve(light_model, "--device", "cpu", *SMALL, "--routing-trace", empty):
        assert stat.S_IMODE(empty.stat().st_mode) == 0o600
        assert "another server is recording" in refusal(empty)


def write_picks(path, experts, prompt_tokens=0):
    """A trace of one layer, which picks one of 16 experts."""
    with path.open("wb") as file:
        write_header(file, 1, 16, 1)
        decoded = [index >= prompt_tokens for index in range(len(experts))]
        write_conversation(file, torch.eye(16)[experts][None], 1, decoded)
    return path


# The cache starts with experts 0 to 3.
@pytest.mark.parametrize(
    ("experts", "prompt_tokens", "most_promotions", "counts"),
    [
        ([0, 1, 2, 3] * 5, 0, 1, (0, 0, 0)),
        ([9] * 20, 0, 1, (1, 1, 1)),
        ([9] * 20, 0, 0, (20, 0, 1)),
        ([9] * 20, 5, 0, (0, 0, 0)),  # the prompt brings it in
        ([0, 1, 2, 3] * 5 + [9, 0, 1, 2, 3], 0, 1, (1, 0, 5)),  # one use displaces nothing hot
    ],
)
def test_replay_counts_what_the_policy_does(sluice, tmp_path, experts, prompt_tokens, most_promotions, counts):
    path = write_picks(tmp_path / "trace", experts, prompt_tokens)
    report = replay(sluice, path, "--gpu-experts", "25,100", "--promotions", most_promotions)
    assert report["steps"] == report["uses"] == len(experts) - prompt_tokens
    found = [(each["slots"], each["misses"], each["promotions"], each["lru_misses"]) for each in report["results"]]
    assert found == [(4, *counts), (16, 0, 0, 0)]


def test_replay_counts_an_expert_once_in_a_step_of_several_rows(sluice, tmp_path):
    path = write_picks(tmp_path / "trace", [9])
    with path.open("ab") as file:
        file.write(struct.pack("<4I3H", DECODE, 0, 3, 2, 12, 9, 12) + bytes(3 * 16 * 2))
    report = replay(sluice, path, "--gpu-experts", 25)
    assert (report["steps"], report["uses"], report["results"][0]["misses"]) == (2, 3, 2)


def test_replay_prints_a_table(sluice, tmp_path):
    lines = run(sluice, "replay", write_picks(tmp_path / "trace", [9] * 5)).stdout.splitlines()
    assert [line.split() for line in lines[-3:]] == [
        ["25%", "4", "20.0%", "0.2", "0.2", "20.0%"],
        ["50%", "8", "20.0%", "0.2", "0.2", "20.0%"],
        ["75%", "12", "0.0%", "0.0", "0.0", "0.0%"],
    ]


def with_word(offset, value):
    return lambda data: data[:offset] + struct.pack("<i", value) + data[offset + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "is empty"),
        (gzip.compress, "if it is compressed, unpack it"),
        (lambda data: data[:20], "is not a routing trace"),
        (lambda data: data[:50], "has no decode step"),
        (with_word(8, 2), "version 2"),
        (with_word(12, 0), "claims 0 layers"),
        (with_word(16, 1 << 30), "is damaged"),
        (with_word(20, 17), "pick 17 of 16 experts"),
        *[
            (with_word(*word), "damaged in the record at byte 24")
            for word in [(24, 2), (28, 1), (28, -1), (32, 1 << 30), (36, 0), (40, 16)]
        ],
    ],
)
def test_replay_names_what_is_wrong_with_a_file(sluice, tmp_path, damage, cause):
    path = write_picks(tmp_path / "trace", [9] * 5)
    path.write_bytes(damage(path.read_bytes()))
    result = run(sluice, "replay", path)
    assert result.returncode == 1
    assert str(path) in result.stderr
    assert cause in result.stderr


def test_the_tool_records_the_experts_that_granite_runs(tmp_path):
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
    model = GraniteMoeModel(GraniteMoeConfig(vocab_size=250, hidden_size=64, intermediate_size=16, **shape)).eval()
    ran = []
    for layer in model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, inputs: ran.append(inputs[1].tolist()))
    with (tmp_path / "trace").open("wb") as file:
        write_header(file, 2, 8, 2)
        write_conversation(file, router_scores(model, PROMPT[:6]), 2, [False] * 5 + [True])
    found = [(record.kind, record.picks.tolist()) for record in read_trace(tmp_path / "trace")[1]]
    assert found == [(PREFILL, layer[:5]) for layer in ran] + [(DECODE, layer[5:]) for layer in ran]


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_tools_texts_are_in_this_python(name):
    conversations = list(WORKLOADS[name]())
    assert len(conversations) == 3
    assert all(message["content"] for each in conversations for message in each.messages)
