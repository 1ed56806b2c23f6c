"""What the small models share."""

import torch
from torch import nn


def as_if_trained(model):
    """Move norms, biases and layer scales off their initial ones and zeros, which would hide faults."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.numel() and bool((parameter == parameter.flatten()[0]).all()):
                gain = name.endswith(("weight", "gamma", "layer_scale"))
                parameter.uniform_(0.5, 1.5) if gain else parameter.normal_(0, 0.1)
    return model.eval()


def with_statistics(model, *inputs):
    """Like `as_if_trained`, and set the batch norms' running statistics from a batch."""
    as_if_trained(model)
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        norm.train()
    with torch.no_grad():
        model(*inputs)
    return model.eval()


def padded_tokens(vocabulary=256, batch=2, length=12):
    """Token ids with an attention mask; the last row ends in padding."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length * 2 // 3 :] = 0
    return {"input_ids": torch.randint(3, vocabulary, (batch, length)) * mask, "attention_mask": mask}
