"""The notes that our export leaves in an ONNX file's metadata, and when they can be believed."""

from __future__ import annotations

import json

import onnx

from pipeline.models.base import Provenance

PROVENANCE_KEY = "quantscope.provenance"
OUTPUT_PATHS_KEY = "quantscope.output_paths"
PARAMETERS_KEY = "quantscope.parameters"  # export rearranges some weights past recognition
WEIGHT_NAMES_KEY = "quantscope.weight_names"
NAMED_AFTER_KEY = "quantscope.named_after"  # the outline of the file whose layer names it keeps

NOTES_OF_OTHER_TOOLS = ("onnx.infer", "onnx.quant.pre_process")


def own_notes(proto: onnx.ModelProto, is_quantized: bool) -> dict[str, str]:
    """Our export's notes, or none if another tool has changed the model since."""
    notes = {entry.key: entry.value for entry in proto.metadata_props}
    if PROVENANCE_KEY not in notes or any(key in notes for key in NOTES_OF_OTHER_TOOLS):
        return {}
    was_float = Provenance.from_json(notes[PROVENANCE_KEY]).precision == "float"
    return {} if was_float and is_quantized else notes


def noted_cut(proto: onnx.ModelProto) -> str | None:
    """Where the post-processing was cut off. That stays true when another tool quantizes it."""
    notes = (entry.value for entry in proto.metadata_props if entry.key == PROVENANCE_KEY)
    return next((json.loads(note).get("cut") for note in notes), None)
