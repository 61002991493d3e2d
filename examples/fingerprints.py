"""Compute a fingerprint for each row of a table, in worker processes.

DATA is a CSV or Parquet file with the columns smiles and weight.
"""

import zlib

import numpy as np
from common import data_or, shapes

import gpuload as gl


def make(folder):
    rng = np.random.default_rng(0)
    chains = ["".join(rng.choice(list("CCNO"), rng.integers(3, 60))) for _ in range(300)]
    rows = [f"{chain},{13 * len(chain)}" for chain in chains]
    for number in range(0, len(rows), 97):  # make a few molecules invalid
        rows[number] = rows[number].replace(",", "(,")
    (folder / "molecules.csv").write_text("\n".join(["smiles,weight", *rows]))
    return folder / "molecules.csv"


def fingerprint(row):
    """A stand-in for a real fingerprint: set one bit for each substring of four characters."""
    smiles = row["smiles"]
    if smiles.count("(") != smiles.count(")"):
        raise ValueError(f"unbalanced brackets in {smiles}")
    bits = np.zeros(2048, "float32")
    bits[[zlib.crc32(smiles[i : i + 4].encode()) % 2048 for i in range(len(smiles))]] = 1
    return {"bits": bits, "weight": row["weight"]}


if __name__ == "__main__":  # on macOS and Windows, worker processes import this file
    with data_or(make, __doc__) as path:
        table = gl.table(path)
        light = table.filter(table["weight"] < 500)
        # Another row replaces each invalid one, unless more than 5% of the rows are invalid.
        source = gl.map(light, fingerprint, processes=True, on_error="replace", max_failures=0.05)
        with gl.Loader(source, 48, shuffle=True) as loader:
            for batch in loader:
                print(shapes(batch, "bits", "weight"))
            print(loader.explain())
