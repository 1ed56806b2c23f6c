"""An original of models/, with its port and the faults that can be planted in that port."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from ports.faults.fault import Fault

MODELS = Path(__file__).resolve().parents[3] / "models"
SEED = 0

Sample = tuple[Tensor, ...] | dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One model, written twice.

    Attributes:
        name: The original's file in models/, without its suffix.
        port_of: Makes the port from an instance of the original.
        faults: What can be planted in a port, one fault in each.
        renames_parameters: The port's `forward` has names of its own, so it takes a sample's values in order.
        has_faint_weights: The file's linear layers are too weak to show a fault, so they are drawn again.
    """

    name: str
    port_of: Callable[[nn.Module], nn.Module]
    faults: list[Fault]
    renames_parameters: bool = False
    has_faint_weights: bool = False

    def original(self) -> tuple[nn.Module, Sample]:
        """Return a new original and its sample. They are always the same, and torch's generator is kept."""
        model_file = _import_model_file(self.name)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(SEED)
            model = model_file.get_model()
            if self.has_faint_weights:
                _redraw_linear_weights(model)
            return model, model_file.get_inputs()

    def port(self, original: nn.Module) -> nn.Module:
        """Return a new, correct port in eval mode. It shares no tensor with the original."""
        with torch.no_grad():
            return self.port_of(original).eval()


def _redraw_linear_weights(model: nn.Module) -> None:
    """Give each linear layer weights that keep the size of its input.

    torchvision draws them with a deviation of 0.02. In a narrow model, a block then adds almost nothing to
    its input and an attention is nearly uniform: Swin without its mask is within 3e-5 of Swin with it.
    """
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)


def _import_model_file(name: str) -> ModuleType:
    """Return a file of models/ as a module, under a name that no installed package has."""
    module_name = f"_original_{name}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, MODELS / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(MODELS))  # the files import `_common`, which lies beside them
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(MODELS))
    sys.modules[module_name] = module
    return module
