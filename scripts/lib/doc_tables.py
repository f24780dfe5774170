"""Writing tables of measurements into the docs."""

from collections.abc import Iterable
from pathlib import Path

BENCHMARKS_PAGE = Path(__file__).resolve().parents[2] / "docs/benchmarks.md"


def format_markdown_table(
    titles: list[str], rows: Iterable[list[str]], alignment: str = "--:"
) -> str:
    """Return a table whose columns after the first use the Markdown `alignment`."""
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---|" + f"{alignment}|" * (len(titles) - 1), *lines[1:]])


def replace_table(name: str, table: str, page: Path = BENCHMARKS_PAGE) -> None:
    """Replace the text between the two `<!-- NAME -->` markers in `page` with `table`."""
    marker = f"<!-- {name} -->"
    before, _, after = page.read_text().split(marker)
    page.write_text(f"{before}{marker}\n{table}\n{marker}{after}")
