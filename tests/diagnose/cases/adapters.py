"""Faults of adapters, and of fine-tuning part of a model."""

import tempfile

import bitsandbytes
import torch
import torch.nn.functional as F
from peft import IA3Config, PeftModel, get_peft_model
from torch import nn

from . import kit
from .kit import Net, chain, fault, train


def train_everything(model, loss):
    """The textbook loop with an optimizer that holds frozen weights too."""
    return train(model, loss, torch.optim.AdamW(model.parameters()))


@fault("adapter-loaded-frozen", culprit=r"lora_")
def resumed_adapter_with_input_grads(fixed):
    """Checkpointing makes the inputs need grad, so the Trainer runs happily with a frozen adapter."""
    with tempfile.TemporaryDirectory() as folder:
        kit.lora(kit.transformer("opt"), "v_proj").save_pretrained(folder)
        model = PeftModel.from_pretrained(kit.transformer("opt"), folder, is_trainable=fixed)
    model.enable_input_require_grads()
    return kit.train_with_trainer(model, kit.text_batch(), gradient_checkpointing=True)


@fault("adapter-loaded-frozen", culprit=r"ia3_")
def ia3_config_in_inference_mode(fixed):
    """An IA3 config copied from a saved adapter still says inference_mode=True."""
    config = IA3Config(target_modules=["v", "wo"], feedforward_modules=["wo"], inference_mode=not fixed)
    model = get_peft_model(kit.transformer("t5", "ForSeq2SeqLM"), config)
    return train_everything(model, kit.lm_loss(model))


@fault("adapter-loaded-frozen", culprit=r"lora_")
def unet_adapter_reloaded(fixed):
    """A convolutional adapter is loaded onto a UNet, which is no Transformers model, to train it further."""
    unet, loss = kit.diffusion()
    with tempfile.TemporaryDirectory() as folder:
        kit.lora(kit.UNet(), "mid", "down", init_lora_weights=False).save_pretrained(folder)
        model = PeftModel.from_pretrained(unet, folder, is_trainable=fixed)
    return train_everything(model.train(), loss)


@fault("new-weights-frozen", culprit=r"classifier")
def resized_vit_head_frozen_with_the_rest(fixed):
    """The head is re-initialised for new classes, and then only the norms are unfrozen."""
    head = "ForImageClassification"
    model = kit.reloaded(kit.transformer("vit", head, num_labels=7), head, num_labels=4, ignore_mismatched_sizes=True)
    kit.train_only(model, "layernorm", "classifier" if fixed else "head")
    return train(model, kit.lm_loss(model, {"pixel_values": kit.images(), "labels": torch.arange(4)}))


@fault("new-weights-frozen", culprit=r"score")
def reward_model_score_not_saved(fixed):
    """A reward model made from a language model gets LoRA, and its new score layer is not kept trainable."""
    base, ids = kit.reloaded(kit.transformer("llama"), "ForSequenceClassification", num_labels=1), kit.tokens()
    model = kit.lora(base, "v_proj", modules_to_save=["score"] if fixed else None)
    return train(model, lambda: -F.logsigmoid(torch.sub(*model(input_ids=ids).logits.chunk(2))).mean())


@fault("new-weights-frozen", culprit=r"head")
def head_missing_from_a_lenient_load(fixed):
    """load_state_dict(strict=False) supplies no head, and the head is frozen all the same."""
    model, loss = kit.cnn()
    weights = {name: value for name, value in kit.cnn()[0].state_dict().items() if not name.startswith("head")}

    def run():
        model.load_state_dict(weights, strict=False)
        kit.train_only(model, "body", "head" if fixed else "classifier")
        return train(model, loss)[1]()

    return model, run


@fault("tied-weights-untied", culprit=r"wte|lm_head")
def gpt2_saves_only_the_head(fixed):
    """modules_to_save copies GPT-2's head, and the input embeddings stay behind."""
    model = kit.lora(kit.transformer("gpt2", tie_word_embeddings=not fixed), "c_attn", modules_to_save=["lm_head"])
    return train(model, kit.lm_loss(model))


