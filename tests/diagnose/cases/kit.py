"""What the cases share: the two decorators, training loops and tiny models.

A task such as `cnn()` returns a model and a function of no arguments that computes its loss on a fixed batch.
"""

import tempfile
from collections import OrderedDict, namedtuple

import lightning
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
VOCAB = 64
CASES = []


class Case(namedtuple("Case", "make rule culprit")):
    """One registered case; `rule` is None when it is healthy."""

    def build(self, fixed=False):
        torch.manual_seed(0)
        return self.make(fixed) if self.rule else self.make()


def fault(rule, culprit=None):
    """Register `make(fixed) -> (model, run)`, which shows `rule` in a part whose name matches `culprit`."""

    def register(make):
        CASES.append(Case(make, rule, culprit))
        return make

    return register


def healthy(make):
    """Register `make() -> (model, run)`, which has nothing wrong with it."""
    return fault(None)(make)


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def train_only(model, *fragments):
    for name, p in model.named_parameters():
        p.requires_grad_(any(fragment in name for fragment in fragments))


def upcast_trainable(model):
    for p in trainable(model):
        p.data = p.data.float()


def adam(model, lr=1e-3, **options):
    return torch.optim.Adam(trainable(model), lr=lr, **options)


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(trainable(model), lr=lr, **options)


def autocast(dtype):
    return torch.autocast("cpu", dtype=dtype or BF16, enabled=dtype is not None)


def grad_scaler(scale=1024.0, **options):
    return torch.amp.GradScaler("cpu", init_scale=scale, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def repeat(step, times=3):
    """The `run` that calls `step(index)` a few times and returns what it gave."""
    return lambda: [step(index) for index in range(times)]


def train(model, loss, optimizer=None, *, steps=2, amp=None, scaler=None, before_step=None):
    """The `(model, run)` of the textbook loop."""
    optimizer = optimizer or adam(model)

    def step(_):
        with autocast(amp):
            value = loss()
        (scaler.scale(value) if scaler else value).backward()
        if before_step:
            before_step()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return model, repeat(step, steps)


def train_with_trainer(model, batch, **options):
    """The `(model, run)` of two updates by the Transformers Trainer."""
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def run():
        with tempfile.TemporaryDirectory() as folder:
            args = transformers.TrainingArguments(
                output_dir=folder,
                use_cpu=True,
                report_to=[],
                save_strategy="no",
                disable_tqdm=True,
                logging_steps=1,
                per_device_train_batch_size=2,
                max_steps=2,
                learning_rate=1e-3,
                **options,
            )
            trainer = transformers.Trainer(model=model, args=args, train_dataset=rows, eval_dataset=rows)
            trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    return model, run


def train_with_lightning(model, training_step, make_optimizer, automatic=True, **options):
    """The `(module, run)` of four batches under Lightning, where `training_step(module)` returns the loss."""
    losses = []

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = training_step(self)
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return make_optimizer()

    module = Module()
    module.net, module.automatic_optimization = model, automatic

    def run():
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **options)
        trainer.fit(module, torch.utils.data.DataLoader(range(4)))
        return losses

    return module, run


