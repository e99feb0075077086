"""How many of the installed transformers' causal LM types make a miniature that trains.

python benchmarks/miniatures.py [--lora] [--amp DTYPE] [--load-dtype DTYPE] [MODEL_TYPE ...]

A type counts when `ds.run` takes its step with no exception, a finite loss and gradients. The kinds of module in the
miniature are also compared with those of the full-size model, which is built on the meta device.
"""

import argparse
import math
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import dtypescope as ds


def why_not(trace):
    states = {param.grad for param in trace.params.values()}
    if trace.error:
        return " ".join(str(trace.error).split())[:200]
    if not math.isfinite(trace.losses[-1]) or "nonfinite" in states or "ok" not in states:
        return f"loss {trace.losses[-1]}, gradients {sorted(states)}"
    return None


def lost_modules(model_type, trace):
    try:
        with torch.device("meta"):
            full = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type))
    except Exception:  # some default configs don't build at full size
        return set()
    return {type(module).__name__ for module in full.modules()} - set(trace.modules.values())


def try_out(model_type, settings):
    """Prints what is amiss, and yields what the type achieved."""
    try:
        trace = ds.run(f"tiny:{model_type}", task="causal-lm", **settings)
        refusal = why_not(trace)
    except ds.DtypescopeError as error:
        refusal = str(error)
    if refusal:
        print(f"{model_type}: {refusal}", flush=True)
        return
    yield "train"
    if lost := lost_modules(model_type, trace):
        print(f"{model_type}: trains, but lacks {', '.join(sorted(lost))}", flush=True)
    else:
        yield "keep every kind of module that the full-size model has"
    if trace.healthy:
        yield "have no error or warning"
    else:
        print(f"{model_type}: trains, but {trace.findings[0].rule}: {trace.findings[0].title}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--amp", default="off")
    parser.add_argument("--load-dtype", default="fp32")
    settings = vars(parser.parse_args())
    model_types = settings.pop("model_types")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter(feat for model_type in model_types for feat in try_out(model_type, settings))
    print(f"Of {len(model_types)} types in transformers {transformers.__version__}:")
    for feat, count in counts.items():
        print(f"  {count} ({count / len(model_types):.0%}) {feat}")


if __name__ == "__main__":
    main()
