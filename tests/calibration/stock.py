"""Each vendor's flow as its tutorial gives it, and what judges a result."""

import copy
from operator import getitem

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime

from qpasses.ir import Program, qdq_row
from qpasses.tables import load_table
from tests.oracles import arm_quantizer, as_inputs, float_graph, pt2e, sqnr


def stock_quantizer(table, scheme="a8w8"):
    if table in ("xnnpack", "vulkan"):
        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=True, is_dynamic="dynamic" in scheme
        )
        return xnnpack.XNNPACKQuantizer().set_global(config)
    if table == "exynos":
        from executorch.backends.samsung.quantizer import EnnQuantizer

        return EnnQuantizer()
    if table == "qnn-htp":
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

        quantizer = QnnQuantizer()
        dtype = getattr(QuantDtype, "use_{}a{}w".format(*scheme[1:].split("w")))
        quantizer.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
        return quantizer
    return arm_quantizer(table if table == "tosa" else f"{table}-128", scheme)


def stock(model, batches, table, scheme="a8w8"):
    if table not in ("xnnpack", "vulkan"):  # Arm's and Qualcomm's quantizers write into the model's tensors.
        model = copy.deepcopy(model)
    return pt2e(float_graph(model, batches[0]), stock_quantizer(table, scheme), batches)


def outputs(model, batches):
    with torch.no_grad():
        return [model(*as_inputs(batch)) for batch in batches]


def accuracy(model, quantized, batches):
    return sqnr(outputs(model, batches), outputs(quantized, batches))


def to_edge(quantized, example, partitioner, passes=None):
    return to_edge_transform_and_lower(
        torch.export.export(quantized, as_inputs(example)),
        transform_passes=passes,
        partitioner=[partitioner],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )


def count_ops(module):
    """Q/DQ, and the ops that choose their parameters, do not count."""
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    plumbing = getitem, torch.ops.higher_order.executorch_call_delegate
    return sum(op not in plumbing and not qdq_row(op) and "choose_qparams" not in str(op) for op in calls)


def delegated_share(program):
    """The percentage of ops that are inside delegates."""
    lowered = [m for m in program.graph_module.children() if hasattr(m, "original_module")]
    inside = sum(count_ops(module.original_module.graph_module) for module in lowered)
    return 100 * inside / (inside + count_ops(program.graph_module))


class Xnnpack:
    """A quantized module lowered for XNNPACK. Calling it runs ExecuTorch's runtime."""

    def __init__(self, quantized, example, passes=None):
        self.edge = to_edge(quantized, example, XnnpackPartitioner(), passes)
        self.share = delegated_share(self.edge.exported_program())
        self.host_ops = count_ops(self.edge.exported_program().graph_module)
        self._program = Runtime.get().load_program(self.edge.to_executorch().buffer)
        self._method = self._program.load_method("forward")

    def __call__(self, *inputs):
        return self._method.execute(inputs)[0].clone()


def read_encodings(quantized, op):
    """For each call of `op`, the encoding of each tensor argument, or None where it is float."""
    program = Program(quantized)
    return [
        [getattr(program.conversion(source), "encoding", None) for source in node.all_input_nodes]
        for node in quantized.graph.find_nodes(op="call_function", target=op)
    ]


def without_vendor(name):
    """A built-in table whose schemes name no quantizer."""
    table = load_table(name)
    schemes = {key: scheme.model_copy(update={"quantizer": None}) for key, scheme in table.schemes.items()}
    return table.model_copy(update={"schemes": schemes})
