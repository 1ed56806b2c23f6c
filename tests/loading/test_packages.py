"""A model from the user's package, its arguments, and its training checkpoints."""

import argparse
import collections
import enum
import os
import pathlib

import numpy as np
import pytest
import torch

from graphcheck.candidates.onnx.export import cache_key
from graphcheck.cli.flags import to_options
from graphcheck.errors import InputError
from graphcheck.loading import checkpoints, filling, models

NETS = """
import torch
STATE = {"b": "a"}

class Net(torch.nn.Linear):
    def __init__(self, width, act="none"):
        super().__init__(3, width)
        self.act = act

class Lit(Net):
    load_from_checkpoint = None

def get_model(width=1, unused=0): return Net(width)
def get_init_inputs(): return []
def get_inputs(): return torch.ones(1, 3)
built = Net(1)
"""
OWN = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
STATE = {name: torch.ones_like(value) for name, value in OWN.items()}
STATE["0.weight"] = torch.nn.Parameter(torch.arange(9.0).reshape(3, 3).t()[1:].bfloat16())
OTHER = {name: torch.zeros_like(value) for name, value in OWN.items()}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()
    (tmp_path / "mine/nets.py").write_text(NETS)


def load(spec, *arg, **options):
    return models.load(spec, to_options({"arg": arg, **options}))


@pytest.mark.parametrize("spec", ["mine.nets:Net", "mine.nets:get_model", "mine/nets.py", "mine/nets.py:Net"])
def test_a_constructor_gets_its_arguments(spec):
    subject = load(spec, "width=5")
    assert subject.module.out_features == 5 and subject.state == {"b": "a"} and subject.samples


def test_arg_overrides_get_init_inputs(tmp_path):
    (tmp_path / "m.py").write_text(NETS + "def get_init_inputs(): return [4, 'relu']")
    module = load("m.py:Net", "width=5").module
    assert (module.out_features, module.act) == (5, "relu")


def test_values_are_literals_or_else_text():
    given = ("a=1e-3", "b=[1, (2,)]", "c=false", "d=relu", "e='3'", "f=a=b", "g=", "h=open('x')", "i=None")
    expected = [0.001, [1, (2,)], False, "relu", "3", "a=b", "", "open('x')", None]
    assert list(to_options({"arg": given}).arg.values()) == expected


def test_arg_is_in_the_key_of_an_export():
    keys = [cache_key.key_of(load("mine.nets:get_model", f"unused={n}"), (), "") for n in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("spec", "arg", "message"),
    [
        ("mine.nets:Net", (), "width(.|\n)*--arg"),
        ("mine.nets:Net", ("width=1", "depth=2"), "depth.*It takes width, act"),
        ("mine.nets:Net", ("width",), "KEY=VALUE"),
        ("mine.nets:built", ("width=1",), "built already"),
        ("mine.nets:Nett", (), "defines no Nett"),
        ("mine.other:Net", (), "no module mine.other"),
        ("torch.nn:ReLU", (), "--inputs"),
    ],
)
def test_a_wrong_name_or_argument_is_explained(spec, arg, message):
    with pytest.raises(InputError, match=message):
        load(spec, *arg)


class Settings(dict):
    pass


class Layers(list):
    pass


class Mode(enum.Enum):
    MAX = 1


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def filled(spec, notices):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    filling.fill(model, spec, notices)
    return model.state_dict()


def under(prefix, state=STATE):
    return collections.OrderedDict((prefix + name, value) for name, value in state.items())


def lightning(state, **more):
    odd = Settings(
        root=pathlib.Path("a"), mode=Mode.MAX, layers=Layers([1]), best=np.float64(1), run=Payload()
    )
    return {
        "epoch": 1,
        "state_dict": state,
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5), "seen": np.ones(2)}},
        "optimizer_states": [{"state": collections.defaultdict(dict, {0: {"exp_avg": torch.ones(2)}})}],
        "hyper_parameters": {"odd": odd, **more},
    }


TIMM = {"args": argparse.Namespace(model="x"), "optimizer": {"state": {}}, "metric": 0.5}


