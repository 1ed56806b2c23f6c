"""An ONNX graph on a provider, as a candidate."""
