"""The training steps that the benchmarks time, the tools that watch them, and interleaved timing."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import dtypescope

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@dataclass
class Workload:
    model: torch.nn.Module
    tokens: torch.Tensor

    def __post_init__(self) -> None:
        self.model.to(DEVICE).train()
        self.tokens = self.tokens.to(DEVICE)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=1e-4)

    def forward(self) -> torch.Tensor:
        return self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss

    def finish(self, loss: torch.Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.finish(self.forward())


def small_llama(layers: int = 4) -> Workload:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=layers, num_attention_heads=4
    )
    return Workload(LlamaForCausalLM(config), torch.randint(256, (2, 32)))


def smollm_with_lora() -> Workload:
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), LoraConfig())
    return Workload(model, torch.randint(model.config.vocab_size, (1, 128)))


def with_dtypescope(work: Workload) -> object:
    with dtypescope.trace(work.model) as trace:
        work.step()
    assert not trace.truncated, trace.notes
    return trace.findings


class PassThrough(TorchDispatchMode):
    """Sees every op and does nothing: the least that an op-level tracer in Python can cost."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func._op(*args, **(kwargs or {}))


def with_empty_mode(work: Workload) -> None:
    with PassThrough():
        work.step()


def with_sherlorch(work: Workload) -> object:
    import sherlorch

    with sherlorch.trace() as tracker:
        work.step()
    return tracker


def with_debug_mode(work: Workload) -> object:
    from torch.utils._debug_mode import DebugMode

    with DebugMode(record_nn_module=True) as mode:
        work.step()
    return mode


def with_torchlens(work: Workload) -> object:
    """It records the forward pass, and runs that itself; the rest of the step is untraced."""
    import torchlens

    log = torchlens.trace(work.model, [], {"input_ids": work.tokens, "labels": work.tokens, "use_cache": False})
    work.step()
    return log


TOOLS: dict[str, Callable[[Workload], object]] = {
    "plain": Workload.step,
    "an empty mode": with_empty_mode,
    "dtypescope": with_dtypescope,
    "sherlorch": with_sherlorch,
    "DebugMode": with_debug_mode,
    "torchlens": with_torchlens,
}


def now() -> float:
    """Wall time on a GPU; on a CPU the process's own time, which other programs disturb less."""
    if DEVICE.type != "cuda":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def medians(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each job over interleaved rounds, after one round to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            gc.collect()  # one tool's garbage mustn't be collected in another's time
            start = now()
            job()
            samples[name].append(now() - start)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
