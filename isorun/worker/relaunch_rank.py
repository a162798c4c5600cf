"""Calls a run's function once more, in a rank that Lightning has started by running `__main__` again."""

import faulthandler
import json
import os

from isorun.worker import entry
from isorun.worker.signal_pipe import STACK_SIGNAL

if __name__ == "__main__":
    faulthandler.register(STACK_SIGNAL)
    entry.call_function(*json.loads(os.environ[entry.CALL]))
