"""A process that loads the machine as a server would. It prints `ready` and lives until its input closes."""

import argparse
import ctypes
import mmap
import os
import socket
import subprocess
import sys
import threading
import time

libc = ctypes.CDLL(None)


def spin(cpu, lock, started):
    if cpu != "any":
        os.sched_setaffinity(0, [int(cpu)])
    started.release()
    libc.pthread_spin_lock(lock)  # held already, so this spins for ever, without the GIL


def poll():
    while True:
        time.sleep(0.01)


def churn():
    while True:
        batch = [threading.Thread(target=time.sleep, args=[0.002 * index]) for index in range(20)]
        for thread in batch:
            thread.start()
        for thread in batch:
            thread.join()


def start(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--spin", nargs="*", default=[], help="a CPU, or `any`, for each spinning thread")
    parser.add_argument("--team", action="store_true", help="spin on as many threads as OMP_NUM_THREADS says")
    parser.add_argument("--sleepers", type=int, default=0)
    parser.add_argument("--pollers", type=int, default=0, help="threads that wake every 10 ms, as gloo's do")
    parser.add_argument("--churn", action="store_true", help="keep starting threads that soon exit")
    parser.add_argument("--mib", type=int, default=0, help="private memory to touch")
    parser.add_argument("--map", help="a file to map and read")
    parser.add_argument("--mask", type=int, nargs="+")
    parser.add_argument("--title")
    parser.add_argument("--listen", type=int, nargs="+", default=[], help="ports on loopback")
    parser.add_argument("--child", action="append", default=[], help="the arguments of a child like this one")
    options, _ = parser.parse_known_args()  # under an engine's name it gets that engine's words too

    for arguments in options.child:
        child = subprocess.Popen([sys.executable, "-IS", __file__, *arguments.split()], stdout=subprocess.PIPE)
        child.stdout.readline()
    if options.mask:
        os.sched_setaffinity(0, options.mask)
    if options.title:
        libc.prctl(15, os.fsencode(options.title))  # PR_SET_NAME
    held = [b"x" * (options.mib << 20)]
    held += [socket.create_server(("127.0.0.1", port)) for port in options.listen]
    if options.map:
        held.append(mmap.mmap(os.open(options.map, os.O_RDONLY), 0, prot=mmap.PROT_READ))
        held.append(held[-1][:: mmap.PAGESIZE])
    threading.stack_size(1 << 17)
    for _ in range(options.sleepers):
        start(threading.Event().wait)
    for target in [poll] * options.pollers + [churn] * options.churn:
        start(target)
    lock, started = ctypes.pointer(ctypes.c_int()), threading.Semaphore(0)
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    for cpu in ["any"] * int(os.environ["OMP_NUM_THREADS"]) if options.team else options.spin:
        start(spin, cpu, lock, started)
        started.acquire()
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
