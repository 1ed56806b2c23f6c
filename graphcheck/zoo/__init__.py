"""Many models, each checked by `compare` in a job of its own, against a baseline."""
