import cv2
import numpy as np
import pytest
from hypothesis import given, strategies

from edge_derain.runtime.checks.dataset.discovery import find_pairs, has_split
from edge_derain.runtime.errors import DerainError

LAYOUTS = {
    "plain": [("rain/{}.webp", "clean/{}.webp")],
    "restormer": [("input/{}.png", "target/{}.png")],
    "mixed case and suffixes": [("Rainy/{}.JPG", "GT/{}.png")],
    "subdirectories": [
        ("data/a/{}.png", "groundtruth/a/{}.png"),
        ("data/b/{}.png", "groundtruth/b/{}.png"),
    ],
    "mirrored trees": [(f"rain/{d}/cam/{{}}.png", f"clean/{d}/cam/{{}}.png") for d in "ab"],
    "strengths": [(f"rain/{s}/{d}/{{}}.png", f"clean/{d}/{{}}.png") for s in "xy" for d in "ab"],
    "prenet test": [("rainy/rain-00{}.png", "norain-00{}.png")],
    "flat": [("rain-{}.png", "norain-{}.png")],
    "rain200": [("rain/X2/norain-{}x2.png", "norain/norain-{}.png")],
    "rain200 without X2": [("rain/norain-{}x2.png", "norain/norain-{}.png")],
    "rcdnet": [("rain/norain-{}.png", "norain/norain-{}.png")],
    "rain1400": [(f"rainy_image/{{}}_{k}.jpg", "ground_truth/{}.jpg") for k in (1, 2, 14)],
    "qian": [("data/{}_rain.png", "gt/{}_clean.png")],
    "rainds synthetic": [
        (f"{directory}/{prefix}{word}-{{}}.png", f"gt/{prefix}norain-{{}}.png")
        for directory, word in (
            ("raindrop", "rd"),
            ("rainstreak", "rain"),
            ("rainstreak_raindrop", "rd-rain"),
        )
        for prefix in ("", "pie-")
    ],
    "rainds real": [
        (f"{directory}/{{}}.png", "gt/{}.png")
        for directory in ("raindrop", "rainstreak", "rainstreak_raindrop")
    ],
}
UNRELATED_FILES = ".DS_Store", "Thumbs.db", "rainstreak-1.png", "rainregion-1.png"


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def write_image(path, image):
    path.parent.mkdir(exist_ok=True)
    cv2.imwrite(str(path), image[..., ::-1])


@given(
    strategies.sampled_from([*LAYOUTS]),
    strategies.sets(strategies.integers(0, 120), min_size=1, max_size=6),
)
def test_find_pairs_matches_every_layout(tmp_path_factory, layout, numbers):
    root = tmp_path_factory.mktemp("layout")
    expected = {
        (root / r.format(n), root / c.format(n)) for r, c in LAYOUTS[layout] for n in numbers
    }
    files = {path for pair in expected for path in pair}
    create_empty_files(
        root, *files, *(path.with_name(f"._{path.name}") for path in files), *UNRELATED_FILES
    )
    found = find_pairs(root)
    assert len(found) == len(expected)
    assert {(pair.rainy, pair.clean) for pair in found} == expected


def test_find_pairs_returns_requested_split_in_natural_order(tmp_path):
    create_empty_files(
        tmp_path, *(f"train/{side}/{n}.png" for side in ("rain", "clean") for n in (10, 2))
    )
    create_empty_files(tmp_path, "test/rain/7.png", "test/clean/7.png")
    assert [pair.rainy.stem for pair in find_pairs(tmp_path, "train")] == ["2", "10"]
    assert [pair.rainy.stem for pair in find_pairs(tmp_path, "test")] == ["7"]


def test_find_pairs_supports_nested_splits_and_ignores_rain_layers(tmp_path):
    sides = "rain", "clean", "rainstreak"
    create_empty_files(
        tmp_path, *(f"{side}/{name}.png" for side in sides for name in ("train/1", "test/2"))
    )
    assert [pair.rainy for pair in find_pairs(tmp_path, "train")] == [tmp_path / "rain/train/1.png"]


