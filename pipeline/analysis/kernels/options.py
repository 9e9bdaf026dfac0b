"""The options of `kernels`."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from pipeline.analysis.speed.options import RuntimeOptions


class KernelsOptions(RuntimeOptions):
    """Which layers get integer kernels, why the others do not, and whether the kernels are correct.

    The answer holds for this runtime on this processor. Torch models only supply layer names. A
    provider that compiles its part of the graph, such as TensorRT, hides its kernels.

    - Table `kernels` has a row for each layer, and `nodes` for each node that runs. On ExecuTorch,
      a kernel that cannot be matched to a layer with certainty is null.
    - The `causes` of a [float fallback](speed.md#float-fallbacks) are each explained by their
      finding. Activations: `signed_activations`, `activation_type`, `activation_axis`,
      `asymmetric`, `dynamic`, `clamp`, `float_input`, `float_output`, `shared_output`. Weights:
      `weight_type`, `weight_axis`. Biases: `float_bias`, `bias_scale`, `scaled_bias`.
      `MatMulNBits`: `float_math`, `accuracy_level`, `group_index`, `float_zero_points`,
      `block_size`. The runtime: `no_kernel`, `not_optimized`, `provider`, `open_shape`,
      `not_delegated`, `unknown`.
    - Table `saturation` lists the kernels in which the int8 weights of two neighbouring input
      channels add up to more than ±128. Each runs on all the data beside an exact copy. Depthwise
      convs and `ConvInteger` cannot saturate. On onnxruntime, uint8 weights or the session option
      `session.x64quantprecision: 1` avoid it too, but are slower.
    - Table `input_rounding` compares each `MatMulNBits` that quantizes its input with a float copy.
      The same rounding is not seen on OpenVINO if you turn it on.
    - Tables `simulation` and `simulation_layers` compare eight samples with the simulation: the
      ONNX file without optimisations, the `.xml` without integer kernels, or the graph behind a
      `.pte`. Given the same input, a layer is a `mismatch` if a value is over 2.5 steps off, the
      root mean square is over 0.6 steps, or a float tensor is under 40 dB. With 16-bit floats these
      limits are four times as wide.
    """

    promised_tables: ClassVar = ("kernels", "saturation", "nodes", "simulation")

    by_layer: bool | None = Field(
        None,
        description="Compare every layer with the simulation. Null: always, except for a `.pte`, a "
        "float model or a file over 1 GiB. Those are compared only if their outputs differ "
        "suspiciously, so a small fault can go unseen",
    )
