"""The process that runs one provider.

This is a script, not a module: it runs in vendors' environments, which hold only numpy and onnxruntime and
may have an older Python. Requests and replies are lines of JSON; `tensor_files.py` describes the tensors.
"""

from __future__ import annotations

import os
import sys

if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # this file's neighbours must not shadow anybody's modules

import contextlib
import ctypes
import importlib
import importlib.util
import json
import pathlib
import signal
from typing import IO, Any

REPLY = "graphcheck-reply:"
CPU = "CPUExecutionProvider"
ALIGNMENT = 64
LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
# Types that onnxruntime cannot hand to numpy, as they appear in `tensor(...)`.
RAW_TYPES = ("bfloat16", "float8", "float4", "int4", "int2")
# y = Relu(x) on float[1, 4] at opset 13: the graph that proves that a provider loads.
PROBE = bytes.fromhex(
    "08073a3b0a0c0a0178120179220452656c751201675a130a0178120e0a0c080112080a02"
    "08010a02080462130a0179120e0a0c080112080a0208010a02080442040a00100d"
)


class Runtime:
    """One provider and its open sessions. Each public method is a request."""

    def __init__(self, provider: dict[str, Any]) -> None:
        self.provider = provider
        self.name = provider["name"]
        self.sessions: dict[int, Any] = {}
        self.device: Any = None

    def builds(self) -> dict[str, str]:
        """List the installed distributions that write to the `onnxruntime` folder."""
        found = {}
        for folder in sys.path:
            for info in pathlib.Path(folder).glob("onnxruntime*.dist-info"):
                record = info / "RECORD"
                if record.exists() and b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes():
                    name, _, version = info.stem.partition("-")
                    found[name.replace("_", "-")] = version
        return found

    def start(self) -> str:
        """Import onnxruntime, and return its version."""
        self.np = importlib.import_module("numpy")
        self.ort = importlib.import_module("onnxruntime")
        self.ort.disable_telemetry_events()
        return self.ort.__version__

    def load(self) -> dict[str, Any]:
        """Make the provider ready, or raise."""
        ort = self.ort
        if self.provider["needs_cuda"] and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()  # finds the libraries of NVIDIA's wheels, which no search path lists
        available = ort.get_available_providers()
        self.name = next((name for name in available if name.lower() == self.name.lower()), self.name)
        if self.name not in available:
            self._register_plugin(available)
        if self.name != CPU:
            self._create(PROBE, self._session_options(), ())
        return {"name": self.name, "simulated": self._simulated(), "options": self._settings()}

    def _register_plugin(self, available: list[str]) -> None:
        module = self.provider["plugin"]
        if not module or not importlib.util.find_spec(module):
            raise LookupError(f"onnxruntime {self.ort.__version__} has only {', '.join(available)}")
        plugin = importlib.import_module(module)
        self.ort.register_execution_provider_library(self.name, plugin.get_library_path())
        devices = [device for device in self.ort.get_ep_devices() if device.ep_name == self.name]
        if not devices:
            raise LookupError(f"{module} is installed, but finds no device")
        options = self.provider["options"]
        wanted = (options.get("backend_type") or options.get("device_type") or "").upper()
        wanted = wanted.replace("HTP", "NPU")
        self.device = next((d for d in devices if d.device.type.name == wanted), devices[0])

    def _simulated(self) -> bool:
        differs = self.provider["simulator_options"] != self.provider["options"]
        return differs and self.device is not None and self.device.device.type.name == "CPU"

    def _settings(self) -> dict[str, str]:
        return self.provider["simulator_options" if self._simulated() else "options"]

    def _session_options(self) -> Any:
        options = self.ort.SessionOptions()
        options.log_severity_level = 3
        # The arena stays on: glibc cannot reuse large aligned blocks, and a deep graph would take gigabytes.
        options.enable_mem_pattern = False  # DirectML requires this
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def _create(self, model: str | bytes, options: Any, disabled: Any) -> Any:
        settings = self._settings()
        providers = None
        if self.device is not None:  # a plugin that is merely named is passed over in silence
            options.add_provider_for_devices([self.device], settings)
        else:
            shared = {key: value for key, value in settings.items() if key == "device_id"}
            providers = [(self.name, settings), *((name, shared) for name in self.provider["behind"])]
        session = self.ort.InferenceSession(
            model, options, providers, disabled_optimizers=set(disabled), enable_fallback=False
        )
        session.disable_fallback()
        if self.name not in session.get_providers():
            raise RuntimeError("it did not load, and onnxruntime would have used the CPU in its place")
        return session

    def open(
        self,
        key: int,
        path: str,
        data_dir: str | None,
        opt_level: str,
        save_optimized: str | None,
        disabled_optimizers: list[str],
        threads: int | None,
        fixed_dims: dict[str, int],
    ) -> dict[str, Any]:
        """Create a session, and say who took each node."""
        options = self._session_options()
        options.graph_optimization_level = getattr(
            self.ort.GraphOptimizationLevel, f"ORT_{LEVELS[opt_level]}"
        )
        options.intra_op_num_threads = threads or 0
        for name, size in fixed_dims.items():
            options.add_free_dimension_override_by_name(name, size)
        if save_optimized:
            options.optimized_model_filepath = save_optimized
            data_name = os.path.basename(save_optimized) + ".data"
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", data_name
            )
        model: str | bytes = path
        if data_dir:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", data_dir)
            with open(path, "rb") as file:
                model = file.read()
        session = self._create(model, options, disabled_optimizers)
        if not hasattr(session, "get_provider_graph_assignment_info"):
            raise RuntimeError(f"onnxruntime {self.ort.__version__} cannot say who runs a node; 1.24 can")
        self.sessions[key] = session
        parts = session.get_provider_graph_assignment_info()
        _trim_heap()
        return {
            "placement": [(part.ep_name, n.name, n.op_type) for part in parts for n in part.get_nodes()],
            "inputs": [value.name for value in session.get_inputs()],
            "outputs": [value.name for value in session.get_outputs()],
        }

    def run(self, key: int, feeds: dict[str, Any], outputs: list[str], path: str) -> dict[str, Any]:
        """Run a session, and write its outputs to one file."""
        session = self.sessions[key]
        given = {name: self._read(record) for name, record in feeds.items()}
        types = {value.name: value.type or "" for value in session.get_outputs()}
        tensors = [name for name in outputs if types.get(name, "").startswith("tensor")]
        values: dict[str, Any] = {}
        if any(raw in types[name] for name in tensors for raw in RAW_TYPES):
            # Only this call returns such types, but it returns no sequences: those take a second run.
            wrap = self.ort.OrtValue.ortvalue_from_numpy
            wrapped = {name: wrap(v) if isinstance(v, self.np.ndarray) else v for name, v in given.items()}
            values.update(zip(tensors, session.run_with_ort_values(tensors, wrapped)))  # noqa: B905
        if rest := [name for name in outputs if name not in values]:
            values.update(zip(rest, session.run(rest, given)))  # noqa: B905
        with open(path, "wb") as file:
            records = {name: self._write(values.pop(name), file) for name in outputs}
        _trim_heap()
        return records

    def close(self, key: int) -> None:
        """Drop a session, and give its memory back."""
        self.sessions.pop(key, None)
        _trim_heap()

    def _read(self, record: Any) -> Any:
        if isinstance(record, list):
            return [self._read(item) for item in record]
        data = self.np.fromfile(record["path"], "u1", record["size"], offset=record["offset"])
        if record["dtype"] == "text":
            return self.np.array(json.loads(data.tobytes()), dtype=object).reshape(record["shape"])
        if isinstance(record["dtype"], str):
            return data.view(record["dtype"]).reshape(record["shape"])
        value = self.ort.OrtValue.ortvalue_from_shape_and_type(record["shape"], record["dtype"])
        if data.size:
            ctypes.memmove(value.data_ptr(), data.ctypes.data, min(data.size, value.tensor_size_in_bytes()))
        return value

    def _write(self, value: Any, file: IO[bytes]) -> Any:
        if isinstance(value, list):
            items = [self._write(item, file) for item in value]
            return None if None in items else items
        if isinstance(value, self.ort.OrtValue) and not any(raw in value.data_type() for raw in RAW_TYPES):
            value = value.numpy()
        data: Any
        if isinstance(value, self.ort.OrtValue):
            shape, dtype, size = value.shape(), value.element_type(), value.tensor_size_in_bytes()
            data = (ctypes.c_char * size).from_address(value.data_ptr()) if size else b""
        elif not isinstance(value, self.np.ndarray):
            return None  # an empty optional, a map or a sparse tensor
        elif value.dtype.kind in "OU":
            shape, dtype, data = value.shape, "text", json.dumps(value.ravel().tolist()).encode()
        else:
            shape, dtype, data = value.shape, value.dtype.name, value.ravel().view("u1")
        file.write(bytes(-file.tell() % ALIGNMENT))
        offset = file.tell()
        return {"shape": shape, "dtype": dtype, "offset": offset, "size": file.write(data)}


def _trim_heap() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel send a fatal SIGIO once the parent's end of this pipe closes.

    A thread could not do it while a provider hangs with the GIL held, and PR_SET_PDEATHSIG fires when the
    parent's *thread* ends.
    """
    import fcntl

    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what providers print goes to the log
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if len(sys.argv) > 2:
        _die_with_parent(int(sys.argv[2]))
    runtime = Runtime(json.loads(sys.argv[1]))
    for line in requests:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(runtime, method)(**arguments)}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        sys.stdout.flush()
        replies.write(f"\n{REPLY}{json.dumps(reply)}\n")
        replies.flush()
    os._exit(0)  # some providers crash or hang in their destructors


if __name__ == "__main__":
    main()
