"""Healthy runs whose zeros, frozen weights or missing gradients look like a fault."""

import copy

import torch
import torch.nn.functional as F
from peft import PromptTuningConfig, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import kit
from .kit import BF16, Net, chain, healthy, train


@healthy
def dora_on_its_first_step():
    """A has no gradient yet, and DoRA detaches the weight norm on purpose."""
    model = kit.lora(kit.transformer("t5", "ForSeq2SeqLM"), "q", "v", use_dora=True)
    return train(model, kit.lm_loss(model), steps=1)


@healthy
def embedding_lora_starts_with_a_at_zero():
    """On an embedding it is A that starts at zero, and B that waits."""
    model, loss = kit.rnn()
    return train(kit.lora(model, "embed"), loss, steps=1)


@healthy
def reentrant_checkpoint_returns_its_side_loss():
    """An auxiliary loss leaves by the front door, and a statistic by the side door only for the log."""

    def block(self, x):
        h = self.net(x)
        self.largest = h.abs().max()
        return h, h.square().mean()

    def forward(self, x):
        h, penalty = checkpoint(self.block, self.stem(x), use_reentrant=True)
        return F.mse_loss(h, x) + penalty

    model, x = Net(forward, stem=nn.Linear(8, 8), block=Net(block, net=kit.mlp())), torch.randn(16, 8)
    return train(model, lambda: model(x))


@healthy
def checkpointed_encoder_frozen_on_purpose():
    """PyTorch warns about Whisper's frozen encoder, whose checkpoints have no input that needs grad."""
    model, loss = kit.whisper(kit.FP32, kit.FP32)
    model.model.encoder.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return train(model, loss)


@healthy
def teacher_never_frozen():
    """A teacher runs under no_grad and is in no optimizer, though its weights still say requires_grad."""
    model, x = nn.ModuleDict({"student": kit.mlp(), "teacher": kit.mlp().eval()}), torch.randn(16, 8)

    def loss():
        with torch.no_grad():
            target = model.teacher(x).softmax(-1)
        return F.kl_div(model.student(x).log_softmax(-1), target, reduction="batchmean")

    return train(model, loss, kit.adam(model.student))


@healthy
def dpo_reference_is_the_disabled_adapter():
    """The same model runs under no_grad with its adapter off, as the reference."""
    model, ids = kit.lora(kit.transformer("llama"), "v_proj"), kit.tokens()

    def margin():
        scores = model(input_ids=ids).logits.log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None]).sum((1, 2))
        return scores[:2] - scores[2:]

    def loss():
        policy = margin()
        with torch.no_grad(), model.disable_adapter():
            reference = margin()
        return -F.logsigmoid(0.1 * (policy - reference)).mean()

    return train(model, loss)


@healthy
def experts_without_tokens():
    """Three tokens go to eight experts, and the idle ones are never called."""

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index in choice.unique().tolist():
            out[choice == index] = weight[choice == index, None] * self.experts[index](x[choice == index])
        return out

    model = Net(forward, router=nn.Linear(8, 8), experts=nn.ModuleList(kit.mlp() for _ in range(8)))
    return train(model, kit.regression(model, 3, 8))


@healthy
def mixtral_with_idle_experts():
    """A short sequence leaves most of Mixtral's experts without a token."""
    model, ids = kit.transformer("mixtral", num_local_experts=16, output_router_logits=True), kit.tokens(3)[:1]
    return train(model, kit.lm_loss(model, {"input_ids": ids, "labels": ids}))


@healthy
def on_policy_loss_is_exactly_zero():
    """GRPO's ratio is 1 and its advantages sum to 0, yet the gradient is real."""
    policy, states, advantages = kit.mlp(8, 4), torch.randn(4, 8), torch.tensor([1.0, -1.0, 1.0, -1.0])

    def loss():
        log_probs = policy(states).log_softmax(-1)[:, 0]
        return -((log_probs - log_probs.detach()).exp() * advantages).mean()

    return train(policy, loss)


@healthy
def qlora_with_checkpointing():
    """The base weights are uint8 and frozen, as QLoRA intends."""
    base = prepare_model_for_kbit_training(
        kit.quantised("mistral", 4), gradient_checkpointing_kwargs={"use_reentrant": True}
    )
    model = kit.lora(base, "q_proj", "up_proj")
    return train(model, kit.lm_loss(model))


@healthy
def trainer_accumulates_and_evaluates():
    """The Trainer accumulates two batches per update and evaluates after each update."""
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    return kit.train_with_trainer(kit.transformer("opt"), kit.text_batch(), **options)


@healthy
def lightning_accumulates_and_clips():
    """Lightning accumulates under bf16 autocast, and runs backward inside the optimizer's closure."""
    model, loss = kit.diffusion()
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": "bf16-mixed"}
    return kit.train_with_lightning(model, lambda _: loss(), lambda: kit.adam(model), **options)


