"""Runs the real converter in forks of one process that has done its imports, for tests that convert many models."""

import contextlib
import json
import subprocess
import sys

from tunecast import processes

SERVER = """
import json, os, runpy, sys
import torch, transformers.models.auto.tokenization_auto
for line in sys.stdin:
    arguments, output = json.loads(line)
    if not (child := os.fork()):
        file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(file, 1), os.dup2(file, 2)
        sys.argv, status = arguments, 0
        try:
            runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as end:
            print(end.code or "", file=sys.stderr)
            status = int(bool(end.code))
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@contextlib.contextmanager
def converter(folder):
    real, servers = processes.run, {}

    def run(name, command, log, env=None, *more, **named):
        if "converter" in name:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            if (path := env["PYTHONPATH"]) not in servers:
                servers[path] = subprocess.Popen([sys.executable, "-P", "-c", SERVER], env=env, cwd=folder, **pipes)
            print(json.dumps([list(map(str, command[2:])), str(folder / "said")]), file=servers[path].stdin)
            command = ["sh", "-c", 'cat "$0"; exit $1', folder / "said", abs(int(servers[path].stdout.readline()))]
        return real(name, command, log, env, *more, **named)

    processes.run = run
    try:
        yield
    finally:
        processes.run = real
        for server in servers.values():
            server.communicate()
