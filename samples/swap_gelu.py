"""A pass of your own: stridewise run samples/tiny.py:build --plugin samples/swap_gelu.py"""

import stridewise as sw


class SwapGelu(sw.Pass):
    """GELU by its tanh approximation."""

    def apply(self, module: object, compilation: object) -> None:
        for op in sw.Op.all_in(module):
            match op:
                case sw.Op("aten.gelu", [x, "none"]):
                    op.replace_with(op.new("aten.gelu", x, "tanh"))
