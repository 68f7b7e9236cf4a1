"""Training steps of real architectures with their losses, through torch.compile.

verify: small ones, with nothing left to torch, against float64.
speed:  forward and backward on the CPU, beside eager and Inductor, with the peak of memory.
tune:   200 steps of fine-tuning a pretrained encoder, with a compiled AdamW, beside eager's loss.
bytes:  what a step's launches for sm_90 move outside their GEMMs and attention.
counters: those bytes for small ones, beside what the simulator counts.
"""

import argparse
import copy
import itertools
import random
import re
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers as tf
from torch import Tensor, nn
from torch.nn import functional

from stridewise.backend import recorded_calls
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds
from stridewise.runtime_bench.runtime.kernel import Kernel

Built = tuple[nn.Module, dict[str, Tensor]]
# Against float64, an error may be this many times eager's own, or else this small.
BEHIND_EAGER, SMALL_ERROR = 4, 2e-5
PRODUCTS = re.compile("conv|matmul|attention(?!_delta)")


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, noise: Tensor | None = None, **batch: Tensor) -> Tensor:
        result = self.model(**batch)
        return result.loss if noise is None else functional.mse_loss(result.sample.float(), noise)


def images(batch: int, side: int) -> dict[str, Tensor]:
    return {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(10, (batch,)),
    }


def tokens(batch: int, length: int, words: int) -> dict[str, Tensor]:
    ids = torch.randint(2, words, (batch, length))
    return {"input_ids": ids, "labels": ids}


def encoder(size: str) -> dict[str, int]:
    small = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return small | {"num_hidden_layers": 1} if size == "small" else {"num_hidden_layers": 4}


def resnet(size: str) -> Built:
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]}
    config = tf.ResNetConfig(num_labels=1000, **(sizes if size == "small" else {}))
    batch = images(*{"small": (4, 32), "cpu": (8, 128), "gpu": (64, 224)}[size])
    return tf.ResNetForImageClassification(config), batch


def mobilenet(size: str) -> Built:
    config = tf.MobileNetV1Config(num_labels=1000, depth_multiplier=0.25 if size == "small" else 1)
    batch = images(*{"small": (4, 64), "cpu": (8, 160), "gpu": (64, 224)}[size])
    model = tf.MobileNetV1ForImageClassification(config)
    if size == "small":
        # Through all 27 random layers, bf16's rounding would swamp the gradients.
        del model.mobilenet_v1.layer[4:]
        model.classifier = nn.Linear(32, config.num_labels)
    return model, batch


def unet(size: str) -> Built:
    model = diffusers.UNet2DModel(
        block_out_channels={"small": (32, 32), "cpu": (64, 128), "gpu": (128, 256)}[size],
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=16 if size == "small" else 64,
        norm_num_groups=8 if size == "small" else 32,
        dropout=0.1,
    )
    batch, side = {"small": (2, 8), "cpu": (4, 32), "gpu": (16, 64)}[size]
    sample, noise = torch.randn(2, batch, 3, side, side)
    return model, {"sample": sample, "timestep": torch.randint(1000, (batch,)), "noise": noise}


def vit(size: str) -> Built:
    sizes = {"image_size": 32, "patch_size": 8} if size == "small" else {}
    config = tf.ViTConfig(num_labels=1000, **encoder(size), **sizes)
    return tf.ViTForImageClassification(config), images(
        32 if size == "gpu" else 4, config.image_size
    )


def bert(size: str) -> Built:
    config = tf.BertConfig(**encoder(size), **({"vocab_size": 128} if size == "small" else {}))
    shape = {"small": (2, 32), "cpu": (8, 128), "gpu": (32, 512)}[size]
    batch = tokens(*shape, config.vocab_size) | {"labels": torch.randint(2, shape[:1])}
    return tf.BertForSequenceClassification(config), batch


