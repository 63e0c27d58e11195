"""The vendors' own quantizers, set up from a table's schemes."""

import operator
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.torch_version import TorchVersion
from torchao.quantization.pt2e.quantizer import ComposableQuantizer, Quantizer, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qpasses.errors import QPassesError, suggest
from qpasses.ir import Builder, Program
from qpasses.tables import FLOAT, Scheme
from qpasses.tables.ops import is_a

Schemes = Mapping[str, Scheme]
"""By name, the default first."""
SchemeOf = Callable[[Node], str]


def vendor_quantizer(schemes: Schemes, scheme_of: SchemeOf) -> Quantizer:
    """Annotates each node under its own scheme. Float nodes may get the default's, to be removed."""
    vendor = next(iter(schemes.values())).quantizer or ""
    builders = {_builder(scheme.quantizer or "") for scheme in schemes.values()}
    if len(builders) > 1:
        raise QPassesError(f"Schemes {list(schemes)} name quantizers that cannot be mixed. Use one vendor's.")
    try:
        return builders.pop()(schemes, scheme_of)
    except ImportError as error:
        extras = {"qnn": "py-cpuinfo"} | ({vendor: "'qpasses[ethos-u]'"} if _builder(vendor) is _arm else {})
        needed = extras.get(vendor, "--upgrade executorch")
        raise QPassesError(
            f"The {vendor!r} quantizer cannot be imported ({error}). Run `pip install {needed}`."
        ) from error


def _builder(vendor: str) -> Callable[[Schemes, SchemeOf], Quantizer]:
    builders = {"tosa": _arm, "qnn": _qnn, "exynos": _samsung, "xnnpack": _explicit, "vulkan": _explicit}
    if re.fullmatch(r"ethos-u[568]5-\d+", vendor):
        return _arm
    if vendor not in builders:
        known = [*builders, "ethos-u55-128", "ethos-u85-128"]
        raise QPassesError(f"The table names an unknown quantizer, {vendor!r}. {suggest(vendor, known)}")
    return builders[vendor]


def _pick(options: Mapping[str, Any], scheme: Scheme) -> Any:
    """The option for a scheme's dtypes, which are keyed as "activation/weight"."""
    activation = scheme.activation
    key = f"{'dynamic' if activation.dynamic else activation.dtype}" if activation else FLOAT
    key += f"/{scheme.weight.dtype}"
    if key not in options:
        raise QPassesError(
            f"The {scheme.quantizer!r} quantizer takes activations/weights of {list(options)}, not {key}. "
            "Remove `quantizer` from that scheme to quantize from the table alone."
        )
    return options[key]


def _calls(node: Node, *ops: str) -> bool:
    return node.op == "call_function" and is_a(node.target, *ops)


def _per_channel(scheme: Scheme) -> bool:
    return scheme.weight.granularity != ("tensor",)


def _arm(schemes: Schemes, scheme_of: SchemeOf) -> Quantizer:
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.backends.arm.quantizer import arm_quantizer as arm
    from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

    class Finder(NodeFinder):  # type: ignore[misc]
        def __init__(self, name: str) -> None:
            self.name = name

        def find_nodes(self, model: GraphModule) -> Any:
            return (node for node in model.graph.nodes if self.takes(node))

        def takes(self, node: Node) -> bool:
            """The model's inputs and outputs follow the ops next to them."""
            ends = {"placeholder": list(node.users), "output": node.all_input_nodes}
            return {scheme_of(n) for n in ends.get(node.op, [node]) if n.op == "call_function"} == {self.name}

    class Arm(arm.TOSAQuantizer):  # type: ignore[misc]
        def transform_for_annotation(self, model: GraphModule) -> GraphModule:
            transformed: GraphModule = super().transform_for_annotation(model)
            if TorchVersion(version("executorch")) < "1.6":
                wide = [name for name, s in schemes.items() if s.activation and s.activation.bits == 16]
                _separate_convolutions(transformed, lambda node: scheme_of(node) in wide)
            return transformed

        def annotate(self, model: GraphModule) -> GraphModule:
            super().annotate(model)
            _unshare_silus(model)
            return model

        def validate(self, model: GraphModule) -> None:
            """Arm checks only for mixed devices, and takes a symbolic size for one."""

    makers = {
        "int8/int8": arm.get_symmetric_quantization_config,
        "int8/int4": partial(arm.get_symmetric_a8w4_quantization_config, is_qat=False),
        "int16/int8": arm.get_symmetric_a16w8_quantization_config,
    }
    configs = {name: _pick(makers, s)(is_per_channel=_per_channel(s)) for name, s in schemes.items()}
    default, target = next((name, scheme.quantizer) for name, scheme in schemes.items())
    quantizer = Arm(
        TosaCompileSpec("TOSA-1.0+INT+int16+int4") if target == "tosa" else EthosUCompileSpec(target)
    )
    quantizer.set_global(configs.pop(default))
    for name, config in (configs | {FLOAT: None}).items():
        quantizer.quantizer.set_node_finder(config, Finder(name))
    return quantizer


