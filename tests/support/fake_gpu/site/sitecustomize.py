"""Plug the stand-in in once torch is imported, which a router and `serve` itself never do."""

import json
import os
import sys
from importlib.machinery import PathFinder


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_plug_in(module):
            execute(module)
            from tests.support.fake_gpu import VARIABLE, Machine, runtime

            self.patches = runtime.plugged_in(Machine(**json.loads(os.environ[VARIABLE])))
            self.patches.__enter__()

        spec.loader.exec_module = execute_and_plug_in
        return spec


sys.meta_path.insert(0, AfterTorch())
