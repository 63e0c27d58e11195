"""Mends a quantizer's annotations, whoever wrote the quantizer."""

from collections.abc import Callable
from typing import Any

import networkx as nx
import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qpasses.calibration.graphs import is_float

Site = Node | tuple[Node, Node]
"""Where a tensor is quantized: as a node's output, or as (tensor, consumer)."""


def tensor_at(site: Site) -> Node:
    return site if isinstance(site, Node) else site[0]


def owner_of(site: Site) -> Node:
    return site if isinstance(site, Node) else site[1]


def read_specs(module: GraphModule) -> dict[Site, Any]:
    """Every spec, in the order in which torchao reads them."""
    specs: dict[Site, Any] = {}
    for node in module.graph.nodes:
        if annotation := node.meta.get(Q_ANNOTATION_KEY):
            specs.update({(source, node): spec for source, spec in annotation.input_qspec_map.items()})
            specs[node] = annotation.output_qspec
    return {site: spec for site, spec in specs.items() if spec is not None}


def output_spec(node: Node) -> Any:
    return getattr(node.meta.get(Q_ANNOTATION_KEY), "output_qspec", None)


def write_spec(site: Site, spec: Any) -> None:
    annotation = owner_of(site).meta[Q_ANNOTATION_KEY]
    if isinstance(site, Node):
        annotation.output_qspec = spec
    elif spec is None:
        del annotation.input_qspec_map[site[0]]
    else:
        annotation.input_qspec_map[site[0]] = spec


def pass_encodings_on(module: GraphModule, shares: Callable[[Node], bool]) -> None:
    """Gives each op that `shares` and that the quantizer passed over the encoding of its one operand.

    Between a DQ and a Q of its neighbours, a backend would run it on integers in two encodings.
    """
    for node in module.graph.nodes:
        if Q_ANNOTATION_KEY in node.meta or len(node.all_input_nodes) != 1 or not shares(node):
            continue
        (source,) = node.all_input_nodes
        if output_spec(source) and isinstance(node.meta.get("val"), torch.Tensor):
            shared = SharedQuantizationSpec(source)
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation({source: shared}, shared, _annotated=True)


def remove_specs(module: GraphModule, unwanted: Callable[[Site], bool]) -> None:
    """Leaves the unwanted sites and all integer tensors unquantized."""
    for node in module.graph.nodes:
        if annotation := node.meta.get(Q_ANNOTATION_KEY):
            annotation.input_qspec_map.pop(None, None)  # An optional operand that is absent.
    specs = read_specs(module)
    gone = {site for site in specs if unwanted(site) or _is_integer(tensor_at(site))}
    for site, spec in specs.items():
        if isinstance(spec, DerivedQuantizationSpec) and not gone.isdisjoint(spec.derived_from):
            gone.add(site)
    _break_cycles(specs)
    if not gone:
        return
    for tail in [site for site in gone if isinstance(site, Node) and len(site.all_input_nodes) == 1]:
        # A layer that loses its fused activation needs an encoding for its own output.
        head = tail.all_input_nodes[0]
        fused = head not in specs and (head, tail) not in specs and not unwanted(head)
        if fused and is_float(tail) and any((source, head) in specs for source in head.all_input_nodes):
            write_spec(head, specs[tail])
    specs = read_specs(module)
    # Each group of shared encodings is led again by its first surviving site.
    position = {site: index for index, site in enumerate(specs)}
    shared = {site: s.edge_or_node for site, s in specs.items() if isinstance(s, SharedQuantizationSpec)}
    for group in nx.connected_components(nx.Graph(list(shared.items()))):
        roots = [specs[site] for site in group if site in specs and site not in shared]
        if gone.isdisjoint(group):
            continue
        members = sorted((group & specs.keys()) - gone, key=position.__getitem__)
        for site in members:
            write_spec(site, roots[0] if site is members[0] else SharedQuantizationSpec(members[0]))
    for site in gone:
        write_spec(site, None)


def _break_cycles(specs: dict[Site, Any]) -> None:
    """A quantizer that shares one operand's encoding with the other's makes a loop of `x * x`."""
    for site, spec in specs.items():
        if isinstance(spec, SharedQuantizationSpec) and spec.edge_or_node == site:
            tensor = tensor_at(site)
            plain = (s for at, s in specs.items() if isinstance(at, Node) and isinstance(s, QuantizationSpec))
            write_spec(site, SharedQuantizationSpec(tensor) if tensor in specs else next(plain))


def _is_integer(node: Node) -> bool:
    value = node.meta.get("val")
    return value is not None and not isinstance(value, list | tuple) and not is_float(node)
