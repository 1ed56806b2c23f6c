"""The side that is right: a torch model or an ONNX file, recorded on a tape that can be run again."""
