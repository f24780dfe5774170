"""Benchmark the INT8 artifacts against each runtime's own quantizer, and update the docs.

python -m venv .venv/stock && .venv/stock/bin/pip install -r scripts/speed/requirements.txt
python scripts/compare_speed.py RAIN100L [--steps score time report]

Only `time` needs an idle machine. Conversions and results are cached until the models or the
runner change, so an interrupted run resumes.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lib.bundles import RUNTIMES
from speed.candidates import iter_baseline_candidates, iter_project_candidates
from speed.metrics import score_candidate, time_candidates
from speed.report import BenchmarkReport, Setting
from speed.timing import tile_to_size

from edge_derain.bundling.runner import pack_runner
from edge_derain.runtime.checks.dataset.discovery import find_pairs
from edge_derain.runtime.files import compute_sha256, write_atomically

REPOSITORY = Path(__file__).resolve().parents[1]
SIZES = (1280, 720), (480, 320), (853, 481), (1920, 1080)
SETTINGS = [*(Setting(*size, threads=2) for size in SIZES), Setting(*SIZES[0], threads=1)]
STEPS = "score", "time", "report"


@dataclass(frozen=True)
class ResultCache:
    """One JSON file per result, which also stores the fingerprint of its inputs."""

    directory: Path

    def update(self, name: object, fingerprint: str, measure: Callable[[], Any]) -> None:
        path = self._get_path(name)
        if not path.exists() or json.loads(path.read_bytes())["fingerprint"] != fingerprint:
            print(f"Measuring {name}", file=sys.stderr)
            write_atomically(
                path, json.dumps({"fingerprint": fingerprint, "value": measure()}).encode()
            )

    def load(self, name: object) -> Any:
        if not self._get_path(name).exists():
            raise SystemExit(f"There is no result for {name}. Run the steps `score` and `time`.")
        return json.loads(self._get_path(name).read_bytes())["value"]

    def _get_path(self, name: object) -> Path:
        return self.directory / f"{name}.json"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="train/ calibrates the baselines, test/ is scored")
    parser.add_argument(
        "--steps", nargs="*", choices=STEPS, default=STEPS, help="none only converts"
    )
    parser.add_argument(
        "--tools",
        type=Path,
        default=REPOSITORY / ".venv/stock/bin/python",
        help="the interpreter with the baseline tools (default: .venv/stock/bin/python)",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=REPOSITORY / "runs/speed",
        help="delete a file in its results/ to repeat that measurement (default: runs/speed)",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=4,
        help="minimum time per setting, and 8 times this for the first (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    train, test = (find_pairs(options.data, split) for split in ("train", "test"))
    images = [pair.read() for pair in test]
    sizes = {rainy.shape[:2] for rainy, _ in images} | {size[::-1] for size in SIZES}
    candidates = [*iter_baseline_candidates(options.cache, options.tools, train, sizes)]
    candidates += iter_project_candidates(options.cache)
    candidates.sort(key=lambda candidate: [*RUNTIMES, candidate.runtime].index(candidate.runtime))
    image_candidates = [candidate for candidate in candidates if candidate.camera is None]
    results = ResultCache(options.cache / "results")

    if "score" in options.steps:
        data_hash = compute_sha256(b"".join(rainy.tobytes() for rainy, _ in images))
        for candidate in image_candidates:
            results.update(
                candidate,
                candidate.fingerprint + data_hash,
                partial(score_candidate, candidate, images),
            )
    if "time" in options.steps:
        fingerprint = compute_sha256(
            repr([e.fingerprint for e in candidates]).encode() + pack_runner()
        )
        for setting in SETTINGS:
            rainy, clean = (
                tile_to_size(image, setting.width, setting.height) for image in train[0].read()
            )
            seconds = options.seconds * (8 if setting == SETTINGS[0] else 1)
            timed = [c for c in candidates if c.runtime in RUNTIMES or setting == SETTINGS[0]]
            results.update(
                setting,
                fingerprint,
                partial(time_candidates, timed, rainy, clean, setting.threads, seconds),
            )
    if "report" in options.steps:
        scores = {str(candidate): results.load(candidate) for candidate in image_candidates}
        report = BenchmarkReport(
            candidates, scores, {setting: results.load(setting) for setting in SETTINGS}
        )
        report.write()
        print(*report.format_tables().values(), sep="\n\n")


if __name__ == "__main__":
    main()
