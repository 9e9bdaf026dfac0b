"""The line of the model's code behind a graph node, from the stack trace that export records."""

from __future__ import annotations

import re

from torch.fx import GraphModule, Node

from pipeline.models.source_lines import printed_frames

# By name and not by folder: a saved graph holds the paths of the computer that exported it.
_NOT_THE_MODEL = re.compile(r"^<(?!ipython|stdin|string)|[/\\](torch|torchao)[/\\]")


def source_line(node: Node, in_own_layer: bool) -> str | None:
    """Inside a layer whose class is the model's own, it is the line that calls that layer."""
    frames = printed_frames(node.meta.get("stack_trace") or "")
    forwards = [depth for depth, (_, function) in enumerate(frames) if function == "forward"]
    if in_own_layer and forwards:
        frames = frames[: forwards[-1]]
    for (file, line), _ in reversed(frames):
        if not _NOT_THE_MODEL.search(file):
            name = re.split(r"[/\\]", file)[-1]
            return f"{name}:{line}"
    return None


def drop_history(root: GraphModule) -> None:
    """Stack traces would put this computer's paths into a saved file. The notes on earlier passes
    would make its size depend on whether a stage came from the cache."""
    for module in root.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
            notes = node.meta.pop("custom", {})
            if kept := {key: note for key, note in notes.items() if "_torchdynamo" not in key}:
                node.meta["custom"] = kept
