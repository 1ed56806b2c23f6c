"""The process that runs one provider.

This is a script, not a module: it runs in vendors' environments, which hold only numpy and onnxruntime and
may have Python 3.10. Requests and replies are lines of JSON; `tensor_files.py` describes the tensors.
"""

from __future__ import annotations

import os
import sys

if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # this file's neighbours must not shadow anybody's modules

import contextlib
import ctypes
import importlib
import json
import math
import pathlib
import pkgutil
import random
import re
import signal
from collections.abc import Iterator
from typing import IO, Any

REPLY = "graphcheck-reply:"
CPU = "CPUExecutionProvider"
ALIGNMENT = 64
OLDEST = (1, 20)
PLUGIN_NAME = re.compile(r"onnxruntime_(?!genai|extensions)")  # those two are large, and no providers
# The kinds of device for each of QNN's backends. Where the HTP is missing, the CPU runs its simulator.
BACKENDS = {"htp": ["NPU", "CPU"], "gpu": ["GPU"], "cpu": ["CPU", "NPU"]}
LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
# Types that onnxruntime cannot hand to numpy, as they appear in `tensor(...)`, and their bits.
RAW_TYPES = {"bfloat16": 16, "float8": 8, "float4": 4, "int4": 4, "int2": 2}
# y = Relu(x) on float[1, 4] at opset 13: the graph that proves that a provider loads.
PROBE = bytes.fromhex(
    "08073a3b0a0c0a0178120179220452656c751201675a130a0178120e0a0c080112080a02"
    "08010a02080462130a0179120e0a0c080112080a0208010a02080442040a00100d"
)


class NotInBuildError(LookupError):
    """This onnxruntime has no such provider, built in or as a plugin."""


class LibraryError(LookupError):
    """A library of custom operators does not load."""


def installed_builds() -> dict[str, str]:
    """Return the version of each installed distribution that writes to the `onnxruntime` folder."""
    found = {}
    for folder in sys.path:
        for info in pathlib.Path(folder).glob("onnxruntime*.dist-info"):
            record = info / "RECORD"
            if record.exists() and b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes():
                name, _, version = info.stem.partition("-")
                found[name.replace("_", "-")] = version
    return found


