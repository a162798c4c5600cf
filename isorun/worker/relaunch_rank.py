"""Calls a run's function once more, in a rank that Lightning has started by running `__main__` again."""

import json
import os

from isorun.worker import entry, stacks

if __name__ == "__main__":
    stacks.answer_requests()
    entry.call_function(*json.loads(os.environ[entry.CALL]))
