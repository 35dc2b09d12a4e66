"""Runs the GoogleTest programs and pytest from programs that are already built, and sums up the results."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
GPU_PROGRAMS = ["ops_tests", "experts_tests", "model_tests", "engine_tests"]
GPU_SANITIZED_PROGRAMS = ["model_tests", "engine_tests"]
GPU_SANITIZERS = ["memcheck", "racecheck", "synccheck", "initcheck"]
VULKAN_CASES = "*vulkan*:*Vulkan*"
HIP_CASES = "*/hip"
LAVAPIPE = ROOT / ".deps/lavapipe"
# Parts of the names of cases. The first line's are of the model's own sizes.
TOO_SLOW_TO_EMULATE = """ModelShape OnGpu FarPages Longest Gibibytes Largest EndOfTheModel IntegerDecodeIs
    Hundreds Thousands LongRun AcrossTheChange FullMixed SelectBlocks.Other Attention.Other PackedFormats/
    Invariance.Any Graphs ExpertBits.Widths OrderOfThe MostExperts Experts.SmallAffine Experts.SmallFp8 SmallAffine4
    Decode/LowRankUpdate.SanitizeRouted Decode/Experts.SmallBf16 Decode/Attention.FullFrom Sample.Filters
    Sample.EachRow Sample.Frequencies Sample.Thresholds Sample.Adjustments Sample.Forced"""
NEED_PYTORCH = "torch|transformers|safetensors|reference|pocket|test_against_transformers"


@dataclass
class Suite:
    name: str
    command: list[str]
    report_flag: str  # followed by the path of a JUnit file to write
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Results:
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # the suite, the reason


def gtest_suite(program: Path, pattern: str = "*") -> Suite:
    return Suite(program.name, [str(program), "--gtest_brief=1", f"--gtest_filter={pattern}"], "--gtest_output=xml:")


def pytest_suite(*options: str, name: str = "pytest") -> Suite:
    return Suite(name, [sys.executable, "-m", "pytest", "-q", "-rfE", "--durations=10", *options], "--junitxml=")


def python_tests() -> list[Path]:
    return sorted((ROOT / "tests/python").rglob("test_*.py"))


def lavapipe_suites(bin_dir: Path) -> list[Suite]:
    """The Vulkan cases that CI has time for, on Mesa's driver for the CPU. A validation error stops the program."""
    if not LAVAPIPE.exists():
        return []
    environment = {
        "LD_LIBRARY_PATH": str(LAVAPIPE / "lib"),
        "VK_DRIVER_FILES": str(next((LAVAPIPE / "share/vulkan/icd.d").glob("lvp_icd.*.json"))),
        "VK_LAYER_PATH": str(LAVAPIPE / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK",
        "SLUICE_TEST_NEEDS_GPU": "1",
    }
    # The two sets of kernels differ in prefill's matmuls alone.
    operations = "*/vulkan:Vulkan*:Prefill/*Linear.*vulkan*:Prefill/Experts.*vulkan*:Prefill/Invariance.*vulkan*"
    files = [str(file) for file in python_tests() if "pytest.mark.lavapipe" in file.read_text()]
    suites = [
        gtest_suite(
            bin_dir / "ops_tests", f"{operations}-*ModelShape*:*OnGpu*:*IntegerDecodeIs*:*FarPages*:Prefill/Longest*"
        ),
        pytest_suite("-m", "vulkan and lavapipe", *files),
        gtest_suite(bin_dir / "model_tests", "*Sanitize*vulkan_portable:LargeHostWeights.*"),
        gtest_suite(bin_dir / "engine_tests", "SoundBackend.*vulkan*"),
    ]
    return [replace(suite, name=f"{suite.name} on lavapipe", environment=environment) for suite in suites]


def emulated_suites(bin_dir: Path) -> list[Suite]:
    """The operations' cases that CI has time for, on each family of GPUs that the emulator has."""
    left_out = [f"*{name}*" for name in TOO_SLOW_TO_EMULATE.split()]
    suite = gtest_suite(bin_dir / "ops_tests", f"{HIP_CASES}-{':'.join(left_out)}")
    return [
        replace(
            suite,
            name=f"{suite.name} on emulated {folder.name}",
            environment={"LD_LIBRARY_PATH": str(folder), "SLUICE_TEST_NEEDS_GPU": "1"},
        )
        for folder in sorted(bin_dir.glob("emulated/*"))
    ]


def gpu_suites(bin_dir: Path, vulkan: bool) -> list[Suite]:
    # Vulkan has no ranks, and FarPages needs an allocation of more than 4 GiB, which few of its drivers give.
    chosen = ["-m", "vulkan", "-k", "not rank"] if vulkan else ["-m", "gpu"]
    cases = f"{VULKAN_CASES}-*FarPages*" if vulkan else "*cuda*:*Cuda*"
    return [pytest_suite(*chosen), *(gtest_suite(bin_dir / name, cases) for name in GPU_PROGRAMS)]


def every_suite(bin_dir: Path) -> list[Suite]:
    """The longest come first. pytest is in two halves, so that only one of them spends the time to import PyTorch."""
    programs = [gtest_suite(program, f"*-{VULKAN_CASES}") for program in sorted(bin_dir.glob("*_tests"))]
    programs = [*lavapipe_suites(bin_dir), *emulated_suites(bin_dir), *programs]
    if Path("/dev/nvidiactl").exists():  # two servers would each plan for all of the GPU's memory
        return [pytest_suite("-m", "not vulkan"), *programs]
    files = python_tests()
    heavy = [file for file in files if re.search(rf"^(import|from) ({NEED_PYTORCH})\b", file.read_text(), re.M)]
    return [
        pytest_suite(
            "-m", "not vulkan", *(str(file) for file in files if file not in heavy), name="pytest without PyTorch"
        ),
        pytest_suite("-m", "not vulkan", *map(str, heavy), name="pytest with PyTorch"),
        *programs,
    ]


def instrumented_suites(build: Path, quick: bool) -> list[Suite]:
    """With `quick`, pytest runs the cases marked `sanitized`, and GoogleTest all but those of support/labels.h."""
    if quick:
        os.environ["SLUICE_SKIP_SLOW_TESTS"] = "1"
    marks = "not gpu and not vulkan and not uninstrumented" + (" and sanitized" if quick else "")
    files = [file for file in python_tests() if not quick or "pytest.mark.sanitized" in file.read_text()]
    suites = [pytest_suite("-m", marks, *map(str, files), name="pytest under ASan and UBSan")]
    for variant, label in [("tsan", "TSan"), ("asan", "ASan and UBSan")]:
        for program in sorted((build / f"bin-{variant}").glob("*_tests")):
            suites.append(
                replace(
                    gtest_suite(program, f"*-*cuda*:*Cuda*:{HIP_CASES}:{VULKAN_CASES}"),
                    name=f"{program.name} under {label}",
                )
            )
    return suites


def collect_sanitizer_reports(folder: Path) -> None:
    """A test does not see all that befalls the servers that it starts, so each process reports to a file."""
    for name in ["ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"]:
        os.environ[name] = f"log_path='{folder}/report':{os.environ.get(name, '')}"


def gpu_sanitizer_suites(bin_dir: Path) -> list[Suite]:
    suites = []
    for name in GPU_SANITIZED_PROGRAMS:
        plain = gtest_suite(bin_dir / name, "*Sanitize*cuda*")
        if "Sanitize" in subprocess.check_output([*plain.command, "--gtest_list_tests"], text=True):
            for tool in GPU_SANITIZERS:
                command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *plain.command]
                suites.append(Suite(f"{name} under {tool}", command, plain.report_flag))
    if not suites:
        sys.exit("no test has Sanitize in its name")
    return suites


