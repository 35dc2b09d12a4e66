"""`sluice plan`, against what `serve` then does and against what was measured."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from conftest import ROOT
from fake_hub import REPOSITORY, FakeHub

GIB = 2**30
LONGEST = ["--max-model-len", "1M", "--low-vram", "off"]


@pytest.fixture
def plan(sluice):
    def run(*arguments, status=0):
        result = subprocess.run([sluice, "plan", *map(str, arguments)], capture_output=True, text=True, timeout=60)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr

    return run


def test_it_is_the_plan_that_serve_logs(plan, serve, device):
    flags = ["--device", device, "--host-memory", "1G", "--gpu-memory", "3G", "--kv-cache-dtype", "fp8"]
    text = plan(*flags)
    with serve(*flags) as server:
        placements = re.findall(r"(?:GPU|host|unified) memory: .*allowed", server.log)
        windows = re.findall(r"(\d+) with (\w+)", server.log)
    assert placements
    assert all(line in text for line in placements)
    assert re.findall(r"^(bf16|fp8|nvfp4) +(\d+)", text, re.MULTILINE) == [(name, size) for size, name in windows]
    assert "drafter: DSpark" in text
    assert "estimates, not measurements" in text


def test_each_ranks_plan_is_the_one_that_it_logs(plan, serve):
    flags = ["--device", "cpu", "--host-memory", "2G", "--pipeline-parallel-size", 2, "--block-size", 128]
    text = plan(*flags)
    with serve(*flags) as server:
        placements = re.findall(r"host memory: .*allowed", server.log)
        window, cached = re.search(r"room for a window of (\d+) tokens, and (\d+)", server.log).groups()
        assert server.log.count("--block-size has no effect") == 1
    assert sorted(re.findall(r"host memory: .*allowed", text)) == sorted(placements)
    assert len(set(placements)) == 2
    assert re.search(rf"^bf16 +{window} +{cached} ", text, re.MULTILINE)
    assert "at most" in text


def test_a_name_on_the_hub_is_planned_without_its_weights(plan, synth, tmp_path, monkeypatch):
    folder = synth("--drafters", "dspark")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with FakeHub() as hub:
        hub.publish(files)
        for name, value in {"HF_HUB_CACHE": tmp_path, "HF_HOME": tmp_path, "HF_ENDPOINT": hub.url}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        found = plan(REPOSITORY, "--gpu", "h100", "--json")
    assert found["plans"] == plan(folder, "--gpu", "h100", "--json")["plans"]
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("layout", ["release", "bf16", "mxfp8", "modelopt", "mxfp4", "fp8", "exl3"])
def test_the_config_alone_gives_the_plan_of_the_headers(plan, synth, layout):
    folder = synth("--format", layout, "--layers", 2)
    whole, alone = (plan(model, "--gpu", "h100", "--json") for model in (folder, folder / "config.json"))
    assert (whole["assumed_format"], alone["assumed_format"]) == (None, layout)
    assert whole["plans"] == alone["plans"]


def test_a_download_that_is_under_way_is_planned_with_its_drafter(plan, synth, tmp_path):
    folder = synth("--drafters", "dspark")
    partial = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    text = plan(partial, "--gpu", "none")
    assert "those of the 'release' format" in text
    assert "drafter: DSpark" in text


@pytest.mark.parametrize(
    ("config", "layout", "gibibytes"),
    [("MiniMax-M3.1-Flash/config.json", "release", 231), ("MiniMax-M3/config.json", "bf16", 793)],
)
def test_the_published_configs(plan, real_dir, config, layout, gibibytes):
    found = plan(real_dir / config, "--gpu", "h200", "--vram", "1T", "--json")
    gpu, _ = found["plans"]["bf16"]["ranks"][0]["memories"]
    assert found["assumed_format"] == layout
    assert (gpu["dense_bytes"] + gpu["expert_bytes"]) / GIB == pytest.approx(gibibytes, abs=3)


H200 = "synthetic:full --gpu h200 --ram 125G --link-bandwidth 55"
H100 = "synthetic:slice --gpu h100 --link-bandwidth 55 --host-bandwidth 132"


# Runs of `sluice bench`. The smaller GPU memory holds the share of the experts that its run had.
@pytest.mark.parametrize(
    ("line", "decode", "prefill"),
    [
        (f"{H200} --host-bandwidth 145 --prompt-tokens 32768", 99.1, 9153),
        (f"{H100} --context-tokens 131072 --prompt-tokens 131072", 354, 37654),
        (H100, 403, 41847),
        ("synthetic:slice --gpu h100 --vram 32.9G --link-bandwidth 54 --host-bandwidth 116", 291, 16553),
        ("synthetic:slice:exl3 --gpu h100", 355, 24004),
        ("synthetic:slice:mix256k --gpu h100", 361, 19786),
        ("synthetic:slice --gpu none --host-bandwidth 140 --context-tokens 16", 16.0, None),
    ],
)
def test_estimates_are_near_what_was_measured(plan, line, decode, prefill):
    estimate = plan(*line.split(), "--json")["plans"]["bf16"]["estimate"]
    assert estimate["decode_tokens_per_second"] == pytest.approx(decode, rel=0.15)
    assert estimate["prefill_tokens_per_second"] == (prefill and pytest.approx(prefill, rel=0.15))


@pytest.mark.parametrize(("host_rate", "seconds"), [(158, 0.525), (122, 0.553)])
def test_a_turns_estimate_is_near_what_was_measured(plan, host_rate, seconds):
    estimate = plan(*H200.split(), "--host-bandwidth", host_rate, "--json")["plans"]["bf16"]["estimate"]
    assert estimate["turn_seconds"] == pytest.approx(seconds, rel=0.15)


def test_a_spark_has_one_memory(plan):
    found = plan("synthetic:full", "--gpu", "DGX-Spark", "--json")["plans"]["bf16"]
    (memory,) = found["ranks"][0]["memories"]
    used = sum(size for name, size in memory.items() if name not in ("kind", "budget_bytes"))
    assert (memory["kind"], found["experts"]) == ("unified", "disk")
    assert 105 * GIB < used < 0.95 * memory["budget_bytes"]


def test_ranks_share_a_hosts_memory_unless_each_has_its_own(plan):
    def budgets(*flags):
        found = plan("--tensor-parallel-size", 2, "--ram", "67G", "--json", *flags)
        return [rank["memories"][-1]["budget_bytes"] / GIB for rank in found["plans"]["bf16"]["ranks"]]

    assert budgets("--gpu", "h100") == [32, 32]
    assert budgets("--gpu", "h100", "--hosts", 2) == [64, 64]
    assert min(budgets("--gpu", "dgx-spark")) > 60
    assert "--hosts" in plan("--gpu", "h100", "--hosts", 2, status=2)
    assert "one rank" in plan("--gpu", "dgx-spark", "--tensor-parallel-size", 2, "--hosts", 1, status=2)


def test_utilization_is_a_share_of_the_whole_gpu(plan):
    def budget(share):
        found = plan("--gpu", "h100", "--vram", "80G", "--gpu-memory-utilization", share, "--json")
        return found["plans"]["bf16"]["ranks"][0]["memories"][0]["budget_bytes"]

    assert budget(0.5) == 40 * GIB
    assert 79 * GIB < budget(1) < 80 * GIB


def test_a_window_that_does_not_fit_fails_and_shows_the_cache_that_would(plan):
    text = plan("synthetic:slice", "--gpu", "rtx-5090", "--vram", "33G", *LONGEST, status=1)
    assert re.search(r"^bf16 +does not fit\nfp8 +1048576 ", text, re.MULTILINE)
    assert re.search(r"error: the model does not fit: .* GiB short; lower --max-model-len", text)


@pytest.fixture(scope="module")
def release_config(synth):
    config = json.loads(
        (synth("--layers", 60, "--dense-layers", 3, "--kv-heads", 1).joinpath("config.json")).read_text()
    )
    text, vision = config["text_config"], config["vision_config"]
    text |= {"hidden_size": 6144, "vocab_size": 200064, "num_attention_heads": 64, "num_key_value_heads": 4}
    text |= {"dense_intermediate_size": 12288, "intermediate_size": 3072, "shared_intermediate_size": 3072}
    text["num_local_experts"], text["sparse_attention_config"]["sparse_num_index_heads"] = 128, 4
    vision |= {"num_hidden_layers": 32, "num_attention_heads": 16, "hidden_size": 1280, "intermediate_size": 5120}
    config["projector_hidden_size"] = vision["projection_dim"] = 6144
    return json.dumps(config)


@pytest.fixture
def release(plan, release_config, tmp_path):
    """Plans the release's shapes, with a DSpark that is not asked for, as `serve NAME` finds them."""
    (tmp_path / "the release's/dspark").mkdir(parents=True)
    (tmp_path / "the release's/config.json").write_text(release_config)
    return lambda *flags, status=0: plan(tmp_path / "the release's", *flags, status=status)


