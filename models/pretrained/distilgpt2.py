"""DistilGPT2 on a prompt, returning its KV cache. Downloads its weights."""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME)


def get_inputs():
    return dict(AutoTokenizer.from_pretrained(NAME)("The first layer that differs is", return_tensors="pt"))
