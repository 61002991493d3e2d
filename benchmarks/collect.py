"""Join the parts of `gpu.sh` into one file. A part that ran out of time keeps what it had."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree


def read_tests(path):
    suite = ElementTree.parse(path).find("testsuite")
    counts = {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    faults = {
        c.get("name"): f.get("message") for c in suite for f in c if f.tag in ("failure", "error")
    }
    return counts | {"faults": faults}


def main(parts, target):
    results = {}
    for mark in sorted(parts.glob("*.status"), key=lambda path: path.stat().st_mtime_ns):
        if not mark.stat().st_size:  # a part beside this one is just writing it
            continue
        status = int(mark.read_text())
        results[mark.stem] = part = {"exit_status": status, "timed_out": status in (124, 137)}
        for path in (mark.with_suffix(".xml"), mark.with_suffix(".json")):
            if path.exists() and path.stat().st_size:
                part |= read_tests(path) if path.suffix == ".xml" else json.loads(path.read_text())
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(results, indent=2))
    print(f"wrote {target}")
    return any(part["exit_status"] for part in results.values())


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
