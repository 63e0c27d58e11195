"""Puts the legalize, annotate and fold passes in place of QNN's own, in its to-edge pipeline."""

from typing import Any

from qpasses.passes.annotate_quant_attrs import AnnotateQuantAttrs
from qpasses.passes.fold_qdq import FoldQDQ
from qpasses.passes.legalize_qdq import LegalizeQDQ
from qpasses.tables import TableLike


def qnn_passes(manager: Any, table: TableLike = "qnn-htp") -> dict[str, Any]:
    """The `passes_job` and `dep_table` arguments, for a `QnnPassManager` or its class."""
    job, after = manager.get_capture_program_passes(), manager.get_passes_dependency_for_capture_program()
    ours = {pass_.__name__: pass_ for pass_ in (AnnotateQuantAttrs, FoldQDQ)}

    def swap(stock: type) -> type:
        return ours.get(stock.__name__, stock)

    def entry(**arguments: Any) -> dict[str, Any]:
        return {"activate": True, "args_kwargs_defaults": {"table": table, "edge_program": None, **arguments}}

    # The pipeline retraces after folding, which needs float weights. Its preprocess step folds them.
    job = {LegalizeQDQ: entry(), **{swap(stock): settings for stock, settings in job.items()}}
    job |= {AnnotateQuantAttrs: entry(), FoldQDQ: entry(weights=False)}
    after = {swap(stock): [*map(swap, earlier)] for stock, earlier in after.items()}
    after[AnnotateQuantAttrs].append(LegalizeQDQ)
    return {"passes_job": job, "dep_table": after}
