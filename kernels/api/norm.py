"""`grad_norm`, for any buffers, and for one array inside `@njit`."""

from typing import Any

import numpy as np
from numba.extending import overload

from .. import hyperparams
from ..backends.cpu.loop import squares_in
from ..backends.cpu.passes import CHUNK
from ..codegen.decision import norm_of
from ..common.counts import Counts
from ..compiler.routines import entry_point
from ..dispatch.containers import lists_buffers
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.tables import KernelSpec
from ..formats.dtypes import ITEMSIZE
from ..native import arguments
from ..native.keep_alive import KeepAlive
from .function import reserve_tensors
from .njit import dtype_in, untyped_dtype
from .njit_arrays import locator

_idle_for_norms: list[tuple[Dispatcher, Counts]] = []


def grad_norm(grads: Any, *, dtype: Any = None, stream: Any = None) -> float:
    """Return the L2 norm of one buffer, or of a list of buffers together.

    No intermediate overflows, and the result is the same for any number of threads. On a GPU the call waits.

    Args:
        grads: One buffer, or a list of them. Items that are None are skipped.
        dtype: The float dtype of buffers that are untyped bytes, or 16-bit integers that hold floats.
        stream: The CUDA stream to use.

    Example:
        >>> import numpy as np
        >>> from fusestep import kernels
        >>> kernels.grad_norm([np.array([3.0]), np.array([4.0])])
        5.0
    """
    spec = KernelSpec(untyped=hyperparams.BY_NAME["dtype"].check("dtype", dtype))
    try:
        dispatcher, counts = _idle_for_norms.pop()
    except IndexError:
        dispatcher = Dispatcher([None], counts := Counts())
        dispatcher.tables.argument_names = ("grads", "grads")
        dispatcher.tables.context.reads_only = dispatcher.tables.context.skips_none = True
    dispatcher.tables.context.listed = is_list = lists_buffers(grads)
    keep_alive = KeepAlive()
    grads = tuple(grads) if is_list else (grads,)
    reserve_tensors(dispatcher, counts, len(grads) or 1)
    entry_point(arguments.take_gradients)(
        dispatcher.address, keep_alive, grads, dispatcher.tables.spec_number(spec)
    )
    dispatcher.choose_streams(keep_alive, stream)
    norm = norm_of(dispatcher.runner.measure())
    if not dispatcher.is_stale:
        _idle_for_norms.append((dispatcher, counts))
    return norm


@overload(grad_norm, strict=False, jit_options={"_nrt": False, "error_model": "numpy"})  # type: ignore[untyped-decorator]
def _inside_njit(grads: Any, dtype: Any = None) -> Any:
    name = dtype_in(grads, "grads", untyped_dtype(dtype))
    squares = squares_in(name)
    itemsize = ITEMSIZE[name]
    locate = locator(grads)
    origin = (0,) * grads.ndim

    def of_dense(grads: Any, dtype: Any = None) -> float:
        plain = shrunk = magnified = 0.0
        for start in range(0, grads.size, CHUNK):  # The same chunks as outside give the same bits.
            sums = squares(locate(grads, origin) + start * itemsize, min(CHUNK, grads.size - start))
            plain = plain + sums[0]
            shrunk = shrunk + sums[1]
            magnified = magnified + sums[2]
        return norm_of((plain, shrunk, magnified))

    def of_any(grads: Any, dtype: Any = None) -> float:
        plain = shrunk = magnified = 0.0
        for index in np.ndindex(grads.shape):
            sums = squares(locate(grads, index), 1)
            plain = plain + sums[0]
            shrunk = shrunk + sums[1]
            magnified = magnified + sums[2]
        return norm_of((plain, shrunk, magnified))

    return of_any if grads.layout == "A" else of_dense
