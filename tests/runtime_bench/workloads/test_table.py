import pytest

from stridewise import ConvSignature, InvalidValueError

HEADER = "name,in_channels,out_channels,height,kernel,padding"
ROW = "first,64,1024,14,3,1"
CLEAN = f"{HEADER}\n{ROW}\n"
SIGNATURE = ConvSignature((1, 64, 14, 14), (1024, 64, 3, 3), padding=1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", mark) for mark in (";", "\t", " , ", "   ", " | ")),
        CLEAN.upper(),
        f"Layers, by size\nsep=,\n\n{HEADER}\n,,,,,\n# note\n{ROW}\n\nTotal,64,,,,\nMade in May",
        f"# {CLEAN}",
        f"Conv\n{CLEAN}",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("64", "64.0").replace("14", "1.4E+01"),
        CLEAN.replace("1024", '"1,024"'),
        CLEAN.replace("first", '"two\nlines, one cell"'),
        CLEAN.replace(",3,1", ',3x3,"(1, 1)"'),
        CLEAN.replace(",3,1", ",3,same"),
        f"{HEADER.replace(',', ';')}\nfirst;64,0;1 024;14,0;3,0;1,0",
        "Num Filter,IFMAP Height,Channels,Filter Height,PAD\n1024,14,64,3,1",
        "| c | k | h | r | pad |\n|---|---|:-:|---|---|\n| 64 | 1024 | 14 | 3 | 1 |",
        f"{CLEAN}k,c,h,r,pad\n1024,64,14,3,1",
    ],
)
def test_tables_as_people_save_them(only, content):
    assert only(content) == SIGNATURE


@pytest.mark.parametrize(
    "label",
    [
        *("Total", "TOTALS", "total:", "Subtotal", "Sub-total", "Grand Total", "grand_total"),
        *("Sum", "Sum of layers", "Average", "avg.", "Mean:", "Geomean", "**Total**"),
        *("Stage 1 Total", "Total (all layers)", "Mean (5 layers)"),
    ],
)
@pytest.mark.parametrize(
    ("header", "row", "total"),
    [
        (HEADER, ROW, "{},1091,2176,294,11,4"),
        ("n,c,k,h,r,pad", "1,64,1024,14,3,1", "{},1091,2176,294,11,4"),
        ("c,k,h,r,pad,name", "64,1024,14,3,1,first", "1091,2176,294,11,4,{}"),
        (f"op,{HEADER}", f"conv,{ROW}", ",{},1091.5,2176,294,11,4"),
    ],
)
def test_each_total_is_passed_over_and_named(read, only, label, header, row, total):
    content = "\n".join([header, row, total.format(label), row, total.format(label)])
    assert only(content) == SIGNATURE
    assert [warning.partition(" as a total")[0] for warning in read(content).warnings] == [
        f"f:{line}: the row {label!r} is passed over" for line in (3, 5)
    ]


@pytest.mark.parametrize(
    "name", ["total_conv", "sum_1", "mean_head", "conv_total", "head.mean", "Sum:0", "avg pool"]
)
def test_a_layer_with_such_a_word_in_its_name_is_read(read, name):
    workload = read(CLEAN.replace("first", name))
    assert ([case.label for case in workload.cases], workload.warnings) == ([name], [])


def test_sum_and_mean_as_ops_are_not_totals(read):
    workload = read("op,name,c,k,h,r\nsum,a,2,,8,\nReduceMean,mean,2,,8,\nTotal,,4,4,16,3")
    assert [skip.op for skip in workload.skipped] == ["sum", "reducemean"]
    assert len(workload.warnings) == 1


def test_every_column(read):
    (case,) = read(
        "n,c,k,d,h,w,filter_depth,r,s,stride,stride_w,pad_h,dilation,output_padding,g,transposed,"
        "bias,dtype,layout,weight_layout,direction,count,layer name\n"
        "2,4,6,5,7,9,1,2,3,2,3,1,2,1,2,TRUE,yes,torch.bfloat16,ndhwc,NCDHW,Input Grad,5,up"
    ).cases
    assert (case.count, case.label, case.origin) == (5, "up", "f:2")
    assert case.signature == ConvSignature(
        (2, 4, 5, 7, 9),
        (4, 3, 1, 2, 3),
        stride=(2, 2, 3),
        padding=(0, 1, 0),
        dilation=2,
        output_padding=1,
        groups=2,
        transposed=True,
        bias=True,
        dtype="bf16",
        layout="NDHWC",
        weight_layout="NCDHW",
        direction="input_grad",
    )


def test_the_op_column(read):
    workload = read(
        "op,c,k,h,r,dtype,count\nConv1d,2,4,8,3,,\nConvTranspose2d,2,4,8,3,,\n"
        "MaxPool,2,,8,3,,4\nconv,2,4,8,3,float8,2"
    )
    assert [case.signature for case in workload.cases] == [
        ConvSignature((1, 2, 8), (4, 2, 3)),
        ConvSignature((1, 2, 8, 8), (2, 4, 3, 3), transposed=True),
    ]
    assert [(skip.op, skip.count) for skip in workload.skipped] == [("maxpool", 4), ("conv", 2)]


def test_a_table_of_another_op_needs_no_convolution_columns(read):
    workload = read("op,batch,tables,ads,length,broadcast\nunheard_of,1,2,3,4,no")
    assert (workload.lines, workload.warnings) == ({"other": 1, "skipped": 1}, [])


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (f"{HEADER},strid\n{ROW},2", "f:1: unknown columns are ignored: 'strid'"),
        (f"{HEADER},stride\n{ROW}", "f:2: a row has fewer cells"),
        (f"{HEADER},batch\n{ROW},NaN", "f:2: batch is 'NaN', so it takes its default"),
    ],
)
def test_warnings(read, only, content, warning):
    assert only(content) == SIGNATURE
    assert read(content).warnings[0].startswith(warning)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a;;8;14;3;1", "in_channels is missing"),
        ("a;6.5;8;14;3;1", "in_channels must be a whole number, got '6.5'"),
        ("a;1.000;8;14;3;1", "could be 1000 or a decimal"),
        ("a;1,000;8;14;3;1", "could be 1000 or a decimal"),
        ("a;4;8;14;3;1,0", "could be one number or one for each axis"),
        ("a;4;8;14;3x3x3;1", "must have 1 or 2 values"),
        ("a;4;8;1e99;3;1", "12 digits"),
        ("a;4;8;14;3;1;1", "7 cells but the header has 6"),
        ("a,4,8,14,3,1", "not separated by ';'"),
        ('"a;4;8;14;3;1', "a quote is not closed"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_read(read, row, cause):
    workload = read("\n".join([HEADER.replace(",", ";"), row, ROW.replace(",", ";")]))
    (error,) = workload.errors
    assert error.startswith("f:2: ")
    assert cause in error
    assert [case.signature for case in workload.cases] == [SIGNATURE]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("c,k,h,r,channels", "f:1: the columns 'c' and 'channels' both mean in_channels"),
        ("c,outs,h,r", "f:1: the table has no column for out_channels.*'outs'"),
    ],
)
def test_an_unusable_header_stops_the_reading(read, header, cause):
    with pytest.raises(InvalidValueError, match=cause):
        read(f"{header}\n1,1,1,1")


def test_a_comment_among_commands_is_not_a_header(only):
    assert only("# n, c, h, w\nconv -n 5 -F 1").input_shape[0] == 5
