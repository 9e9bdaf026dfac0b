"""Hydra's own settings that have no effect here, and so are refused."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from pipeline.core.redaction import leaves

_FOLDERS = "a report goes to OUTPUT_ROOT/NAME/vNNNN. Set output_root and name."
# With Hydra's default, and any other value that asks for what happens anyway.
_WITHOUT_EFFECT: dict[tuple[str, ...], tuple[tuple[Any, ...], str]] = {
    ("run", "dir"): (("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",), _FOLDERS),
    ("sweep", "dir"): (("multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",), _FOLDERS),
    ("sweep", "subdir"): (("${hydra.job.num}",), _FOLDERS),
    ("output_subdir",): ((".hydra", None), _FOLDERS),
    ("job", "chdir"): ((None, False), f"a run stays in the current directory, and {_FOLDERS}"),
}
_READS_A_FOLDER = re.compile(r"\$\{\s*hydra[:.](runtime\.output_dir|run\.dir|sweep\.(?:sub)?dir)")


def problems(written: dict[str, Any], sweep: bool) -> Iterator[str]:
    """`written` is a composed config with Hydra's part, unresolved."""
    own = dict(leaves(written["hydra"]))
    for place, (harmless, instead) in _WITHOUT_EFFECT.items():
        if own.get(place) not in harmless:
            yield f"hydra.{'.'.join(place)}: has no effect, since {instead}"
    if "MULTIRUN" in str(own.get(("mode",))) and not sweep:
        yield "hydra.mode: has no effect. Add -m for a sweep."
    for place, value in leaves({key: it for key, it in written.items() if key != "hydra"}):
        if found := _READS_A_FOLDER.search(str(value)):
            key = ".".join(map(str, place))
            yield f"{key}: Hydra's {found[1]} is not where reports go. Write ${{output_root}}."
