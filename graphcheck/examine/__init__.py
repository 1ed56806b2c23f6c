"""One sample against one candidate: outputs, taps, the shadow run, and how much each fault matters."""
