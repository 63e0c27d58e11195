"""Property tests for any pass: generated programs, and the laws that a pass should hold on them."""

from importlib.util import find_spec

from qpasses.errors import QPassesError

if find_spec("hypothesis") is None:
    raise QPassesError("qpasses.testing needs Hypothesis. Install it with: pip install 'qpasses[testing]'")

from qpasses.testing import strategies
from qpasses.testing.check import BrokenLaw, check_pass
from qpasses.testing.laws import LAWS
from qpasses.testing.sketch import Example, Sketch
from qpasses.testing.trial import Trial

__all__ = ["LAWS", "BrokenLaw", "Example", "Sketch", "Trial", "check_pass", "strategies"]
