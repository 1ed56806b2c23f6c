"""A sample against a candidate: its outputs, its layers, and the evidence that they give."""
