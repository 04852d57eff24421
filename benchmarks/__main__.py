import os
import sys
import tempfile
from pathlib import Path

from benchmarks import export, phases, small, training

BENCHMARKS = {
    "train": training.short_rows,
    "train-long": training.long_rows,
    "train-granite": training.granite,
    "train-gpt2": training.gpt2,
    "train-hybrid": training.hybrid,
    "dpo": phases.dpo,
    "grpo": phases.grpo,
    "export": export.compare,
    "verify": small.verify,
    "rows": small.rows,
}

for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory(prefix="tunecast-bench-") as folder:
        os.environ["TUNECAST_STORE"] = f"{folder}/store"
        print(f"\n== {name}", flush=True)
        BENCHMARKS[name](Path(folder))
