"""Let the shard's code load without the libraries that a server needs and a trial does not.

What the loader really calls has a plain spare in spares/, which is last on the path, so that the
real library wins wherever it is installed. Any other import that fails at the top of one of the
shard's modules gives a placeholder. That can be called and kept, as setting up grammars does, but
it is no value: code that depends on an answer from it fails.
"""

import builtins
import sys
from importlib.util import find_spec
from pathlib import Path

SPARES = Path(__file__).with_name("spares")
_absent = set()


class _Placeholder:
    def __init__(self, name, cause):
        self._name, self._cause = name, cause

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        return self

    def __bool__(self):
        raise ImportError(f"This needs {self._name}, which cannot be imported.") from self._cause

    def __repr__(self):
        return f"<{self._name}, which cannot be imported>"

    def __or__(self, other):  # in an annotation
        return self

    __ror__ = __or__


def make_up_for_them():
    real_import = builtins.__import__

    def lenient_import(name, globals=None, locals=None, fromlist=(), level=0):
        try:
            return real_import(name, globals, locals, fromlist, level)
        except Exception as error:  # a protobuf that is too old raises an error of its own
            is_at_top = globals and globals is locals
            if not (is_at_top and _is_shards(globals.get("__name__", ""))) or _is_shards(name):
                raise
            _absent.add(name)
            return _Placeholder(name, error)

    builtins.__import__ = lenient_import
    sys.path.append(str(SPARES))


def describe():
    spares = [p.stem for p in SPARES.glob("*.py") if find_spec(p.stem).origin == str(p)]
    if spares:
        yield f"Not installed, so taken from tests/trial/spares: {', '.join(sorted(spares))}"
    if _absent:
        yield f"Cannot be imported, and so left out: {', '.join(sorted(_absent))}"


def _is_shards(module):
    return module.startswith("shardline_shard")
