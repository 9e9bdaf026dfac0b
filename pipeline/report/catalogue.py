"""Every finding that quantscope raises. Reports take the titles, and the reference all of it."""

from __future__ import annotations

from typing import NamedTuple


class Entry(NamedTuple):
    title: str
    severity: str  # in words, since it may depend on the case
    raised_when: str


# In order of importance: what voids the figures, then quality, placement and speed, then hints.
CATALOGUE = {
    "random_calibration": Entry(
        "Calibrated on random input", "warning", "Calibration or QAT used random input"
    ),
    "few_calibration_samples": Entry(
        "Few calibration samples",
        "warning; info from 16 on",
        "Calibration had under [64 distinct samples](quantize.md#samples)",
    ),
    "guessed_preprocessing": Entry(
        "The preprocessing is a guess",
        "warning",
        "`data.preprocess` is not set and the model has no preprocessing of its own, in a run that "
        "measures only structure and timing",
    ),
    "no_kv_cache": Entry(
        "A language model without its cache",
        "warning",
        "A causal model could not be exported [with its cache](#export_onnx)",
    ),
    "data_overlap": Entry(
        "Scored on training or calibration samples",
        "warning",
        "Some of the scored samples were also used to train or calibrate the model",
    ),
    "labels_unfit": Entry(
        "The labels do not fit the model",
        "warning",
        "The reference itself scores no better than a guess, so a drop would mean nothing. For mAP "
        "that is under 5%, and for the word error rate 90% or more",
    ),
    "no_detections": Entry(
        "The reference detects nothing",
        "warning",
        "None of the reference's boxes reaches the [score threshold](#taskdetection)",
    ),
    "detections_changed": Entry(
        "The detections changed",
        "warning",
        "`detection_agreement` is under 90%, even at the top of its interval",
    ),
    "labels_unused": Entry(
        "The labels could not be used",
        "warning",
        "A label is not one of the model's classes, or there is not one label for each prediction",
    ),
    "unpaired": Entry(
        "The models could not be paired", "warning", "No layer, or no output, could be paired"
    ),
    "nonfinite": Entry(
        "NaN or infinity appears",
        "error when it reaches an output; warning when the outputs stay finite but are under 30"
        " dB; otherwise info",
        "Only one of two models has NaN or infinity. Attention masks do not count",
    ),
    "ruined_channels": Entry(
        "Channels of an output are ruined",
        "error",
        "An output that is not scored against labels has [ruined channels](#evaluate)",
    ),
    "uncalibrated": Entry(
        "Quantizers were never calibrated",
        "error; warning while observers only watch; info for a layer that does not run",
        "An observer has seen no data, or a quantizer still has scale 1 and zero point 0 "
        "although the data does not fill that range",
    ),
    "calibration_mismatch": Entry(
        "Calibrated on other preprocessing",
        "warning",
        "An input was calibrated on one common scale, such as 0 to 255, and the data is on another",
    ),
    "float16_overflow": Entry(
        "A value is too large for float16",
        "warning",
        "A float16 tensor's true value exceeds 65,504, and that changes the output",
    ),
    "batch_dependent": Entry(
        "Results depend on the batch",
        "warning",
        "Dynamic quantization is at least 6 dB better with each sample alone",
    ),
    "bias_overflow": Entry(
        "A bias does not fit int32",
        "warning",
        "A quantized bias is clipped at the limit of int32",
    ),
    "shared_scale": Entry(
        "One scale covers values of different kinds",
        "warning",
        "A concat's scale leaves one input under 10 dB, and another input is at least 16 times "
        "as large",
    ),
    "runtime_mismatch": Entry(
        "Kernels give wrong results on this machine",
        "warning",
        "A layer's kernel [saturates](quantize.md#weight-range-and-saturation) "
        "on this processor, or differs from "
        "the simulation by [more than rounding](#kernels)",
    ),
    "input_rounding": Entry(
        "Weight-only kernels also quantize their inputs",
        "warning",
        "A kernel [quantizes its own input](runtimes.md#input-rounding), and that leaves under 35 "
        "dB, or under 25 dB in a model with 4-bit weights",
    ),
    "fusion_changes_output": Entry(
        "Fusing changes the output",
        "warning",
        "The output of a fused copy agrees with the model's to less than 60 dB",
    ),
    "goal_missed": Entry(
        "Tuning missed a goal",
        "warning",
        "`tune` found no recipe that meets its goals. The run exits 3",
    ),
    "accuracy_drop": Entry(
        "Accuracy fell",
        "warning",
        "Accuracy fell by over 1 point, and McNemar's test gives p < 0.01",
    ),
    "score_drop": Entry(
        "The score got worse",
        "warning",
        "Even at the better end of its interval, the task's score is worse by over 1 point, "
        "perplexity by over 5%, or your own metric by over 2%",
    ),
    "sensitive_layer": Entry(
        "A layer causes much of the error",
        "warning above [these limits](#sensitivity); otherwise info",
        "A layer is among those that cause the most error at the output",
    ),
    "endless_transcripts": Entry(
        "Transcripts do not end",
        "warning",
        "The model's decoding had to be cut off on clips where the reference ends normally",
    ),
    "low_output_sqnr": Entry(
        "The output is far from the reference",
        "warning",
        "An output that is not scored against labels has an SQNR under 10 dB",
    ),
    "vectors_moved": Entry(
        "The embeddings changed",
        "warning",
        "The vectors or their nearest neighbours changed more than [`ship` allows](#taskembedding)",
    ),
    "ruined_samples": Entry(
        "Some samples are ruined",
        "warning",
        "An output that is not scored against labels has an SQNR under 6 dB for some samples",
    ),
    "clipping": Entry(
        "Values are clipped",
        "warning",
        "The data exceeds a quantizer's range, by [these rules](#check_quantizers)",
    ),
    "outlier_channel": Entry(
        "One channel sets the range for all",
        "warning",
        "One channel sets the range for all, by [these rules](#check_quantizers)",
    ),
    "wide_range": Entry(
        "A range is far too wide",
        "warning",
        "The data uses only a small part of a quantizer's range, by [these "
        "rules](#check_quantizers)",
    ),
    "divergence": Entry(
        "Layers differ from the reference",
        "warning",
        "A layer or an output breaks a [threshold](#featuremap_similarity)",
    ),
    "unexplained_error": Entry(
        "Some error is not from quantizers",
        "info; warning under 30 dB",
        "With every quantizer off, a model still agrees with the reference to less than 70 dB. "
        "Or, with only weights quantized, the whole model has over 2.5 times the sum of its "
        "layers' errors",
    ),
    "qat_worse": Entry(
        "Fine-tuning made it worse", "warning", "With `keep: last`, fine-tuning raised the loss"
    ),
    "qat_too_few_samples": Entry(
        "Too few samples to fine-tune",
        "warning",
        "QAT could not hold out 16 samples, so it did not train",
    ),
    "unsupported_op": Entry(
        "The target cannot run some layers",
        "error; warning for an operator that is newer than the target's opset; info for each "
        "further layer with the same cause",
        "The target can run an operator neither on its accelerator nor on its CPU",
    ),
    "slower": Entry(
        "The model is slower than the reference",
        "warning",
        "The speed-up is under 0.95 and its whole interval is under 1. A simulated model never "
        "raises it",
    ),
    "slower_prefill": Entry(
        "The model reads a prompt more slowly",
        "warning",
        "A language model's [prefill](speed.md#language-models) is slower than the reference's",
    ),
    "float_fallback": Entry(
        "Quantized layers run on float kernels",
        "warning; info when no conv or matrix product is affected",
        "The runtime gives a quantized layer [no integer kernel](speed.md#float-fallbacks). There "
        "is one finding for each cause",
    ),
    "cpu_fallback": Entry(
        "Layers fall back from the accelerator to the CPU",
        "warning; info if the layers do no multiply-accumulates and split no partition, and for "
        "each further layer with the same cause",
        "The [target](runtimes.md#will-it-run-on-my-chip) does not accelerate a layer",
    ),
    "timing_failed": Entry(
        "A model could not be timed",
        "error",
        "A model raised an error, crashed, hung or ran out of memory while it was timed",
    ),
    "profile_failed": Entry(
        "A model could not be profiled", "error", "A model failed under the profiler"
    ),
    "kernels_not_read": Entry(
        "Kernels could not be read",
        "error; info when `kernels` has only torch models",
        "The runtime could not list a model's kernels",
    ),
    "shared_op": Entry(
        "Modules are called more than once",
        "warning; info for a graph, or a module that changes no values",
        "A module is called more than once",
    ),
    "unused_op": Entry(
        "Modules are never called",
        "warning; info for Identity and Dropout",
        "A module is never called",
    ),
    "unfused": Entry(
        "Patterns are not fused",
        "info; warning when a quantizer sits inside",
        "A pattern is not fused",
    ),
    "taps_change_output": Entry(
        "Observing the layers changes the output",
        "info; warning under 20 dB, unless rounding explains it",
        "Adding outputs to read a deployed model's layers changed its result",
    ),
    "rounding_drift": Entry(
        "Two correct runs of one quantized model differ",
        "info",
        "Their outputs agree to under 30 dB, and [rounding explains "
        "that](runtimes.md#rounding-drift)",
    ),
    "layers_not_read": Entry(
        "Layers could not be read",
        "info",
        "A per-layer analysis skipped a file whose layers cannot be read",
    ),
    "device_absent": Entry(
        "A device is not available",
        "warning",
        "This machine or runtime does not have the chosen [device](runtimes.md#devices)",
    ),
    "not_measured": Entry(
        "A figure was not measured",
        "warning; info when the runtime has no way to measure it",
        "`memory`, `profile_ops` or `profile_module` has no figure for a row, or a swept runtime "
        "cannot take the model",
    ),
    "shared_host": Entry(
        "Another run disturbed a timing",
        "warning",
        "Another run worked on the host during a timing, since one of the two gave up waiting",
    ),
    "noisy_timing": Entry(
        "A timing is too noisy to quote",
        "warning",
        "The times vary widely, or [other programs took the cores](methods.md#timing)",
    ),
    "saturation_risk": Entry(
        "Kernels can overflow on other processors",
        "info",
        "Some weights are large enough to [saturate](quantize.md#weight-range-and-saturation) "
        "on x86 without VNNI",
    ),
    "dynamic_shape": Entry(
        "The input's shape must be fixed",
        "info",
        "The estimate for a target holds only if the input's dynamic axes are fixed",
    ),
    "not_placed": Entry(
        "A model could not be checked against the target",
        "info",
        "With `require_graph: false`, a model could not be exported to ONNX. Or it needs a named "
        "`target`, as a language model does",
    ),
    "provider_fallback": Entry(
        "Some nodes ran on another provider",
        "info",
        "The chosen provider of onnxruntime did not take every node",
    ),
    "superlinear_memory": Entry(
        "Memory grows faster than the length",
        "info",
        "A module's activations grow at least as length^1.5 between its two longest lengths",
    ),
    "timed_in_process": Entry(
        "A model was timed in the main process",
        "info",
        "A model could not be saved for the separate measuring process",
    ),
    "unnamed_time": Entry(
        "Some time belongs to no layer",
        "info",
        "Some profiled operators could not be matched to a layer",
    ),
    "not_quantized": Entry(
        "A model is not quantized",
        "info",
        "A file holds float weights, and gives the reference's output exactly",
    ),
    "qat_gain": Entry(
        "Fine-tuning made it better",
        "info",
        "A fine-tuned state did better on held-out samples, and was kept",
    ),
    "qat_no_gain": Entry(
        "Fine-tuning gained nothing",
        "info",
        "No fine-tuned state did better on held-out samples, so the calibrated model was kept",
    ),
    "weights_moved": Entry(
        "The weights differ by more than rounding",
        "info; warning where no layer can be ranked",
        "The weights were fine-tuned or rescaled between the two models",
    ),
}
