"""Strict fakes of each major version of TensorRT's Python API, backed by ONNX Runtime.

Each has only its own version's names and flag values, and fails as TensorRT does: it logs, and
returns None or False. They follow NVIDIA's python/src/infer/pyCore.cpp and its 8.6.1, 10.3.0 and
11.4.0 wheels.
"""

import functools
import json
import math
import pickle
import types
from enum import IntEnum

import onnx

from edge_derain.formats.tensorrt_rules import find_tensorrt_violations
from edge_derain.runtime.inference.backends.imports import import_onnxruntime
from edge_derain.runtime.inference.backends.onnxruntime import create_session_options

VERSIONS = "8.5.2.2", "10.3.0", "11.4.1"  # of JetPack 5.1, 6.2 and 7.2.2

_CREATION_FLAGS = {
    8: {"EXPLICIT_BATCH": 0, "EXPLICIT_PRECISION": 1},
    10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1},
    11: {"STRONGLY_TYPED": 0},
}
_BUILDER_FLAGS = {
    8: {"FP16": 0, "INT8": 1, "TF32": 7, "PREFER_PRECISION_CONSTRAINTS": 11},
    10: {"FP16": 0, "INT8": 1, "TF32": 6, "PREFER_PRECISION_CONSTRAINTS": 10},
    11: {"TF32": 6},
}
Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)
Verbosity = IntEnum("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED", start=0)
Format = IntEnum("LayerInformationFormat", "ONELINE JSON", start=0)
Pool = IntEnum("MemoryPoolType", "WORKSPACE", start=0)
LayerType = IntEnum("LayerType", {"CONVOLUTION": 0, "REDUCE": 14})
_LAYER_TYPES = {"Conv": LayerType.CONVOLUTION, "GlobalAveragePool": LayerType.REDUCE}


def make_fake_tensorrt(version, cuda):
    """Return a fake `tensorrt` module.

    `built_shapes` lists each build's maximum shape, and `last_build` is the last (network, config).
    Set `on_build` to run a callback during a build, or `failing_stage` to inject a failure.
    """
    trt = types.ModuleType("tensorrt")
    trt.__version__, trt.major, trt.cuda = version, int(version.split(".")[0]), cuda
    trt.built_shapes, trt.on_build, trt.failing_stage = [], lambda: None, None
    trt.NetworkDefinitionCreationFlag = IntEnum("Creation", _CREATION_FLAGS[trt.major])
    trt.BuilderFlag = IntEnum("BuilderFlag", _BUILDER_FLAGS[trt.major])
    trt.ProfilingVerbosity, trt.LayerInformationFormat, trt.MemoryPoolType = Verbosity, Format, Pool
    trt.LayerType, trt.float32 = LayerType, "float32"
    trt.ILogger = type("ILogger", (), {"Severity": Severity})
    if trt.major >= 10:
        trt.IProgressMonitor = type("IProgressMonitor", (), {})
    for fake_class in Builder, OnnxParser, Runtime:
        setattr(trt, fake_class.__name__, functools.partial(fake_class, trt))
    return trt


class _LoggingObject:
    def __init__(self, trt, logger):
        assert isinstance(logger, trt.ILogger)
        assert vars(trt).setdefault("first_logger", logger) is logger, "TensorRT keeps the first"
        self._trt, self._logger = trt, logger

    def _log_failure(self, message, result=None):
        self._logger.log(Severity.ERROR, message)
        return result


class _Config:
    __slots__ = "flags", "pools", "profiles", "profiling_verbosity"

    def __init__(self):
        self.flags, self.pools, self.profiles = set(), {}, []
        self.profiling_verbosity = Verbosity.LAYER_NAMES_ONLY

    def set_flag(self, flag):
        self.flags.add(flag.name)

    def set_memory_pool_limit(self, pool, pool_size):
        self.pools[pool] = pool_size

    def add_optimization_profile(self, profile):
        self.profiles.append(dict(profile.shapes))


class _MonitoredConfig(_Config):
    __slots__ = ("progress_monitor",)


