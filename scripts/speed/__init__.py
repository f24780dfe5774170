"""Modules of the speed benchmarks."""

import os

# Without huge pages, much of PyTorch's time at these sizes goes to page faults. It reads this once.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
