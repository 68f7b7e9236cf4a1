"""Small PTX kernels, written as their bodies alone."""

import numpy as np

from stridewise.simulator import launch

TEMPLATE = """.version 8.6
.target {target}
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
{top}
.visible .entry k({parameters}) {directives}
{{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<40>; .reg .b64 %d<8>;
.reg .b32 %t, %b, %s, %own; .reg .b64 %a<5>, %at<5>, %i;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %s, dynamic; mad.lo.u32 %own, %t, 4, %s;
mad.lo.u32 %r0, %b, %ntid.x, %t; cvt.u64.u32 %i, %r0;
{loads}
{body}
ret;
}}
"""


def kernel(body, sizes=(), target="sm_90a", top="", directives=""):
    """Has a pointer for each of `sizes`, the bytes of an element.

    %t is the thread, %b the block, %s the start of shared memory and %own the thread's word there.
    %a0 is the first argument, and %at0 the thread's own element of it.
    """
    return TEMPLATE.format(
        target=target,
        top=top,
        directives=directives,
        body=body,
        parameters=", ".join(f".param .u64 p{n}" for n in range(len(sizes))),
        loads=" ".join(
            f"ld.param.u64 %a{n}, [p{n}]; mad.lo.u64 %at{n}, %i, {size}, %a{n};"
            for n, size in enumerate(sizes)
        ),
    )


def run(body, *arrays, threads=64, blocks=1, shared=8192, **options):
    ptx = kernel(body, [array.itemsize for array in arrays], **options)
    return launch(ptx, "k", (blocks, 1, 1), (threads, 1, 1), shared, arrays)


def words(body, *arrays, threads=64, blocks=1, **options):
    """What each thread has in %r1 after the body. The arrays are arguments 1 and up."""
    result = np.zeros(blocks * threads, np.uint32)
    body += "\nst.global.u32 [%at0], %r1;"
    run(body, result, *arrays, threads=threads, blocks=blocks, **options)
    return result


def evaluate(opcode, result_type, *operands):
    """One instruction, with a thread for each element of the operands."""
    result = np.zeros(len(operands[0]), result_type)
    arrays = [result, *map(np.ascontiguousarray, operands)]
    names = [f"%{'.h.r...d'[a.itemsize - 1]}{n + 1}" for n, a in enumerate(arrays)]
    loads = [f"ld.global.b{8 * a.itemsize} {names[n]}, [%at{n}];" for n, a in enumerate(arrays)]
    store = f"st.global.b{8 * result.itemsize} [%at0], {names[0]};"
    run(f"{' '.join(loads[1:])} {opcode} {', '.join(names)}; {store}", *arrays, threads=len(result))
    return result
