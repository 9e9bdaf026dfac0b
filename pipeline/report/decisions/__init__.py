"""Decides `ship`, `check` or `reject` for each quantized or 16-bit model, and what to do next.

Beyond [the main rules](methods.md#decisions) and [each task's own](#tasks), `ship` needs:

- At least 16 samples, a Cohen's kappa of 0.8 for the agreement, and no frequent class lost.
- Without labels, an SQNR of 20 dB at the output. Every changed prediction then counts as a loss.
- A *close* match for every output that gives no predictions. That is an SQNR of 30 dB, with 15 dB
  in the worst channel and the worst sample, and 10 dB in each channel after its mean is subtracted.
  In an output of integers, 95% must be equal. If the output with the predictions is close too,
  fewer samples will do: the interval of the agreement need only start above 90%.
- No metric of yours that is over 2% worse against the labels, and no objection from your analyses.
- No `float16_overflow`, `batch_dependent`, `calibration_mismatch`, `bias_overflow` or error on the
  model, and no unfinished stage that reads it.
"""
