"""Points `check_pass` at ExecuTorch's own passes, and prints the smallest program for each law they break.

    EXECUTORCH_BUILDING_WHEEL=1 python examples/find_stock_faults.py

The variable keeps the Qualcomm backend from downloading its SDK. docs/testing.md lists what this finds in
ExecuTorch 1.4.1.
"""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from executorch.backends.arm import _passes as arm
from executorch.backends.arm.tosa.specification import TosaLoweringContext, TosaSpecification
from executorch.backends.qualcomm import _passes as qnn
from executorch.backends.samsung._passes.annotate_qparams import AnnotateQparamsPass
from executorch.backends.samsung._passes.fold_qdq import FoldQDQPass

from qpasses.testing import BrokenLaw, check_pass

# The classes are enough: those that need the program are given it.
STOCK = {
    "Qualcomm": [[qnn.AnnotateQuantAttrs, qnn.FoldQDQ]],
    "Samsung": [[AnnotateQparamsPass, FoldQDQPass]],
    "Arm": [arm.DecomposeGroupNormPass, arm.DecomposeLayerNormPass],
}


def faults(pass_: Any) -> Iterator[BrokenLaw]:
    """`check_pass` stops at the first broken law, so each is skipped once it is found."""
    found: list[str] = []
    while True:
        try:
            check_pass(pass_, skip=found)
        except BrokenLaw as broken:
            found.append(broken.law)
            yield broken
        else:
            return


def main() -> None:
    print(f"ExecuTorch {version('executorch')}, torch {version('torch')}")
    with TosaLoweringContext(TosaSpecification.create_from_string("TOSA-1.0+INT+FP")):
        for backend, passes in STOCK.items():
            for pass_ in passes:
                for broken in faults(pass_):
                    print(f"\n{backend}: {broken}")


if __name__ == "__main__":
    main()
