import platform
import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, since the settings last. Prints the flags of a new tensor's pages.
FLAGS = """
import resource, sys, torch
from cogexp.models.compute.heap import keep_freed_memory
if sys.argv[1] == "limited":
    resource.setrlimit(resource.RLIMIT_AS, (2**44, 2**44))
keep_freed_memory()
tensor = torch.empty(2**26)
for line in open("/proc/self/smaps"):
    first, *rest = line.split()
    if "-" in first:
        low, high = (int(end, 16) for end in first.split("-"))
    elif first == "VmFlags:" and low <= tensor[2**25:].data_ptr() < high:
        print(*rest)
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc and transparent huge pages",
)
@pytest.mark.parametrize("addresses", ["unlimited", "limited"])
def test_huge_pages_are_asked_for_unless_addresses_are_limited(addresses):
    flags = subprocess.check_output([sys.executable, "-c", FLAGS, addresses], text=True).split()
    assert "wr" in flags
    assert ("hg" in flags) == (addresses == "unlimited")
