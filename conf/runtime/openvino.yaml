# Runs ONNX models and .xml files on OpenVINO's CPU plugin. It needs quantscope[openvino].
name: openvino
# The precision of float layers: f32, bf16 or f16. If the processor lacks it, the stage is skipped.
precision: f32
# Whether to compile for the batch's shape when measuring speed and memory. Scores do not use this.
static_shapes: false
# Further properties for compile_model.
properties: {}
