"""What a half-precision step costs on this CPU, against the fp32 step.

python benchmarks/half_precision.py [--model NAME] [--tokens N] [--rounds N] [--full] [--native]

Each step is forward, backward and AdamW under CUDA's rules, untraced. Settings take turns, and the figure is the
median of each round's ratio of process CPU time.
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import peft
import torch
import transformers

from dtypescope import emulate

SETTINGS = {
    "fp32": (torch.float32, None),
    "fp16 weights": (torch.float16, None),
    "bf16 weights": (torch.bfloat16, None),
    "fp16 weights, fp16 autocast": (torch.float16, torch.float16),
    "fp32 weights, fp16 autocast": (torch.float32, torch.float16),
    "fp32 weights, bf16 autocast": (torch.float32, torch.bfloat16),
}


def make_step(options, weights, amp):
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=weights).train()
    if not options.full:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    # With lr 0 the update does all its work, and every round sees the same weights.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.0, eps=1e-4)
    tokens = torch.randint(3, 1000, (1, options.tokens), generator=torch.Generator().manual_seed(0))
    is_half = weights != torch.float32 or amp is not None

    def step():
        start = time.process_time()
        with emulate.fast_half() if is_half and not options.native else nullcontext():
            with torch.autocast("cpu", dtype=amp, enabled=amp is not None):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.process_time() - start

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--full", action="store_true", help="train every weight, not LoRA")
    parser.add_argument("--native", action="store_true", help="use PyTorch's own half-precision kernels")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    steps = {name: make_step(options, *dtypes) for name, dtypes in SETTINGS.items()}
    with emulate.behave_as(emulate.Hardware(torch.device("cpu"), emulated=True)):
        _warm_up, *rounds = [{name: step() for name, step in steps.items()} for _ in range(options.rounds + 1)]
    for name in steps:
        seconds = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times["fp32"] for times in rounds)
        print(f"{name:30} {seconds:6.2f} s  {ratio:5.2f}×")


if __name__ == "__main__":
    main()
