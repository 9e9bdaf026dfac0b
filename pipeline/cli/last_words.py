"""What the user is told of a run that did not come to its end."""

from __future__ import annotations

from pathlib import Path

from pipeline.report.formats import counted, printable
from pipeline.report.store.manifest import Manifest


def ended_early(folder: Path, manifest: Manifest) -> str:
    reason = printable(manifest.reason or "the sweep was stopped").removesuffix(".")
    if manifest.jobs is None:
        kept = counted(sum(r.succeeded for r in manifest.stages.values()), "stage")
    else:
        kept = counted(sum(job.status == "ok" for job in manifest.jobs), "job")
    page = folder / "index.html"
    return (
        f"{'Interrupted' if manifest.status == 'interrupted' else 'error'}: {reason}.\n"
        f"{kept} had finished. Report: {page if page.is_file() else folder}\n"
    )
