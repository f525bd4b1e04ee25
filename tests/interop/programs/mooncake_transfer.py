"""One process writes 4 MiB to another through Mooncake's transfer engine, and reads them back.

The argument is the number of rounds.
"""

import ctypes
import multiprocessing
import os
import sys

from mooncake.engine import TransferEngine

SIZE = 4 << 20
memory = ctypes.create_string_buffer(SIZE)
buffer = ctypes.addressof(memory)


def start():
    engine = TransferEngine()
    # The other ways to find a peer need a metadata server.
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(buffer, SIZE) == 0
    return engine


def target(line):
    engine = start()
    line.send((f"127.0.0.1:{engine.get_rpc_port()}", buffer))
    expected = line.recv()
    assert memory.raw == expected


def main():
    processes = multiprocessing.get_context("spawn")
    line, theirs = processes.Pipe()
    peer = processes.Process(target=target, args=(theirs,), daemon=True)
    peer.start()
    engine = start()
    name, remote = line.recv()

    for _ in range(int(sys.argv[1])):
        data = os.urandom(SIZE)
        memory.raw = data
        assert engine.transfer_sync_write(name, buffer, remote, SIZE) == 0
        memory.raw = bytes(SIZE)
        assert engine.transfer_sync_read(name, buffer, remote, SIZE) == 0
        assert memory.raw == data

    line.send(data)
    peer.join()
    assert peer.exitcode == 0


if __name__ == "__main__":
    main()
