"""ONNX files from ONNX's own text format, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper, parser


def saved(folder, text, opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = parser.parse_model(f"{header} graph {text}")
    arrays = (numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items())
    model.graph.initializer.extend(arrays)
    onnx.save(model, path := folder / "model.onnx")
    return path


def assert_agrees(kernel, path, *inputs, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    # Each node is to mean what ONNX says, and not what a fusion makes of it.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: np.asarray(given) for each, given in zip(session.get_inputs(), inputs)}
    found = kernel(*inputs)
    found = found if isinstance(found, tuple) else [found]
    for ours, theirs in zip(found, session.run(None, feed), strict=True):
        ours, theirs = torch.as_tensor(ours), torch.from_numpy(theirs)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