def skip_reason(element: ElementTree.Element) -> str:
    # GoogleTest puts the source line first.
    message = re.sub(r"^\S+:\d+\s*", "", element.get("message", ""))
    return " ".join(message.split()) or "no reason given"


def read_report(suite: Suite, report: Path) -> Results:
    results = Results()
    # A failure's message can quote bytes that are not UTF-8.
    for case in ElementTree.fromstring(report.read_text(errors="replace")).iter("testcase"):
        skipped = case.find("skipped")
        if case.find("failure") is not None or case.find("error") is not None:
            results.failed.append(f"{suite.name}: {case.get('classname')}.{case.get('name')}")
        elif skipped is not None:
            results.skipped.append((suite.name, skip_reason(skipped)))
        elif case.get("status") == "notrun":
            results.skipped.append((suite.name, "disabled"))
        else:
            results.passed += 1
    return results


def run_suite(suite: Suite, live: bool) -> Results:
    """With `live`, output appears as it comes. Otherwise only a failed suite's does, in one piece at its end."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        print(f"== {suite.name}", flush=True)
        start = time.monotonic()
        try:
            process = subprocess.run(
                [*suite.command, f"{suite.report_flag}{report}"],
                cwd=ROOT,
                env=os.environ | suite.environment,
                stdin=subprocess.DEVNULL,
                stdout=None if live else subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            return Results(failed=[f"{suite.name}: {error}"])
        results = read_report(suite, report) if report.exists() else Results()
    if process.returncode != 0 and not results.failed:
        results.failed.append(f"{suite.name}: ended with status {process.returncode}")
    if results == Results():
        results.failed.append(f"{suite.name}: ran no test")
    output = process.stdout if results.failed and not live else ""
    print(f"{output}== {suite.name} took {time.monotonic() - start:.0f} s", flush=True)
    return results


def run_suites(suites: list[Suite], jobs: int) -> Results:
    total = Results()
    with tempfile.TemporaryDirectory() as reports, ThreadPoolExecutor(jobs) as pool:
        collect_sanitizer_reports(Path(reports))
        for results in pool.map(lambda suite: run_suite(suite, live=min(jobs, len(suites)) == 1), suites):
            total.passed += results.passed
            total.failed += results.failed
            total.skipped += results.skipped
        for report in sorted(Path(reports).iterdir()):
            print(report.read_text(errors="replace"))
            total.failed.append(f"a sanitizer wrote {report.name}")
    return total


def print_summary(total: Results) -> None:
    if total.skipped:
        print("\nSkipped:")
        for (suite, reason), count in sorted(Counter(total.skipped).items()):
            print(f"  {count:4} in {suite}: {reason}")
    if total.failed:
        print("\nFailed:", *total.failed, sep="\n  ")
    print(f"\n{total.passed} passed, {len(total.failed)} failed, {len(total.skipped)} skipped")


def main() -> int:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin_dir", nargs="?", type=Path, default=ROOT / "build/bin", help="default: build/bin")
    parser.add_argument("--gpu", action="store_true", help="run only the tests that need a GPU, and fail if any skips")
    parser.add_argument("--vulkan", action="store_true", help="with --gpu, test the Vulkan back end and not CUDA")
    parser.add_argument("--hip", action="store_true", help="with --gpu, test the operations on an AMD GPU instead")
    parser.add_argument("--full-size", action="store_true", help="with --gpu, run the cases at the release's sizes")
    parser.add_argument("--sanitize", action="store_true", help="also run the Sanitize cases under compute-sanitizer")
    parser.add_argument("--instrumented", choices=["quick", "all"], help="run the copies that tools/sanitize built")
    parser.add_argument("--jobs", type=int, default=min(cores, 2), help="how many suites run at once")
    args = parser.parse_args()
    bin_dir = args.bin_dir.resolve()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if missing := [name for name in ["sluice", *GPU_PROGRAMS] if not (bin_dir / name).exists()]:
        parser.error(f"{bin_dir} has no {', '.join(missing)}")
    if args.instrumented:
        bin_dir = bin_dir.with_name("bin-asan")
    os.environ["SLUICE_BIN_DIR"] = str(bin_dir)
    if not args.gpu:
        # Thread pools spin while they wait, so suites that run side by side share the cores out.
        for name in ["SLUICE_TEST_THREADS", "OMP_NUM_THREADS"]:
            os.environ.setdefault(name, str(max(cores // args.jobs, 1)))
    if "SLUICE_REAL_DIR" in os.environ:
        os.environ["SLUICE_REAL_DIR"] = os.path.abspath(os.environ["SLUICE_REAL_DIR"])

    if args.gpu and args.hip:
        suites = [gtest_suite(bin_dir / "ops_tests", HIP_CASES)]
    elif args.gpu and args.full_size:
        suites = [pytest_suite("-rfEP", "-m", "full_size", str(ROOT / "tests/python/engine/test_full_size.py"))]
    elif args.gpu:
        suites = gpu_suites(bin_dir, args.vulkan)
    elif args.instrumented:
        suites = instrumented_suites(bin_dir.parent, quick=args.instrumented == "quick")
    else:
        suites = every_suite(bin_dir)
    if args.sanitize:
        suites += gpu_sanitizer_suites(bin_dir)

    try:
        total = run_suites(suites, args.jobs)
    except KeyboardInterrupt:
        return 130
    if args.gpu and total.skipped:
        total.failed.append("no GPU test may be skipped")
    print_summary(total)
    return 1 if total.failed else 0


if __name__ == "__main__":
    sys.exit(main())
