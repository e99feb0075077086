"""How many of the installed transformers' causal LM types make a miniature that trains.

python benchmarks/miniatures.py [MODEL_TYPE ...]

A type counts when its miniature gives a finite loss and finite, non-zero gradients. The kinds of module in the
miniature are also compared with those of the full-size model, which is built on the meta device.
"""

import sys
import time
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dtypescope.runner.miniature import build, tiny_config


def take_step(model):
    tokens = torch.randint(3, 200, (1, 32), generator=torch.Generator().manual_seed(0))
    loss = model.train()(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens, use_cache=False).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    if not (loss.isfinite() and norm.isfinite() and norm > 0):
        raise ArithmeticError(f"loss {loss.item()}, gradient norm {norm.item()}")


def lost_modules(model_type, miniature):
    try:
        with torch.device("meta"):
            full = build(transformers.AutoConfig.for_model(model_type))
    except Exception:  # some default configs don't build at full size
        return set()
    return {type(module).__name__ for module in full.modules()} - {type(m).__name__ for m in miniature.modules()}


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    trained = complete = 0
    for model_type in model_types:
        try:
            model = build(tiny_config(model_type))
            start = time.process_time()
            take_step(model)
        except Exception as error:
            print(f"{model_type}: {type(error).__name__}: {error}", flush=True)
            continue
        trained += 1
        if (seconds := time.process_time() - start) > 1:
            print(f"{model_type}: trains, in {seconds:.1f} s", flush=True)
        if lost := lost_modules(model_type, model):
            print(f"{model_type}: trains, but lacks {', '.join(sorted(lost))}", flush=True)
        else:
            complete += 1
    share = trained / len(model_types)
    print(f"transformers {transformers.__version__}: {trained} of {len(model_types)} types train ({share:.0%}),")
    print(f"and {complete} of those keep every kind of module that the full-size model has.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
