# Runs ONNX models on onnxruntime. It also takes provider, provider_options and session_options.
name: onnxruntime
