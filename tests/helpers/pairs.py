"""Writing a directory of rainy/clean pairs."""

import cv2


def write_pairs(directory, pairs):
    """Write RGB `pairs` as rain/0.png, clean/0.png and so on, and return `directory`."""
    for index, pair in enumerate(pairs):
        for name, image in ("rain", pair[0]), ("clean", pair[1]):
            (directory / name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(directory / name / f"{index}.png"), image[..., ::-1])
    return directory