@pytest.mark.parametrize("held_out", ["val", "test", "Validation", "testing"])
@pytest.mark.parametrize(
    "layout", ["{side}/{split}/{n}.png", "{split}/{side}/{n}.png", "{side}/cam/{split}/{n}.png"]
)
def test_find_pairs_excludes_held_out_pairs_from_training(tmp_path, layout, held_out):
    for side in "rain", "clean":
        create_empty_files(tmp_path, f"{side}/1.png", layout.format(side=side, split=held_out, n=2))
    assert has_split(tmp_path, "test" if "test" in held_out else "val")
    assert [pair.rainy.stem for pair in find_pairs(tmp_path, "train")] == ["1"]
    assert [pair.rainy.stem for pair in find_pairs(tmp_path, "test")] == ["2"]


def test_pair_reads_rainy_image_from_right_half(tmp_path, rainy_pairs):
    rainy, clean = rainy_pairs[0]
    write_image(tmp_path / "1.png", np.hstack([clean, rainy]))
    np.testing.assert_array_equal(find_pairs(tmp_path)[0].read(), (rainy, clean))


def test_find_pairs_rejects_images_that_are_not_side_by_side(tmp_path, rainy_pairs):
    write_image(tmp_path / "1.png", rainy_pairs[0][0])
    with pytest.raises(DerainError, match="has no matching image"):
        find_pairs(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no pairs"),
        (["rain/1.png"], "no clean ones"),
        (["clean/1.png"], "no rainy ones"),
        (["rain/1.png", "rain/2.png", "clean/1.png"], r"2\.png has no clean image"),
        (["rain/1.png", "clean/1.png", "clean/2.png"], r"2\.png has no rainy image"),
        (["rain/a/1.png", "rain/b/1.png", "clean/a/1.png"], r"b/1\.png has no clean image"),
        (["rain/a/c/1.png", "rain/b/c/1.png", "clean/a/c/1.png"], r"b/c/1\.png has no clean"),
        (["train/rain/1.png", "train/clean/1.png"], "only training pairs"),
        (["rain/1.png", "clean/1.png", "clean/1.jpg"], "could belong to"),
    ],
)
def test_find_pairs_rejects_unpaired_files(tmp_path, files, message):
    create_empty_files(tmp_path, *files)
    with pytest.raises(DerainError, match=message):
        find_pairs(tmp_path)


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.parametrize("message", ["of one size", "the same scene"])
def test_commands_report_one_error_for_mismatched_pair(
    cli, tmp_path, rainy_pairs, command, message
):
    rainy, clean = rainy_pairs[0]
    write_image(tmp_path / "rain/1.png", rainy)
    write_image(tmp_path / "clean/1.png", clean[1:] if "size" in message else clean[::-1, ::-1])
    options = ["--out", tmp_path / "run", "--steps", 1] if command == "train" else ["realtime"]
    outcome = cli(command, *options, "--data", tmp_path)
    assert outcome.status == 2
    assert outcome.err.count("error:") == 1 and message in outcome.err


@pytest.mark.parametrize("command", ["train", "evaluate", "check", "drift"])
def test_commands_reject_swapped_rainy_and_clean_directories(
    cli, export_bundle, tmp_path, rainy_pairs, command
):
    dry = rainy_pairs[0][1], rainy_pairs[0][1]
    for index, (rainy, clean) in enumerate([dry, *rainy_pairs]):
        write_image(tmp_path / f"rain/{index}.png", clean)
        write_image(tmp_path / f"clean/{index}.png", rainy)
    options = {
        "train": ["--out", tmp_path / "run", "--steps", 1],
        "evaluate": ["realtime"],
        "check": ["--bundle", export_bundle()],
        "drift": [export_bundle(), "--out", tmp_path / "report"],
    }
    outcome = cli(command, *options[command], "--data", tmp_path)
    assert outcome.status == 2 and "swapped" in outcome.err
