"""Judges that we did not write: Arm's stock flow, the TOSA reference model and the Vela compiler.

A `target` is "tosa" or an Ethos-U configuration such as "ethos-u55-128".
"""

import contextlib
import csv
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer.arm_quantizer import get_symmetric_a16w8_quantization_config
from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

TOSA = "TOSA-1.0+INT+int16"
U55 = "ethos-u55-128"


def sqnr(expected, actual):
    """Signal to quantization noise in dB, over a tensor or a list of them."""

    def flat(tensors):
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        return torch.cat([tensor.detach().double().flatten() for tensor in tensors])

    signal = flat(expected)
    return float(20 * torch.log10(signal.norm() / (signal - flat(actual)).norm()))


def as_inputs(batch):
    return batch if isinstance(batch, tuple) else (batch,)


def float_graph(model, example, dynamic_shapes=None):
    """The GraphModule that an export script hands to `prepare_pt2e`."""
    program = torch.export.export(model, as_inputs(example), dynamic_shapes=dynamic_shapes)
    return program.module(check_guards=False)


def arm_quantizer(target="tosa", scheme="a8w8"):
    """Arm's own quantizer, with per-channel weights."""
    if target == "tosa":
        quantizer = arm.TOSAQuantizer(TosaCompileSpec(TOSA))
    else:
        quantizer = arm.EthosUQuantizer(EthosUCompileSpec(target))
    configs = {
        "a8w8": arm.get_symmetric_quantization_config,
        "a16w8": get_symmetric_a16w8_quantization_config,
    }
    return quantizer.set_global(configs[scheme](is_per_channel=True))


def pt2e(graph_module, quantizer, batches):
    """Prepare, calibrate and convert."""
    prepared = prepare_pt2e(graph_module, quantizer)
    with torch.no_grad():
        for batch in batches:
            prepared(*as_inputs(batch))
    return convert_pt2e(prepared)


def stock_arm(model, batches, target="tosa", scheme="a8w8"):
    """The model as Arm's tutorial quantizes it."""
    return pt2e(float_graph(model, batches[0]), arm_quantizer(target, scheme), batches)


def lower(quantized, example, partitioner):
    """The edge ExportedProgram of a quantized module, after delegation."""
    return to_edge_transform_and_lower(
        torch.export.export(quantized, as_inputs(example)),
        partitioner=[partitioner],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    ).exported_program()


def delegates(program):
    return sum(node.target is torch.ops.higher_order.executorch_call_delegate for node in program.graph.nodes)


def host_ops(program):
    """Names of the ops left to the CPU, other than the Q/DQ at a delegate's ends."""
    names = (node.target.__name__ for node in program.graph.nodes if node.op == "call_function")
    return [name for name in names if not re.search("getitem|call_delegate|quantize_per_tensor", name)]


class Tosa:
    """A quantized module lowered for TOSA. Calling it runs the reference model, in integers."""

    def __init__(self, quantized, example):
        self.program = lower(quantized, example, TOSAPartitioner(TosaCompileSpec(TOSA)))
        self.delegates, self.host_ops = delegates(self.program), host_ops(self.program)
        self._module = self.program.module()

    def __call__(self, *inputs):
        with TosaReferenceModelDispatch(), torch.no_grad():
            return self._module(*inputs)


@dataclass(frozen=True)
class VelaReport:
    delegates: int
    host_ops: list[str]
    npu_operators: int
    cpu_operators: int
    cycles: int
    sram_kib: float
    log: str

    @property
    def wholly_on_npu(self):
        return self.delegates == 1 and not self.host_ops and not self.cpu_operators


def vela(quantized, example, target=U55, flags=()):
    """Compile with Vela. With several delegates, cycles and SRAM are those of the last."""
    with tempfile.TemporaryDirectory() as folder:
        spec = EthosUCompileSpec(target, extra_flags=list(flags)).dump_intermediate_artifacts_to(folder)
        log_file = Path(folder, "vela.log")
        with _stdout_to(log_file):
            program = lower(quantized, example, EthosUPartitioner(spec))
        log = log_file.read_text()
        *_, summary_file = sorted(Path(folder).rglob("*_summary_*.csv"))
        (summary,) = csv.DictReader(summary_file.read_text().splitlines())

    def operators(unit):
        return sum(map(int, re.findall(rf"{unit} operators = (\d+)", log)))

    return VelaReport(
        delegates(program),
        host_ops(program),
        operators("NPU"),
        operators("CPU"),
        round(float(summary["cycles_total"])),
        float(summary["sram_memory_used"]),
        log,
    )


@contextlib.contextmanager
def _stdout_to(path):
    """Vela prints from C++, and from Python to the stdout that it saw on import."""
    sys.stdout.flush()
    saved = os.dup(1)
    with path.open("a") as file, contextlib.redirect_stdout(file):
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            sys.__stdout__.flush()
            os.dup2(saved, 1)
            os.close(saved)
