"""Flags that leave a server short of memory."""

import re
import subprocess

MEMORY_FLAG = {"cpu": "--host-memory", "cuda": "--gpu-memory", "vulkan": "--gpu-memory"}
LAYER_EXPERTS = 128
# For `synth`: 512 experts of 0.4 MiB. Far fewer would all fit in the prefill scratch that a GPU lends to them.
OFFLOADED_MODEL = ["--layers", 5, "--kv-heads", 1, "--experts", LAYER_EXPERTS, "--expert-width", 1024]
# A GPU would otherwise answer with a low-VRAM plan.
USUAL_PLAN = ["--low-vram", "off"]
# No plan fits this, and a small model's shortfall from it is still given in MiB.
TOO_FEW_MIB = 500


def needed_mib(refusal):
    """What a rank that was allowed TOO_FEW_MIB needs."""
    return TOO_FEW_MIB + float(re.search(r"([\d.]+) MiB short", refusal)[1])


def least_memory(sluice, device, *arguments):
    """What the device needs to serve with these arguments, in MiB, as the refusal gives it."""
    command = [sluice, "serve", *arguments, "--port", 0, "--device", device, *USUAL_PLAN, MEMORY_FLAG[device]]
    run = subprocess.run([*map(str, command), f"{TOO_FEW_MIB}M"], capture_output=True, text=True, timeout=60)
    assert run.returncode == 1
    assert f"raise {MEMORY_FLAG[device]}" in run.stderr
    return needed_mib(run.stderr)


def offloading_flags(sluice, device, *arguments, spare_mib=2):
    """By default they leave room for little more than one layer of OFFLOADED_MODEL's experts in each memory."""
    flags = [*USUAL_PLAN, MEMORY_FLAG[device], f"{least_memory(sluice, device, *arguments) + spare_mib:.1f}M"]
    return flags if device == "cpu" else [*flags, "--host-memory", "592M"]
