"""Seals a sandbox. The process forks: the child goes on to run the script, and the parent decides about its calls.

The guard must be the parent, since many systems let only an ancestor read the arguments of another process.
"""

from __future__ import annotations

import array
import contextlib
import errno
import os
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, Sequence

from . import sandbox_policy, seccomp
from .lifetime import die_with

_PR_SET_CHILD_SUBREAPER = 36


def _hand_over_listener(channel: socket.socket, shares_machine: bool) -> None:
    """Install the filter, and send its listener. That is itself a call to decide about, so an older thread makes it."""
    with ThreadPoolExecutor(1) as unfiltered:
        unfiltered.submit(os.getpid).result()
        listener = seccomp.install(sandbox_policy.rules(shares_machine), with_listener=True)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener]))]
        unfiltered.submit(channel.sendmsg, [b"l"], rights).result()
    os.close(listener)


def _received_listener(channel: socket.socket) -> seccomp.Listener | None:
    descriptors = array.array("i")
    _, rights, _, _ = channel.recvmsg(1, socket.CMSG_LEN(descriptors.itemsize))
    if not rights:
        return None
    descriptors.frombytes(rights[0][2])
    return seccomp.Listener(descriptors[0])


def _answer_one(listener: seccomp.Listener, policy: sandbox_policy.Policy) -> None:
    with contextlib.suppress(FileNotFoundError, InterruptedError):
        request = listener.receive()
        try:
            error = policy.error_for(request)
        except Exception:  # what cannot be read cannot be allowed
            error = errno.EACCES
        listener.answer(request, error)


def _serve(listener: seccomp.Listener, policy: sandbox_policy.Policy, script: int) -> int:
    """Answer calls until the script has ended, and return its status as `waitpid` gives it."""
    wakeup, notifier = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(notifier)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    waiting = select.poll()
    for descriptor in (listener.descriptor, wakeup):
        waiting.register(descriptor, select.POLLIN)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)  # orphans become our children too
        if ended == script:
            return status
        for descriptor, events in () if ended else waiting.poll():
            if descriptor == wakeup:
                os.read(wakeup, 4096)
            elif events & select.POLLIN:
                _answer_one(listener, policy)


def _leave_nothing(policy: sandbox_policy.Policy) -> None:
    for pid in sandbox_policy.descendants():
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    for path in policy.made_in_shared_memory:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _end_as(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def enter(writable: Sequence[str], shares_machine: bool) -> None:
    """Return in a child whose calls are guarded, or raise there. The caller's own process ends as that child does."""
    guard = os.getpid()
    seccomp.call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    script = os.fork()
    if script == 0:
        ours.close()
        die_with(guard)
        with theirs:
            _hand_over_listener(theirs, shares_machine)
        return
    theirs.close()
    listener = _received_listener(ours)
    policy = sandbox_policy.Policy(writable)
    status = _serve(listener, policy, script) if listener else os.waitpid(script, 0)[1]
    _leave_nothing(policy)
    _end_as(status)


def main(arguments: list[str]) -> None:
    """Exit with status 0 if a guard works here: it lets a trial reach its own socket, and nothing else."""
    enter([], shares_machine=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
    try:
        os.kill(os.getppid(), signal.SIGCONT)
    except PermissionError:
        return
    raise SystemExit(1)
