"""Reports each compilation through `logging`, since a first step can otherwise take seconds in silence."""

import contextlib
import logging
import time
from collections.abc import Iterator

_LOGGER = logging.getLogger("fusestep")


@contextlib.contextmanager
def logged(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    _LOGGER.info("compiled %s in %.2f s", what, time.perf_counter() - start)


def kernel_name(device: str, identity: tuple[object, ...], subject: str) -> str:
    """Name a kernel by the words in its identity, such as its pass and dtype, and by what it is for."""
    words = ", ".join(word for word in identity if isinstance(word, str))
    return f"the {device} kernel ({words})" + (subject and f" for {subject}")
