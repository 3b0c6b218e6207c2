"""The bell by which processes wake each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

from jobbridge.journal.home import Home
from jobbridge.journal.presence import BELL, Presence
from jobbridge.testing import eventually


def test_listening_ends_at_once_though_the_bell_is_full_and_its_reader_busy(tmp_path):
    presence, readers, free = Presence(Home(str(tmp_path))), [], threading.Event()

    def heard(_):
        readers.append(threading.current_thread())
        free.wait()

    end = presence.listen("bridge", heard)
    presence.ring("bridge", "x")
    [reader] = eventually(lambda: readers)
    while presence.ring("bridge", "x"):
        pass
    with ThreadPoolExecutor() as pool:
        try:
            eventually(pool.submit(end).done)
        finally:
            free.set()
    eventually(lambda: not reader.is_alive())
    assert readers == [reader]


def test_listening_ends_though_the_bell_was_removed(tmp_path):
    presence, readers = Presence(Home(str(tmp_path))), []
    end = presence.listen("bridge", lambda _: readers.append(threading.current_thread()))
    presence.ring("bridge", "x")
    [reader] = eventually(lambda: readers)
    presence.remove("bridge", BELL)
    end()
    eventually(lambda: not reader.is_alive())