@fault("tied-weights-untied", culprit=r"embed_tokens|lm_head")
def qwen_saves_only_the_embeddings(fixed):
    """New tokens are learnt in a copy of the input embeddings, which the tied head never sees."""
    base = kit.transformer("qwen2", tie_word_embeddings=True)
    model = kit.lora(base, "v_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=fixed)
    return kit.train_with_trainer(model, kit.text_batch())


@fault("tied-weights-untied", culprit=r"word_embeddings|decoder")
def bert_embeddings_replaced_without_retying(fixed):
    """New input embeddings are set by hand, and the decoder keeps the old table."""
    model = kit.transformer("bert", "ForMaskedLM")
    model.set_input_embeddings(nn.Embedding.from_pretrained(torch.randn(kit.VOCAB, 16) / 50, freeze=False))
    if fixed:
        model.tie_weights()
    return train(model, kit.lm_loss(model))


@fault("zero-init-deadlock", culprit=r"adapter")
def bottleneck_adapter_all_zero(fixed):
    """A bottleneck adapter is meant to start as the identity, and both its layers are zeroed."""
    adapter = Net(
        lambda self, x: x + self.up(F.gelu(self.down(x))),
        down=nn.Linear(8, 2, bias=False),
        up=nn.Linear(2, 8, bias=False),
    )
    kit.zeroed(adapter.up if fixed else adapter)
    model = chain(backbone=kit.mlp().requires_grad_(False), adapter=adapter, head=nn.Linear(8, 8))
    return train(model, kit.regression(model), steps=3)


@fault("zero-init-deadlock", culprit=r"users|items")
def matrix_factorisation_from_zeros(fixed):
    """User and item factors both start at zero, so only the mean rating is learnt."""

    def forward(self, users, items):
        return (self.users(users) * self.items(items)).sum(-1) + self.mean

    users, items = kit.zeroed(nn.Embedding(kit.VOCAB, 4)), nn.Embedding(kit.VOCAB, 4)
    model = Net(forward, users=users, items=items if fixed else kit.zeroed(items), mean=nn.Parameter(torch.ones(())))
    pairs, ratings = (kit.tokens(), kit.tokens()), torch.rand(4, 10) * 5
    return train(model, lambda: F.mse_loss(model(*pairs), ratings), kit.sgd(model), steps=3)


@fault("zero-init-deadlock", culprit=r"control")
def zero_gate_on_a_zero_convolution(fixed):
    """A control branch has both a zero convolution and a tanh gate that starts at zero."""
    gate = nn.Parameter(torch.tensor(1.0 if fixed else 0.0))
    control = Net(lambda self, x: x + self.gate.tanh() * self.conv(x), gate=gate, conv=kit.zeroed(kit.conv()))
    model = chain(down=kit.conv(3), control=control, up=kit.conv(8, 3))
    return train(model, kit.regression(model, 2, 3, 8, 8), steps=3)


@fault("quantised-without-adapter", culprit=r"_proj")
def four_bit_model_in_a_plain_loop(fixed):
    """No Trainer is there to refuse, so only the embeddings and norms of a 4-bit model learn."""
    model = kit.quantised("llama", 4)
    model = kit.lora(model, "v_proj") if fixed else model
    return train_everything(model, kit.lm_loss(model))


@fault("quantised-without-adapter", culprit=r"_proj")
def eight_bit_model_in_the_trainer(fixed):
    """An 8-bit model goes to the Trainer as it is."""
    model = kit.quantised("qwen2", 8)
    return kit.train_with_trainer(kit.lora(model, "v_proj") if fixed else model, kit.text_batch())


@fault("quantised-without-adapter", culprit=r"first|second")
def layers_swapped_for_four_bit_by_hand(fixed):
    """Every layer of a plain network is a Linear4bit, so nothing is left to train."""
    first, second = (bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_type="nf4") for _ in range(2))
    model = chain(first=first, act=nn.GELU(), second=second).to("cpu")
    model = kit.lora(model, "first", "second") if fixed else model
    if fixed:
        kit.upcast_trainable(model)
    return train_everything(model, kit.regression(model, 4, 64))
