"""Reads an ONNX file, for the reference and the candidate alike."""
