"""What Colab has around its T4: a CUDA build of llama.cpp, and a `libcuda` that only LD_LIBRARY_PATH leads to."""

import subprocess

from tunecast.folders import tools_folder
from tunecast.llamacpp import toolchain

PROGRAM = """
#include <unistd.h>
int cuInit(int);
int main(int count, char** arguments) { return cuInit(0) || execv(REAL, arguments); }
"""


def environment(folder):
    """Its programs need the library to start, and then run the real ones, on the CPU."""
    driver, programs = folder / "driver", folder / "tools" / f"llama.cpp-{toolchain.RUNTIME_VERSION}-cuda" / "bin"
    for each in (driver, programs):
        each.mkdir(parents=True)
    for each in (toolchain.source_folder(), toolchain.converter().libraries):
        (folder / "tools" / each.relative_to(tools_folder())).symlink_to(each)
    library = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", driver / "libcuda.so.1"]
    subprocess.run(["cc", "-xc", "-", *library], input=b"int cuInit(int flags) { return 0; }", check=True)
    for name in toolchain.PROGRAMS:
        options = [
            f'-DREAL="{toolchain.prebuilt().program(name)}"',
            f"-L{driver}",
            "-l:libcuda.so.1",
            "-o",
            programs / name,
        ]
        subprocess.run(["cc", "-xc", "-", *options], input=PROGRAM.encode(), check=True)
    toolchain.mark_ready(programs.parent, "bin/*")
    return {"TUNECAST_TOOLS": str(folder / "tools"), "LD_LIBRARY_PATH": str(driver), "STANDIN_DRIVER": "1"}
