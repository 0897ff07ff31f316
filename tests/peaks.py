"""The memory that a call itself needs."""

import gc
import tracemalloc


def traced(call):
    """Its result, and the lower peak of two runs.

    tracemalloc sees the whole process. A first run also pays for what is loaded or compiled once, and any
    one run may see a table of the interpreter's double in size. What the call needs, it needs both times.
    """
    peaks = []
    for _ in range(2):
        gc.collect()
        tracemalloc.start()
        try:
            result = call()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return result, min(peaks)
