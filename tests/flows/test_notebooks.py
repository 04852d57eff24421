"""Both notebooks run headless, in a real kernel with its event loop."""

import threading

import nbformat
import pytest
from kit import ggufs, programs, tiny
from nbclient import NotebookClient

from tunecast.llamacpp import vocabulary as fields


def client(name, folder, **parameters):
    book = nbformat.read(programs.ROOT / "notebooks" / f"{name}.ipynb", 4)
    [cell] = [cell for cell in book.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += "".join(f"\n{key} = {str(value)!r}" for key, value in parameters.items())
    return NotebookClient(book, timeout=600, resources={"metadata": {"path": folder}})


def shown(book):
    return [
        output.data["text/html"]
        for cell in book.cells
        for output in cell.get("outputs", ())
        if "text/html" in output.get("data", {})
    ]


def quickstart(model, folder):
    return client(
        "quickstart",
        folder,
        MODEL=model,
        DATA=tiny.write_table(folder / "rows.csv"),
        PROMPT="{text}",
        RESPONSE="{label}",
    )


@pytest.mark.full
def test_the_quick_start_compares_two_settings_and_exports(model, tmp_path):
    rows, compared, report = shown(quickstart(model, tmp_path).execute())
    assert "<mark>wait" in rows and compared.count("<polyline") == 4 and "The export is sound" in report
    assert (tmp_path / "outputs" / "quickstart" / "quickstart-Q4_K_M.gguf").exists()


@pytest.mark.full
def test_the_rescue_notebook_repairs_a_file_and_exports_an_adapter(job, gguf, tmp_path):
    broken, out = ggufs.rewritten(gguf, tmp_path / "broken.gguf", {fields.MERGES: None}), tmp_path / "out"
    found, mended, exported = shown(
        client("rescue", tmp_path, GGUF=broken, TOKENIZER=out / "tokenizer", ADAPTER=out / "adapter").execute()
    )
    assert "merges are missing" in found and "Passed." in mended and "The export is sound" in exported


@pytest.mark.full
def test_an_interrupted_cell_saves_and_leaves_the_kernel_usable(job, tmp_path, store):
    import os
    import signal

    def interrupt():
        programs.wait_for(lambda: list(store.glob("checkpoints/*/*/seal.json")))
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGINT)

    cells = [
        "import os, pathlib, psutil, tunecast; pathlib.Path('pid').write_text(str(os.getpid()))",
        "tunecast.run('tiny.yaml', ['train.max_steps=99999', 'train.checkpoint_minutes=0.02'])",
        "print(psutil.Process().children(), tunecast.run('tiny.yaml', ['name=b']).ok)",
    ]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    threading.Thread(target=interrupt, daemon=True).start()
    NotebookClient(book, timeout=300, allow_errors=True).execute()
    assert book.cells[1].outputs[-1].ename == "KeyboardInterrupt" and book.cells[2].outputs[-1].text == "[] True\n"
