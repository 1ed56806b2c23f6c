"""The ONNX side: reading a file, feeding it, and tapping its values on a provider."""
