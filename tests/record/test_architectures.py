"""Real architectures of every kind: the step keeps its bits, stays quiet and draws."""

import pytest
import torch
import transformers

from tests.diagnose.cases import kit
from tests.record.helpers import alarms, run_both_ways

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
BART = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1, "decoder_attention_heads": 2}
WAVES = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embedding_groups": 2}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def classes():
    return {"input_ids": kit.tokens(), "labels": torch.tensor([0, 1, 1, 0])}


def pictures():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


def speech():
    return {"input_values": torch.randn(2, 800), "labels": torch.randint(3, kit.VOCAB, (2, 5))}


def spectra():
    return {"input_features": torch.randn(4, 8, 16), "labels": kit.tokens()}


def captioned():
    return {"input_ids": kit.tokens(), "pixel_values": torch.randn(4, 3, 32, 32), "return_loss": True}


MODELS = {
    "bert": ("ForMaskedLM", kit.text_batch, {}),
    "roberta": ("ForSequenceClassification", classes, {}),
    "deberta-v2": ("ForSequenceClassification", classes, {"pooler_hidden_size": 16}),
    "albert": ("ForMaskedLM", kit.text_batch, {}),
    "modernbert": ("ForMaskedLM", kit.text_batch, {}),
    "t5": ("ForSeq2SeqLM", kit.text_batch, {}),
    "bart": ("ForSeq2SeqLM", kit.text_batch, BART),
    "pegasus": ("ForSeq2SeqLM", kit.text_batch, BART),
    "vit": ("ForImageClassification", pictures, {"image_size": 32}),
    "swin": (
        "ForImageClassification",
        pictures,
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "window_size": 4}
        | dict.fromkeys(("num_heads", "num_attention_heads"), (1, 2)),
    ),
    "resnet": ("ForImageClassification", pictures, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "convnext": ("ForImageClassification", pictures, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "clip": (
        "",
        captioned,
        {
            "text_config": LAYERS | {"vocab_size": kit.VOCAB, "eos_token_id": 2},
            "vision_config": LAYERS | {"image_size": 32, "patch_size": 16},
        },
    ),
    "whisper": ("ForSpeechSeq2Seq", spectra, {}),
    "wav2vec2": ("ForCTC", speech, WAVES | {"mask_time_length": 2}),
    "hubert": ("ForCTC", speech, WAVES | {"mask_time_length": 2, "layerdrop": 0.5, "num_hidden_layers": 4}),
    "unispeech": ("ForCTC", speech, WAVES | {"mask_time_length": 2, "layerdrop": 0.999}),  # drops every layer
    "mixtral": ("ForCausalLM", kit.text_batch, EXPERTS | {"output_router_logits": True}),
    "qwen3_moe": ("ForCausalLM", kit.text_batch, EXPERTS),
    "olmoe": ("ForCausalLM", kit.text_batch, EXPERTS),
    "mamba": ("ForCausalLM", kit.text_batch, {}),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_healthy_step(model_type):
    head, batch, changes = MODELS[model_type]

    def build():
        transformers.set_seed(0)  # audio models mask with NumPy's generator
        model = kit.transformer(model_type, head, **changes)
        return kit.train(model, kit.lm_loss(model, batch()), steps=1)

    model, trace = run_both_ways(build)
    assert (trace.error, alarms(trace)) == (None, [])
    assert list(trace.params) == [name for name, _ in model.named_parameters()]
    assert "bug in dtypescope" not in trace.to_html()