class Runtime:
    """One provider and its open sessions. Each public method is a request."""

    def __init__(self, provider: dict[str, Any]) -> None:
        self.provider = provider
        self.name = provider["name"]
        self.sessions: dict[int, Any] = {}
        self.results: dict[int, dict[str, Any]] = {}  # of each session's last run, until they are written
        self.device: Any = None
        self.seeds = random.Random(0)
        if provider["fetched_build"]:
            sys.path.append(provider["fetched_build"])

    def builds(self) -> dict[str, str]:
        return installed_builds()

    def start(self) -> str:
        """Import onnxruntime, and return its version."""
        self.np = importlib.import_module("numpy")
        self.ort = importlib.import_module("onnxruntime")
        self.ort.disable_telemetry_events()
        return self.ort.__version__

    def load(self) -> dict[str, Any]:
        """Make the provider ready, or raise."""
        ort = self.ort
        if tuple(map(int, ort.__version__.split(".")[:2])) < OLDEST:
            raise LookupError(f"onnxruntime {ort.__version__} is older than {OLDEST[0]}.{OLDEST[1]}")
        if self.provider["needs_cuda"] and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()  # finds the libraries of NVIDIA's wheels, which no search path lists
        available = ort.get_available_providers()
        self.name = next((name for name in available if name.lower() == self.name.lower()), self.name)
        plugin = None if self.name in available else self._register_plugin(available)
        self._session_options()  # so that a library which does not load is no fault of the first graph
        self.prove()
        return {
            "name": self.name,
            "simulated": self._simulated(),
            "options": self._settings(),
            "plugin": plugin,
        }

    def prove(self) -> None:
        """Run the smallest graph, which a provider that works never refuses."""
        if self.name != CPU:
            session = self._create(PROBE, self._session_options(), ())
            session.run(None, {"x": self.np.ones((1, 4), "f4")})

    def _plugins(self) -> Iterator[tuple[str, Any]]:
        """Yield each installed plugin's provider and module; their makers name them `onnxruntime_*`."""
        known = self.provider["plugin"]
        for found in pkgutil.iter_modules():
            if found.name == known or (not known and PLUGIN_NAME.match(found.name)):
                module = importlib.import_module(found.name)
                yield from ((name, module) for name in getattr(module, "get_ep_names", list)())

    def _register_plugin(self, available: list[str]) -> tuple[str, int]:
        wanted = self.name.lower()
        self.name, module = next((p for p in self._plugins() if p[0].lower() == wanted), (self.name, None))
        if module is None:
            raise NotInBuildError(f"onnxruntime {self.ort.__version__} has only {', '.join(available)}")
        if not hasattr(self.ort, "register_execution_provider_library"):
            raise LookupError(f"onnxruntime {self.ort.__version__} is too old to load a plugin")
        self.ort.register_execution_provider_library(self.name, module.get_library_path())
        devices = [device for device in self.ort.get_ep_devices() if device.ep_name == self.name]
        if not devices:
            raise LookupError(f"{module.__name__} is installed, but finds no device")
        self.device = self._choose(devices)
        return module.__name__, devices.index(self.device)

    def _choose(self, devices: list[Any]) -> Any:
        """Return the device that the options ask for. A plugin itself takes whichever it is handed."""
        options = self.provider["options"]
        names = [[d.device.type.name, d.ep_metadata.get("ov_device", d.device.type.name)] for d in devices]
        backend = options.get("backend_type") or os.path.basename(options.get("backend_path", ""))
        wanted = next((kinds for key, kinds in BACKENDS.items() if key in backend.lower()), None)
        wanted = [options["device_type"].upper()] if "device_type" in options else wanted
        pairs = list(zip(devices, names, strict=True))
        fitting = [d for kind in wanted for d, own in pairs if kind in own] if wanted else devices
        index = options.get("device_id", "0")
        if not (index.isdecimal() and int(index) < len(fitting)):
            asked = f"{wanted[0] if wanted else 'device'}{f' {index}' * bool(fitting)}"
            raise LookupError(f"it finds no {asked}, only {', '.join(own[1] for own in names)}")
        return fitting[int(index)]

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
        for library in self.provider["libraries"]:
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                raise LibraryError(f"{library} does not load: {error}") from error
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
        copies_weights: bool,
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
        # Before 1.24, only the verbose log says who runs a node.
        tells = hasattr(self.ort.InferenceSession, "get_provider_graph_assignment_info")
        options.log_severity_level = 3 if tells else 0
        self._reseed()
        for name, size in fixed_dims.items():
            options.add_free_dimension_override_by_name(name, size)
        if save_optimized:
            options.optimized_model_filepath = save_optimized
        if save_optimized and copies_weights:
            data_name = os.path.basename(save_optimized) + ".data"
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", data_name
            )
        model: str | bytes = path
        if data_dir:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", data_dir)
            with open(path, "rb") as file:
                model = file.read()
        with _inside(data_dir if self.ort.__version__.startswith("1.20.") else None):  # it lacks that entry
            session = self.sessions[key] = self._create(model, options, disabled_optimizers)
        parts = session.get_provider_graph_assignment_info() if tells else ()
        placement = [(part.ep_name, n.name, n.op_type) for part in parts for n in part.get_nodes()]
        _trim_heap()
        return {
            "placement": placement if tells else None,
            "inputs": [value.name for value in session.get_inputs()],
            "outputs": [value.name for value in session.get_outputs()],
        }

    def run(self, key: int, feeds: dict[str, Any], outputs: list[str]) -> dict[str, int]:
        """Run a session, and return the bytes of each output, so that room can be made for `write`."""
        session = self.sessions[key]
        self._reseed()
        given = {name: self._read(record) for name, record in feeds.items()}
        types = {value.name: value.type or "" for value in session.get_outputs()}
        tensors = [name for name in outputs if types.get(name, "").startswith("tensor")]
        values: dict[str, Any] = {}
        if any(raw in types[name] for name in tensors for raw in RAW_TYPES):
            # Only this call returns such types, but it returns no sequences: those take a second run.
            wrap = self.ort.OrtValue.ortvalue_from_numpy
            wrapped = {name: wrap(v) if isinstance(v, self.np.ndarray) else v for name, v in given.items()}
            values.update(zip(tensors, session.run_with_ort_values(tensors, wrapped), strict=True))
        if rest := [name for name in outputs if name not in values]:
            values.update(zip(rest, session.run(rest, given), strict=True))
        self.results[key] = values
        return {name: self._bytes_of(values[name]) for name in outputs}

    def write(self, key: int, files: dict[str, list[str]]) -> dict[str, Any]:
        """Write the outputs of a session's last run, given the names of those that go to each path."""
        values = self.results.pop(key)
        records = {}
        for path, names in files.items():
            with open(path, "wb") as file:
                for name in names:
                    records[name] = self._write(values.pop(name), file)
        _trim_heap()
        return records

    def close(self, key: int) -> None:
        """Drop a session, and give its memory back."""
        self.results.pop(key, None)
        self.sessions.pop(key, None)
        _trim_heap()

    def _reseed(self) -> None:
        """Make runs independent, and a check repeatable.

        Left alone, Dropout seeds a weak generator with the next whole number in each run, so that some
        elements get one draw for thousands of runs.
        """
        self.ort.set_seed(self.seeds.getrandbits(31))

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
            ctypes.memmove(value.data_ptr(), data.ctypes.data, min(data.size, _size_of(value)))
        return value

    def _bytes_of(self, value: Any) -> int:
        if isinstance(value, list):
            return sum(map(self._bytes_of, value))
        if isinstance(value, self.ort.OrtValue):
            is_raw = any(raw in value.data_type() for raw in RAW_TYPES)
            return _size_of(value) if is_raw else value.numpy().nbytes
        return value.nbytes if isinstance(value, self.np.ndarray) else 0

    def _write(self, value: Any, file: IO[bytes]) -> Any:
        if isinstance(value, list):
            items = [self._write(item, file) for item in value]
            return None if None in items else items
        if isinstance(value, self.ort.OrtValue) and not any(raw in value.data_type() for raw in RAW_TYPES):
            value = value.numpy()
        data: Any
        if isinstance(value, self.ort.OrtValue):
            shape, dtype, size = value.shape(), value.element_type(), _size_of(value)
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


