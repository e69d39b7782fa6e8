"""A TCP relay to one fixed address, as a firewall or a proxy would be.

As a program: relay.py HOST PORT IDLE_SECONDS, which listens on loopback at the same port.
"""

import select
import socket
import socketserver
import sys
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, target, *, port=0, idle=None, proxy=False):
        """With `proxy`, it first takes an HTTP CONNECT, which it notes in `asked` and otherwise ignores."""
        super().__init__(("127.0.0.1", port), _Handler)
        self.target, self.idle, self.proxy, self.asked = target, idle, proxy, []


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        relay, near = self.server, self.request
        if relay.proxy:
            if not (head := near.recv(4096)):
                return
            relay.asked.append(head.decode())
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError), socket.create_connection(relay.target, 5) as far:
            while readable := select.select([near, far], [], [], relay.idle)[0]:
                for end in readable:
                    if not (content := end.recv(2**16)):
                        return
                    (far if end is near else near).sendall(content)
            print("Cut an idle connection.", flush=True)


if __name__ == "__main__":
    host, port, idle = sys.argv[1:]
    Relay((host, int(port)), port=int(port), idle=float(idle)).serve_forever()