def _unshare_silus(module: GraphModule) -> None:
    """Before ExecuTorch 1.6, Arm gives a SiLU's result its input's encoding, though its table takes any."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default):
        annotation = node.meta.get(Q_ANNOTATION_KEY)
        if annotation and isinstance(annotation.output_qspec, SharedQuantizationSpec):
            annotation.output_qspec = annotation.input_qspec_map[node.args[0]]


def _separate_convolutions(module: GraphModule, wanted: Callable[[Node], bool]) -> None:
    """Puts a clamp that does nothing between a 16-bit convolution and arithmetic on its result.

    Before ExecuTorch 1.6, Arm's lowering hands such arithmetic the accumulator without scaling it.
    """
    ops = "abs add eq ge gt le lt maximum minimum mul sub sum alias clone permute to"
    readers = [f"aten.{op}" for op in ops.split()]
    program = Program(module)
    for node in list(module.graph.nodes):
        if _calls(node, "aten.convolution") and wanted(node) and any(_calls(u, *readers) for u in node.users):
            clamp = Builder(program, node.next).call(torch.ops.aten.clamp.default, node, -1e9, 1e9)
            node.replace_all_uses_with(clamp, partial(operator.is_not, clamp))
            clamp.meta = {key: value for key, value in node.meta.items() if key != "custom"}


def _qnn(schemes: Schemes, scheme_of: SchemeOf) -> Quantizer:
    allowed = os.environ.get("QNN_SDK_ROOT") or os.environ.get("EXECUTORCH_BUILDING_WHEEL") == "1"
    if not allowed and "executorch.backends.qualcomm" not in sys.modules:
        raise QPassesError(
            "Importing Qualcomm's quantizer may download an SDK and restart Python. Import "
            "executorch.backends.qualcomm first, or set QNN_SDK_ROOT, or set EXECUTORCH_BUILDING_WHEEL=1 "
            "to quantize without the SDK."
        )
    from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype

    dtypes = {
        f"uint{activation}/int{weight}": getattr(QuantDtype, f"use_{activation}a{weight}w")
        for activation, weight in ((8, 8), (8, 4), (16, 16), (16, 8), (16, 4), (16, 2))
    }
    configs = {
        name: ModuleQConfig(
            _pick(dtypes, s), is_conv_per_channel=_per_channel(s), is_linear_per_channel=_per_channel(s)
        )
        for name, s in schemes.items()
    }
    quantizer = QnnQuantizer()
    quantizer.default_quant_config = next(iter(configs.values()))
    quantizer.set_submodule_qconfig_list(
        [(lambda node, name=name: scheme_of(node) == name, config) for name, config in configs.items()]
    )
    quantizer.add_custom_quant_annotations([_share_concatenations])
    return quantizer


def _share_concatenations(module: GraphModule) -> None:
    """QNN's own observer for `cat` gets the same effect by writing into its neighbours' min/max observers."""
    for node in module.graph.nodes:
        annotation = node.meta.get(Q_ANNOTATION_KEY)
        if annotation and annotation.input_qspec_map and _calls(node, "aten.cat"):
            first, *others = annotation.input_qspec_map
            annotation.output_qspec = SharedQuantizationSpec((first, node))
            annotation.input_qspec_map.update(dict.fromkeys(others, annotation.output_qspec))


def _samsung(schemes: Schemes, scheme_of: SchemeOf) -> Quantizer:
    from executorch.backends.samsung.quantizer import EnnQuantizer, Precision

    quantizer = EnnQuantizer()
    for scheme in reversed(list(schemes.values())):
        quantizer.setup_quant_params(_pick({"int8/int8": Precision.A8W8}, scheme), _per_channel(scheme))
    return quantizer


def _explicit(schemes: Schemes, scheme_of: SchemeOf) -> Quantizer:
    """XNNPACK's and Vulkan's quantizers take one configuration each, and a filter."""
    default = next(iter(schemes))

    def under(name: str, node: Node) -> bool:
        return node.op != "call_function" or name == (
            default if scheme_of(node) == FLOAT else scheme_of(node)
        )

    class Composed(ComposableQuantizer):  # type: ignore[misc]
        def transform_for_annotation(self, model: GraphModule) -> GraphModule:
            # Theirs would also make a float of the 1 in `indices + 1`.
            return lift_scalars(
                model, lambda node: (s := schemes.get(scheme_of(node))) is not None and s.static
            )

    makers = {"xnnpack": _xnnpack, "vulkan": _vulkan}
    return Composed(
        [makers[str(s.quantizer)](s).set_filter_function(partial(under, name)) for name, s in schemes.items()]
    )


def _xnnpack(scheme: Scheme) -> Any:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    limits = {"int8/int8": (-127, 127), "dynamic/int8": (-127, 127), "dynamic/int4": (-8, 7)}
    least, greatest = _pick(limits, scheme)
    config = xnnpack.get_symmetric_quantization_config(
        _per_channel(scheme), is_dynamic=not scheme.static, weight_qmin=least, weight_qmax=greatest
    )
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    # Batch norms are folded by now, and tracing their patterns takes seconds.
    patterns = [pattern for pattern in quantizer.SUPPORTED_PATTERNS if not pattern.is_qat]
    # A dynamic convolution cannot be 4-bit, and in a residual block the runtime computes it wrongly.
    quantizer.SUPPORTED_PATTERNS = [
        pattern for pattern in patterns if scheme.static or pattern.name == "linear"
    ]
    return quantizer


def _vulkan(scheme: Scheme) -> Any:
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

    bits = _pick({f"{kind}/int{bits}": bits for kind in (FLOAT, "dynamic") for bits in (8, 4)}, scheme)
    config = vulkan.get_symmetric_quantization_config(is_dynamic=bool(scheme.activation), weight_bits=bits)
    return vulkan.VulkanQuantizer().set_global(config)


def lift_scalars(module: GraphModule, wanted: Callable[[Node], bool]) -> GraphModule:
    """Makes tensors of the numbers in float arithmetic, since only tensors can be quantized."""
    aten, program = torch.ops.aten, Program(module)
    for node in list(module.graph.nodes):
        if node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor) and wanted(
            node
        ):
            dtype, number = program.val(node).dtype, node.args[1]
            if dtype.is_floating_point and isinstance(number, int | float):
                node.update_arg(
                    1, Builder(program, node).constant(torch.tensor(number, dtype=dtype), "scalar")
                )
    return module
