"""`doctor`: report this machine's runtimes, accelerators and conflicts, with fixes."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from edge_derain.runtime.commands.backend_options import (
    add_bundle_options,
    find_bundle,
    get_model_name,
)
from edge_derain.runtime.commands.program import Commands
from edge_derain.runtime.errors import CheckFailedError


def register(commands: Commands) -> None:
    parser = commands.add("doctor", execute, "say what this machine can run, and what to fix", "")
    add_bundle_options(commands, parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")


def execute(options: argparse.Namespace) -> None:
    from edge_derain.runtime.commands.diagnostics import run_diagnostics

    # Build a bundle only on request: that needs the working installation that is being tested.
    bundle_directory = find_bundle(options) if options.bundle or options.model else None
    findings = run_diagnostics(bundle_directory, get_model_name(options))
    if options.json:
        print(json.dumps([*map(asdict, findings)], indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:<9}{finding.subject:<22}{finding.detail}")
            if finding.fix:
                print(f"{'':<31}{finding.fix}")
    if problems := [finding.subject for finding in findings if finding.status == "problem"]:
        raise CheckFailedError(f"There is a problem with: {', '.join(problems)}. See above.")
