"""A thread that hears of each change that the job is about to make, and lets it go on or refuses it."""

import json
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ...probes.changes import AGREED
from ...probes.seccomp import Action, PausedCall
from ..sockets import socket_folder

TICK_MILLISECONDS = 100
LONGEST_MESSAGE = 1 << 16


class Listener:
    """`allows(action, paths)` decides. `tick` is called ten times a second or more."""

    def __init__(self, allows: Callable[[Action, list[str]], bool], tick: Callable[[], None]) -> None:
        self._allows, self._tick = allows, tick
        self._folder = socket_folder()
        self.address = os.path.join(self._folder.name, "guard")
        self._server = socket.create_server(self.address, family=socket.AF_UNIX)
        self._journal_folders: set[str] = set()
        self._kernel_listeners: set[int] = set()
        self._poller = select.poll()
        self._poller.register(self._server, select.POLLIN)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="ddpkit-guard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        with suppress(OSError), socket.socket(socket.AF_UNIX) as wake_up:
            wake_up.connect(self.address)
        self._thread.join()
        self._folder.cleanup()

    def _serve(self) -> None:
        try:
            while not self._closing:
                for descriptor, events in self._poller.poll(TICK_MILLISECONDS):
                    with suppress(OSError, ValueError):  # the process that asked has just died
                        self._attend_to(descriptor, events)
                self._tick()
        finally:
            # With no listener, the kernel fails every call that would change a file.
            self._server.close()
            for descriptor in self._kernel_listeners:
                os.close(descriptor)

    def _attend_to(self, descriptor: int, events: int) -> None:
        if descriptor == self._server.fileno():
            self._answer_a_process()
        elif events & select.POLLIN:
            self._answer_the_kernel(PausedCall(descriptor))
        else:  # all the processes under that filter have ended
            self._poller.unregister(descriptor)
            self._kernel_listeners.remove(descriptor)
            os.close(descriptor)

    def _answer_a_process(self) -> None:
        connection, _ = self._server.accept()
        with connection:
            message, descriptors, _, _ = socket.recv_fds(connection, LONGEST_MESSAGE, 1)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                self._kernel_listeners.add(descriptor)
                self._poller.register(descriptor, select.POLLIN)
            question = json.loads(message)
            self._journal_folders.add(question["journals"] + os.sep)
            if "action" not in question or self._decide(question["action"], question["paths"]):
                connection.sendall(AGREED)

    def _answer_the_kernel(self, call: PausedCall) -> None:
        try:
            action, paths = call.action(), call.paths()
        except PermissionError:  # a process that hides its memory could be changing anything
            call.refuse()
            return
        except (OSError, OverflowError):  # a bad address or descriptor, which the call itself will report
            call.resume()
            return
        if action is None or self._decide(action, paths):
            call.resume()
        else:
            call.refuse()

    def _decide(self, action: Action, paths: list[str]) -> bool:
        is_ours = all(path.startswith(tuple(self._journal_folders)) for path in paths)
        return is_ours or self._allows(action, paths)
