"""Stands in for the child of benches/advice_on_gpu.py.

Usage: fake_gpu.py VRAMSIM SHARE STEM BATCH LIMIT_MIB

The job gets only SHARE of the limit, so that any share but 1 makes the predictions wrong. vramsim
only writes the job's snapshot. Whether the job fits is worked out here, from PyTorch's rules.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

vramsim, share, stem, batch, limit_mib = sys.argv[1:]
# Each step frees its large block, and then keeps 32 MiB. The next step needs a larger block.
sizes_mib = [int(batch) * mib for mib in (49, 56, 64)]
rows = ["Action,Pointer,Size"]
for step, mib in enumerate(sizes_mib):
    rows += [f"allocate,0x1,{mib << 20}", "free,0x1,1", f"allocate,{step + 2:#x},{32 << 20}"]
# By default the kept blocks split the first segment, which then cannot be released. Either of the
# settings that help leaves only the two kept blocks beside the last large one.
conf = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
is_packed = "expandable_segments:True" in conf or "max_split_size_mb" in conf
needed_mib = sizes_mib[-1] + (2 * 32 if is_packed else sizes_mib[0])
allowed_mib = int(limit_mib) * float(share)

command = [vramsim, "whatif", "-", "-o", f"{stem}.pickle.xz", "--conf", conf]
command += ["--limit", f"{allowed_mib}MiB"] if allowed_mib else []
subprocess.run(command, input="\n".join(rows), text=True, stdout=subprocess.DEVNULL)
oom = "OOM" if 0 < allowed_mib < needed_mib else None
outcome = {"oom": oom, "memory_stats": {"reserved_bytes.all.peak": needed_mib << 20}}
Path(f"{stem}.json").write_text(json.dumps(outcome))
