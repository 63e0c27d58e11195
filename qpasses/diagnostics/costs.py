"""What a call costs, in time or in memory."""

import tracemalloc
from collections.abc import Callable
from itertools import accumulate
from time import perf_counter
from typing import Any

from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from qpasses.passes.base import collector_paused

Gauge = Callable[[Callable[[], Any]], tuple[Any, float]]
"""Makes a call, and gives its result and its cost."""


# A collection costs as much as the whole heap, and would land on whichever pass came next.
@collector_paused()
def seconds(call: Callable[[], Any]) -> tuple[Any, float]:
    start = perf_counter()
    return call(), perf_counter() - start


@collector_paused()
def peak_bytes(call: Callable[[], Any]) -> tuple[Any, float]:
    """The peak of Python's allocations plus that of tensors', which Python does not see."""
    # The newer profiler writes to stderr each time that it starts or stops.
    memory_only = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    _enable_profiler_legacy(memory_only)
    tracing = tracemalloc.is_tracing()
    try:
        tracemalloc.start()
        tracemalloc.reset_peak()
        held, _ = tracemalloc.get_traced_memory()
        result = call()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        if not tracing:
            tracemalloc.stop()
        threads = _disable_profiler_legacy()
    changes = ([event.cpu_memory_usage() for event in events] for events in threads)
    tensor_peak = sum(max(accumulate(sizes, initial=0)) for sizes in changes)
    return result, peak - held + tensor_peak