class _Profile:
    def __init__(self):
        self.shapes = {}

    def set_shape(self, input, min, opt, max):
        if not all(0 < a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
            raise ValueError("inconsistent shapes")
        self.shapes[input] = min, max


class _Layer:
    __slots__ = ("type",)

    def __init__(self, layer_type):
        self.type = layer_type


class _WeaklyTypedLayer(_Layer):
    __slots__ = ("precision",)


class OnnxParser(_LoggingObject):
    def __init__(self, trt, network, logger):
        super().__init__(trt, logger)
        self._network, self._errors = network, []

    def parse(self, model):
        parsed = onnx.load_from_string(model)
        is_quantized = any(node.op_type == "QuantizeLinear" for node in parsed.graph.node)
        self._errors = find_tensorrt_violations(parsed) if is_quantized else []
        if self._trt.major == 8 and "EXPLICIT_BATCH" not in self._network.flags:
            self._errors.append("only networks with an explicit batch dimension are supported")
        if self._trt.failing_stage == "parse":
            self._errors.append("In node 3: unsupported")
        self._network.model, self._network.is_quantized = model, is_quantized
        self._network.inputs = [tensor.name for tensor in parsed.graph.input]
        self._network.convolutions = [n.name for n in parsed.graph.node if n.op_type == "Conv"]
        layer = _Layer if self._trt.major >= 11 else _WeaklyTypedLayer
        layers = [layer(_LAYER_TYPES.get(node.op_type)) for node in parsed.graph.node]
        self._network.num_layers, self._network.get_layer = len(layers), layers.__getitem__
        return not self._errors

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class Builder(_LoggingObject):
    def create_network(self, flags=0):
        known_flags = [
            flag for flag in self._trt.NetworkDefinitionCreationFlag if flags & (1 << flag)
        ]
        assert flags == sum(1 << flag for flag in known_flags)
        return types.SimpleNamespace(flags={flag.name for flag in known_flags})

    def create_builder_config(self):
        return _MonitoredConfig() if self._trt.major >= 10 else _Config()

    def create_optimization_profile(self):
        return _Profile()

    def build_serialized_network(self, network, config):
        trt = self._trt
        is_strong = trt.major >= 11 or "STRONGLY_TYPED" in network.flags
        if is_strong and config.flags & {"INT8", "FP16"}:
            return self._log_failure("a strongly typed network takes no precision flags")
        if not is_strong and network.is_quantized and "INT8" not in config.flags:
            return self._log_failure("int8 is not configured in the builder")
        if [set(profile) for profile in config.profiles] != [set(network.inputs)]:
            return self._log_failure("the network has dynamic inputs, but no optimization profile")
        if trt.failing_stage == "build" or not self._simulate_build(
            getattr(config, "progress_monitor", None)
        ):
            return self._log_failure("could not find any implementation for a node")
        is_fp16 = is_strong or "FP16" in config.flags
        plan = {
            "made_for": (trt.__version__, trt.cuda.name, trt.cuda.multiprocessor_count),
            "model": network.model,
            "shapes": config.profiles[0],
            "convolutions": network.convolutions,
            "type": "Int8" if network.is_quantized else "Half" if is_fp16 else "Float",
            "is_detailed": config.profiling_verbosity is Verbosity.DETAILED,
        }
        trt.built_shapes.append(plan["shapes"]["frame"][1])
        trt.last_build = network, config
        return memoryview(pickle.dumps(plan))

    def _simulate_build(self, monitor):
        if monitor is None:
            self._trt.on_build()
            return True
        assert isinstance(monitor, self._trt.IProgressMonitor)
        monitor.phase_start("Timing tactics", None, 2)
        should_continue = monitor.step_complete("Timing tactics", 0)
        self._trt.on_build()
        should_continue = should_continue and monitor.step_complete("Timing tactics", 1)
        monitor.phase_finish("Timing tactics")
        return should_continue


class Runtime(_LoggingObject):
    def deserialize_cuda_engine(self, serialized_engine):
        trt, plan = self._trt, pickle.loads(serialized_engine)
        if trt.failing_stage == "deserialize":
            trt.failing_stage = None
        elif plan["made_for"] == (trt.__version__, trt.cuda.name, trt.cuda.multiprocessor_count):
            return _Engine(trt, self._logger, plan)
        return self._log_failure("the engine plan file is not compatible")


class _Engine(_LoggingObject):
    def __init__(self, trt, logger, plan):
        super().__init__(trt, logger)
        self._plan = plan

    def create_execution_context(self):
        return _Context(self._trt, self._logger, self._plan)

    def create_engine_inspector(self):
        return types.SimpleNamespace(get_engine_information=self._get_engine_information)

    def _get_engine_information(self, format):
        assert format is Format.JSON
        names, data_type = self._plan["convolutions"], self._plan["type"]
        if not self._plan["is_detailed"]:
            return json.dumps({"Layers": names})
        if self._trt.major >= 11:
            attributes = {"Inputs": [{"Format": "Row major linear", "Datatype": data_type}]}
            float_tensor = {"Format": "Row major linear", "Datatype": "Float"}
        else:
            unknown = {"Format/Datatype": "N/A due to dynamic shapes"}
            attributes = {"Inputs": [unknown], "Weights": {"Type": data_type, "Count": 1}}
            float_tensor = {"Format/Datatype": "Row major linear FP32"}
        layers = [{"Name": name, "LayerType": "CaskConvolution", **attributes} for name in names]
        for name, layer_type in ("copy", "Reformat"), ("view", "NoOp"), ("gate", "PointWiseV2"):
            layers.append({"Name": name, "LayerType": layer_type, "Inputs": [float_tensor]})
        layers.append({"Name": "fused", "LayerType": "Myelin", "Inputs": []})
        return json.dumps({"Layers": layers})


class _Context(_LoggingObject):
    def __init__(self, trt, logger, plan):
        super().__init__(trt, logger)
        self._plan, self._addresses, self._shapes = plan, {}, {}

    def set_tensor_address(self, name, memory):
        assert isinstance(memory, int)
        self._addresses[name] = memory
        return True

    def set_input_shape(self, name, shape):
        min_shape, max_shape = self._plan["shapes"][name]
        if not all(a <= b <= c for a, b, c in zip(min_shape, shape, max_shape, strict=True)):
            return self._log_failure("the shape is outside the optimization profile", False)
        self._shapes[name] = shape
        return True

    def execute_async_v3(self, stream_handle):
        cuda, shapes = self._trt.cuda, dict(self._shapes)
        cuda.require_context()
        inputs, names = set(self._plan["shapes"]), ["residual", "uncertainty"]
        if set(shapes) != inputs or set(self._addresses) != {*inputs, *names}:
            return self._log_failure("shapes or addresses are missing", False)
        memory = {name: cuda.device[address] for name, address in self._addresses.items()}

        def run_inference():
            feeds = {name: memory[name][: math.prod(s)].reshape(s) for name, s in shapes.items()}
            results = get_cpu_session(self._plan["model"]).run(names, feeds)
            for name, result in zip(names, results, strict=True):
                memory[name][: result.size] = result.ravel()

        cuda.streams[stream_handle].append(run_inference)
        return True


@functools.cache
def get_cpu_session(model):
    # The provider's tests patch the top-level `InferenceSession`, so use the original.
    sessions = import_onnxruntime().capi.onnxruntime_inference_collection
    return sessions.InferenceSession(model, create_session_options(1), ["CPUExecutionProvider"])
