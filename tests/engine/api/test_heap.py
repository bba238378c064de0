"""What one thread has freed serves the next."""

import subprocess
import sys

PROGRAM = """
import sys, threading, psutil
from pd_engine.api.heap import share_one_heap

def request(done):
    blocks = [b"a" * 1000 + bytes(n % 8) for n in range(50_000)]
    kept.append(blocks[-1])  # A heap can shrink only from its end.
    del blocks
    done.set()
    threading.Event().wait()

if sys.argv[1] == "shared":
    share_one_heap()
kept, before = [], psutil.Process().memory_info().rss
for _ in range(4):
    done = threading.Event()
    threading.Thread(target=request, args=[done], daemon=True).start()
    done.wait()
print(psutil.Process().memory_info().rss - before)
"""


def growth(heaps):
    return int(subprocess.check_output([sys.executable, "-c", PROGRAM, heaps]))


def test_requests_that_take_turns_on_four_threads_do_not_add_up():
    assert growth("shared") < growth("separate") / 2
