"""Parse the command line and print results."""

import argparse
import json
import sys
from collections.abc import Sequence

from gpuload.cli.check import check
from gpuload.cli.finding import Finding


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuload")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "report what is installed, then verify and time every route that can run"
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument("store", nargs="?", help="an array, image or plate; by default, samples")
    command.add_argument("--device", help="such as cuda:1; by default CUDA where there is one")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)

    findings: list[Finding] = []
    try:
        for finding in check(options.store, options.device):
            findings.append(finding)
            if not options.json:
                print(finding, flush=True)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        print(f"gpuload: {error}", file=sys.stderr)
        return 2
    failures = sum(finding.status == "failed" for finding in findings)
    if options.json:
        print(json.dumps({"ok": not failures, "findings": list(map(vars, findings))}, indent=2))
    else:
        print(
            f"\n{failures} checks failed." if failures else "\nEvery check that could run passed."
        )
    return 1 if failures else 0
