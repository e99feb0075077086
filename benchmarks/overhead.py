"""What tracing costs, beside other op-level tracers, as ratios to a plain step in the same run.

python benchmarks/overhead.py [small] [smollm] [memory] [toggle] [scaling] [syncs]

The peers come with the `benchmark` extra. It runs on CUDA if there is one.
"""

import argparse
import functools
import os
import resource
import subprocess
import sys
import warnings

import torch
import transformers
from peft import LoraConfig, get_peft_model
from workloads import DEVICE, SMOLLM, TOOLS, Workload, medians, small_llama, smollm_with_lora, with_dtypescope

import dtypescope as ds


def report(title, seconds, base="plain"):
    ratios = ", ".join(f"{name} {value / seconds[base]:.2f}×" for name, value in seconds.items() if name != base)
    print(f"{title} ({base}: {seconds[base] * 1000:,.1f} ms): {ratios}", flush=True)


def against_peers(title, work, rounds):
    jobs = {name: functools.partial(tool, work) for name, tool in TOOLS.items()}
    slowest = {"plain": jobs["plain"], "torchlens": jobs.pop("torchlens")}  # last, as it leaves torch wrapped
    report(title, medians(jobs, rounds))
    report(title, medians(slowest, 3))


def small():
    against_peers("4-layer Llama, 2×32", small_llama(), rounds=41)


def smollm():
    against_peers("SmolLM2-135M with LoRA, 1×128", smollm_with_lora(), rounds=15)


def peak_of(tool):
    work = smollm_with_lora()
    for _ in range(2):
        TOOLS[tool](work)
    on_gpu = DEVICE.type == "cuda"
    print(torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def memory():
    peaks = {tool: int(alone("--peak-of", tool).split()[-1]) for tool in ("plain", "dtypescope", "torchlens")}
    ratios = ", ".join(f"{tool} {peak / peaks['plain']:.2f}×" for tool, peak in peaks.items() if tool != "plain")
    print(f"Peak memory of that step (plain: {peaks['plain'] / 2**20:,.0f} MiB): {ratios}")


def toggle():
    recipe = ds.Recipe(SMOLLM, lora=True, seq_len=128)
    lab, kept = ds.Lab(recipe, show=False), smollm_with_lora()

    def load_and_step():
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        transformers.AutoTokenizer.from_pretrained(SMOLLM)
        Workload(get_peft_model(model, LoraConfig()), kept.tokens).step()

    def toggled(**changes):
        lab.recipe = lab.recipe.replace(**changes)
        assert lab.run().healthy

    jobs = {
        "load and step": load_and_step,
        "step": kept.step,
        "Lab, reloading": lambda: toggled(seed=lab.recipe.seed + 1),
        "Lab, weights kept": lambda: toggled(upcast_trainable=not lab.recipe.upcast_trainable),
    }
    seconds = medians(jobs, rounds=9)
    report("Toggle to picture", {name: seconds[name] for name in ("load and step", "Lab, reloading")}, "load and step")
    report("Toggle to picture", {name: seconds[name] for name in ("step", "Lab, weights kept")}, "step")
    print(f"Report for these 30 layers: {len(lab.trace.to_html().encode()) / 1000:.0f} kB")


def scaling():
    def traced(work, steps):
        with ds.trace(work.model, updates=None) as trace:
            for _ in range(steps):
                work.step()
        trace.to_html()
        return trace

    base, deep = small_llama(4), small_llama(40)
    jobs = {
        "4 layers": lambda: traced(base, 1),
        "10× layers": lambda: traced(deep, 1),
        "10× steps": lambda: traced(base, 10),
    }
    report("Trace, diagnose and draw", medians(jobs, rounds=7), "4 layers")
    sizes = {name: len(job().to_json()) for name, job in jobs.items()}
    print("Size of the trace: " + ", ".join(f"{name} {size / sizes['4 layers']:.1f}×" for name, size in sizes.items()))


def syncs():
    """CUDA reports each sync as a warning. Without it, there is nothing to count."""
    if DEVICE.type != "cuda":
        print("Syncs: not counted, as there is no GPU")
        return

    def count(job):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            job()
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    for layers in (4, 40):
        work = small_llama(layers)
        work.step()
        print(f"Syncs added at {layers} layers: {count(functools.partial(with_dtypescope, work)) - count(work.step)}")


def alone(*arguments):
    """A fresh process, so that no tool's patches or garbage reach another's figures."""
    return subprocess.run([sys.executable, __file__, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


PARTS = {part.__name__: part for part in (small, smollm, memory, toggle, scaling, syncs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.peak_of:
        peak_of(options.peak_of)
    elif len(options.parts) == 1:
        PARTS[options.parts[0]]()
    else:
        print(f"torch {torch.__version__} on {DEVICE.type}, {torch.get_num_threads()} of {os.cpu_count()} threads")
        for part in options.parts:
            print(alone(part), end="", flush=True)


if __name__ == "__main__":
    main()
