"""How large a report's page is, and how fast Chromium opens it, at 200 and at 2,000 layers.

python benchmarks/page.py [REPORT]    # by default, of a new run of qat_vs_float
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from browser import find_chromium
from deep_report import deepened
from playwright.sync_api import Browser, sync_playwright

from pipeline.report.store.files import Report, read_report
from pipeline.report.views.render import write_pages

DEPTHS, REPEATS = (200, 2000), 5
SECONDS_AT = "name => performance.getEntriesByName(name)[0].startTime / 1000"


def opened(browser: Browser, file: Path) -> tuple[float, ...]:
    """Seconds until the top shows, the table works, and the page has loaded.

    The last figure is the time that a sort takes.
    """
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        page = context.new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        loaded = time.perf_counter() - start
        page.evaluate("async () => { table.scrollIntoView(); await nextFrame(); }")
        sorting = page.evaluate(
            "async () => { const start = performance.now(); headings[3].click();"
            " await nextFrame(); return (performance.now() - start) / 1000; }"
        )
        paint, table = (page.evaluate(SECONDS_AT, at) for at in ("first-contentful-paint", "table"))
        return paint, table, loaded, sorting


def measure(browser: Browser, report: Report, root: Path) -> None:
    print("layers   MB  writing  first paint  table  loaded  a sort (seconds)")
    figures = []
    for depth in DEPTHS:
        deep = deepened(report, depth, root / str(depth))
        start = time.perf_counter()
        write_pages(deep)
        writing, file = time.perf_counter() - start, deep.folder / "index.html"
        runs = [opened(browser, file) for _ in range(REPEATS)]
        paint, table, loaded, sorting = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{depth:6} {file.stat().st_size / 1e6:4.1f} {writing:8.1f} {paint:12.2f} "
            f"{table:6.2f} {loaded:7.2f} {sorting:7.2f}"
        )
        figures.append((writing, loaded))
    (writing, loaded), (deep_writing, deep_loaded) = figures
    print(
        f"Ten times the layers: {deep_writing / writing:.1f}× the time to write, "
        f"{deep_loaded / loaded:.1f}× the time to open"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        folder = Path(sys.argv[1]) if sys.argv[1:] else Path(root, "qat_vs_float", "v0001")
        if not sys.argv[1:]:
            command = [sys.executable, "-m", "pipeline", "+experiment=qat_vs_float"]
            subprocess.run([*command, f"output_root='{root}'"], check=True, capture_output=True)
        browser = playwright.chromium.launch(executable_path=find_chromium())
        measure(browser, read_report(folder), Path(root))


if __name__ == "__main__":
    main()
