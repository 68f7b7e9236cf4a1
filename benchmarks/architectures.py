"""Models from transformers' and diffusers' configs, with random weights, at full size or small."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers as tf
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]
ARCHITECTURES: dict[str, Callable[[bool], Built]] = {}


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, *args: Tensor) -> Tensor:
        return self.model(*args, **self.settings)[0]


def build(name: str, small: bool, dtype: torch.dtype) -> Built:
    torch.manual_seed(0)
    model, args = ARCHITECTURES[name](small)
    return model.eval().to(dtype), tuple(t.to(dtype) if t.is_floating_point() else t for t in args)


def architecture(make: Callable[[bool], Built]) -> Callable[[bool], Built]:
    return ARCHITECTURES.setdefault(make.__name__, make)


def images(small: bool, batch: int = 32) -> tuple[Tensor]:
    return (torch.randn(2, 3, 32, 32) if small else torch.randn(batch, 3, 224, 224),)


def tokens(small: bool) -> tuple[Tensor]:
    return (torch.randint(2, 128, (2, 32) if small else (4, 512)),)


def encoder(small: bool) -> dict[str, Any]:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return {**sizes, "num_hidden_layers": 1} if small else {}


@architecture
def resnet(small: bool) -> Built:
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]} if small else {}
    config = tf.ResNetConfig(num_labels=16 if small else 1000, **sizes)
    return FirstResult(tf.ResNetForImageClassification(config)), images(small, 64)


@architecture
def regnet(small: bool) -> Built:
    sizes = {"hidden_sizes": [32, 64], "depths": [1, 1], "groups_width": 8} if small else {}
    return FirstResult(tf.RegNetModel(tf.RegNetConfig(**sizes))), images(small)


@architecture
def convnext(small: bool) -> Built:
    sizes = {"num_stages": 2, "hidden_sizes": [32, 64], "depths": [1, 1]} if small else {}
    config = tf.ConvNextConfig(layer_scale_init_value=0.5, **sizes)
    return FirstResult(tf.ConvNextModel(config)), images(small)


@architecture
def unet(small: bool) -> Built:
    model = diffusers.UNet2DModel(
        block_out_channels=(32, 32) if small else (128, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1 if small else 2,
        attention_head_dim=16 if small else 64,
        norm_num_groups=8 if small else 32,
    )
    batch, side = (2, 8) if small else (16, 64)
    return FirstResult(model), (torch.randn(batch, 3, side, side), torch.randint(1000, (batch,)))


@architecture
def vit(small: bool) -> Built:
    sizes = {"image_size": 32, "patch_size": 8} if small else {}
    return FirstResult(tf.ViTModel(tf.ViTConfig(**encoder(small), **sizes))), images(small)


@architecture
def swin(small: bool) -> Built:
    sizes = {"image_size": 32, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4}
    config = tf.SwinConfig(drop_path_rate=0, **(sizes if small else {}))
    return FirstResult(tf.SwinModel(config)), images(small)


@architecture
def whisper(small: bool) -> Built:
    sizes = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2}
    sizes |= {"encoder_ffn_dim": 128, "max_source_positions": 40}
    config = tf.WhisperConfig(**(sizes if small else {}))
    features = torch.randn(1 if small else 8, 80, 2 * config.max_source_positions)
    return FirstResult(tf.models.whisper.modeling_whisper.WhisperEncoder(config)), (features,)


@architecture
def wav2vec2(small: bool) -> Built:
    sizes = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    sizes |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    config = tf.Wav2Vec2Config(**encoder(small), **(sizes if small else {}))
    return FirstResult(tf.Wav2Vec2Model(config)), (torch.randn((1, 400) if small else (4, 80_000)),)


@architecture
def bert(small: bool) -> Built:
    config = tf.BertConfig(**encoder(small), **({"vocab_size": 128} if small else {}))
    return FirstResult(tf.BertModel(config)), tokens(small)


@architecture
def gpt2(small: bool) -> Built:
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 128, "n_positions": 32}
    model = tf.GPT2LMHeadModel(tf.GPT2Config(**(sizes if small else {})))
    return FirstResult(model, use_cache=False), tokens(small)


@architecture
def llama(small: bool) -> Built:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4}
    own = {**encoder(small), "num_key_value_heads": 1, "vocab_size": 128} if small else sizes
    return FirstResult(tf.LlamaForCausalLM(tf.LlamaConfig(**own)), use_cache=False), tokens(small)
