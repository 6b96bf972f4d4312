"""One small model of each family, with random weights, for the tests and the sweep benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn


@dataclass(frozen=True)
class ModelSpec:
    """A model constructor and a generator of its inputs."""

    build: Callable[[], nn.Module]
    make_inputs: Callable[[int], tuple[tuple, dict]]  # batch size -> (args, kwargs)

    def build_model(self):
        """Return the model with constant parameters randomized, so that wrong indices show."""
        torch.manual_seed(0)
        model = self.build().eval()
        with torch.no_grad():
            for name, tensor in model.named_parameters():
                if tensor.numel() > 1 and tensor.std() == 0:
                    noise = torch.rand_like(tensor)
                    if tensor.squeeze().ndim > 1:
                        tensor.normal_(0, 0.02)
                    else:
                        tensor.copy_(0.2 * noise - 0.1 if "bias" in name else 0.5 + 0.5 * noise)
            _calibrate_batch_norms(model, *self.make_inputs(4))
        return model


def _calibrate_batch_norms(model, args, kwargs):
    """Set each batch norm's statistics from its inputs, so that activations stay in range."""

    def set_statistics(norm, inputs):
        channels = inputs[0].transpose(0, 1).flatten(1)
        variance = channels.var(1, unbiased=False)
        norm.running_mean.copy_(channels.mean(1))
        norm.running_var.copy_(variance + variance.mean() + 1e-3)

    norms = (m for m in model.modules() if getattr(m, "running_var", None) is not None)
    hooks = [norm.register_forward_pre_hook(set_statistics) for norm in norms]
    if hooks:
        model(*args, **kwargs)
    for hook in hooks:
        hook.remove()


def make_image_generator(size):
    return lambda n: ((torch.randn(n, 3, size, size),), {})


def make_timm_spec(name, size=64, **options):
    return ModelSpec(
        partial(timm.create_model, name, num_classes=10, **options), make_image_generator(size)
    )


def make_torchvision_spec(name, size=64, **options):
    return ModelSpec(
        partial(torchvision.models.get_model, name, num_classes=10, **options),
        make_image_generator(size),
    )


def make_detector_spec(name, size=128, **options):
    spec = make_torchvision_spec(name, weights_backbone=None, **options)
    return ModelSpec(spec.build, lambda n: ((list(torch.rand(n, 3, size, size)),), {}))


ANY_SIZE = """convnext_atto convnextv2_atto cspresnet50 cs3darknet_focus_s densenet121 dla34 dpn68
edgenext_xx_small efficientnet_b0 efficientnetv2_rw_t efficientvit_b0 fasternet_t0 fastvit_t8
focalnet_tiny_srf ghostnet_050 ghostnetv2_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small
inception_next_atto lcnet_050 legacy_seresnet18 mambaout_femto mixnet_s mnasnet_small
mobilenetv2_050 mobilenetv3_small_050 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs
mobilevitv2_050 nf_regnet_b0 poolformer_s12 pvt_v2_b0 rdnet_tiny regnetx_002 regnety_002
repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_48w_2s resnest14d resnet10t resnetv2_18
resnext26ts ecaresnet26t rexnet_100 selecsls42 shvit_s1 skresnet18 starnet_s050 swiftformer_xs
tinynet_e ese_vovnet19b_dw xcit_nano_12_p16_224 legacy_xception"""
FIXED_SIZE = """vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 cait_xxs24_224 convit_tiny
eva02_tiny_patch14_224 mixer_s16_224 gmlp_ti16_224 resmlp_12_224 pit_ti_224 coat_lite_tiny
twins_pcpvt_small"""

TIMM = {name: make_timm_spec(name) for name in ANY_SIZE.split()}
TIMM |= {
    name: make_timm_spec(name, 112 if "14" in name else 64, img_size=112 if "14" in name else 64)
    for name in FIXED_SIZE.split()
}
TIMM |= {
    "beit_base_patch16_224": make_timm_spec("beit_base_patch16_224", img_size=64, depth=2),
    "davit_tiny": make_timm_spec("davit_tiny"),
    "efficientformerv2_s0": make_timm_spec("efficientformerv2_s0", 224),
    "inception_v3": make_timm_spec("inception_v3", 96),
    "levit_128s": make_timm_spec("levit_128s", 224),
    "maxvit_pico_rw_256": make_timm_spec("maxvit_pico_rw_256", img_size=64),
    "swin_tiny_patch4_window7_224": make_timm_spec("swin_tiny_patch4_window7_224", img_size=64),
    "tiny_vit_5m_224": make_timm_spec("tiny_vit_5m_224"),
    "visformer_tiny": make_timm_spec("visformer_tiny", img_size=64),
}

