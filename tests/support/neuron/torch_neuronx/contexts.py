from contextlib import contextmanager

loads_at_once = True


@contextmanager
def disable_nrt_load():
    global loads_at_once
    loads_at_once = False
    try:
        yield
    finally:
        loads_at_once = True