@pytest.mark.parametrize(
    ("gpu", "experts"), [("AMD Instinct MI300X", "offloaded"), ("mi325x", "resident"), ("MI355X", "resident")]
)
def test_one_instinct_serves_the_release_with_little_ram(release, gpu, experts):
    chosen = release("--gpu", gpu, "--ram", "64G", "--json")["plans"]["bf16"]
    assert (chosen["experts"], chosen["low_vram"]) == (experts, False)
    assert chosen["window"] >= 32768


# A desktop takes about 1 GiB of a card, and the firmware and the kernel 5 GiB of the host.
@pytest.mark.parametrize(
    ("gpu", "window"),
    [
        ("'RTX 3090'", 131072),
        ("'NVIDIA GeForce RTX 4090' --vram 22.5G", 131072),
        ("5090", 131072),
        ("5090 --drafter none", 131072),
        ("l40s", 131072),
        ("'Radeon AI PRO R9700'", 131072),
        ("rtx5080", 32768),
        ("rtx-4080 --vram 14.6G", 32768),
    ],
)
def test_a_small_card_gets_an_agents_window(release, gpu, window):
    found = release("--gpu", *shlex.split(gpu), "--ram", "251G", "--json")
    chosen = found["plans"]["bf16"]
    assert (chosen["window"], chosen["experts"], chosen["low_vram"]) == (window, "offloaded", True)
    assert (chosen["drafter"], found["alternatives"]) == (None, [])
    assert all(memory["media_bytes"] > 0 for memory in chosen["ranks"][0]["memories"][1:])
    for memory in chosen["ranks"][0]["memories"]:
        used = sum(size for name, size in memory.items() if name not in ("kind", "budget_bytes"))
        assert used < memory["budget_bytes"]