CLASSIFIERS = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s mnasnet0_5
mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 wide_resnet50_2"""
SEGMENTERS = "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large"
SMALL = {"min_size": 128, "max_size": 128}
FEW_BOXES = SMALL | {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}

TORCHVISION = {name: make_torchvision_spec(name) for name in CLASSIFIERS.split()}
TORCHVISION |= {
    name: make_torchvision_spec(name, weights_backbone=None) for name in SEGMENTERS.split()
}
TORCHVISION |= {
    "googlenet": make_torchvision_spec("googlenet", init_weights=False),
    "inception_v3": make_torchvision_spec("inception_v3", 299, init_weights=False),
    "maxvit_t": make_torchvision_spec("maxvit_t", 224),
    "vit_b_32": make_torchvision_spec("vit_b_32", image_size=64),
    "ssd300_vgg16": make_detector_spec("ssd300_vgg16"),
    "ssdlite320_mobilenet_v3_large": make_detector_spec("ssdlite320_mobilenet_v3_large"),
    "retinanet_resnet50_fpn": make_detector_spec(
        "retinanet_resnet50_fpn", score_thresh=0.001, **SMALL
    ),
    "fcos_resnet50_fpn": make_detector_spec("fcos_resnet50_fpn", **SMALL),
    "fasterrcnn_mobilenet_v3_large_fpn": make_detector_spec(
        "fasterrcnn_mobilenet_v3_large_fpn", **FEW_BOXES
    ),
    "maskrcnn_resnet50_fpn": make_detector_spec("maskrcnn_resnet50_fpn", **FEW_BOXES),
}


def make_text_inputs(n, prefix=""):
    mask = torch.ones(n, 12, dtype=torch.long)
    mask[1:, 9:] = 0
    return {f"{prefix}input_ids": torch.randint(3, 90, (n, 12)), f"{prefix}attention_mask": mask}


def make_image_inputs(n):
    return {"pixel_values": torch.randn(n, 3, 64, 64)}


def make_decoder_inputs(n):
    return {"decoder_input_ids": torch.randint(3, 90, (n, 7))}


def make_audio_inputs(n):
    return {"input_values": torch.randn(n, 2000)}


def make_spectrogram_inputs(n):
    return {"input_features": torch.randn(n, 80, 60)}


def make_transformers_spec(class_name, *input_generators, **settings):
    def build():
        model_class = getattr(transformers, class_name)
        options = {key: value() if callable(value) else value for key, value in settings.items()}
        return model_class(model_class.config_class(**options))

    return ModelSpec(
        build, lambda n: ((), {k: v for make in input_generators for k, v in make(n).items()})
    )


IDS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
BLOCKS = LAYERS | {"intermediate_size": 192}
TEXT = IDS | BLOCKS
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
PATCHES = {"image_size": 64, "patch_size": 16}
ENCODER_DECODER = {"d_model": 64} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 192))
}
SPEECH = TEXT | {"conv_dim": (32,) * 7, "num_conv_pos_embeddings": 16, "mask_time_length": 2}
STAGES = {"hidden_sizes": [32, 48, 64, 96], "depths": [1, 1, 1, 1]}
T5_SIZES = {"d_model": 64, "d_kv": 16, "d_ff": 192, "num_layers": 2, "num_heads": 4}


def make_classifier_spec(family, **settings):
    return make_transformers_spec(
        f"{family}ForSequenceClassification", make_text_inputs, **settings
    )


def make_causal_lm_spec(family, **settings):
    return make_transformers_spec(f"{family}ForCausalLM", make_text_inputs, **settings)


def make_seq2seq_spec(family, *input_generators, **settings):
    model_class = f"{family}ForConditionalGeneration"
    return make_transformers_spec(
        model_class,
        *input_generators,
        make_decoder_inputs,
        decoder_start_token_id=1,
        **IDS,
        **settings,
    )


def make_image_classifier_spec(family, **settings):
    return make_transformers_spec(f"{family}ForImageClassification", make_image_inputs, **settings)


def build_backbone_config():
    return transformers.ResNetConfig(embedding_size=16, out_features=["stage4"], **STAGES)


TRANSFORMERS = {
    "bert": make_classifier_spec("Bert", **TEXT),
    "roberta": make_classifier_spec("Roberta", **TEXT),
    "distilbert": make_classifier_spec(
        "DistilBert", dim=64, n_layers=2, n_heads=4, hidden_dim=192, **IDS
    ),
    "albert": make_classifier_spec("Albert", embedding_size=32, **TEXT),
    "electra": make_classifier_spec("Electra", embedding_size=32, **TEXT),
    "deberta_v2": make_classifier_spec(
        "DebertaV2", pooler_hidden_size=64, relative_attention=True, **TEXT
    ),
    "mpnet": make_classifier_spec("MPNet", **TEXT),
    "modernbert": make_classifier_spec("ModernBert", cls_token_id=1, sep_token_id=2, **TEXT),
    "gpt2": make_transformers_spec(
        "GPT2LMHeadModel", make_text_inputs, n_embd=64, n_layer=2, n_head=4, **IDS
    ),
    "gpt_neox": make_causal_lm_spec("GPTNeoX", **TEXT),
    "opt": make_causal_lm_spec("OPT", ffn_dim=192, word_embed_proj_dim=64, **IDS, **LAYERS),
    "bloom": make_causal_lm_spec("Bloom", hidden_size=64, n_layer=2, n_head=4, **IDS),
    "llama": make_causal_lm_spec("Llama", **GROUPED),
    "mistral": make_causal_lm_spec("Mistral", **GROUPED),
    "qwen2": make_causal_lm_spec("Qwen2", **GROUPED),
    "qwen3": make_causal_lm_spec("Qwen3", **GROUPED),
    "gemma2": make_causal_lm_spec("Gemma2", **GROUPED),
    "phi3": make_causal_lm_spec("Phi3", **GROUPED),
    "t5": make_seq2seq_spec("T5", make_text_inputs, **T5_SIZES),
    "bart": make_seq2seq_spec("Bart", make_text_inputs, **ENCODER_DECODER),
    "whisper": make_seq2seq_spec(
        "Whisper",
        make_spectrogram_inputs,
        max_source_positions=30,
        begin_suppress_tokens=None,
        **ENCODER_DECODER,
    ),
    "vit": make_image_classifier_spec("ViT", **PATCHES, **BLOCKS),
    "beit": make_image_classifier_spec(
        "Beit", use_relative_position_bias=True, **PATCHES, **BLOCKS
    ),
    "dinov2": make_image_classifier_spec("Dinov2", **PATCHES, **LAYERS),
    "swin": make_image_classifier_spec(
        "Swin", image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4
    ),
    "convnext": make_image_classifier_spec("ConvNext", **STAGES),
    "resnet": make_image_classifier_spec("ResNet", **STAGES),
    "segformer": make_transformers_spec("SegformerForSemanticSegmentation", make_image_inputs),
    "clip": make_transformers_spec(
        "CLIPModel",
        make_text_inputs,
        make_image_inputs,
        text_config=TEXT,
        vision_config=BLOCKS | PATCHES,
        projection_dim=32,
    ),
    "detr": make_transformers_spec(
        "DetrForObjectDetection",
        make_image_inputs,
        backbone_config=build_backbone_config,
        num_queries=10,
        **ENCODER_DECODER,
    ),
    "wav2vec2": make_transformers_spec("Wav2Vec2ForCTC", make_audio_inputs, **SPEECH),
    "hubert": make_transformers_spec("HubertForCTC", make_audio_inputs, **SPEECH),
}

ZOO = {
    f"{library}/{name}": spec
    for library, specs in (
        ("timm", TIMM),
        ("torchvision", TORCHVISION),
        ("transformers", TRANSFORMERS),
    )
    for name, spec in specs.items()
}
