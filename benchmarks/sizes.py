"""With GPULOAD_BENCH_SMALL=1, the workloads that `gpu.sh` runs shrink to a rehearsal.

That shows that their code works. Its figures mean nothing.
"""

import os

SMALL = os.environ.get("GPULOAD_BENCH_SMALL") == "1"


def sized(full, small):
    return small if SMALL else full
