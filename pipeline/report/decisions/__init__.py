"""Decides `ship`, `check` or `reject` for each quantized or 16-bit model, and what to do next.

Beyond [the main rules](methods.md#decisions) and [each task's own](#tasks), `ship` needs:

- At least 16 samples, a Cohen's kappa of 0.8 for the agreement, and no frequent class lost.
- Without labels, an output of 20 dB. Every changed prediction then counts as a loss.
- Every output without predictions to be *close*: 30 dB, with 15 dB in its worst channel and
  sample, and 10 dB in each channel less its mean. Of integers, 95% must be equal. A close output
  with predictions needs only an agreement whose interval starts above 90%.
- No labelled metric of yours worse by over 2%, and no objection from your own analysis.
- No `float16_overflow`, `batch_dependent`, `calibration_mismatch`, `bias_overflow` or error on the
  model, and no unfinished stage that reads it.
"""
