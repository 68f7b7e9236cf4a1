"""Pretrained models from the Hugging Face hub, each loaded by name and called as a user would."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

TEXT = "The quick brown fox jumps over the lazy dog, because it has nothing better to do. "
NEW_TOKENS = 24


class Use(NamedTuple):
    """A model, and a function that uses it and returns the tensors to compare."""

    model: torch.nn.Module
    call: Callable[[], Any]
    # The modules whose `forward` a user would compile.
    compiled: tuple[torch.nn.Module, ...]


def load(kind: str, name: str, dtype: torch.dtype = torch.float32) -> Any:
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype).eval()


def _tokens(name: str, count: int) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(TEXT * 40, truncation=True, max_length=count, return_tensors="pt")


def encoder(name: str, tokens: int, dtype: torch.dtype) -> Use:
    model, given = load("AutoModel", name, dtype), _tokens(name, tokens)
    return Use(model, lambda: model(**given)[0], (model,))


def on_signal(kind: str, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Use:
    model, x = load(kind, name, dtype), torch.randn(shape).to(dtype)
    return Use(model, lambda: model(x)[0], (model,))


def generating(kind: str, name: str, cache: str, dtype: torch.dtype) -> Use:
    model = load(kind, name, dtype)
    if "whisper" in name:
        given = {"input_features": torch.randn(1, 80, 3000).to(dtype) / 4, "language": "en"}
    else:
        given = _tokens(name, 12)
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    settings |= {"cache_implementation": cache, "disable_compile": True}
    encoders = (model.get_encoder(),) if model.config.is_encoder_decoder else ()
    return Use(model, lambda: model.generate(**given, **settings), (model, *encoders))


_IMAGE, _SMOL = (1, 3, 224, 224), "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLASSIFIER, _CAUSAL = "AutoModelForImageClassification", "AutoModelForCausalLM"
_MINI, _DISTIL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
CHECKPOINTS: dict[str, Callable[[torch.dtype], Use]] = {
    "minilm-12": partial(encoder, _MINI, 12),
    "minilm-512": partial(encoder, _MINI, 512),
    "distilbert-12": partial(encoder, _DISTIL, 12),
    "distilbert-512": partial(encoder, _DISTIL, 512),
    "bert-12": partial(encoder, "google-bert/bert-base-uncased", 12),
    "resnet-50": partial(on_signal, _CLASSIFIER, "microsoft/resnet-50", _IMAGE),
    "vit-base": partial(on_signal, _CLASSIFIER, "google/vit-base-patch16-224", _IMAGE),
    "dinov2-small": partial(on_signal, "AutoModel", "facebook/dinov2-small", _IMAGE),
    "detr": partial(
        on_signal, "AutoModelForObjectDetection", "facebook/detr-resnet-50", (1, 3, 384, 512)
    ),
    "wav2vec2": partial(on_signal, "AutoModelForCTC", "facebook/wav2vec2-base-960h", (1, 32000)),
    "whisper-tiny": partial(
        generating, "AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", "dynamic"
    ),
    "t5-small": partial(generating, "AutoModelForSeq2SeqLM", "google-t5/t5-small", "dynamic"),
    "distilgpt2-dynamic": partial(generating, _CAUSAL, "distilbert/distilgpt2", "dynamic"),
    "distilgpt2-static": partial(generating, _CAUSAL, "distilbert/distilgpt2", "static"),
    "smollm2-dynamic": partial(generating, _CAUSAL, _SMOL, "dynamic"),
    "smollm2-static": partial(generating, _CAUSAL, _SMOL, "static"),
}