def llama(size: str) -> Built:
    width, heads, words = {"small": (64, 2, 128), "cpu": (512, 8, 8000), "gpu": (2048, 16, 128256)}[
        size
    ]
    config = tf.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        vocab_size=words,
        use_cache=False,
    )
    shape = {"small": (2, 32), "cpu": (4, 256), "gpu": (4, 2048)}[size]
    return tf.LlamaForCausalLM(config), tokens(*shape, words)


ARCHITECTURES = {each.__name__: each for each in (resnet, mobilenet, unet, vit, bert, llama)}


def built(name: str, size: str) -> Built:
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name](size)
    return WithLoss(model).train(), batch


def step(model: Any, batch: dict[str, Tensor], autocast: bool) -> None:
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(**batch)
    loss.backward()


def ours(model: nn.Module, **options: Any) -> Any:
    torch.compiler.reset()
    options = {"strict": True, **options}
    return torch.compile(
        copy.deepcopy(model), backend="stridewise", options=options, fullgraph=True
    )


def without_dropout(model: nn.Module) -> nn.Module:
    for module in (model := copy.deepcopy(model)).modules():
        module.training = isinstance(module, nn.BatchNorm2d)
    return model


def gradients(model: Any, batch: dict[str, Tensor], autocast: bool) -> Tensor:
    step(model, batch, autocast)
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()


def verify(name: str, autocast: bool, given: argparse.Namespace) -> Iterator[object]:
    model, batch = built(name, "small")
    with recorded_calls() as calls:
        step(ours(model, device=given.device), batch, autocast)
    model = without_dropout(model)
    wide = {key: t.double() if t.is_floating_point() else t for key, t in batch.items()}
    exact = gradients(copy.deepcopy(model).double(), wide, False)
    found = (gradients(each, batch, autocast) for each in (ours(model, device=given.device), model))
    own, eager = (float((each - exact).norm() / exact.norm()) for each in found)
    good = len(calls) == 2 and own <= max(BEHIND_EAGER * eager, SMALL_ERROR)
    given.faults += not good
    yield from (f"{len(calls)} segments", f"error {own:.1e}, eager's {eager:.1e}")
    yield "ok" if good else "FAILS"


def peak_bytes(call: Callable[[], None]) -> int:
    """The most that torch's allocator holds of what a call allocates, and our arenas."""
    with recorded_calls() as calls:
        call()
    arenas = sum(each.kernel.artifact.manifest.arena_bytes for each in calls)
    del calls
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return arenas + max(itertools.accumulate(changes))


def speed(name: str, autocast: bool, given: argparse.Namespace) -> Iterator[object]:
    model, batch = built(name, "cpu")
    models = {"ours": ours(model), "eager": model}
    if not given.no_inductor:
        models["inductor"] = torch.compile(copy.deepcopy(model))
    steps = {way: partial(step, each, batch, autocast) for way, each in models.items()}
    peaks = [peak_bytes(steps[way]) / 1e6 for way in ("ours", "eager")]
    effort = Effort(seconds=given.seconds, rounds=3)
    own, *peers = (t.median_us for t in time_in_rounds(steps, effort, pause=False).values())
    given.ratios.append(min(peers) / own)
    yield f"{own / 1e3:.0f} ms"
    yield from (f"{peer / own:.2f}x {way}" for peer, way in zip(peers, list(steps)[1:]))
    yield "{:.0f} MB, eager's {:.0f}".format(*peaks)


def moved(name: str, autocast: bool, given: argparse.Namespace) -> Iterator[object]:
    model, batch = built(name, "gpu")
    model.to(memory_format=torch.channels_last)
    batch = {
        key: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t
        for key, t in batch.items()
    }
    by_kind, launches = Counter[str](), []

    def unrun(kernel: Kernel, *call: Any) -> list[Tensor]:
        launches.extend(kernel.dispatches)
        return [each.empty(torch.device("cpu")) for each in call[-1].outputs]

    with mock.patch.object(Kernel, "run", unrun):
        step(ours(model, device="cuda-sim", target="cuda:sm_90"), batch, autocast)
    for launch in launches:
        kind = "products" if PRODUCTS.match(launch.name) else re.split(r"_\d", launch.name)[0]
        by_kind[kind] += launch.bytes or 0
    yield from (f"{len(launches)} launches", f"{by_kind.pop('products') / 1e9:.1f} GB in products")
    yield f"{by_kind.total() / 1e9:.2f} GB outside"
    yield ", ".join(f"{kind} {count / 1e9:.2f}" for kind, count in by_kind.most_common(8))


