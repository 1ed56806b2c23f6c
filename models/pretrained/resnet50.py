"""ResNet-50, trained on ImageNet. Downloads its weights."""

import timm
import torch


def get_model():
    return timm.create_model("resnet50.a1_in1k", pretrained=True).eval()


def get_inputs():
    return (torch.randn(1, 3, 224, 224),)
