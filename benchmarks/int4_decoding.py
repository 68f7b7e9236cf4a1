"""Times a language model's step on int4 weights, beside ONNX Runtime's MatMulNBits.

The step takes one token and no cache, so its time is that of reading the weights.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import engines
import onnx
import torch
from quantized import FirstResult, distance

import stridewise as sw
from stridewise.machine import cpu_name, keep_freed_memory
from stridewise.runtime_bench.devices.registry import find_target
from stridewise.runtime_bench.measure.known_ceilings import known_ceilings
from stridewise.runtime_bench.measure.timing import Effort, time_in_rounds

CHECKPOINT, BLOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", 32


def written(folder: Path, token: torch.Tensor) -> list[Path]:
    """Returns the file that keeps its activations in f32, and the one that lets them be rounded."""
    import transformers
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    exact, rounding = paths = [folder / f"int4-level{level}.onnx" for level in (0, 4)]
    if not rounding.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            CHECKPOINT, dtype=torch.float32, use_cache=False
        )
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(FirstResult(model).eval(), (token,), exact, dynamo=False)
        quantizer = MatMulNBitsQuantizer(onnx.load(exact), block_size=BLOCK, is_symmetric=True)
        quantizer.process()
        onnx.save(small := quantizer.model.model, exact)
        for node in (each for each in small.graph.node if each.op_type == "MatMulNBits"):
            node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
        onnx.save(small, rounding)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which the files stay")
    arguments, token = parser.parse_args(), torch.tensor([[504]])
    logging.disable(logging.WARNING)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        paths = written(arguments.keep or Path(folder), token)
        kernel = sw.compile(paths[0], (token,))
        peers = {path.stem: engines.onnx_runtime(path, [token]) for path in paths}
        times = time_in_rounds({"ours": partial(kernel, token), **peers}, Effort(2), True)
    nbytes = sum(d.operands[1].nbytes for d in kernel.dispatches if "uint4" in d.name)
    ceilings, gbps = (
        known_ceilings(find_target("cpu"), None, print),
        nbytes / times["ours"].median_us / 1e3,
    )
    print(f"{cpu_name()}: {nbytes / 1e6:.0f} MB of weights, {len(kernel.dispatches)} launches")
    share = gbps / ceilings.read_gbps[-1].value
    print(f"They are read at {gbps:.1f} GB/s, {share:.0%} of the probed rate.")
    for name, each in times.items():
        error = distance([peers[name]()], [kernel(token)]) if name in peers else 0
        print(f"{name}: {each.median_us / 1e3:.2f} ms, {error:.0e} from ours")


if __name__ == "__main__":
    main()
