"""Packs a small store, with its job and output folder, as the Tunecast on PYTHONPATH writes it.

Run it once for each store format, from a checkout of the commit that released it:

    PYTHONPATH=CHECKOUT/pipeline:CHECKOUT/tests python write_store.py format-N.tar.xz

It works in /example, since a store records the paths of its job.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from kit import tiny

import tunecast

target, folder = Path(sys.argv[1]).absolute(), Path("/example")
os.environ["TUNECAST_STORE"] = str(folder / "store")
model = tiny.write_model(folder / "base", hidden_size=32, intermediate_size=64)
config = tiny.write_config(folder, model, export={"quants": ["Q8_0"]}, verify={"samples": 8})
tunecast.run(config)
tunecast.export({"adapter": str(folder / "out" / "adapter"), "output": str(folder / "again")}, until="reference")
tunecast.run(config, ["export.quants=[Q4_0]", "export.imatrix=true", "export.lora=true", "gate.max_drop=1"])
for name in ("scratch", "logs"):
    shutil.rmtree(folder / "store" / name)
with tarfile.open(target, "w:xz") as archive:
    archive.add(folder, ".")
shutil.rmtree(folder)
