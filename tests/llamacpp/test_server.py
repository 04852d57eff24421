"""llama-server can lose its last lines when it exits, and that is no verdict on a file."""

import dataclasses
import shlex

import pytest

from tunecast.errors import StageError
from tunecast.llamacpp.server import Refused, serve


@pytest.mark.parametrize("silent_starts, error, said", [(2, Refused, "cannot load it"), (3, StageError, "said why")])
def test_a_server_that_ends_without_a_word_is_asked_again(tools, gguf, tmp_path, silent_starts, error, said):
    (tmp_path / "cut.gguf").write_bytes(gguf.read_bytes()[:-5000])
    runtime = dataclasses.replace(tools.runtime, folder=tmp_path)
    program = tmp_path / "llama-server"
    # The real program is repeated until it speaks, so that only the planted starts are silent.
    real = shlex.quote(str(tools.runtime.program("llama-server")))
    program.write_text(
        '#!/bin/sh\n[ "$1" = --list-devices ] && exit\n'
        f'echo >> starts\n[ "$(wc -l < starts)" -gt {silent_starts} ] || exit 1\n'
        f'until {real} "$@" 2>&1 | grep -i error; do :; done; exit 1\n'
    )
    program.chmod(0o755)
    with pytest.raises(error, match=said), serve(runtime, tmp_path / "cut.gguf", tmp_path / "log"):
        pass
    assert (tmp_path / "starts").read_text() == "\n" * 3
