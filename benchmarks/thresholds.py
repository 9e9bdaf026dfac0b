"""What the thresholds of the warnings catch on pretrained ResNet-18, healthy and with a fault.

In each of the eight blocks in turn, the strongest channel of the first BatchNorm is multiplied by
64 and the next conv's matching input is divided by 64. That keeps the float output and ruins the
quantizer between them. The warnings' thresholds lie between the healthy and the faulty figures.
"""

from __future__ import annotations

from subjects import BLOCKS, Subject, head, keep_quiet, resnet18, with_outlier_channel

import pipeline
from pipeline.data.batch import Data


def show_thresholds(subject: Subject, data: Data) -> None:
    simulated = subject.calibrated()
    result = pipeline.featuremap_similarity([subject.network, simulated], data)
    lowest = [
        min(row[column] for row in result.tables["layers"] if row[column] is not None)
        for column in ("local_sqnr_db", "local_channel_sqnr_db", "sqnr_db")
    ]
    flagged = [finding.layer for finding in result.findings]
    print(f"  {subject.name}: {', '.join(f'{value:.1f} dB' for value in lowest)}; {flagged}")
    checked = pipeline.check_quantizers([simulated], data)
    peak = max(row["peak_ratio"] or 0 for row in checked.tables["quantizers"])
    faults = [(finding.code, finding.layer) for finding in checked.findings]
    print(f"    highest peak ratio {peak:.1f}; {faults}", flush=True)


def main() -> None:
    keep_quiet()
    healthy = resnet18()
    few = head(healthy.held_out, 16)
    print("model: lowest local, median-channel and accumulated SQNR; layers flagged")
    show_thresholds(healthy, few)
    for path in BLOCKS:
        show_thresholds(with_outlier_channel(healthy, path), few)


if __name__ == "__main__":
    main()
