"""Wall time and peak memory of `labkit run`, with its kernels and whatever they start.

    python tests/benchmarks/run_footprint.py [arguments of labkit run]

On two CPU cores the bundled notebooks should stay under 5 minutes and 4 GiB.
"""

import resource
import sys
import tempfile
import time
from contextlib import suppress

import psutil

SAMPLE_SECONDS = 0.1
GIB = 2**30


def resident_bytes(root):
    """Shared libraries count once for each process, so this errs on the high side."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def main():
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        run = psutil.Popen([sys.executable, "-m", "labkit", "run", "--out", out, *sys.argv[1:]])
        peak = 0
        while run.poll() is None:
            peak = max(peak, resident_bytes(run))
            time.sleep(SAMPLE_SECONDS)
        seconds = time.monotonic() - started

    # Sampling can miss a short spike, which the system's own high-water mark does not.
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    largest = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    print(f"\nwall time        {seconds:6.1f} s on {psutil.cpu_count()} cores")
    print(f"CPU time         {usage.ru_utime + usage.ru_stime:6.1f} s")
    print(f"peak memory      {max(peak, largest) / GIB:6.2f} GiB for all processes together")
    print(f"largest process  {largest / GIB:6.2f} GiB")
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
