"""Lists the architectures of transformers, timm and torchvision, and draws from them by a seed.

The architectures are sorted into strata, such as text or audio. A seed shuffles each stratum, and the one
that is furthest behind its share goes next. So a run that ends early is still a fair sample.
"""

from __future__ import annotations

import functools
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

# How often each stratum is drawn, beside the others. All but the last two are of transformers.
SHARES = {
    "series": 3,
    "detection": 4,
    "segmentation": 3,
    "multimodal": 4,
    "audio": 5,
    "vision": 6,
    "ssm": 4,
    "moe": 5,
    "text": 11,
    "timm": 30,
    "tv-segmentation": 2,
}
EXPORTERS = ("dynamo", "legacy")

# graphcheck was developed on the families of models/, so they are never drawn. They still run when named.
_SEEN_IN_TRANSFORMERS = {
    "bert", "convnext", "efficientnet", "gpt2", "llama", "mobilenet_v2", "qwen2", "resnet", "segformer",
    "swin", "t5", "vit", "wav2vec2", "whisper", "yolos",
}  # fmt: skip
_SEEN_IN_TIMM = {
    "convnext", "densenet", "efficientnet", "mobilenetv3", "resnet", "swin_transformer", "vision_transformer",
}  # fmt: skip

# No task tells these apart, but the source of a config does.
_FORECASTS = r"prediction_length: "
_HAS_STATE_SPACE = r"mamba_d_|state_size: |linear_conv_kernel_dim|lru_width|rescale_every|mlstm"
_HAS_EXPERTS = r"num_experts_per_tok|num_experts: |num_local_experts: "

# What timm calls its variants, from the smallest up.
_SIZE_WORDS = (
    "atto", "zepto", "femto", "pico", "xxs", "nano", "micro", "tiny", "xs", "_ti", "mini", "small", "lite",
)  # fmt: skip
_VARIANTS_COUNTED = 3  # of a family, since counting one's parameters means building it
_TORCHVISION_SEGMENTERS = ("deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large")


def draw(seed: int, was_kept: Callable[[str], bool]) -> Iterator[str]:
    """Yield cases until every stratum is spent.

    Args:
        seed: Decides the order within each stratum.
        was_kept: Is asked about each case after it ran. One that was not kept fills no share.
    """
    waiting = {stratum: _cases_of(stratum, seed) for stratum in SHARES}
    kept = dict.fromkeys(SHARES, 0)
    while waiting:
        # The half makes the larger share go first while none has a case.
        stratum = min(waiting, key=lambda stratum: (kept[stratum] + 0.5) / SHARES[stratum])
        case = next(waiting[stratum], None)
        if case is None:
            del waiting[stratum]
            continue
        yield case
        if was_kept(case):
            kept[stratum] += 1


def exporters_for(case: str, seed: int) -> list[str]:
    """Return the exporters in the order to try them. Two cases in three start with torch's default."""
    first = random.Random(f"{seed} {case}").choice(["dynamo", "dynamo", "legacy"])
    return sorted(EXPORTERS, key=lambda exporter: exporter != first)


def is_known(case: str) -> bool:
    """Return whether a case names an architecture that there is a recipe for."""
    library, _, name = case.partition(":")
    if library == "transformers":
        return name in transformers_types()
    if library == "timm":
        return timm.is_model(name)
    if library == "torchvision":
        return name in torchvision.models.list_models(torchvision.models.segmentation)
    return False


def parameters_in(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


@functools.cache
def transformers_types() -> dict[str, tuple[str, str]]:
    """Return each model type's stratum, which is the first that fits it, and the class to build."""
    text = _for_tasks("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "SEQUENCE_CLASSIFICATION")
    headless = _first_classes(modeling_auto.MODEL_MAPPING_NAMES)
    strata = {
        "series": _for_tasks("TIME_SERIES_PREDICTION") | _whose_config_says(_FORECASTS, headless),
        "detection": _for_tasks("OBJECT_DETECTION", "ZERO_SHOT_OBJECT_DETECTION"),
        "segmentation": _for_tasks("UNIVERSAL_SEGMENTATION", "SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION"),
        "multimodal": _for_tasks(
            "ZERO_SHOT_IMAGE_CLASSIFICATION", "VISUAL_QUESTION_ANSWERING", "IMAGE_TEXT_TO_TEXT"
        ),
        "audio": _for_tasks("CTC", "AUDIO_CLASSIFICATION", "SPEECH_SEQ_2_SEQ"),
        "vision": _for_tasks("IMAGE_CLASSIFICATION", "VIDEO_CLASSIFICATION", "BACKBONE"),
        "ssm": _whose_config_says(_HAS_STATE_SPACE, text),
        "moe": _whose_config_says(_HAS_EXPERTS, text),
        "text": text,
    }
    found = {}
    for stratum, classes in strata.items():
        for model_type, class_name in classes.items():
            found.setdefault(model_type, (stratum, class_name))
    return found


def _cases_of(stratum: str, seed: int) -> Iterator[str]:
    """Yield a stratum's cases in the seed's order."""

    def shuffled(names: Iterable[str]) -> list[str]:
        names = sorted(names)
        return random.Random(f"{seed} {stratum}").sample(names, len(names))

    if stratum == "timm":
        families = {family for family in timm.list_modules() if _variants_of(family)}
        for family in shuffled(families - _SEEN_IN_TIMM):
            yield f"timm:{_smallest_of(family)}"
    elif stratum == "tv-segmentation":
        for name in shuffled(_TORCHVISION_SEGMENTERS):
            yield f"torchvision:{name}"
    else:
        types = {name for name, (its_stratum, _) in transformers_types().items() if its_stratum == stratum}
        for name in shuffled(types - _SEEN_IN_TRANSFORMERS):
            yield f"transformers:{name}"


def _for_tasks(*tasks: str) -> dict[str, str]:
    """Return each model type's class for the first of these tasks that it has."""
    found = {}
    for task in tasks:
        found = _first_classes(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")) | found
    return found


def _first_classes(table: dict[str, str | tuple[str, ...]]) -> dict[str, str]:
    return {name: classes if isinstance(classes, str) else classes[0] for name, classes in table.items()}


def _whose_config_says(pattern: str, classes: dict[str, str]) -> dict[str, str]:
    """Return the entries whose config has the pattern in its source."""
    models = Path(transformers.__file__).parent / "models"
    found = {}
    for model_type, class_name in classes.items():
        folder = models / configuration_auto.model_type_to_module_name(model_type)
        sources = (path.read_text(encoding="utf-8") for path in folder.glob("configuration_*.py"))
        if any(re.search(pattern, source) for source in sources):
            found[model_type] = class_name
    return found


def _variants_of(family: str) -> list[str]:
    return [name for name in timm.list_models(module=family) if not name.startswith("test_")]


def _smallest_of(family: str) -> str:
    """Return the variant with the fewest parameters, of the few whose names sound smallest."""
    likeliest = sorted(_variants_of(family), key=_size_by_name)[:_VARIANTS_COUNTED]
    return min(likeliest, key=_size_by_count)


def _size_by_name(name: str) -> tuple[int, list[int], int]:
    rank = next((i for i, word in enumerate(_SIZE_WORDS) if word in name), len(_SIZE_WORDS))
    numbers = [int(number) for number in re.findall(r"\d+", name)]
    return rank, numbers, len(name)


def _size_by_count(name: str) -> float:
    """Return a variant's parameters, or infinity if it cannot be built without memory for them."""
    try:
        with torch.device("meta"):
            return parameters_in(timm.create_model(name))
    except Exception:  # a constructor may raise anything; the variant then ranks last
        return math.inf