def test_a_small_card_has_room_for_many_adapters_on_the_experts(release):
    def memories(*flags):
        chosen = release("--gpu", "rtx-4090", "--ram", "384G", "--json", *flags)["plans"]["bf16"]
        assert chosen["experts"] == "offloaded"
        return [memory["dense_bytes"] / GIB for memory in chosen["ranks"][0]["memories"]]

    gpu, host = memories()
    adapted_gpu, adapted_host = memories("--enable-lora", "--max-loras", 6, "--max-expert-lora-rank", 32)
    assert 0.1 < adapted_gpu - gpu < 0.5
    assert 6 * 9.3 < adapted_host - host < 6 * 9.7


def test_those_shapes_are_the_releases(release, plan, real_dir):
    flags = ["--gpu", "rtx-4090", "--ram", "256G", "--json"]
    assert release(*flags)["plans"] == plan(real_dir / "MiniMax-M3.1-Flash", *flags)["plans"]


def test_a_large_card_keeps_its_plan_until_the_window_would_not_fit(release):
    def bf16(*flags, ram="512G"):
        return release("--gpu", "h200", "--ram", ram, "--json", *flags)["plans"]["bf16"]

    assert bf16() == bf16("--low-vram", "off")
    short_of_ram = bf16(ram="128G")
    assert (short_of_ram["window"] < 131072, short_of_ram["low_vram"]) == (True, False)
    longest = bf16("--max-model-len", "1M")
    assert (longest["low_vram"], longest["drafter"], longest["experts"]) == (True, "DSpark", "offloaded")


def test_advice_ends_with_a_command_that_needs_no_disk(release):
    flags = ["--gpu", "rtx-pro-6000", "--ram", "128G"]
    assert re.search(r"offloaded .*mix256k.*lossy.*\n(.*\n)*For the first: sluice serve \S+mix256k\n$", release(*flags))
    found = release(*flags, "--json")
    speeds = [
        one["estimate"]["decode_tokens_per_second"]
        for one in (found["plans"]["bf16"], found["alternatives"][0]["plan"])
    ]
    assert speeds[1] > 1.5 * speeds[0]

    text = release("--gpu", "h200", "--ram", "512G", *LONGEST, status=1)
    command = shlex.split(re.search("For the first: (.*)", text)[1])
    assert command[2].endswith("/the release's")
    assert command[3:] == ["--kv-cache-dtype", "fp8", "--max-model-len", "1048576", "--low-vram", "off"]


