"""Judges a folder that generates against its torch model, with plain onnxruntime and nothing of graphcheck.

The model reads each whole text at once, with no cache. The folder gets the same tokens, and feeds its own.
"""

import numpy as np
import repair_oracle
import torch


def size(path):
    """The bytes of a file, or of all in a folder."""
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else None
    return sum(file.stat().st_size for file in files) if files else repair_oracle.size(path)


class Folder:
    """An encoder if there is one, and a decoder: merged, in two files, or onnxruntime-genai's."""

    def __init__(self, path):
        sessions = {file.stem: repair_oracle.session(file) for file in path.rglob("*.onnx")}
        self.encoder = sessions.get("encoder_model")
        self.first = (
            sessions.get("decoder_model_merged") or sessions.get("decoder_model") or sessions["model"]
        )
        self.later = sessions.get("decoder_with_past_model", self.first)

    def logits(self, source, tokens, prompt_length, config):
        """Yield those of the prompt, and then those of each further token."""
        state = {}
        if self.encoder:
            (state["encoder_hidden_states"],) = run(self.encoder, source).values()
            state["encoder_attention_mask"] = source.get("attention_mask")
        for end in range(prompt_length, tokens.shape[1] + 1):
            start = 0 if end == prompt_length else end - 1
            session = self.later if start else self.first
            feeds = {
                "input_ids": tokens[:, start:end],
                "attention_mask": np.ones((1, end), np.int64),
                "position_ids": np.arange(start, end)[None],
                "use_cache_branch": np.array([start > 0]),
                **empty_cache(session, config),
                **state,
            }
            outputs = run(session, feeds)
            yield outputs.pop("logits")
            for name, cache in outputs.items():
                if cache.size:
                    state[name.replace("present", "past_key_values")] = cache


def run(session, feeds):
    results = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
    return dict(zip((port.name for port in session.get_outputs()), results, strict=True))


def empty_cache(session, config):
    cache = {}
    for port in session.get_inputs():
        if port.name.startswith("past_key_values"):
            heads, length, width = port.shape[1:]
            length = length if isinstance(length, int) else 0
            cache[port.name] = np.zeros(
                (1, heads, length, width if isinstance(width, int) else config.head_dim), "f"
            )
    return cache


class StepJudge:
    """`sources` are the model's keywords for each prompt, which its likeliest tokens then follow."""

    def __init__(self, model, sources, steps=8):
        self.config = model.config
        self.texts = [self.continued(model, source, steps) for source in sources]

    @staticmethod
    def continued(model, source, steps):
        has_encoder = model.config.is_encoder_decoder
        tokens = torch.tensor([[model.config.decoder_start_token_id]]) if has_encoder else source["input_ids"]
        prompt_length = tokens.shape[1]
        with torch.no_grad():
            for step in range(steps):
                given = {**source, "decoder_input_ids": tokens} if has_encoder else {"input_ids": tokens}
                logits = model(**given, use_cache=False).logits
                if step < steps - 1:
                    tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
        expected = np.split(logits.numpy(), range(prompt_length, tokens.shape[1]), axis=1)
        return (
            {name: tensor.numpy() for name, tensor in source.items()},
            tokens.numpy(),
            prompt_length,
            expected,
        )

    def errors(self, path, *, centred=False):
        """The relative L2 error of the logits of each call; if `centred`, without each token's mean."""
        folder = Folder(path)
        errors = []
        for source, tokens, prompt_length, expected in self.texts:
            actual = folder.logits(source, tokens, prompt_length, self.config)
            for ours, theirs in zip(expected, actual, strict=True):
                if centred:
                    ours, theirs = (each - each.mean(-1, keepdims=True) for each in (ours, theirs))
                errors.append(np.linalg.norm(theirs - ours) / np.linalg.norm(ours))
        return np.array(errors)
