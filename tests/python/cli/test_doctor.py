"""`sluice doctor`. That a wrong operation fails it is shown in tests/engine/startup."""

import re
import subprocess

OPERATIONS = "gather add_norm linear prepare_heads select_blocks attention route expert_mlp sample add_parts copy_rows"
OPERATIONS += " low_rank activate"


def test_it_checks_every_operation_each_placement_and_the_ranks(sluice, device):
    command = [sluice, "doctor", "--device", device, *(["--tensor-parallel-size", "2"] if device == "cpu" else [])]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    passed = dict(re.findall(r"^(\w+) +ok +(.*)", run.stdout, re.MULTILINE))
    assert {*OPERATIONS.split(), "vision", "placement", "rates", "ranks" if device == "cpu" else "pinning"} <= set(
        passed
    )
    assert "in 6 forms" in passed["attention"], "three cache formats, in prefill and in decode"
    assert run.stdout.endswith("All is well.\n")
