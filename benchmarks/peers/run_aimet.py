"""Quantize FOLDER/float.onnx with AIMET's lite mixed precision, into aimet.onnx and aimet.json.

AIMET takes a share of layers to flip and no target, so --min-sqnr-db is only recorded.
"""

from __future__ import annotations

import logging
import time

from measuring import Cost, peak_bytes
from peer_job import Job, command_line, sqnr_db

# isort: split
import aimet_onnx
from aimet_onnx import lite_mp

MASK_BELOW = -1e30


def leave_masks_float(sim: aimet_onnx.QuantizationSimModel) -> int:
    """An attention mask adds the lowest float, and a range that wide rounds every score to 0."""
    masks = [
        quantizer
        for quantizer in sim.qc_quantize_op_dict.values()
        if quantizer.enabled and any(e.min < MASK_BELOW for e in quantizer.get_encodings() or ())
    ]
    for quantizer in masks:
        quantizer.enabled = False
    return len(masks)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument(
        "--percent-to-flip",
        type=float,
        default=12.0,  # leaves ResNet-18 with 16 integer convs of 20
        help="share of the layers that leave int8; default: %(default)s",
    )
    # AIMET's default is float16, which exports float weights. Where such a layer lies between
    # quantizers, onnxruntime quantizes them again, per tensor, and the gain is lost.
    parser.add_argument(
        "--flip-to",
        choices=["int16", "float16"],
        default="int16",
        help="their precision; default: %(default)s",
    )
    options = parser.parse_args()
    if not 0 <= options.percent_to_flip <= 100:
        parser.error("--percent-to-flip must be from 0 to 100")
    logging.disable(logging.INFO)

    job = Job.start(options.folder)
    # The defaults are min-max ranges, asymmetric activations and symmetric per-channel weights.
    sim = aimet_onnx.QuantizationSimModel(job.model, dummy_input=job.calibration[0])
    sim.compute_encodings(job.calibration)
    masks_left_float = leave_masks_float(sim)

    started, wall = time.process_time(), time.perf_counter()
    scores = aimet_onnx.analyze_per_layer_sensitivity(
        sim, lambda session: sqnr_db(session, job.search)[0]
    )
    cost = Cost(time.process_time() - started, time.perf_counter() - wall, peak_bytes())

    lite_mp.flip_layers_to_higher_precision(
        sim, scores, options.percent_to_flip, getattr(aimet_onnx, options.flip_to)
    )
    sim.compute_encodings(job.calibration)
    job.finish(
        "aimet",
        sim.to_onnx_qdq(prequantize_constants=True, force_activation_as="unsigned"),
        version=aimet_onnx.__version__,
        min_sqnr_db=options.min_sqnr_db,
        percent_to_flip=options.percent_to_flip,
        flip_to=options.flip_to,
        masks_left_float=masks_left_float,
        worst_layers=sorted(scores, key=scores.get)[:5],
        sensitivity_cost=cost,
    )


if __name__ == "__main__":
    main()