def test_the_table_of_gguf_sets_has_their_sizes_and_machines(plan):
    rows = re.findall(
        r"^\| (\S+) \| [^|]+ \| ([\d.]+) GB \| \d+ \| (\d+) \| \d+ \|$",
        (ROOT / "docs/checkpoints.md").read_text(),
        re.M,
    )
    assert len(rows) == 7
    for name, gigabytes, ram in rows:
        model = "synthetic:full:" + name.lower()
        assert plan(model, "--gpu", "rtx-5090", "--ram", ram + "G", "--json")["plans"]["bf16"]["experts"] == "offloaded"
        roomy = plan(model, "--gpu", "h200", "--vram", "400G", "--language-model-only")
        assert float(re.search(r"weights ([\d.]+) GiB", roomy)[1]) * 2**30 / 1e9 == pytest.approx(
            float(gigabytes), 0.01
        )


def test_misses_are_no_faster_than_the_hosts_memory(plan):
    def decode(link):
        flags = ["--gpu", "h100", "--ram", "256G", "--host-bandwidth", 40, "--link-bandwidth", link, "--json"]
        return plan("synthetic:full", *flags)["plans"]["bf16"]["estimate"]["decode_tokens_per_second"]

    assert decode(50) == decode(25) > decode(5)


def test_a_mac_is_planned_within_its_wired_limit(release):
    def budget(*flags):
        (memory,) = release(*mac, *flags, "--json")["plans"]["bf16"]["ranks"][0]["memories"]
        return memory["kind"], memory["budget_bytes"] / GIB

    mac = ["--gpu", "Mac Studio M3 Ultra", "--ram", "256G"]
    assert (budget(), budget("--vram", "244G")) == (("unified", 192), ("unified", 244))
    text = release(*mac)
    assert "sudo sysctl iogpu.wired_limit_mb=249856" in text
    assert "No speed has been measured" in text
    assert "wired_limit" not in release(*mac, "--vram", "244G")


@pytest.mark.parametrize("too_large", ["the model", "the adapters' slots"])
def test_serve_plans_before_it_downloads(sluice, synth, release_config, tmp_path, monkeypatch, too_large):
    folder = synth()
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    command = [sluice, "serve", REPOSITORY, "--port", "0", "--device", "cpu", "--host-memory", "1G"]
    if too_large == "the model":
        files["config.json"] = release_config.encode()
    else:
        command += ["--enable-lora", "--max-loras", "1024", "--max-lora-rank", "64"]
    with FakeHub() as hub:
        hub.publish(files)
        for name, value in {"HF_HUB_CACHE": tmp_path, "HF_HOME": tmp_path, "HF_ENDPOINT": hub.url}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert re.search("does not fit: .* short.*No weights were downloaded", run.stderr)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_readmes_machines_are_what_plan_says(release):
    rows = re.findall(r"^\| .* \| `(--gpu .*)` \| (.*) \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(rows) >= 6
    for flags, cells in rows:
        found = release(*flags.split(), "--json")["plans"]["bf16"]
        where = {"resident": "All on the GPU", "offloaded": "GPU and RAM", "disk": "Some on disk"}[found["experts"]]
        speed = found["estimate"]["decode_tokens_per_second"]
        assert cells == f"{where} | {found['window']:,} | {speed:g}", flags


def test_the_hardware_pages_windows_are_what_plan_says(plan):
    rows = re.findall(r"^\| .* \| `(--gpu .*)` \| .* \| ([\d,]+) \|$", (ROOT / "docs/hardware.md").read_text(), re.M)
    assert len(rows) >= 7
    for flags, window in rows:
        found = plan("synthetic:full", "--drafter", "dspark", *flags.split(), "--json")["plans"]["bf16"]
        assert window == f"{found['window']:,}", flags


def test_what_cannot_be_planned_is_named(plan, synth, tmp_path):
    config = json.loads((synth() / "config.json").read_text())
    path = tmp_path / "other.json"
    for change, cause in [
        ({"model_type": "llama"}, "only MiniMax"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ]:
        path.write_text(json.dumps(config | change))
        assert re.search(f"other.json.*{cause}", plan(path, "--gpu", "none", status=1))
    assert "h200" in plan("--gpu", "h300", status=2)
    assert "--gpu" in plan("--ram", "64G", status=2)