@pytest.mark.parametrize(
    ("content", "key", "notice"),
    [
        (lightning(under("model.")), "", None),
        (lightning(under("model._orig_mod.")), "", None),
        (lightning(under("net.") | {"loss.weight": torch.ones(2)}), "", "not 1 more, such as loss.weight"),
        (lightning(under("ema.", OTHER) | under("model.")), "", "under model"),
        (lightning(under("ema.", OTHER) | under("model.")), "", "--weights last.ckpt:ema."),
        ({"model": STATE, "ema": OTHER}, "", "under model in last.ckpt were loaded. Those under ema fit"),
        ({"model": STATE, "best": {"net": OTHER}}, "", "--weights last.ckpt:best.net."),
        ({"model": OTHER, "ema": STATE}, ":ema", None),
        (lightning(under("teacher.", OTHER) | under("student.")), ":student", "under student"),
        ({**TIMM, "state_dict": under("_orig_mod.module."), "state_dict_ema": OTHER}, "", ":state_dict_ema"),
        ({**TIMM, "state_dict": OTHER, "state_dict_ema": under("module.")}, ":state_dict_ema", None),
        ({"epoch": 1, "net": STATE}, "", None),
        ({"net": STATE, "acc": torch.tensor(0.9), "rng": {"cpu": torch.ones(9)}}, "", None),
        ({"model": {"depth": 2}, "net": STATE}, "", None),
        ({"state": {"models": {"net": STATE}}}, "", None),
        ({"a": {"net": STATE}, "b": {"net": OTHER}}, ":a", None),
        ((STATE, 3), "", None),
        (Settings(net=Settings(STATE)), "", None),
    ],
)
def test_the_weights_of_a_training_checkpoint_are_found(content, key, notice):
    torch.save(content, "last.ckpt")
    found = filled(f"last.ckpt{key}", notices := [])
    torch.testing.assert_close(found, STATE, rtol=0, atol=0, check_dtype=False)
    assert [notice in text for text in notices] == [True] if notice else not notices
    assert not os.path.exists("ran")


OLD = {"_use_new_zipfile_serialization": False}


@pytest.mark.parametrize("how", [{"pickle_protocol": 4}, OLD, OLD | {"pickle_protocol": 4}])
def test_other_ways_to_save(how):
    torch.save(
        {**TIMM, **lightning(STATE), "best": np.float64(1), "loss": torch.nn.ReLU()}, "a.pth.tar", **how
    )
    torch.testing.assert_close(filled("a.pth.tar", []), STATE, rtol=0, atol=0, check_dtype=False)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool])
def test_views_and_parameters_of_any_dtype_are_read_beside_objects(dtype):
    whole = torch.arange(12.0).reshape(3, 4).to(dtype)
    state = {"view": whole.T[1:], "parameter": torch.nn.Parameter(whole, requires_grad=False)}
    torch.save(lightning(state), "last.ckpt")
    found = checkpoints.read("last.ckpt", state, []).tensors
    assert all(
        found[name].dtype == dtype and found[name].float().equal(state[name].float()) for name in state
    )


def test_a_score_that_is_named_like_a_weight_is_not_taken_for_the_model():
    state = torch.nn.Linear(3, 2).state_dict()
    torch.save({"net": state, "bias": torch.tensor(0.1)}, "last.ckpt")
    assert checkpoints.read("last.ckpt", state, []).tensors.keys() == state.keys()


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        (lightning(under("a.") | under("b.")), "", r"a, b(.|\n)*last.ckpt:a"),
        ({"generator": STATE, "critic": OTHER}, "", "generator, critic"),
        (lightning(STATE), ":ema", "no weights under ema"),
        (lightning(STATE | {"0.bias": Payload()}), "", "0.bias in last.ckpt is a pickled object"),
        ({"model": torch.nn.Linear(3, 2)}, "", "pickled object"),
        (lightning(under("model.") | {"model.2.bias": torch.ones(1)}), "", "1 unknown"),
    ],
)
def test_a_checkpoint_that_is_unclear_or_wrong_is_refused(content, key, message):
    torch.save(content, "last.ckpt")
    with pytest.raises(InputError, match=message):
        filled(f"last.ckpt{key}", [])
    assert not os.path.exists("ran")


def test_a_lightning_module_is_built_with_its_hyper_parameters():
    torch.save(lightning(torch.nn.Linear(3, 7).state_dict(), width=7, act="relu", lr=0.1), "last.ckpt")
    subject = load("mine.nets:Lit", "act=gelu", weights="last.ckpt")
    assert (subject.module.out_features, subject.module.act) == (7, "gelu") and "width" in subject.notices[0]
