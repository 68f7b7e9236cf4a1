"""The version, the capabilities and the extensions that a `spirv.module` declares."""

import re

from iree.compiler import ir


def require(module: ir.Operation, capability: str, extension: str) -> None:
    """Add a capability and its extension, and declare at least SPIR-V 1.4.

    IREE may declare 1.0, and still decorate integer ops and list buffers as only 1.4 allows.
    """
    version, capabilities, extensions = str(module.attributes["vce_triple"]).split("[")
    version = re.sub(r"v1\.[0-3]", "v1.4", version)
    needs = f"{version}[{capability}, {capabilities}[{extension}, {extensions}"
    module.attributes["vce_triple"] = ir.Attribute.parse(needs, module.context)
