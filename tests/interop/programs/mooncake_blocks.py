"""Times Mooncake's transfer engine on the blocks of `time_transfer`, and prints the bytes a second.

The argument is `write` or `read`.
"""

import ctypes
import mmap
import multiprocessing
import statistics
import sys
import time
import zlib

from mooncake.engine import TransferEngine

BLOCKS = 2000
SLOT = 64 << 10
WARM_UP, BATCHES = 5, 50
LENGTHS = [4096 * (1 + index * 7 % 16) for index in range(BLOCKS)]
LOCAL = [index * SLOT for index in range(BLOCKS)]
REMOTE = [index * 769 % BLOCKS * SLOT for index in range(BLOCKS)]


def start(first):
    memory = mmap.mmap(-1, BLOCKS * SLOT, flags=mmap.MAP_PRIVATE)
    for slot in range(BLOCKS):
        memory.write(bytes([(first + slot) % 256]) * SLOT)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert engine.register_memory(address, len(memory)) == 0
    return engine, memory, address


def checksum(memory, offsets):
    return zlib.crc32(
        b"".join(memory[at : at + n] for at, n in zip(offsets, LENGTHS, strict=True))
    )


def target(line):
    engine, memory, address = start(100)
    line.send((f"127.0.0.1:{engine.get_rpc_port()}", address))
    assert line.recv() == checksum(memory, REMOTE)


def main():
    processes = multiprocessing.get_context("spawn")
    line, theirs = processes.Pipe()
    peer = processes.Process(target=target, args=(theirs,), daemon=True)
    peer.start()
    engine, memory, address = start(0)
    name, remote = line.recv()
    move = getattr(engine, f"batch_transfer_sync_{sys.argv[1]}")
    blocks = [address + at for at in LOCAL], [remote + at for at in REMOTE], LENGTHS

    seconds = []
    for _ in range(WARM_UP + BATCHES):
        before = time.perf_counter()
        assert move(name, *blocks) == 0
        seconds.append(time.perf_counter() - before)

    line.send(checksum(memory, LOCAL))
    peer.join()
    assert peer.exitcode == 0
    print(sum(LENGTHS) / statistics.median(seconds[WARM_UP:]))


if __name__ == "__main__":
    main()
