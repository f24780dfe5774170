"""Write docs/images/report.webp: the top of a drift report, rendered by Chromium."""

import argparse
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

IMAGE_PATH = Path(__file__).parents[2] / "docs/images/report.webp"
WIDTH, HEIGHT = 1100, 650


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="such as demo/jetson/report.html")
    report_url = parser.parse_args().report.resolve(strict=True).as_uri()
    with TemporaryDirectory() as directory:
        screenshot_path = Path(directory, "report.png")
        command = [
            "chromium",
            *("--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
            f"--user-data-dir={directory}",
            f"--window-size={WIDTH},{HEIGHT}",
            f"--screenshot={screenshot_path}",
            report_url,
        ]
        subprocess.run(command, check=True)
        Image.open(screenshot_path).save(IMAGE_PATH, quality=85)


if __name__ == "__main__":
    main()
