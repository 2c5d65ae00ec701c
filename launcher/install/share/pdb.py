"""Python's own pdb, whose prompt asks the rank's agent for input.

Most ranks have an empty standard input, on which pdb would quit and end the job. This module comes
before the standard library on a rank's path, and becomes that library's pdb with one method
wrapped. So it serves breakpoint(), pdb.set_trace() and subclasses of pdb.Pdb that use input().
launcher/agent/prompts.rs is the other end.

Any Python 3 may import it, so it uses no recent syntax.
"""


def _become_pdb() -> None:
    import contextlib
    import io
    import os
    import socket
    import struct
    import sys
    from importlib.machinery import PathFinder
    from typing import Any

    class TypedInput(io.TextIOBase):
        """Stands in for standard input while the debugger has stopped."""

        def __init__(self, debugger: Any) -> None:
            self.debugger = debugger
            self.stdin = sys.stdin
            self.agent = socket.socket(socket.AF_UNIX)
            self.answers = self.agent.makefile("rb")
            self.has_asked = False
            self.is_served = False

        def wait_for_turn(self) -> None:
            """Returns once someone can type, or the debugger is to read standard input."""
            self.has_asked = True
            with contextlib.suppress(KeyError, ValueError, OSError):
                self.agent.settimeout(None)
                self.agent.connect("\0" + os.environ["RCX_AGENT"])
                # Anyone can bind the agent's name once it has gone, and the prompt runs any code.
                peer = self.agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("iII", peer)[1] == os.geteuid():
                    self.agent.sendall(b"rcxdebug" + struct.pack("<I", int(os.environ["RCX_RANK"])))
                    self.is_served = bool(self.answers.readline())

        def repeat_prompt(self) -> None:
            print(file=self.debugger.stdout)
            self.debugger.print_stack_entry(self.debugger.stack[self.debugger.curindex])
            print(self.debugger.prompt, end="", file=self.debugger.stdout, flush=True)

        def readline(self, size: int = -1) -> str:  # type: ignore[override]
            if not self.has_asked:
                self.wait_for_turn()
                if self.is_served:
                    self.repeat_prompt()
            if not self.is_served:
                return self.stdin.readline(size)
            with contextlib.suppress(OSError):
                self.agent.sendall(b"?", socket.MSG_NOSIGNAL)
                for answer in self.answers:
                    if answer != b"B\n":
                        return answer[1:].decode(errors="replace") if answer[:1] == b"L" else ""
                    self.repeat_prompt()
            return ""

        def close(self) -> None:
            self.answers.close()
            self.agent.close()

    def has_own_input(debugger: Any) -> bool:
        """Whether the program chose what the debugger reads. The agent checks descriptor 0."""
        try:
            stdin = os.fstat(sys.stdin.fileno())
            usual = (os.fstat(0), os.stat(os.devnull))
        except (AttributeError, OSError, ValueError):
            return True
        return not (debugger.use_rawinput and any(os.path.samestat(stdin, it) for it in usual))

    def interaction(self: Any, *arguments: Any, **options: Any) -> Any:
        if has_own_input(self):
            return unwrapped(self, *arguments, **options)
        with TypedInput(self) as typed:
            # Waiting first keeps the prompts of several ranks apart. But queued commands, or a
            # subclass with a loop of its own, may never read a line.
            if not (self.rcLines or self.cmdqueue) and type(self).cmdloop is module["Pdb"].cmdloop:
                typed.wait_for_turn()
            streams = sys.stdin, self.stdin
            sys.stdin = self.stdin = typed
            try:
                return unwrapped(self, *arguments, **options)
            finally:
                sys.stdin, self.stdin = streams

    module = globals()
    del module["_become_pdb"]
    here = os.path.dirname(os.path.abspath(__file__))
    places = [index for index, path in enumerate(sys.path) if os.path.abspath(path) == here]
    spec: Any = PathFinder.find_spec("pdb", sys.path[max(places, default=-1) + 1 :])
    module["__file__"] = spec.origin
    # As the main module, pdb imports itself and runs that copy, which clears these globals.
    is_main = __name__ == "__main__"
    exec(spec.loader.get_code("pdb"), module)  # noqa: S102
    if not is_main:
        unwrapped = module["Pdb"].interaction
        module["Pdb"].interaction = interaction


_become_pdb()
