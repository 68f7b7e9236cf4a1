"""A language model's decoding step as a bundle, and the time to its first token under Dynamo."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three largest cities in France are"
TOKENS, CACHE_LENGTH = 64, 512


def load(name: str) -> tuple[Any, Any]:
    import checkpoints
    import transformers

    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    return checkpoints.load("AutoModelForCausalLM", name), prompt


def in_a_child(*words: str, **environment: str) -> Any:
    command = [sys.executable, __file__, *words]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def bundle(name: str) -> None:
    """Freeze the step with its cache, and decode from the bundle in a process without torch."""
    import torch
    import transformers

    import stridewise as sw
    from stridewise.runtime_bench.measure.profiling import ceilings_of

    model, prompt = load(name)
    config, cache = model.config, transformers.StaticCache(model.config, CACHE_LENGTH)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_dim = config.hidden_size // config.num_attention_heads
    cache.early_initialization(1, heads, head_dim, torch.float32, "cpu")

    def step(token: torch.Tensor) -> torch.Tensor:
        return model(token, past_key_values=cache).logits

    started = time.perf_counter()
    kernel = sw.compile(step, (prompt.input_ids[:, :1],))
    print(f"Compiled in {time.perf_counter() - started:.0f} s: {len(kernel.dispatches)} launches")
    given = prompt.input_ids[0].tolist()
    expected = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        kernel.save(path := f"{folder}/step.swb", strip=True)
        ceilings = ceilings_of(kernel)
        assert ceilings, "probing is turned off"
        probed = ceilings.read_gbps[-1].value
        del kernel
        for _ in range(3):
            tokens, seconds = in_a_child("decode", path, json.dumps(given))
            rate = weights / seconds / 1e9
            print(
                f"Eager's tokens: {tokens == expected[0].tolist()}. "
                f"{seconds * 1e3:.1f} ms a token, {rate:.1f} GB/s of weights: "
                f"{rate / probed:.0%} of the probed {probed:.1f}"
            )


def decode(path: str, prompt: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    import numpy as np

    import stridewise as sw

    step, tokens, times = sw.load(path), json.loads(prompt), []
    for at in range(len(tokens) + TOKENS - 1):
        started = time.perf_counter()
        logits = step(np.array([[tokens[at]]]))
        times.append(time.perf_counter() - started)
        tokens += [int(logits.argmax())] * (at == len(tokens) - 1)
    print(json.dumps([tokens, statistics.median(times)]))


def start(name: str) -> None:
    """Time the first two tokens, which take a graph each, in new processes."""
    with tempfile.TemporaryDirectory() as folder:
        for label, backend in (
            ("cold", "stridewise"),
            *[("Dynamo", "eager"), ("warm", "stridewise")] * 2,
        ):
            first, second = in_a_child("first", name, backend, STRIDEWISE_CACHE_DIR=folder)
            print(f"{label}: the first token after {first:.1f} s, the second after {second:.1f} s")


def first(name: str, backend: str) -> None:
    import torch

    (model, prompt), marks = load(name), []

    class Clock:
        def put(self, _: object) -> None:
            marks.append(time.perf_counter())

        def end(self) -> None:
            pass

    model.forward = torch.compile(model.forward, backend=backend)
    settings = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
    model.generate(**prompt, max_new_tokens=8, streamer=Clock(), **settings)
    print(json.dumps([mark - marks[0] for mark in marks[1:3]]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["bundle", "start", "decode", "first"])
    parser.add_argument("words", nargs="*", default=[NAME], help="the model's name on the hub")
    arguments = parser.parse_args()
    globals()[arguments.what](*arguments.words)
