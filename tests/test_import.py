import subprocess
import sys


def test_nothing_is_imported_before_it_is_needed():
    script = """
import sys
import qpasses as qp
assert "torch" not in sys.modules
for name in qp.__all__:
    getattr(qp, name)
backends = {name.split(".")[2] for name in sys.modules if name.startswith("executorch.backends.")}
assert not backends & {"arm", "qualcomm", "samsung", "vulkan", "xnnpack"}, backends
"""
    subprocess.run([sys.executable, "-c", script], check=True)
