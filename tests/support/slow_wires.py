"""`python -m slow_wires COUNT DELAY`: devices port1 to portCOUNT, joined by wires that hold each packet back.

Not every kernel has netem. It ends when its standard input does.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def main(count, delay):
    ports = {number: os.open("/dev/net/tun", os.O_RDWR) for number in range(1, count + 1)}
    for number, port in ports.items():
        fcntl.ioctl(port, TUNSETIFF, struct.pack("16sH", f"port{number}".encode(), IFF_TUN_WITHOUT_HEADER))
    print("ready", flush=True)
    held = collections.deque()
    while True:
        ready = select.select([0, *ports.values()], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]
        if 0 in ready:
            return
        held.extend((time.monotonic() + delay, os.read(port, 65536)) for port in ready)
        while held and held[0][0] <= time.monotonic():
            packet = held.popleft()[1]
            if packet[0] >> 4 == 4 and packet[19] in ports:  # the last byte of an IPv4 destination
                with contextlib.suppress(OSError):  # that link is down
                    os.write(ports[packet[19]], packet)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
