"""Quantize FOLDER/float.onnx with NNCF's accuracy control, into nncf.onnx and nncf.json."""

from __future__ import annotations

from collections.abc import Iterable

from peer_job import MAX_SQNR_DB, Case, Job, command_line, open_session, sqnr_db

# isort: split
import nncf
import nncf.onnx.quantization.quantize_model  # NNCF would import it on the clock
import onnx


def validate(model: onnx.ModelProto, cases: Iterable[Case]) -> tuple[float, list[float]]:
    """With a score for each batch, or NNCF opens a session for each to get them."""
    return sqnr_db(open_session(model), cases)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--overflow-fix",
        choices=[fix.value for fix in nncf.OverflowFix],
        default=nncf.OverflowFix.FIRST_LAYER.value,  # NNCF's advice for AVX2
        help="which weights keep to half of the int8 range; default: %(default)s",
    )
    options = parser.parse_args()

    job = Job.start(options.folder)
    # NNCF cannot tell a transformer by itself. Token ids give one away.
    reads_tokens = any(array.dtype.kind == "i" for array in job.calibration[0].values())
    quantized = nncf.quantize_with_accuracy_control(
        job.model,
        nncf.Dataset(job.calibration),
        nncf.Dataset(job.search, lambda case: case.feed),
        validate,
        max_drop=MAX_SQNR_DB - options.min_sqnr_db,
        drop_type=nncf.DropType.ABSOLUTE,
        preset=nncf.QuantizationPreset.MIXED,  # asymmetric activations
        target_device=nncf.TargetDevice.CPU,
        subset_size=max(len(job.calibration), len(job.search)),  # every batch of both
        model_type=nncf.ModelType.TRANSFORMER if reads_tokens else None,
        advanced_quantization_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix(options.overflow_fix)
        ),
    )
    job.finish(
        "nncf",
        quantized,
        version=nncf.__version__,
        min_sqnr_db=options.min_sqnr_db,
        overflow_fix=options.overflow_fix,
    )


if __name__ == "__main__":
    main()
