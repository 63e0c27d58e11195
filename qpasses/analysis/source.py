"""Where in the user's model a node comes from."""

import re
from functools import lru_cache

from torch.fx import Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PYTORCH = re.compile(r"[/\\]torch[/\\](nn|ao|fx|_[a-z]+|functional)\b")


def module_path(node: Node) -> str:
    """The innermost module that ran a node, as `named_modules` spells it. The root is ""."""
    stack = node.meta.get("nn_module_stack") or {}
    return next((path for path, _ in reversed(stack.values()) if "_empty_nn_module_stack" not in path), "")


def source_line(node: Node) -> str:
    """`file:line` of the innermost call outside PyTorch, or "" if the graph does not say."""
    return _innermost(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _innermost(stack_trace: str) -> str:
    frames = [f"{file}:{line}" for file, line in _FRAME.findall(stack_trace) if not file.startswith("<eval")]
    return next(
        (frame for frame in reversed(frames) if not _PYTORCH.search(frame)), frames[-1] if frames else ""
    )
