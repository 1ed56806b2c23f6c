"""all-MiniLM-L6-v2 on real sentences. Downloads its weights."""

from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def get_model():
    return AutoModel.from_pretrained(NAME)


def get_inputs():
    sentences = ["One layer of this model may have converted wrongly.", "Which one?"]
    return dict(AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt"))
