"""The optimiser and the training loop. On a GPU a whole step is one CUDA graph."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pocket.batches import Batch

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 60
_STEADY_SHARE = 0.35
_REPORTS = 8
_STEPS_BEFORE_CAPTURE = 3
# Matrices whose rows or columns are tokens or experts, which Muon would mix.
_TABLES = ("embed_tokens", "lm_head", "markov", "codebook", ".gate.", "confidence", "base_kernel")


class CaptureError(Exception):
    """The step could not be made a CUDA graph, and the process's CUDA state may be spoiled."""


@dataclass(frozen=True)
class Schedule:
    """The learning rate falls to zero at the end of `steps`, if they are given, or else of `seconds`."""

    seconds: float
    steps: int | None = None
    graph: bool = True

    def progress(self, step: int, elapsed: float) -> float:
        return step / self.steps if self.steps else elapsed / self.seconds


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz, with the coefficients of Keller Jordan's Muon."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Optimiser:
    """Muon for matrices, all those of one shape at once, and Adam for the rest."""

    def __init__(self, model: nn.Module, muon_rate: float, adam_rate: float) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        device = self._parameters[0].device
        self._matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_matrix = parameter.ndim > 1 and not any(table in name for table in _TABLES)
                (self._matrices[parameter.shape] if is_matrix else others).append(parameter)
        self._momenta = {
            shape: torch.zeros(len(group), *shape, device=device) for shape, group in self._matrices.items()
        }
        self._peaks = muon_rate, adam_rate
        self._rates = torch.zeros((), device=device), torch.zeros((), device=device)
        self._adam = torch.optim.Adam(others, self._rates[1], (0.9, 0.98), fused=True, capturable=device.type == "cuda")

    def set_rate(self, share: float) -> None:
        for rate, peak in zip(self._rates, self._peaks, strict=True):
            rate.fill_(share * peak)

    @torch.no_grad()
    def step(self) -> None:
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._adam.step()
        for shape, group in self._matrices.items():
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            ahead = gradients.lerp(self._momenta[shape].lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM)
            update = orthogonalised(ahead.flatten(0, -3)).reshape(ahead.shape) * math.sqrt(
                max(1, shape[-2] / shape[-1])
            )
            weights = torch.stack(group)
            torch._foreach_copy_(group, (weights - self._rates[0] * (update + _WEIGHT_DECAY * weights)).unbind())
        for parameter in self._parameters:
            parameter.grad = None


def _as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Runs the step a few times first, so that the libraries and the optimiser have made their buffers."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_STEPS_BEFORE_CAPTURE):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            step()
    except RuntimeError as error:
        raise CaptureError from error
    return graph.replay


def listed(values: dict[str, float], digits: int) -> str:
    return " ".join(f"{name} {value:.{digits}f}" for name, value in values.items())


def fit(
    model: nn.Module,
    optimiser: Optimiser,
    batches: Iterator[Batch] | None,
    schedule: Schedule,
    held_out: Callable[[], dict[str, float]],
) -> int:
    """Minimises the sum of the named losses that the model gives for a batch, and returns the number of steps."""
    device = next(model.parameters()).device
    inputs = [torch.from_numpy(next(batches)).to(device)] if batches else []
    losses: dict[str, Tensor] = {}

    def step() -> None:
        made = model(*(batch.long() for batch in inputs))
        torch.stack(list(made.values())).sum().backward()
        optimiser.step()
        losses.update({name: loss.detach() for name, loss in made.items()})

    model.train()
    run = _as_graph(step) if schedule.graph and device.type == "cuda" else step
    start, steps, reports, progress, waited = time.monotonic(), 0, 0, 0.0, 0.0
    while progress < 1:
        if batches:
            before = time.monotonic()
            batch = next(batches)
            waited += time.monotonic() - before
            inputs[0].copy_(torch.from_numpy(batch))
        elif device.type == "cuda":
            torch.cuda.synchronize()  # or the clock would run ahead of the work
        optimiser.set_rate(min((steps + 1) / _WARM_UP_STEPS, 1, (1 - progress) / (1 - _STEADY_SHARE)))
        run()
        steps += 1
        progress = schedule.progress(steps, time.monotonic() - start)
        if progress * _REPORTS >= reports + 1:
            reports = int(progress * _REPORTS)
            values = {name: float(loss) for name, loss in losses.items()}
            if not math.isfinite(sum(values.values())):
                raise FloatingPointError(f"step {steps}: {values}")
            model.eval()
            print(
                f"  step {steps}, {time.monotonic() - start:.1f} s: {listed(values, 4)} | {listed(held_out(), 2)}",
                flush=True,
            )
            model.train()
    print(f"  {steps} steps; {waited:.1f} s spent waiting for data", flush=True)
    model.eval()
    return steps
