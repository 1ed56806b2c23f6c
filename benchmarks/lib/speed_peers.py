"""What `benchmarks/speed` runs beside graphcheck: speed_peers.py PEER MODEL.py FILE.onnx"""

import runpy
import sys

import torch


def main(peer, model_file, path):
    torch.manual_seed(0)
    file = runpy.run_path(model_file)
    model, inputs = file["get_model"]().eval(), file["get_inputs"]()
    if peer == "loop":
        return loop(model, inputs, path)
    args, kwargs = (
        ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple) else (inputs,), {})
    )
    if peer != "given":
        program = torch.onnx.export(model, args, path, kwargs=kwargs, **file.get("EXPORT_OPTIONS", {}))
    if peer == "verification":
        from torch.onnx.verification import verify_onnx_program

        print(len(verify_onnx_program(program, args, kwargs, compare_intermediates=True)), "values compared")
    elif peer != "export":
        check_output(model, args, kwargs, path, with_polygraphy=peer == "polygraphy")


def loop(model, samples, path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # else it slows torch down
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    with torch.no_grad():
        for (x,) in samples:
            actual = torch.from_numpy(session.run(None, {name: x.numpy()})[0])
            torch.testing.assert_close(actual, model(x), rtol=1e-3, atol=1e-3)


def check_output(model, args, kwargs, path, *, with_polygraphy):
    import onnxruntime

    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model(*args, **kwargs))[0]
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    feeds = {name: tensor.numpy() for name, tensor in (dict(zip(names, args, strict=False)) | kwargs).items()}
    torch.testing.assert_close(torch.from_numpy(session.run(None, feeds)[0]), expected, rtol=1e-3, atol=1e-3)
    if with_polygraphy:
        del session
        compare_all_tensors(path, feeds)


def compare_all_tensors(path, feeds):
    """Polygraphy cannot see inside torch, so it compares two runs of the graph, every tensor marked."""
    from polygraphy import constants
    from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator

    graph = BytesFromOnnx(ModifyOutputs(OnnxFromPath(path), outputs=constants.MARK_ALL))()
    runners = [OnnxrtRunner(SessionFromOnnx(graph), name=name) for name in ("first", "second")]
    Comparator.compare_accuracy(Comparator.run(runners, data_loader=[feeds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
