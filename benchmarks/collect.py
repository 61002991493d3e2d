"""Join the parts of `gpu.sh` into one file: `python benchmarks/collect.py PARTS RESULTS.json`.

A part that was cut short keeps what it had, and a half-written line or file spoils no other.
"""

import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

TIMED_OUT = (124, 137)  # what `timeout` returns after SIGINT, and after SIGKILL


def merge(into, entry):
    for name, value in entry.items():
        if isinstance(value, dict) and isinstance(into.get(name), dict):
            merge(into[name], value)
        else:
            into[name] = value


def read_lines(path):
    """What `journal.py` has written, as one dict."""
    results = {}
    for line in path.read_bytes().splitlines():
        try:
            merge(results, json.loads(line))
        except ValueError:
            results["unreadable_lines"] = results.get("unreadable_lines", 0) + 1
    return results


def read_object(path):
    return json.loads(path.read_bytes())


def read_tests(path):
    suite = ElementTree.parse(path).find("testsuite")
    counts = {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    faults = {
        c.get("name"): f.get("message") for c in suite for f in c if f.tag in ("failure", "error")
    }
    return counts | {"faults": faults}


def read_part(mark):
    """`mark` holds the exit status. It is empty if the part has not ended."""
    text = mark.read_text().strip()
    status = int(text) if text.isdigit() else None
    part = {"exit_status": status, "timed_out": status in TIMED_OUT}
    for suffix, read in {".jsonl": read_lines, ".json": read_object, ".xml": read_tests}.items():
        if (path := mark.with_suffix(suffix)).exists():
            try:
                part |= read(path)
            except (ValueError, ElementTree.ParseError) as error:
                part["unreadable"] = f"{path.name}: {error}"
    return part


def main(parts, target):
    marks = sorted(parts.glob("*.status"), key=lambda path: path.stat().st_mtime_ns)
    results = {mark.stem: read_part(mark) for mark in marks}
    new = parts / f"{os.getpid()}.new"  # so that `target` is whole at every moment
    new.write_text(json.dumps(results, indent=2))
    new.replace(target)
    failed = [name for name, part in results.items() if part["exit_status"] != 0]
    print(f"wrote {target}; failed or still running: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
