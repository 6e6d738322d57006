"""`make trial`: all that can be learnt of the GPU back end in ten minutes, with nothing installed.

__main__.py keeps the deadlines and writes the report. worker.py runs the checks of one part:
kernels.py, engines.py or speed.py. missing.py makes up for the libraries that are not there.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MARK = "\x1etrial "  # a worker's events follow this; all else that it prints goes in the report
