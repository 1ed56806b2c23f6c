"""Ten models, each with a port in the style of one written by hand, and 100 faults to plant in the ports.

This is material for measuring a check of one torch model against another. It imports nothing of graphcheck.

    architecture = ARCHITECTURES["bert"]
    original, sample = architecture.original()
    for fault in architecture.faults:
        port = architecture.port(original)
        fault.plant(port)  # a check should now blame one of `fault.blame`

The originals are the files of models/, whose norms, statistics and biases are already random. Swin and
ConvNeXt get stronger linear weights than their files give them. Each port is the module of its original's
name here, and its faults are in the module of that name in `ports.faults`.

A model wrote the ports and the faults. Each fault's kind and right blame are model-labelled, from the code
alone: no run of a checker had a say in them.
"""

from ports import (
    bert,
    convnext,
    faults,
    gpt2,
    llama,
    mobilenet_v2,
    resnet18,
    swin,
    unet,
    vit,
    whisper_encoder,
)
from ports.architecture import Architecture, Sample
from ports.faults.fault import Fault, Kind

__all__ = ["ARCHITECTURES", "Architecture", "Fault", "Kind", "Sample"]

_ALL = [
    Architecture("resnet18", resnet18.port_of, faults.resnet18.FAULTS),
    Architecture("mobilenet_v2", mobilenet_v2.port_of, faults.mobilenet_v2.FAULTS),
    Architecture("convnext", convnext.port_of, faults.convnext.FAULTS, has_faint_weights=True),
    Architecture("unet", unet.port_of, faults.unet.FAULTS),
    Architecture("vit", vit.port_of, faults.vit.FAULTS, renames_parameters=True),
    Architecture("swin", swin.port_of, faults.swin.FAULTS, has_faint_weights=True),
    Architecture("bert", bert.port_of, faults.bert.FAULTS, renames_parameters=True),
    Architecture("gpt2", gpt2.port_of, faults.gpt2.FAULTS),
    Architecture("llama", llama.port_of, faults.llama.FAULTS),
    Architecture("whisper_encoder", whisper_encoder.port_of, faults.whisper_encoder.FAULTS),
]
ARCHITECTURES: dict[str, Architecture] = {architecture.name: architecture for architecture in _ALL}
