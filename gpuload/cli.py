"""Parse the command line and print results."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from gpuload.common.terminal import printable
from gpuload.sources.images.opening import AxesError
from gpuload.storage.paths import without_secrets
from gpuload.tools.bench import bench
from gpuload.tools.check.check import check
from gpuload.tools.check.finding import Finding
from gpuload.tools.info import info
from gpuload.tools.migrate.migrate import migrate
from gpuload.tools.stats import stats
from gpuload.version import __version__

_SUMMARIES = {
    "info": "show a store's layout, codecs and route, and what a patch costs to decode",
    "bench": "measure how fast random patches come from a store",
    "stats": "compute normalization statistics into a side file",
    "check": "report what is installed, then verify and time every route that can run",
}
_MIGRATE = "copy a checkpoint or a pickle, and convert the recipes of earlier releases in it"
_TOOLS: dict[str, Callable[..., Mapping[str, Any]]] = {
    "info": info,
    "bench": bench,
    "stats": stats,
    "migrate": migrate,
}
_MISTAKES = (OSError, ValueError, TypeError, IndexError, RuntimeError, ImportError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        shown = printable(without_secrets(message))
        self.exit(2, f"{self.prog}: {shown} (see {self.prog} --help)\n")


def _number_or_name(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdigit() else text


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpuload")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SUMMARIES.items():
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        if name == "check":
            add("store", nargs="?", help="an array, image or plate; by default, samples")
        else:
            add("store", help="an array, image or plate, or a glob in quotes")
            add("--channels", nargs="+", type=_number_or_name, help="names or numbers")
            add("--level", type=_number_or_name, help="of the pyramid; 0 is the finest")
            add("--axes", help="for an array that does not name them, such as xyc")
        if name in ("info", "bench"):
            example = "15,256,256 or z=15,y=256,x=256"
            add("--patch", nargs="+", required=name == "bench", help=example)
        if name == "bench":
            add("--batch-size", type=int, default=8)
            add("--seconds", type=float, default=5.0)
            add("--route", default="auto", help="auto, gds, staged or host")
        if name == "stats":
            add("--output", "-o", help="by default STORE.stats.json")
            add("--overwrite", action="store_true", help="replace the output if it exists")
        else:
            add("--device", help="such as cuda:1; by default CUDA where there is one")
        add("--json", action="store_true", help="print one JSON object")
    add = commands.add_parser("migrate", help=_MIGRATE, description=_MIGRATE).add_argument
    add("old", help="a pickle or a file from torch.save, which you trust; it is only read")
    add("new", help="the file to write; it must not exist")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _print_findings(findings: list[Finding], ok: bool, complete: bool) -> None:
    result = {"ok": ok, "complete": complete, "findings": list(map(vars, findings))}
    print(json.dumps(result, indent=2), flush=True)


def _check(options: dict[str, Any], as_json: bool) -> int:
    findings = []
    try:
        for finding in check(**options):
            findings.append(finding)
            if not as_json:
                print(finding, flush=True)
    except BaseException as error:
        if as_json and (findings or isinstance(error, KeyboardInterrupt)):
            _print_findings(findings, ok=False, complete=False)
        raise
    failures = sum(finding.status == "failed" for finding in findings)
    if as_json:
        _print_findings(findings, ok=not failures, complete=True)
    elif failures:
        print(f"\n{failures} checks failed.")
    else:
        print("\nEvery check that could run passed.")
    return 1 if failures else 0


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "none"
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _run(command: str, options: dict[str, Any], as_json: bool) -> int:
    if command == "check":
        return _check(options, as_json)
    if options.get("patch"):
        options["patch"] = " ".join(options["patch"])
    result = _TOOLS[command](**options)
    if as_json:
        print(json.dumps(result, indent=2))
        return 0
    lines = {name.replace("_", " "): value for name, value in result.items()}
    if command == "stats":
        lines = {f"channel {name}": values for name, values in result["dataset"].items()}
        lines |= {"images": len(result["images"]), "written to": result["file"]}
    width = max(len(printable(name)) for name in lines)
    for name, value in lines.items():
        print(f"{printable(name):{width}}  {printable(_text(value))}")
    return 0


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"gpuload: warning: {printable(message)}\n"


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    as_json = options.pop("json")
    usual_format, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        return _run(command, options, as_json)
    except _MISTAKES as error:
        message = " ".join(str(error).splitlines())
        if isinstance(error, AxesError):
            message = f"{error.problem}: pass --axes, like {error.example!r}"
        print(f"gpuload: {printable(message)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("gpuload: interrupted", file=sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual_format
