"""The peak memory of `+experiment=compare` on a random Llama of 2.4 GB and its MatMulNBits form.

    python benchmarks/large_files.py [--blocks 11] [--folder kept/] [overrides of the experiment]

Resident memory counts the pages of the float file too, which the system can drop. Anonymous
memory is what the process cannot do without. Linux only.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from measuring import peaks

VOCABULARY, WIDTH, TOKENS = 32000, 2048, 32


def export(folder: Path, blocks: int) -> None:
    import transformers

    import pipeline
    from pipeline.quantize.decoder_export import export_decoder

    sizes: Any = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 5504}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=blocks, num_attention_heads=32, num_key_value_heads=4
    )
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, TOKENS))
    np.savez(folder / "tokens.npz", input_ids=ids)
    model = pipeline.load_model(transformers.LlamaForCausalLM(config).eval())
    export_decoder(model, pipeline.load_data({"input_ids": ids[:, :4]})).save(folder / "float.onnx")


def quantize(folder: Path, _: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    tool = MatMulNBitsQuantizer(
        str(folder / "float.onnx"), block_size=32, is_symmetric=True, accuracy_level=4
    )
    tool.process()
    tool.model.save_model_to_file(str(folder / "int4.onnx"), use_external_data_format=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11)
    parser.add_argument("--folder", type=Path, help="keeps the models for another run")
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for step in () if (folder / "int4.onnx").exists() else (export, quantize):
            with ProcessPoolExecutor(1) as apart:
                apart.submit(step, folder, options.blocks).result()
        settings = [f"models=[{folder}/float.onnx,{folder}/int4.onnx]", f"output_root={scratch}"]
        settings += ["data=custom", f"data.path={folder}/tokens.npz", "threads=1"]
        settings += [f"++stages.timing.context_lengths=[{TOKENS}]", *overrides]
        resident, anonymous = peaks(
            [sys.executable, "-m", "pipeline", "+experiment=compare", *settings]
        )
        size = sum(file.stat().st_size for file in folder.glob("float.onnx*"))
    print(
        f"Comparing {size / 1e9:.2f} GB of float weights takes {resident / 1e9:.2f} GB of resident "
        f"memory, and {anonymous / 1e9:.2f} GB of anonymous memory"
    )


if __name__ == "__main__":
    main()
