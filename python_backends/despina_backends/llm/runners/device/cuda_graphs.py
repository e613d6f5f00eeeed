"""Run a function as CUDA graphs. A decode step is a thousand small kernels, and Python is slow to launch them."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[[], None]
Recorder = Callable[[Work], Work]
"""Gives what does the same work again, on the same memory."""
Inputs = dict[str, Tensor]
Function = Callable[[Inputs], list[Tensor]]
"""Its results are matrices of up to MAX_REPLAYED_ROWS rows."""

MAX_REPLAYED_ROWS = 256
_MAX_GRAPHS = 256
_STEPS_UNTIL_RETRY = 1000
"""After a recording ran out of memory, or was disturbed. Each try costs two passes, and there may be room later."""


class CudaRecorder:
    """All its graphs share their working memory, so none may keep a result there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, work: Work) -> Work:
        """Not through `torch.cuda.graph`, which would stall other streams to collect garbage."""
        graph, own = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(own)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            work()  # Libraries set themselves up on first use, which cannot be recorded.
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        own.wait_stream(self._stream)

        def replay() -> None:
            with torch.cuda.device(self._device):
                graph.replay()

        return replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class CapturedGraphs:
    """One graph for each key, recorded when that key first occurs. A function must do no harm to run twice."""

    def __init__(self, recorder: Recorder | None, device: torch.device, why_none: str = "") -> None:
        self._recorder, self._device = None if why_none else recorder, device
        self.why_none = why_none
        """What keeps this model from having graphs where another could."""
        self._results: list[Tensor] = []
        """Every graph writes to their first rows."""
        self._graphs: dict[Hashable, tuple[Inputs, Work, Function]] = {}
        self._waits: dict[Hashable, int] = {}
        """How many more of its steps go by before a key is recorded again."""

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def is_on(self) -> bool:
        return self._recorder is not None

    def run(self, key: Hashable, make: Callable[[], Function], inputs: Inputs, num_rows: int) -> list[Tensor] | None:
        """The caller owns `num_rows` of the first result. The others hold only until the next run.

        `None` means that the key has no graph, and can get none now.
        """
        if not self._recorder or (key not in self._graphs and len(self._graphs) >= _MAX_GRAPHS):
            return None
        if self._waits.get(key):
            self._waits[key] -= 1
            return None
        if key not in self._graphs:
            try:
                self._graphs[key] = self._record(self._recorder, make(), inputs)
            except RuntimeError as error:
                if self._graphs or isinstance(error, torch.OutOfMemoryError):  # The model itself can be recorded.
                    self._waits[key] = _STEPS_UNTIL_RETRY
                    return None
                self._recorder, self.why_none = None, f"recording failed: {str(error).splitlines()[0]}"
                print(f"despina: Going on with no CUDA graphs, since {self.why_none}", file=sys.stderr, flush=True)
                return None
        fixed, replay, _ = self._graphs[key]
        for name, tensor in inputs.items():
            fixed[name].copy_(tensor, non_blocking=True)
        replay()
        return [self._results[0][:num_rows].clone(), *self._results[1:]]

    def forget(self, is_stale: Callable[[Any], bool]) -> None:
        self._graphs = {key: graph for key, graph in self._graphs.items() if not is_stale(key)}

    def _record(self, recorder: Recorder, function: Function, inputs: Inputs) -> tuple[Inputs, Work, Function]:
        """The function is kept too, since the graph may use memory that it owns."""
        fixed = {name: tensor.to(self._device, copy=True) for name, tensor in inputs.items()}

        def work() -> None:
            results = function(fixed)
            if not self._results:  # In the run before the recording, so they are not in the graphs' working memory.
                self._results = [result.new_empty(MAX_REPLAYED_ROWS, result.shape[1]) for result in results]
            for kept, result in zip(self._results, results, strict=True):
                kept[: len(result)] = result

        return fixed, recorder(work), function


class HostReads(TorchDispatchMode):
    """Notes operators that make Python wait for a tensor's values. A graph cannot hold them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if reads:
            self.found.append(str(func))
        return func(*args, **(kwargs or {}))
