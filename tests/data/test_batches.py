import shutil
from itertools import islice

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies

from edge_derain.data import batches
from edge_derain.data.augmentation import composite_rain
from edge_derain.data.batches import BatchDataset, Sampling, is_additive
from edge_derain.data.sources import PairedSource, SyntheticRain, split_scenes
from edge_derain.runtime.errors import DerainError


class FakeSource:
    """Pair n has the constant intensity n, and its rain adds 10."""

    sampling_weight = 1.0

    def __init__(self, count):
        self.count, self.yielded_indices = count, []

    def iter_training_pairs(self, rng, crop_size, frame_count):
        for index in rng.permutation(self.count).tolist():
            self.yielded_indices.append(index)
            clean = np.full((16, 16, 3), index, np.uint8)
            yield clean + 10, clean


def get_batches(source, count, seed=0, transplant=0.0):
    return list(islice(BatchDataset([source], Sampling(8, 4, transplant), [seed]), count))


@given(strategies.integers(1, 3000))
def test_split_scenes_holds_out_last_scenes_and_keeps_training_non_empty(count):
    training, validation = split_scenes(range(count))
    assert [*training, *validation] == [*range(count)] and training
    assert len(validation) == 40 if count >= 200 else bool(validation) == (count > 1)


def test_paired_source_keeps_rainy_images_of_one_scene_in_one_split(tmp_path):
    names = [f"rain/{n}_{k}.png" for n in range(10) for k in range(3)]
    for name in names + [f"clean/{n}.png" for n in range(10)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(tmp_path / name), np.zeros((4, 4), np.uint8))
    source = PairedSource.open(tmp_path)
    assert {pair.clean.stem for pair in source.validation} == {"8", "9"}
    assert len(source.training) == 24


def test_paired_source_extends_short_clip_by_reflection(tmp_path):
    for subdirectory, rain in ("rain", 1), ("clean", 0):
        (tmp_path / subdirectory).mkdir()
        for index in range(7):  # the last two are for validation
            frame = np.full((16, 16, 3), 100 + index + rain, np.uint8)
            cv2.imwrite(str(tmp_path / subdirectory / f"{index}.png"), frame)
    ((rainy, clean),) = PairedSource.open(tmp_path).iter_training_pairs(
        np.random.default_rng(0), 16, 8
    )
    assert [*clean[:, 0, 0, 0] - 100] == [0, 1, 2, 3, 4, 3, 2, 1]
    assert (rainy == clean + 1).all()


def test_pool_decodes_small_data_set_once():
    source = FakeSource(50)
    get_batches(source, 200)
    assert sorted(source.yielded_indices) == [*range(50)]


def test_pool_is_bounded_and_covers_large_data_set(monkeypatch):
    monkeypatch.setattr(batches, "POOL_PIXELS", 5 * 16 * 16)
    source, seen = FakeSource(100), set()
    for _, clean in islice(BatchDataset([source], Sampling(8, 1), [0]), 2000):
        seen.add(int(clean[0, 0, 0, 0]))
        assert int(clean[0, 0, 0, 0]) in source.yielded_indices[-5:]
    assert len(seen) == 100


def test_pool_samples_new_windows_of_large_images_each_epoch(monkeypatch):
    monkeypatch.setattr(batches, "LARGE_PAIR_WINDOW_COUNT", 1)
    monkeypatch.setattr(batches, "LARGE_PAIR_WINDOW_SIZE", 8)
    monkeypatch.setattr(batches, "POOL_PIXELS", 20 * 8 * 8)
    source = FakeSource(10)
    get_batches(source, 1)
    assert sorted(source.yielded_indices[:20]) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(
    "directory_names", [("rain", "clean"), ("input", "target"), ("a", "testing")]
)
def test_synthetic_source_rejects_rainy_and_test_directories(
    pairs_directory, tmp_path, directory_names
):
    for name in directory_names:
        shutil.copytree(pairs_directory / "clean", tmp_path / name)
    with pytest.raises(DerainError, match="pass pairs as `data`"):
        SyntheticRain.open(tmp_path)


def test_synthetic_source_uses_val_directory_only_for_validation(pairs_directory, tmp_path):
    for name in "data", "val":
        shutil.copytree(pairs_directory / "clean", tmp_path / name)
    source = SyntheticRain.open(tmp_path)
    assert [photo.parent.name for photo in source.training] == ["data"] * 10
    assert [photo.parent.name for photo in source.validation] == ["val"] * 10


def test_batch_dataset_is_deterministic_given_seed():
    first, repeated, other = (get_batches(FakeSource(50), 1, seed)[0][1] for seed in (0, 0, 1))
    assert first.equal(repeated) and not first.equal(other)


@pytest.mark.parametrize("transplant", [0.0, 1.0])
def test_batch_dataset_preserves_rain_on_any_background(transplant):
    for rainy, clean in get_batches(FakeSource(50), 10, transplant=transplant):
        assert (rainy == (clean.int() + 10).clamp(max=255)).all()


def test_composite_rain_preserves_colour_of_saturated_streak():
    clean, rainy = np.uint8([[[230, 100, 50]]]), np.uint8([[[255, 180, 130]]])
    assert composite_rain(rainy, clean, np.uint8([[[10, 10, 200]]])).tolist() == [[[90, 90, 255]]]


def test_is_additive_accepts_streaks_and_rejects_refraction(rainy_pairs):
    rainy, clean = rainy_pairs[0]
    refracted = clean.copy()
    refracted[20:60, 20:60] = clean[60:20:-1, 60:20:-1]
    assert is_additive(rainy, clean) and not is_additive(refracted, clean)
