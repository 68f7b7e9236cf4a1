"""The kernel families, each with its op, its problem, and the code that its generators share.

A *family* is one kind of kernel, such as GEMM or reduction. Its *op* stands for it in the IR. Its
*problem* describes one instance by shapes, strides and settings, and knows no target. A backend's
*generator* turns a problem into kernel launches.
"""