@healthy
def one_autocast_over_the_micro_batches():
    """An autocast spans several backward passes and even the step, but no forward after the step."""
    model, loss = kit.cnn()
    optimizer = kit.adam(model)

    def step(_):
        optimizer.zero_grad()
        with kit.autocast(BF16):
            for _ in range(2):
                value = loss() / 2
                value.backward()
            optimizer.step()
        return value.item()

    return model, kit.repeat(step, 2)


@healthy
def validation_first_and_last():
    """Every step has an evaluation in inference mode before it and one under no_grad after it."""
    model, loss = kit.cnn()
    optimizer = kit.adam(model)

    def step(_):
        with torch.inference_mode():
            loss()
        value = kit.update(optimizer, loss())
        with torch.no_grad():
            loss()
        return value

    return model, kit.repeat(step)


@healthy
def sparse_and_dense_optimizers():
    """A sparse table has SparseAdam, and the rest has Adam."""
    model, ids = chain(table=nn.EmbeddingBag(kit.VOCAB, 8, sparse=True), net=kit.mlp()), kit.tokens(2)
    sparse, dense = torch.optim.SparseAdam(list(model.table.parameters())), kit.adam(model.net)

    def step(_):
        sparse.zero_grad()
        value = kit.update(dense, kit.classify(model(ids)))
        sparse.step()
        return value

    return model, kit.repeat(step)


@healthy
def partly_padded_batch():
    """One row has no label at all, and another is half padding."""
    model, ids = kit.transformer("bert", "ForMaskedLM"), kit.tokens()
    ids[1, 5:] = 0
    labels = ids.masked_fill((torch.rand(ids.shape) > 0.2) | (ids == 0), -100)
    labels[0] = -100
    return train(model, kit.lm_loss(model, {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}))


@healthy
def prompt_tuning():
    """Only a few virtual tokens train, in front of a frozen model with tied embeddings."""
    model = get_peft_model(kit.transformer("gpt2"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    return train(model, kit.lm_loss(model))


@healthy
def second_adapter_is_inactive():
    """A frozen copy of the adapter sits beside the active one and never runs."""
    model = kit.lora(kit.transformer("qwen2"), "v_proj")
    model.add_adapter("reference", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("default")
    return train(model, kit.lm_loss(model))


@healthy
def pretrained_head_stays_frozen():
    """A classifier's head came from the checkpoint, so LoRA may leave it frozen."""
    head = "ForImageClassification"
    saved = kit.transformer("vit", head, num_labels=4)
    if kit.transformers.__version__.startswith("4."):  # it doesn't mark what it loads, so only trained values tell
        saved.classifier.weight.data *= 3
    model = kit.lora(kit.reloaded(saved, head), "projection")
    return train(model, kit.lm_loss(model, {"pixel_values": kit.images(), "labels": torch.arange(4)}))


@healthy
def weights_read_without_calling_the_layer():
    """A cosine classifier and a position table are used through .weight, and there is no wrapper to skip."""

    def forward(self, x):
        return F.linear(F.normalize(self.net(x + self.positions.weight)), F.normalize(self.classes.weight))

    model = Net(forward, positions=nn.Embedding(16, 8), net=kit.mlp(), classes=nn.Linear(8, 8, bias=False))
    return train(model, kit.regression(model))


@healthy
def rezero_and_zero_convolutions():
    """A zero gate and a zero convolution each hold back a branch for the first step only."""

    def forward(self, x):
        return x.flip(1) + self.alpha * self.branch(x) + self.zero(self.control(x))

    parts = {"branch": kit.conv(3, 3), "control": kit.conv(3), "zero": kit.zeroed(kit.conv(8, 3))}
    model = Net(forward, alpha=nn.Parameter(torch.zeros(())), **parts)
    return train(model, kit.regression(model, 2, 3, 8, 8), steps=1)


@healthy
def adaln_zero_wakes_up_in_stages():
    """As in DiT, the output layer and the gate are both zero, and come alive one after the other."""

    def forward(self, x):
        return self.final(x + self.gate(x) * self.block(x))

    model = Net(forward, block=kit.mlp(), gate=kit.zeroed(nn.Linear(8, 8)), final=kit.zeroed(nn.Linear(8, 8)))
    return train(model, kit.regression(model), steps=1)


@healthy
def auxiliary_weight_annealed_from_zero():
    """A regulariser's weight is 0 on the first step, and the main loss is not."""
    model, weights = kit.mlp(), iter([0.0, 0.1, 0.2])
    loss = kit.regression(model)
    return train(model, lambda: loss() + next(weights) * model(torch.randn(4, 8)).square().mean(), steps=3)
