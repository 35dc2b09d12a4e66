"""Trains the pocket model: PYTHONPATH=tools python -m pocket.train FOLDER

Each stage writes its part of the checkpoint when it ends, and reads from the folder what it needs of the others.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.pool import Pool
from pathlib import Path
from typing import TypeVar

import torch
from tokenizers import Tokenizer

from pocket import checkpoint, tokens
from pocket.batches import Batch, Layout, Rows, make_batch, row_writer, stream
from pocket.chats import LONG_CHARACTERS, long_recall_case
from pocket.decoder import Decoder
from pocket.drafters import DFlash2, DrafterLosses, DSpark
from pocket.fitting import CaptureError, Optimiser, Schedule, fit, listed
from pocket.text_training import TextLosses, accuracy
from pocket.tower import SIZES, Pictures, Tower, TowerLosses

SECONDS = {"text": 125.0, "drafters": 18.0, "tower": 22.0}
_SMOKE_STEPS = 2
_TEXT_ROWS = (Rows(64, 192), Rows(12, 640, long=True))
_DRAFTER_ROWS = (Rows(48, 192),)
_WHOLE_DOCUMENT = Rows(1, 9216, long=True)
_CPU_SHRINKAGE = 32
_RESUMED_RATE = 0.4

Group = TypeVar("Group", Rows, Pictures)


class Training:
    def __init__(self, options: argparse.Namespace, workers: Pool | None) -> None:
        self._options, self._workers = options, workers
        self._folder: Path = options.folder
        self._tokenizer_file = self._folder / "tokenizer.json"
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._rate = _RESUMED_RATE if options.resume else 1.0
        # On a CPU the recipe is only tried out, so its batches are small and it is hardly evaluated.
        self._thorough = self._device.type == "cuda" and not options.smoke

    def text(self, schedule: Schedule) -> None:
        layout = self._for_device(_TEXT_ROWS)
        decoder = checkpoint.read_decoder(self._folder) if self._options.resume else Decoder()
        model = TextLosses(decoder, layout).to(self._device)
        held_out = self._held_out(layout, 14 if self._thorough else 1)
        optimiser = Optimiser(model, 0.01 * self._rate, 0.004 * self._rate)
        fit(model, optimiser, self._stream(layout, "text"), schedule, lambda: accuracy(decoder, held_out[:4], layout))
        checkpoint.write_decoder(self._folder, decoder)

        stored = checkpoint.read_decoder(self._folder).to(self._device)
        print(f"  as stored: {listed(accuracy(stored, held_out, layout), 3)}")
        if self._device.type == "cuda":
            rng, writer = random.Random("documents"), row_writer(self._tokenizer_file)
            chats = (long_recall_case(rng, LONG_CHARACTERS) for _ in range(40 if self._thorough else 1))
            rows = (writer.row(rng, chat, _WHOLE_DOCUMENT.length, long=True) for chat in chats)
            print(f"  whole documents: {listed(accuracy(stored, rows, (_WHOLE_DOCUMENT,)), 3)}")

    def drafters(self, schedule: Schedule) -> None:
        layout = self._for_device(_DRAFTER_ROWS)
        decoder = checkpoint.read_decoder(self._folder).to(self._device)
        dspark = DSpark(Tokenizer.from_file(str(self._tokenizer_file)).token_to_id(tokens.NAMESPACE))
        dflash2 = DFlash2(tokens.SPARE_TOKEN)
        model = DrafterLosses(decoder, {"dspark": dspark, "dflash2": dflash2}, layout).to(self._device)
        (held_out,) = self._held_out(layout, 1)
        batches = self._stream(layout, "drafters")
        fit(model, Optimiser(model, 0.015, 0.005), batches, schedule, lambda: model.tokens_per_round(held_out))
        checkpoint.write_drafters(self._folder, dspark, dflash2)

    def tower(self, schedule: Schedule) -> None:
        tower = checkpoint.read_tower(self._folder) if self._options.resume else Tower()
        model = TowerLosses(tower, self._for_device(SIZES)).to(self._device)
        optimiser = Optimiser(model, 0.01 * self._rate, 0.003 * self._rate)
        fit(model, optimiser, None, schedule, lambda: model.accuracy(5 if self._thorough else 1))
        checkpoint.write_tower(self._folder, tower)

        model.tower = checkpoint.read_tower(self._folder).to(self._device)
        print(f"  as stored: {listed(model.accuracy(40 if self._thorough else 1), 3)}")

    def _for_device(self, groups: tuple[Group, ...]) -> tuple[Group, ...]:
        if self._device.type == "cuda":
            return groups
        return tuple(dataclasses.replace(group, count=max(1, group.count // _CPU_SHRINKAGE)) for group in groups[:2])

    def _stream(self, layout: Layout, stage: str) -> Iterator[Batch]:
        return stream(self._workers, self._tokenizer_file, layout, f"{stage} {self._options.seed}")

    def _held_out(self, layout: Layout, count: int) -> list[Batch]:
        jobs = [(self._tokenizer_file, layout, f"held out {index}", True) for index in range(count)]
        return self._workers.starmap(make_batch, jobs) if self._workers else [make_batch(*job) for job in jobs]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pocket.train", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stages", nargs="+", choices=list(SECONDS), default=list(SECONDS))
    for stage, seconds in SECONDS.items():
        parser.add_argument(f"--{stage}-seconds", type=float, default=seconds, metavar="S")
        parser.add_argument(f"--{stage}-steps", type=int, metavar="N", help="in place of the seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", action="store_true", help="the text model and the tower start from the folder's")
    parser.add_argument("--smoke", action="store_true", help=f"only {_SMOKE_STEPS} steps of each stage")
    parser.add_argument("--no-graph", action="store_true", help="uses no CUDA graphs")
    parser.add_argument(
        "--workers", type=int, default=max(0, (os.cpu_count() or 1) - 2), help="processes that make data"
    )
    return parser.parse_args()


def main() -> int:
    options, start = parse_options(), time.monotonic()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if "text" in options.stages and not options.resume:
        checkpoint.write_description(options.folder, tokens.train_tokenizer(options.seed))
    elif not (options.folder / "tokenizer.json").exists():
        sys.exit(f"{options.folder} has no checkpoint to go on from: run the text stage first")
    torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile for each shape

    failed = []
    # The workers are forked before CUDA starts.
    with (
        multiprocessing.get_context("fork").Pool(options.workers)
        if options.workers
        else contextlib.nullcontext() as workers
    ):
        training = Training(options, workers)
        for index, stage in enumerate(options.stages):
            print(f"{stage}, from {time.monotonic() - start:.1f} s", flush=True)
            torch.manual_seed(options.seed)
            steps = _SMOKE_STEPS if options.smoke else getattr(options, f"{stage}_steps")
            try:
                getattr(training, stage)(Schedule(getattr(options, f"{stage}_seconds"), steps, not options.no_graph))
            except CaptureError:
                traceback.print_exc(limit=-6)
                print("starting again from this stage, without CUDA graphs", flush=True)
                if workers:
                    workers.terminate()
                rest = [*sys.argv[1:], "--no-graph", "--stages", *options.stages[index:]]
                os.execv(sys.executable, [sys.executable, "-m", "pocket.train", *rest])
            except Exception:
                traceback.print_exc()
                failed.append(stage)
    print(f"ended after {time.monotonic() - start:.1f} s" + (f"; failed: {', '.join(failed)}" if failed else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