def _size_of(value: Any) -> int:
    """Return the bytes of a tensor of one of `RAW_TYPES`; older builds have no call for that."""
    bits = next(bits for raw, bits in RAW_TYPES.items() if raw in value.data_type())
    return -(-math.prod(value.shape()) * bits // 8)


@contextlib.contextmanager
def _inside(folder: str | None) -> Iterator[None]:
    before = os.getcwd() if folder else ""
    try:
        if folder:
            os.chdir(folder)
        yield
    finally:
        if folder:
            os.chdir(before)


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


def serve(service: object) -> None:
    """Answer each request with the method of that name, until the parent closes the pipe."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what providers print goes to the log
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if len(sys.argv) > 2:
        _die_with_parent(int(sys.argv[2]))
    for line in requests:
        method, arguments = json.loads(line)
        try:
            reply = json.dumps({"result": getattr(service, method)(**arguments)})
        except Exception as error:
            message = f"MemoryError: {error}" if isinstance(error, MemoryError) else str(error) or repr(error)
            reply = json.dumps({"error": message, "kind": type(error).__name__})
        sys.stdout.flush()
        replies.write(f"\n{REPLY}{reply}\n")
        replies.flush()
    os._exit(0)  # some providers crash or hang in their destructors


if __name__ == "__main__":
    serve(Runtime(json.loads(sys.argv[1])))
