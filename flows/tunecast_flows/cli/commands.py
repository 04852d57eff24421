"""One function for each command. Each returns the fields of its JSON reply, and its text for a person."""

import shlex
import sys
from argparse import Namespace
from typing import Any

from tunecast import progress
from tunecast.config.load import load_config
from tunecast.errors import CheckError, InputError
from tunecast.report import text
from tunecast.results import Result

Reply = tuple[dict[str, Any], str]


def _reply(result: Result) -> Reply:
    return result.model_dump(mode="json"), str(result)


def run(options: Namespace) -> Reply:
    from tunecast_flows.launch import launch

    may_train = options.command == "run"
    return _reply(launch(options.config, options.overrides, may_train, options.redo, not options.no_prefect))


export = run


def plan(options: Namespace) -> Reply:
    from tunecast.commands.plan import plan

    result = plan(options.config, options.overrides)
    pending = sum(stage.status == "pending" for stage in result.stages)
    verdict = f"{pending} stage(s) would run." if pending else "Nothing to do: every stage is cached."
    return result.model_dump(mode="json"), f"{text.stages(result)}\n\n{verdict}" if result.ok else ""


def preview(options: Namespace) -> Reply:
    from tunecast.commands.preview import preview

    return _reply(preview(options.config, options.overrides, options.rows))


def init(options: Namespace) -> Reply:
    from tunecast.commands.init import write_config

    path, guesses = write_config(options.data, options.output, options.model)
    return {"config": str(path), "warnings": guesses}, "\n".join(
        [f"Wrote {path}.", *guesses, f"Next: tunecast preview {shlex.quote(str(path))}"]
    )


def verify(options: Namespace) -> Reply:
    from tunecast.commands.verify import verify

    return _reply(verify(options.file, options.against))


def repair(options: Namespace) -> Reply:
    from tunecast.commands.repair import repair

    fields, shown = _reply(result := repair(options.file, options.tokenizer, options.output))
    return fields, shown + f"\n\nWrote {options.output}" * result.ok


def chat(options: Namespace) -> Reply:
    from tunecast.commands.chat import open_chat

    with open_chat(options.config, options.overrides, options.quant, options.temperature) as talk:
        progress.say("Type a message. /new starts over, and Ctrl-D ends.")
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except (EOFError, KeyboardInterrupt):
                return {"messages": talk.messages}, ""
            if line.strip() == "/new":
                talk.messages = []
            elif line.strip():
                try:
                    for piece in talk.say(line):
                        print(text.printable(piece), end="", flush=True)
                except CheckError as error:
                    progress.say(f"{error}. /new starts over.")
                print()


def ollama(options: Namespace) -> Reply:
    from tunecast.commands.ollama import create

    result, name = create(load_config(options.config, options.overrides), options.name, options.quant)
    fields, shown = _reply(result)
    return fields, shown + f"\n\nReady: ollama run {name}" * result.ok


def push(options: Namespace) -> Reply:
    from tunecast.commands.push import push

    config = load_config(options.config, options.overrides)
    address = push(config, options.repo or config.name, options.public, options.with_report)
    return {"url": address}, f"Pushed to {address} ({'public' if options.public else 'private'})."


def releases(options: Namespace) -> Reply:
    from tunecast.commands.releases import history

    listed = history(load_config(options.config, options.overrides))
    rows = [["Release", "Published", "Files", "To", ""]]
    for each in listed:
        files = ", ".join(f"{file['quant']} {file['sha256'][:8]}" for file in each["files"]) or "removed by cache gc"
        when = each["created"][:16].replace("T", " ")
        rows.append([each["number"], when, files, each["output"], "in the output folder" * each["current"]])
    return {"releases": listed}, text.table(rows)


def restore(options: Namespace) -> Reply:
    from tunecast.commands.restore import restore

    config = load_config(options.config, options.overrides)
    restore(config, options.release)
    return {"output": str(config.output)}, f"Release {options.release} is back in {config.output}"


def cache(options: Namespace) -> Reply:
    from tunecast.commands import cache
    from tunecast.store.artifacts import Store

    if options.keep < 1:
        raise InputError("--keep is at least 1, since a gate compares with the last release.")
    if options.action == "gc":
        items = cache.collect(Store(), options.adapter, options.keep, options.dry_run)
    else:
        items = (cache.check if options.action == "check" else cache.listing)(Store())
    rows = [
        [each.id, progress.size(each.bytes), "scratch" * each.scratch, each.problem or ", ".join(each.used_by)]
        for each in items
    ]
    verb = {"ls": "In the store", "check": "Checked", "gc": "Would remove" if options.dry_run else "Removed"}[
        options.action
    ]
    total = f"{verb}: {len(items)} artifact(s), {progress.size(sum(each.bytes for each in items))}."
    fields: dict[str, Any] = {"artifacts": [each.model_dump() for each in items]}
    if damaged := [f"{each.id}: {each.problem}" for each in items if each.problem]:
        advice = "The next run makes a damaged artifact again, but asks before it trains."
        fields |= {"ok": False, "exit_status": 1, "error": "\n".join([*damaged, advice])}
    return fields, f"{text.table([['Artifact', 'Size', '', 'Used by'], *rows])}\n\n{total}"


def doctor(options: Namespace) -> Reply:
    from tunecast.commands.doctor import examine

    found = examine(options.fetch, options.build)
    return dict(found), "\n\n".join(
        f"{title}\n{text.table([['', *row] for row in rows.items()])}" for title, rows in found.items()
    )


def serve(options: Namespace) -> Reply:
    from tunecast_flows.serve import serve as start

    start(options.port)
    return {}, ""
