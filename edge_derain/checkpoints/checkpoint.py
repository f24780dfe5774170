"""Checkpoints: one safetensors file, so that loading never runs code. See docs/formats.md."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from edge_derain.checkpoints.foreign_files import HEADER_KEY, describe_foreign_file
from edge_derain.checkpoints.shipped import find_model
from edge_derain.quantization.graph import Graph, Node, Op
from edge_derain.runtime.errors import DerainError
from edge_derain.runtime.files import write_atomically
from edge_derain.runtime.inference.bundle import FRAME

FORMAT_VERSION = 3
_RENAMED_AFTER_FORMAT_1 = {"balanced": "balanced-1", "realtime": "realtime-1"}
_DIGEST_KEY = "sha256"
_NODE_ARRAYS = ("weight", "weight_scale", "bias")


@dataclass(frozen=True)
class Checkpoint:
    architecture: str
    weights: Mapping[str, np.ndarray]
    """The float network's state, stored as FP16."""
    provenance: tuple[dict[str, Any], ...]
    """One record for each training or quantization run, oldest first."""
    quantized: Graph | None = None
    calibration: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The uncertainty table parameters that recalibration fitted."""

    @property
    def float_provenance(self) -> tuple[dict[str, Any], ...]:
        """The records of the runs that trained the float weights."""
        return tuple(record for record in self.provenance if record["command"] == "train")

    @property
    def boldness(self) -> float:
        """The `boldness` of the last float training run. Format 1 stores none, which means 1."""
        runs = self.float_provenance
        return runs[-1]["recipe"]["losses"].get("boldness", 1.0) if runs else 1.0

    def get_data_terms(self) -> list[str]:
        """Return the licence terms of all training data, including that of any teacher."""
        return list(dict.fromkeys(_iter_data_terms(self.provenance)))

    def to_bytes(self) -> bytes:
        header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "provenance": self.provenance,
        }
        arrays = {f"float/{name}": value.astype(np.float16) for name, value in self.weights.items()}
        arrays |= {f"calibration/{name}": value for name, value in self.calibration.items()}
        if self.quantized is not None:
            header["quantized"] = _serialize_graph(self.quantized)
            arrays |= {
                f"int8/{node.name}/{name}": getattr(node, name)
                for node in self.quantized.nodes
                for name in _NODE_ARRAYS
                if node.op is Op.CONV
            }
        arrays = {name: np.asarray(value, order="C") for name, value in arrays.items()}
        header_json = json.dumps(header)
        arrays[_DIGEST_KEY] = _compute_digest(header_json, arrays)
        return safetensors.numpy.save(arrays, {HEADER_KEY: header_json})

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        header, arrays = _read_checkpoint_file(path)
        architecture = header["architecture"]
        if header["format_version"] == 1:
            architecture = _RENAMED_AFTER_FORMAT_1.get(architecture, architecture)
        if header["format_version"] < 3 and "quantized" in header:
            _rename_legacy_input(header["quantized"]["nodes"])
        return cls(
            architecture,
            extract_prefixed_entries("float/", arrays),
            tuple(header["provenance"]),
            _deserialize_graph(header["quantized"], arrays) if "quantized" in header else None,
            extract_prefixed_entries("calibration/", arrays),
        )


def load_model(model: str) -> Checkpoint:
    """Load `model`, which is a shipped model's name or a checkpoint path."""
    return Checkpoint.load(find_model(model))


def extract_prefixed_entries(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {k.removeprefix(prefix): value for k, value in entries.items() if k.startswith(prefix)}


def _iter_data_terms(provenance: Iterable[dict[str, Any]]) -> Iterator[str]:
    for record in provenance:
        yield from (source["terms"] for source in record["data"] if source.get("terms"))
        if record["teacher"]:
            yield from _iter_data_terms(record["teacher"]["provenance"])


def _read_checkpoint_file(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if description := describe_foreign_file(Path(path)):
        raise DerainError(
            f"{path} is {description}, not an edge-derain checkpoint. Give a shipped model's name "
            "(see `edge-derain models`), or a .safetensors file that `edge-derain train` or "
            "`quantize` wrote."
        )
    corrupt_error = DerainError(
        f"{path} is corrupt or is not an edge-derain checkpoint. Copy it again, or use the "
        "model.safetensors that `edge-derain train` writes."
    )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header_json = (file.metadata() or {})[HEADER_KEY]
            header = json.loads(header_json)
            if header["format_version"] > FORMAT_VERSION:
                raise DerainError(
                    f"{path} has checkpoint format {header['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}. Upgrade edge-derain."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stored_digest = arrays.pop(_DIGEST_KEY)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise corrupt_error from error
    if not np.array_equal(stored_digest, _compute_digest(header_json, arrays)):
        raise corrupt_error
    return header, arrays


def _compute_digest(header: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the SHA-256 of the contents. safetensors has no checksum to detect corruption."""
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _rename_legacy_input(nodes: list[dict[str, Any]]) -> None:
    """Rename the only input of a format 1 or 2 graph to FRAME, the artifacts' input name."""
    old_name, nodes[0]["name"] = nodes[0]["name"], FRAME
    for node in nodes:
        node["inputs"] = [FRAME if name == old_name else name for name in node["inputs"]]


def _serialize_graph(graph: Graph) -> dict[str, Any]:
    """Serialize the topology too, so that stored weights stay valid if lowering changes."""
    attributes = [f.name for f in fields(Node) if f.name not in _NODE_ARRAYS]
    nodes = [{name: getattr(node, name) for name in attributes} for node in graph.nodes]
    return {f.name: getattr(graph, f.name) for f in fields(Graph)} | {"nodes": nodes}


def _deserialize_graph(description: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> Graph:
    def deserialize_node(stored: dict[str, Any]) -> Node:
        typed: dict[str, Any] = {"op": Op(stored["op"]), "inputs": tuple(stored["inputs"])}
        return Node(**stored | typed, **extract_prefixed_entries(f"int8/{stored['name']}/", arrays))

    nodes = tuple(map(deserialize_node, description.pop("nodes")))
    return Graph(nodes, **description)
