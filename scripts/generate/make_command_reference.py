"""Write docs/commands.md from the argument parsers."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from edge_derain.cli import main as command_line
from edge_derain.runtime.commands.program import Commands

PAGE_PATH = Path(__file__).parents[2] / "docs/commands.md"
INTRODUCTION = """\
# Commands

`edge-derain` has all of these commands. A bundle's `python3 run.pyz` has those from `run` on, with
its own bundle as the default `--bundle`. The exit status is 0 on success, 1 for a failed verdict or
latency budget, 2 for invalid input or a failed write, 3 for an internal error, and 130 after an
interrupt. This page is [generated](contributing.md#generated-files) from `--help`.
"""


def get_command_parsers() -> dict[str, argparse.ArgumentParser]:
    with patch.object(Commands, "run", autospec=True) as run:
        command_line.main([])
    return run.call_args.args[0]._subparsers.choices


def format_argument(action: argparse.Action) -> str:
    """Return the argument as it is typed, such as `--size WxH`."""
    value = "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())
    words = *action.option_strings, *[value] * (action.nargs != 0), *["..."] * (action.nargs == "+")
    return f"`{' '.join(words)}`"


def iter_section_lines(
    command: str, parser: argparse.ArgumentParser, first_commands: dict[str, str]
) -> Iterator[str]:
    """`first_commands` maps each option's line to the first command that has it, and is updated."""
    example = str(parser.epilog).splitlines()[-1].strip()
    yield from ("", f"## {command}", "", f"{parser.description} Example: `{example}`")
    # A group's title may state a default in parentheses. It is shown with the first option.
    group_notes = {
        group._group_actions[0]: f" ({str(group.title).partition('(')[2]}"
        for group in parser._action_groups
        if "(" in str(group.title)
    }
    lines, shared_options = [], defaultdict(list)
    for action in parser._actions[1:]:  # without --help
        help_text = str(action.help) % vars(action) + group_notes.get(action, "")
        line = f"- {format_argument(action)}{' (required)' * action.required}: {help_text}"
        if first_commands.setdefault(line, command) == command:
            lines.append(line)
        else:
            shared_options[first_commands[line]].append(f"`{action.option_strings[0]}`")
    if shared_options:
        references = (
            f"{', '.join(flags)} as for [{name}](#{name})" for name, flags in shared_options.items()
        )
        lines.append(f"- {'; '.join(references)}")
    yield from ("", *lines) if lines else ()


def format_reference() -> str:
    first_commands: dict[str, str] = {}
    return INTRODUCTION + "".join(
        f"{line}\n"
        for command, parser in get_command_parsers().items()
        for line in iter_section_lines(command, parser, first_commands)
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(format_reference())
