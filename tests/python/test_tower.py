"""The vision tower against transformers', on small checkpoints of random weights.

The truth is transformers in fp32, and the yardstick is how far transformers in bf16 is from it. Sluice rounds about as
often as that does, so its relative error may be only a little larger, over all rows and in the worst one.
"""

import functools
import json
import subprocess

import pytest
import torch

from reference.tower import Tower

WHOLE_LIMIT = 1.25
ROW_LIMIT = 1.5

# Changes to the synthetic tower, which has two heads of 80.
TOWERS = {
    "release's heads": {},
    "narrow heads": {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 200, "rope_theta": 100.0},
    "release's widths": {"hidden_size": 1280, "num_attention_heads": 16, "intermediate_size": 5120},
}


def noise(frames, height, width):
    return torch.randint(256, (frames, height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="session")
def towers(synth, tmp_path_factory):
    """`towers(name)` gives a checkpoint's folder, and its tower in fp32 and in bf16."""

    @functools.cache
    def build(name):
        config = json.loads((synth("--layers", 1) / "config.json").read_text())
        config["vision_config"] |= TOWERS[name]
        config["projector_hidden_size"] = 320
        path = tmp_path_factory.mktemp("tower") / "config.json"
        path.write_text(json.dumps(config))
        folder = synth("--config", path)
        if name == "narrow heads":
            pixels = {"image_mean": [0.1, 0.5, 0.9], "image_std": [0.2, 0.5, 1]}
            (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
        return folder, Tower(folder, torch.float32), Tower(folder, torch.bfloat16)

    return build


@pytest.fixture
def is_close(towers, bin_dir, device):
    """Whether Sluice's rows for `frames` are near transformers' for `shown`, with each set of the device's kernels."""

    def compare(name, frames, shown):
        folder, exact, rounded = towers(name)
        truth = exact.encode(shown)

        def errors(rows):
            distance = rows.float().view_as(truth) - truth
            return distance.norm() / truth.norm(), (distance.norm(dim=1) / truth.norm(dim=1)).max()

        usual, usual_worst = errors(rounded.encode(shown))
        verdicts = set()
        for kernels in [device] if device == "cpu" else ["cuda", "cuda-portable"]:
            command = [bin_dir / "tower_probe", folder, kernels, *map(str, frames.shape[:3])]
            run = subprocess.run(command, input=frames.numpy().tobytes(), capture_output=True)
            assert run.returncode == 0, run.stderr
            whole, worst = errors(torch.frombuffer(bytearray(run.stdout), dtype=torch.bfloat16))
            print(f"{kernels}: {whole:.4f}, worst row {worst:.4f}; transformers in bf16 {usual:.4f}, {usual_worst:.4f}")
            verdicts.add(bool(whole <= WHOLE_LIMIT * usual and worst <= ROW_LIMIT * usual_worst))
        (verdict,) = verdicts
        return verdict

    return compare


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("release's heads", (1, 308, 420)),
        ("release's heads", (7, 112, 168)),
        ("narrow heads", (3, 196, 140)),
        ("release's widths", (1, 140, 196)),
    ],
)
def test_rows_are_as_close_as_transformers_own_bf16(is_close, name, size):
    assert is_close(name, noise(*size), noise(*size))


def test_the_comparison_fails_when_only_the_positions_differ(is_close):
    """The same patches in the same order, as 2 squares by 12 and as 4 by 6."""
    wide = noise(1, 56, 336)
    tall = wide.view(1, 2, 28, 2, 168, 3).transpose(2, 3).reshape(1, 112, 168, 3)
    assert torch.equal(tall[0, 28:56], wide[0, :28, 168:])
    assert not is_close("release's heads", wide, tall)
