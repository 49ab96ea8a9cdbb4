"""Run as a program: touch 16 MiB, then print what the kernel says about this process."""

import mmap
import os
import time

PAGES = (16 << 20) // mmap.PAGESIZE


def fields_of_block():
    """The kernel does not count a page while it moves it to compact memory, so read until all are there."""
    for _ in range(1000):
        with open("/proc/self/numa_maps") as maps:
            for line in maps:
                if f" anon={PAGES} " in line:
                    return line.split()
        time.sleep(0.01)
    raise SystemExit(f"numa_maps shows no block of {PAGES} pages")


def main():
    block = mmap.mmap(-1, PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_DONTFORK)  # keeps the block from merging with its neighbours in numa_maps
    block[:: mmap.PAGESIZE] = b"x" * PAGES
    fields = fields_of_block()
    with open("/proc/self/status") as status:
        cpus = next(line for line in status if line.startswith("Cpus_allowed_list:")).split()[1]
    counts = (field[1:].split("=") for field in fields if field.startswith("N"))
    pages = {int(node): int(count) for node, count in counts}
    print({"cpus": cpus, "policy": fields[1], "pages": pages, "env": dict(os.environ)})


if __name__ == "__main__":
    main()
