"""A program that loads a model and then forks, as a server with worker processes does. Each child exits normally."""

import gc
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import onnxruntime as ort
import psutil
from made_up_bundles import call, save_bundle

import onnxpress

PATIENCE = 60  # seconds; only a child that hangs waits this long


def fork():
    """True in the child. The parent waits for it, and ends if it hung or failed."""
    if child := os.fork():
        if status := os.waitpid(child, 0)[1]:
            sys.exit(f"The child ended with {os.waitstatus_to_exitcode(status)}.")
        return False
    signal.alarm(PATIENCE)
    return True


def threads():
    return psutil.Process().num_threads()


def in_the_middle_of_a_call(model, kind):
    """Leaves another thread inside a call, on a session that would never answer anyone else."""
    entered, run = threading.Event(), ort.InferenceSession.run

    def stuck(session, *arguments):
        ort.InferenceSession.run = run
        session.run = lambda *arguments: threading.Event().wait()
        entered.set()
        session.run()

    ort.InferenceSession.run = stuck
    threading.Thread(target=call, args=(model, kind, 0), daemon=True).start()
    entered.wait()


bundle, kind = save_bundle(Path("bundle"), sys.argv[1]), sys.argv[1]
model, unthreaded = onnxpress.load(bundle, threads=4), onnxpress.load(bundle, threads=1)
expected = call(model, kind, 1)

if fork():  # it only exits
    sys.exit()
if fork():  # it drops the model, and then starts threads that may take the old ones' places
    del model
    gc.collect()
    sys.exit(call(onnxpress.load(bundle, threads=4), kind, 1) != expected)
if fork():  # it loads again, so the new threads are there when the old session goes
    model = onnxpress.load(bundle, threads=4)
    gc.collect()
    sys.exit(call(model, kind, 1) != expected)
if fork():  # it exits with a model of its own beside the parent's
    own = onnxpress.load(bundle, threads=4)
    sys.exit()
if fork():  # it calls from another folder, gets threads of its own, and has a child that does so too
    os.chdir("/")
    assert call(model, kind, 1) == expected and threads() >= 4
    fork()
    sys.exit(call(model, kind, 1) != expected or threads() < 4)
if fork():  # without threads, the parent's session serves and no file is opened
    ort.InferenceSession = None
    sys.exit(call(unthreaded, kind, 1) != expected)
in_the_middle_of_a_call(unthreaded, kind)
if fork():
    sys.exit(call(unthreaded, kind, 1) != expected)
shutil.rmtree(bundle)
if fork():
    sys.exit(call(model, kind, 1) != expected)
save_bundle(bundle, "pair")
if fork():  # another model has taken the bundle's place
    sys.exit(call(model, kind, 1) != expected)
sys.exit(call(model, kind, 1) != expected)
