"""The conformance suite: any strategy, on real processes, against a plain PyTorch loop."""

from abreast.testing.cases import CASES
from abreast.testing.conformance import check_conformance
from abreast.testing.ranks import preload, run_ranks

__all__ = ["CASES", "check_conformance", "preload", "run_ranks"]
