"""One wrong scale or zero point in a static QDQ file is one finding."""

import pytest
import quantizing
from small_models import IMAGE, SEQUENCE, Cnn, encoder

MODELS = {"cnn": (Cnn, IMAGE), "encoder": (encoder, SEQUENCE)}


@pytest.fixture
def quantized(exported, save, tmp_path):
    def quantized(name, *, per_channel):
        build, x = MODELS[name]
        model = build()
        graph = quantizing.quantize(
            save(exported(model, x)), tmp_path / "qdq.onnx", x, per_channel=per_channel
        )
        return model, x, graph

    return quantized


def planted(model, graph, kind, place):
    modules = {name for name, _ in model.named_modules()}
    node, owners = quantizing.places(graph, quantizing.KINDS[kind][0], modules)[place]
    return quantizing.plant(graph, node, kind), owners


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_wrong_parameter_is_one_finding(check, quantized, name, per_channel):
    model, x, graph = quantized(name, per_channel=per_channel)
    assert check(model, x, graph, strict=True, depth="layers").verdict == "pass"
    for kind in list(quantizing.KINDS)[per_channel::2]:
        faulty, owners = planted(model, graph, kind, 1)
        findings = check(model, x, faulty, depth="layers").findings
        assert [bool(owners & set(finding.modules)) for finding in findings] == [True], (kind, findings)


@pytest.mark.parametrize("kinds", [("coarse x32", "weight /2"), ("weight x2", "coarse x32")])
def test_a_wrong_parameter_excuses_no_later_one(check, quantized, kinds):
    model, x, graph = quantized("cnn", per_channel=False)
    graph, first = planted(model, graph, kinds[0], 1)
    graph, second = planted(model, graph, kinds[1], 4)
    findings = check(model, x, graph, depth="layers").findings
    assert len(findings) == 2
    assert first & set(findings[0].modules)
    assert second & set(findings[1].modules)
