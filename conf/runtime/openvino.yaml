# Runs ONNX models and .xml files on OpenVINO's CPU plugin. It needs quantscope[openvino].
name: openvino
precision: f32        # of the layers that compute on floats: f32 | bf16 | f16
static_shapes: false  # true: to be timed, a model is compiled for the shape of its batch
properties: {}        # more for compile_model
