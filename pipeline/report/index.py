"""The page that lists every experiment's versions under an output root."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pipeline.report import store
from pipeline.report.templating import render


def write_index(root: Path) -> None:
    experiments: dict[str, list[Any]] = {}
    for folder, manifest in store.stored_runs(root):
        has_page = (folder / "index.html").is_file()
        experiments.setdefault(folder.parent.name, []).insert(0, (folder.name, manifest, has_page))
    store.write_text(root / "index.html", render("index.html", {"experiments": experiments}))
