"""Run as a program: touch 16 MiB, then print what the kernel says about this process."""

import mmap
import os

PAGES = (16 << 20) // mmap.PAGESIZE


def main():
    block = mmap.mmap(-1, PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_DONTFORK)  # keeps the block from merging with its neighbours in numa_maps
    block[:: mmap.PAGESIZE] = b"x" * PAGES
    with open("/proc/self/numa_maps") as maps:
        fields = next(line for line in maps if f" anon={PAGES} " in line).split()
    with open("/proc/self/status") as status:
        cpus = next(line for line in status if line.startswith("Cpus_allowed_list:")).split()[1]
    counts = (field[1:].split("=") for field in fields if field.startswith("N"))
    pages = {int(node): int(count) for node, count in counts}
    print({"cpus": cpus, "policy": fields[1], "pages": pages, "env": dict(os.environ)})


if __name__ == "__main__":
    main()
