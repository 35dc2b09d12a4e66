"""The Vulkan baseline keeps to what MoltenVK has, as far as that can be seen without a Mac."""

import re
import struct
import subprocess

import pytest

from conftest import ROOT

SHADERS = sorted(path.stem for path in (ROOT / "src/ops/vulkan/shaders").rglob("*.comp"))
BASELINE = [name for name in SHADERS if not name.startswith("matrix_")] + ["ggml_gemm"]
# SPIR-V's numbers for Shader, Int64, 16-bit and 8-bit storage, SignedZeroInfNanPreserve and buffer addresses.
BASELINE_CAPABILITIES = {1, 11, 4433, 4448, 4466, 5347}
OP_CAPABILITY = 17


@pytest.fixture
def module(bin_dir):
    folder = bin_dir.parent / "shaders"
    if not folder.exists():
        pytest.skip("this build has no Vulkan back end")
    return lambda name: folder / f"{name}.spv"


def capabilities(path):
    """They are a module's first instructions, of two words each, after a header of five."""
    found = set()
    for instruction, operand in struct.iter_unpack("<II", path.read_bytes()[20:500]):
        if instruction & 0xFFFF != OP_CAPABILITY:
            break
        found.add(operand)
    return found


@pytest.mark.parametrize("name", BASELINE)
def test_a_baseline_shader_translates_to_metal(module, name):
    assert capabilities(module(name)) <= BASELINE_CAPABILITIES
    command = ["spirv-cross", module(name), "--msl", "--msl-version", "30000"]
    metal = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "kernel void main0(" in metal
    assert not re.search(r"\bdouble\b|simd_|unimplemented|unsupported", metal)


def test_the_check_sees_what_metal_lacks(module):
    assert not capabilities(module("matrix_gemm")) <= BASELINE_CAPABILITIES
