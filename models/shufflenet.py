"""ShuffleNetV2, narrow: channel splits and shuffles."""

import torch
from _common import with_statistics
from torchvision.models import ShuffleNetV2


def get_model():
    return with_statistics(ShuffleNetV2([2, 1, 1], [8, 16, 32, 48, 64], 10), torch.randn(8, 3, 64, 64))


def get_inputs():
    return (torch.randn(1, 3, 64, 64),)