class Net(nn.Module):
    """A module made of named parts and a `forward(self, ...)` function."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.compute(self, *args)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(inputs=8, outputs=8):
    return chain(hidden=nn.Linear(inputs, 16), act=nn.Tanh(), out=nn.Linear(16, outputs))


def conv(inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def zeroed(module):
    for p in module.parameters():
        nn.init.zeros_(p)
    return module


def regression(model, *shape, dtype=FP32):
    """The loss of a model that should reproduce a random input of this shape."""
    x = torch.randn(shape or (16, 8)).to(dtype)
    return lambda: F.mse_loss(model(x).float(), x.float())


def images(dtype=FP32):
    return torch.randn(4, 3, 8, 8).to(dtype)


def tokens(length=10):
    return torch.randint(3, VOCAB, (4, length))


def classify(logits):
    """Cross-entropy against labels that cycle through the classes."""
    return F.cross_entropy(logits.float(), torch.arange(len(logits)) % logits.shape[1])


def cnn(dtype=FP32):
    model = chain(
        stem=conv(3),
        act=nn.SiLU(),
        body=conv(bias=False),
        norm=nn.BatchNorm2d(8),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        head=nn.Linear(32, 4),
    ).to(dtype)
    x = images(dtype)
    return model, lambda: classify(model(x))


def rnn():
    def forward(self, ids):
        return self.head(self.gru(self.embed(ids))[0])

    model = Net(forward, embed=nn.Embedding(VOCAB, 8), gru=nn.GRU(8, 16, batch_first=True), head=nn.Linear(16, VOCAB))
    ids = tokens()
    return model, lambda: F.cross_entropy(model(ids[:, :-1]).float().mT, ids[:, 1:])


def vae():
    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, -1)
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return F.mse_loss(decoded, x) + 0.1 * (mean**2 + log_variance.exp() - log_variance - 1).mean()

    model, x = Net(forward, encoder=mlp(), decoder=mlp(4)), torch.randn(16, 8)
    return model, lambda: model(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.down, self.mid, self.up = nn.Linear(8, 8), conv(3), conv(), conv(16, 3)

    def embed_time(self, t):
        return (t[:, None] * torch.logspace(0, -3, 8)).sin().to(self.time.weight.dtype)

    def forward(self, x, t):
        skip = F.silu(self.down(x) + self.time(self.embed_time(t))[..., None, None])
        low = F.silu(self.mid(F.avg_pool2d(skip, 2)))
        return self.up(torch.cat([skip, F.interpolate(low, scale_factor=2)], 1))


def diffusion(dtype=FP32):
    model, noise, clean, t = UNet().to(dtype), images(dtype), images(dtype), torch.randint(1000, (4,))
    return model, lambda: F.mse_loss(model(clean + noise, t).float(), noise.float())


def ring(nodes=8):
    """The adjacency matrix of a cycle."""
    return torch.eye(nodes).roll(1, 0) + torch.eye(nodes).roll(-1, 0)


def gan():
    """The two players, and the discriminator's and the generator's loss on a batch of fakes."""
    model, real = nn.ModuleDict({"generator": mlp(), "discriminator": mlp(8, 1)}), torch.randn(16, 8) + 1

    def generator_loss(fake):
        return F.softplus(-model.discriminator(fake).float()).mean()

    def discriminator_loss(fake):
        return generator_loss(real) + F.softplus(model.discriminator(fake.detach()).float()).mean()

    return model, discriminator_loss, generator_loss


def transformer(kind, head="ForCausalLM", **changes):
    """A tiny random Transformers model of this model type, in training mode."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    special = {
        "gpt2": {},
        "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
        "t5": {"d_ff": 32, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 1, "decoder_start_token_id": 0},
        "vit": {"intermediate_size": 32, "image_size": 8, "patch_size": 4},
        "whisper": {
            "num_mel_bins": 8,
            "max_source_positions": 8,
            "decoder_layers": 1,
            "decoder_attention_heads": 2,
            "encoder_ffn_dim": 32,
            "decoder_ffn_dim": 32,
            "decoder_start_token_id": 1,
        },
    }.get(kind, {"intermediate_size": 32, "num_key_value_heads": 2})
    text = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **(sizes | text | special | changes))
    return getattr(transformers, f"AutoModel{head}").from_config(config).train()


def reloaded(model, head="ForCausalLM", **options):
    """The model after a trip through `save_pretrained` and `from_pretrained`."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return getattr(transformers, f"AutoModel{head}").from_pretrained(folder, **options).train()


def quantised(kind, bits):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = transformer(kind, hidden_size=64, intermediate_size=64)
    return reloaded(model, quantization_config=config, device_map="cpu", dtype=FP32)


def lora(model, *targets, **options):
    return get_peft_model(model, LoraConfig(r=4, target_modules=list(targets), **options))


def text_batch(length=10):
    return dict.fromkeys(("input_ids", "labels"), tokens(length))


def lm_loss(model, batch=None):
    batch = batch or text_batch()
    return lambda: model(**batch).loss


def whisper(dtype, feature_dtype):
    model = transformer("whisper", "ForSpeechSeq2Seq").to(dtype)
    return model, lm_loss(model, {"input_features": torch.randn(4, 8, 16).to(feature_dtype), "labels": tokens()})
