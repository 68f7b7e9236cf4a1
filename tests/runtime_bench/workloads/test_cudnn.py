import pytest

from stridewise import ConvSignature

EXPECTED = {"stride": (2, 1), "padding": (1, 0), "groups": 2, "dtype": "f16", "layout": "NHWC"}
SHAPES = (2, 8, 9, 7), (6, 4, 3, 1)


def descriptor(name, kind, **fields):
    lines = [f"{name}: type={kind}:"]
    lines += [
        f"    {key}: type=int; val={value};".replace(", ", ",") for key, value in fields.items()
    ]
    return "".join(f"i!     {line}\n" for line in lines)


def logged(function="cudnnConvolutionForward", names="xwy", dtype="HALF", out=(2, 6, 5, 7)):
    x, w, y = names
    kind = {"dataType": f"CUDNN_DATA_{dtype} (2)"}
    return (
        f"I! CuDNN (v8005) function {function}() called:\n"
        "i!     alpha: type=CUDNN_DATA_FLOAT; val=1.000000;\n"
        + descriptor(f"{x}Desc", "tensor", **kind, dimA=[2, 8, 9, 7], strideA=[504, 1, 56, 8])
        + "loss 0.3, stride = 4\n"
        + descriptor(
            f"{w}Desc", "filter", **kind, dimA=[6, 4, 3, 1], format="CUDNN_TENSOR_NHWC (1)"
        )
        + descriptor(
            "convDesc", "conv", padA=[1, 0], strideA=[2, 1], dilationA=[1, 1], groupCount=2
        )
        + descriptor(f"{y}Desc", "tensor", **kind, dimA=list(out), strideA=[210, 1, 42, 6])
        + "i! Time: 2024-01-01T00:00:00\n\n"
    )


PASTED = """RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR
net = torch.nn.Conv2d(8, 6, kernel_size=[3, 1], padding=[1, 0], stride=[2, 1], groups=2)

ConvolutionParams
    memory_format = ChannelsLast
    data_type = CUDNN_DATA_HALF
    padding = [1, 0, 0]
    stride = [2, 1, 0]
    dilation = [1, 1, 0]
    groups = 2
input: TensorDescriptor 0x7f01
    type = CUDNN_DATA_HALF
    dimA = 2, 8, 9, 7,
    strideA = 504, 1, 56, 8,
output: TensorDescriptor 000001F1E879F670
    type = CUDNN_DATA_HALF
    dimA = 2, 6, 5, 7,
    strideA = 210, 1, 42, 6,
weight: FilterDescriptor 0x7f03
    type = CUDNN_DATA_HALF
    tensor_format = CUDNN_TENSOR_NHWC
    dimA = 6, 4, 3, 1,
Pointer addresses:
    input: 0x7e00
"""


def test_each_call_of_a_log_counts(read):
    log = (
        logged("cudnnGetConvolutionForwardWorkspaceSize")
        + logged() * 2
        + logged("cudnnConvolutionBackwardData", ("dx", "w", "dy"))
        + logged("cudnnConvolutionBackwardFilter", ("x", "dw", "dy"))
        + "I! CuDNN (v8005) function cudnnPoolingForward() called:\n"
    )
    workload = read(log)
    assert [(case.signature, case.count) for case in workload.cases] == [
        (ConvSignature(*SHAPES, **EXPECTED, direction=direction), count)
        for direction, count in (("forward", 2), ("input_grad", 1), ("weight_grad", 1))
    ]
    assert [skip.op for skip in workload.skipped] == ["cudnnpoolingforward"]
    assert workload.lines.total() == len(log.splitlines())


def test_a_call_of_the_graph_api(read, only):
    operation = (
        "i!   operation: type=CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:\n"
    )
    head, _, rest = logged("cudnnBackendExecute", ("dx", "w", "dy")).partition("\n")
    assert only(f"{head}\n{operation}{rest}").direction == "input_grad"
    assert "torch.profiler" in read(head).skipped[0].reason


@pytest.mark.parametrize(
    "paste",
    [str, lambda text: " ".join(text.split()), lambda text: text.replace("\n", "\n> "), str.upper],
)
def test_torchs_block_as_people_paste_it(only, paste):
    assert only(paste(PASTED)) == ConvSignature(*SHAPES, **EXPECTED)
    backward = paste(PASTED + "Additional pointer addresses:\n    grad_weight: 0x1\n")
    assert only(backward).direction == "weight_grad"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (logged()[:400], "cut off"),
        (logged(out=(2, 6, 4, 7)), "the output is (2, 6, 4, 7)"),
        (PASTED.partition("weight:")[0], "does not describe its filter"),
    ],
)
def test_errors(read, text, cause):
    (error,) = read(text).errors
    assert cause in error


def test_other_types_are_skipped(read):
    assert "int8" in read(logged(dtype="INT8")).skipped[0].reason
