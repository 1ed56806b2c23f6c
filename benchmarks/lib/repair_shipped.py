"""Models as people ship them, for `benchmarks/repair`: folders with a cache, int4, and fused operators."""

import collections
import dataclasses
import shutil
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import onnx
import repair_oracle
import repair_steps
import torch
import transformers
from huggingface_hub import constants, hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

PROMPTS = 16
FUSED = ("QAttention", "Attention", "SkipLayerNormalization", "GroupQueryAttention")
TASKS = ("Translate to German: ", "Summarize: ", "Is this about programming? ", "Rewrite in simple words: ")


def by_optimum(name, task, folder, python):
    if not folder.exists():
        command = [python, "-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", name, "--task", task]
        subprocess.run([*command, folder], check=True, capture_output=True)
    return folder


def dynamic_folder(name, target, python):
    source = by_optimum(name, "text2text-generation-with-past", target.with_name("float"), python)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.onnx"))
    for file in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        quantization.quantize_dynamic(source / file, target / file, extra_options={"EnableSubgraph": True})


def genai_folder(name, target, _):
    how = ["-m", name, "-o", target, "-p", "int4", "-e", "cpu", "-c", constants.HF_HUB_CACHE]
    build = [sys.executable, "-m", "onnxruntime_genai.models.builder", *how]
    subprocess.run([*build, "--extra_options", "hf_token=false"], check=True, capture_output=True)


def int4_file(_, target, __):
    quantizer = MatMulNBitsQuantizer(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def fused_file(name, target, python):
    source = by_optimum(name, "text-classification", target.with_name("float"), python)
    fused = optimizer.optimize_model(str(source / "model.onnx"), "bert").model
    quantization.quantize_dynamic(fused, target, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


class CallJudge:
    """The like of `StepJudge`, for a file that takes one call."""

    def __init__(self, model, sources):
        self.feeds = [{name: tensor.numpy() for name, tensor in source.items()} for source in sources]
        with torch.no_grad():
            self.expected = [[model(**source)[0].numpy()] for source in sources]

    def errors(self, path, **_):
        return repair_oracle.errors(self.expected, repair_oracle.outputs(path, self.feeds))[1]


@dataclasses.dataclass
class Shipped:
    model: str
    kind: str  # transformers' class
    make: Callable
    file: str  # or folder
    share_of_error: float | None = None  # the budget, of the worst given sample's error; else the default one
    share_of_size: float | None = None
    tasks: tuple[str, ...] = ("",)

    def prepare(self, folder, texts, python):
        """Return the shipped path, the options of `fix`, and the judges of the given and the unseen texts."""
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / self.file).exists():
            self.make(self.model, folder / self.file, python)
        given, unseen = (
            [self.tasks[number % len(self.tasks)] + text for number, text in enumerate(part[:PROMPTS])]
            for part in texts
        )
        (folder / "given.txt").write_text("\n".join(given))

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        model = getattr(transformers, self.kind).from_pretrained(self.model, dtype=torch.float32).eval()
        judge = repair_steps.StepJudge if model.can_generate() else CallJudge
        judges = [
            judge(model, [tokenizer(text, return_tensors="pt") for text in part]) for part in (given, unseen)
        ]

        path = folder / self.file
        options = [f"hf:{self.model}", "--onnx", path, "--inputs", folder / "given.txt"]
        if self.share_of_error:
            options += ["--max-error", f"{self.share_of_error * judges[0].errors(path).max():.3g}"]
        if self.share_of_size:
            options += ["--max-size", f"{self.share_of_size * repair_steps.size(path) / 1e6:.4g}"]
        return path, options, judges

    def figures(self, judges, path):
        """The mean error on the given texts and on the unseen ones, and the worst unseen one."""
        given, unseen = (judge.errors(path, centred=not self.share_of_error) for judge in judges)
        return np.mean(given), np.mean(unseen), np.max(unseen)


def fused_ops(path):
    graphs = [
        onnx.load(file, load_external_data=False).graph
        for file in (path.glob("*.onnx") if path.is_dir() else [path])
    ]
    counts = collections.Counter(node.op_type for graph in graphs for node in graph.node)
    return ", ".join(f"{counts[op]} {op}" for op in FUSED if counts[op])


CASES = {
    "t5-folder": Shipped(
        "google/flan-t5-small", "AutoModelForSeq2SeqLM", dynamic_folder, "int8", tasks=TASKS
    ),
    "smollm2": Shipped(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", genai_folder, "int4", 2 / 3, 1.25
    ),
    "minilm-int4": Shipped(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", int4_file, "int4.onnx", 1 / 2
    ),
    "reranker": Shipped(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        fused_file,
        "int8.onnx",
        1 / 2,
    ),
}
