import subprocess
import sys

import psutil

from isorun.node.process.orphans import _is_running

from lab import until

ENDS_ITS_MAIN_THREAD = """
import ctypes, sys, threading, os
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def test_a_keeper_is_not_gone_while_one_of_its_threads_still_has_its_children():
    with subprocess.Popen([sys.executable, "-c", ENDS_ITS_MAIN_THREAD], stdin=subprocess.PIPE) as keeper:
        until(lambda: psutil.Process(keeper.pid).status() == psutil.STATUS_ZOMBIE)
        assert _is_running(keeper.pid)
        keeper.stdin.close()
        until(lambda: not _is_running(keeper.pid))
