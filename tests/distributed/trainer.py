"""The real Trainer under each engine, inside a rank.

accelerate offers FSDP and DeepSpeed only beside an accelerator, so it is told that the backend is gloo. Nothing else is
replaced.
"""

import contextlib
import json
import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import dtypescope as ds


def zero(stage):
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    sharding = {"stage": stage, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": 0}
    return {"deepspeed": {"zero_optimization": sharding, "bf16": {"enabled": "auto"}, **automatic}}


ENGINES = {
    "ddp": lambda: {"use_cpu": True},
    "fsdp2": lambda: {
        "fsdp": "full_shard auto_wrap",
        "fsdp_config": {"version": 2, "activation_checkpointing": True, "sync_module_states": False},
    },
    "zero2": lambda: zero(2),
    "zero3": lambda: zero(3),
}


@contextlib.contextmanager
def on_gloo(engine):
    kind = DistributedType.MULTI_GPU if engine == "fsdp2" else DistributedType.MULTI_CPU
    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu", FSDP_VERSION="2"),  # transformers 4 reads only this
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", kind)),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            unset_hf_deepspeed_config()


def train(engine, folder, tracing):
    with on_gloo(engine):
        arguments = TrainingArguments(
            str(folder / "output"),
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            bf16=True,
            optim="adamw_torch",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **ENGINES[engine](),
        )
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=48, tie_word_embeddings=True, use_cache=False, **sizes))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(48, (16, 8))]
        trainer = Trainer(model, arguments, train_dataset=rows)
        with tracing(model):
            trainer.train()
        return {"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}


def scenario(engine, folder):
    plain = train(engine, folder, contextlib.nullcontext)
    traced = train(engine, folder, lambda model: ds.trace(model, save_to=folder))
    (folder / f"runs-{dist.get_rank()}.txt").write_text(json.dumps({"plain": plain, "traced": traced}))