def counted(name: str, autocast: bool, given: argparse.Namespace) -> Iterator[object]:
    model, batch = built(name, "small")
    with recorded_calls() as calls:
        step(ours(model, device="cuda-sim", target="cuda:sm_90"), batch, autocast)
    launches = (zip(each.kernel.dispatches, each.kernel.session.counters) for each in calls)
    outside = [each for each in itertools.chain(*launches) if not PRODUCTS.match(each[0].name)]
    stated = sum(launch.bytes or 0 for launch, _ in outside)
    used = sum(counters.global_bytes for _, counters in outside)
    yield from (f"{stated / 1e6:.2f} MB stated", f"{used / stated:.2f}x that loaded and stored")


def fine_tune(steps: int = 200, stretch: int = 25) -> None:
    """It learns whether a sentence of Python's documentation has its words in order."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = [each.split() for each in " ".join(topics.values()).split(". ")]
    sentences = [words[:16] for words in sentences if len(words) > 8]
    draw, tokenizer, batches = random.Random(0), tf.AutoTokenizer.from_pretrained(name), []
    for _ in range(steps):
        labels, chosen = [draw.randrange(2) for _ in range(8)], draw.sample(sentences, 8)
        texts = [" ".join(draw.sample(s, len(s)) if n else s) for s, n in zip(chosen, labels)]
        padding = {"padding": "max_length", "max_length": 32, "truncation": True}
        batches.append(
            {**tokenizer(texts, return_tensors="pt", **padding), "labels": torch.tensor(labels)}
        )
    torch.manual_seed(0)
    model = WithLoss(tf.AutoModelForSequenceClassification.from_pretrained(name)).train()
    print(f"The mean loss of each {stretch} steps")
    for drops, is_ours in itertools.product((False, True), repeat=2):
        own = copy.deepcopy(model) if drops else without_dropout(model)
        own, losses = ours(own) if is_ours else own, []
        update = torch.optim.AdamW(own.parameters(), lr=5e-5).step
        update = torch.compile(update, backend="stridewise") if is_ours else update
        for batch in batches:
            own.zero_grad()
            (loss := own(**batch)).backward()
            update()
            losses.append(loss.item())
        means = (f"{mean:.4f}" for mean in torch.tensor(losses).view(-1, stretch).mean(1))
        print("|", ("eager", "ours")[is_ours], "with dropout" * drops, "|", " | ".join(means), "|")


PARTS = {"verify": verify, "speed": speed, "bytes": moved, "counters": counted}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=[*PARTS, "tune"])
    parser.add_argument("--filter", default="", help='a regular expression, as for "bert bf16"')
    parser.add_argument("--device", default="cpu", help="to verify on")
    parser.add_argument("--seconds", type=float, default=3, help="to time each way")
    parser.add_argument("--no-inductor", action="store_true")
    parser.set_defaults(faults=0, ratios=[])
    given = parser.parse_args()
    tf.logging.set_verbosity_error()
    keep_freed_memory()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads\n")
    if given.part == "tune":
        fine_tune()
        return
    for name, kind in itertools.product(ARCHITECTURES, ("f32", "bf16")):
        if re.search(given.filter, f"{name} {kind}"):
            cells = name, kind, *PARTS[given.part](name, kind == "bf16", given)
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    if given.ratios:
        print(f"\n{statistics.geometric_mean(given.ratios):.2f}x the better peer")
    sys.exit(f"{given.faults} fail" if given.faults else 0)


if __name__ == "__main__":
    main()
