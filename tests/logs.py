import contextlib
import logging


@contextlib.contextmanager
def warnings_logged():
    """What zeroshard logs on this rank, which is out of reach of pytest's `caplog`."""
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("zeroshard").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("zeroshard").removeHandler(handler)
