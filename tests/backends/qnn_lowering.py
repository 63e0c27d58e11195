"""QNN's real lowering, with a stand-in for the one part that needs its SDK: the compiler."""

from unittest import mock

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm import qnn_preprocess
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
from executorch.backends.qualcomm.partition import qnn_partitioner
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils

import qpasses as qp
from tests.oracles import float_graph, pt2e


def quantize(model, inputs, dtype=QuantDtype.use_8a8w):
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
    return pt2e(float_graph(model.eval(), inputs), quantizer, [inputs])


def lower(model, inputs, ours):
    """The lowered program, and the ops built for each delegate: (type, inputs, outputs)."""
    delegates, encodings = [], {}

    def tensor(wrapper):
        view = qnn.PyQnnTensorWrapper(wrapper)
        return str(view.GetDataType()), list(view.GetDims()), encodings.get(view.GetName())

    def compile_graph(names, graphs):
        (ops,) = graphs
        for op in ops:
            op.GetOpConfig()
        delegates.append(
            [
                (op.GetOpType(), [*map(tensor, op.GetInputTensors())], [*map(tensor, op.GetOutputTensors())])
                for op in ops
            ]
        )
        return b"context"

    def record_encoding(visitor, source, target):
        kind, config = read_encoding(visitor, source, target)
        for index in range(4):
            encodings[visitor.get_tensor_name(source, index)] = (
                kind.name,
                {k: _plain(v) for k, v in config.items()},
            )
        return kind, config

    read_encoding = NodeVisitor.get_quant_encoding_conf
    compiler = mock.Mock(Compile=compile_graph, IsTensorDump=lambda: False)
    options = utils.generate_htp_compiler_spec(use_fp16=False)
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    with (
        mock.patch.object(utils, "QnnManagerContext"),
        mock.patch.object(qnn_partitioner, "get_current_qnn_manager", return_value=compiler),
        mock.patch.object(qnn_preprocess, "get_current_qnn_manager", return_value=compiler),
        mock.patch.object(NodeVisitor, "get_quant_encoding_conf", record_encoding),
    ):
        passes = qp.qnn_passes(get_qnn_pass_manager_cls()) if ours else {}
        edge = utils.to_edge_transform_and_lower_to_qnn(model, inputs, specs, **passes)
    return edge.exported_program(), delegates


def _plain(value):
    return value.tolist() if hasattr(value, "tolist") else value
