"""Stands in for the child of benches/advice_on_gpu.py, with the simulator for a GPU.

Usage: fake_gpu.py VRAMSIM SHARE STEM BATCH LIMIT_MIB

The job gets only SHARE of the limit, so that any share but 1 makes the predictions wrong.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

vramsim, share, stem, batch, limit_mib = sys.argv[1:]
rows = ["Action,Pointer,Size"]
# Each step's largest block is split by one that lasts, and the next step needs a larger one.
for step, points in enumerate((3584, 3840, 4096)):
    rows.append(f"allocate,0x1,{int(batch) * points * points * 4}")
    rows.append("free,0x1,1")
    rows.append(f"allocate,{step + 2:#x},{32 << 20}")
command = [vramsim, "whatif", "-", "--json", "-o", f"{stem}.pickle.xz"]
command += ["--conf", os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")]
command += ["--limit", f"{int(limit_mib) * float(share)}MiB"] if int(limit_mib) else []
answer = subprocess.run(command, input="\n".join(rows), text=True, stdout=subprocess.PIPE).stdout
device = json.loads(answer)["devices"][0]
outcome = {"oom": None if device["fits"] else "OOM", "memory_stats": device["memory_stats"]}
Path(f"{stem}.json").write_text(json.dumps(outcome))
