"""Names a copy of a graph so that the runtime's own names show what each came from.

The runtime drops node metadata, but it builds most new names around old ones: `relu_nchwc`,
`fc/MatMulAddFusion`. A file's own names may be empty, repeated or part of one another.
"""

from __future__ import annotations

import re
from dataclasses import replace

import onnx_ir as ir

from pipeline.models.onnx.files import OnnxFile

_TAG = re.compile(r"@([nt])(\d+)@")


class Tags:
    """`file` is the tagged copy. Tags lead back to `graph`, which carries the layer ids."""

    def __init__(self, file: OnnxFile, graph: ir.Graph) -> None:
        self.nodes = list(graph.all_nodes())  # each is followed by those of its subgraphs
        self._values: list[ir.Value] = []
        copy = file.editable()
        for number, (own, node) in enumerate(zip(self.nodes, copy.graph.all_nodes(), strict=True)):
            node.name = f"@n{number}@"
            for own_value, value in zip(own.outputs, node.outputs, strict=True):
                if value.name:  # an optional output that is left out has none
                    value.name = f"@t{len(self._values)}@"
                    self._values.append(own_value)
        self.file = replace(file, proto=ir.to_proto(copy))

    def node_in(self, name: str | None) -> ir.Node | None:
        found = _TAG.search(name or "")
        return self.nodes[int(found[2])] if found and found[1] == "n" else None

    def value_in(self, name: str | None) -> ir.Value | None:
        found = _TAG.search(name or "")
        return self._values[int(found[2])] if found and found[1] == "t" else None

    def untagged(self, name: str | None) -> str:
        """The name that the runtime gives when it runs the file itself."""

        def own_name(found: re.Match[str]) -> str:
            if found[1] == "t":
                return str(self._values[int(found[2])].name)
            node = self.nodes[int(found[2])]
            return node.name or str(node.outputs[0].name)

        return _TAG.sub(own_name, name or "")
