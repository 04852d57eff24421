"""A config's releases: the one in its output folder, and earlier ones, which can be put back."""

from pathlib import Path
from typing import Any

from tunecast import progress
from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.results import Result
from tunecast.store import files, output, records
from tunecast.store.artifacts import Store


def history(config: Config) -> list[dict[str, Any]]:
    store, listed = Store(), []
    live = current(config, store)
    for number, release in enumerate(records.releases(store, config.name), 1):
        bundle = store.find(release.bundle)
        report = files.read_json(bundle.path / "report.json") if bundle and not store.damage(bundle) else None
        figures = [
            {key: file[key] for key in ("quant", "sha256", "kl", "exact_match")}
            for file in (report or {}).get("files", ())
        ]
        described = {"number": number, "created": release.created, "output": release.output, "files": figures}
        listed.append(described | {"kept": bool(report), "current": release == live})
    return listed


def current(config: Config, store: Store) -> records.Release | None:
    """The release that the output folder holds."""
    seal = output.ledger(config.output).get("release")
    bundles = ((each, store.find(each.bundle)) for each in reversed(records.releases(store, config.name)))
    return next((release for release, bundle in bundles if bundle and bundle.manifest.seal == seal), None)


def published(config: Config) -> Result:
    """The report of what the output folder holds: its own copy or, if the user has removed that, the store's."""
    if not output.ledger(config.output).get("release"):
        raise InputError(f"Nothing has been published to {config.output}. Use `tunecast run` first.")
    report = config.output / "report.json"
    if not output.is_as_written(config.output, report.name) and (release := current(config, store := Store())):
        report = store.payload(release.bundle, scratch=False) / report.name
    else:
        require_as_written(config, report.name)
    result = Result(**files.read_json(report))
    for file in result.files:
        file.path = config.output / file.path.name
    return result


def require_as_written(config: Config, name: str) -> None:
    if not output.is_as_written(config.output, name):
        raise InputError(
            f"{config.output / name} is missing or is not the file that was checked. `tunecast export` puts it back."
        )


def published_file(config: Config, result: Result, quant: str | None) -> Path:
    """The file of that type, or the smallest, once it is known to be the one that passed."""
    whole = [file for file in result.files if file.quant != "LoRA" and (not quant or file.quant == quant.upper())]
    if not whole:
        there = ", ".join(file.quant for file in result.files)
        raise InputError(f"No {quant} file has been published. There are: {there}.")
    path = min(whole, key=lambda file: file.bytes).path
    require_as_written(config, path.name)
    return path


def restore(config: Config, number: int) -> None:
    """The restored release becomes the newest, so it is the one that a gate compares with."""
    store = Store()
    with store.in_use():
        published = records.releases(store, config.name)
        if not 1 <= number <= len(published):
            raise InputError(f"{config.name} has {len(published)} release(s), so there is no release {number}.")
        release = published[number - 1]
        if not (bundle := store.find(release.bundle)):
            raise InputError(
                f"Release {number} was removed by `tunecast cache gc`. Its adapter can be exported by its id."
            )
        listed = bundle.facts["listed"]
        merged = [name for name in listed if name.startswith("merged/")]
        if merged and (not (holder := store.find(listed[merged[0]]["artifact"])) or store.damage(holder)):
            progress.say("The merged folder was scratch and has been freed, so the release comes back without it.")
            bundle.facts["listed"] = {name: entry for name, entry in listed.items() if name not in merged}
        output.deliver(store, bundle, config.output)
        again = records.Release(
            name=config.name, output=str(config.output), bundle=release.bundle, artifacts=release.artifacts
        )
        records.save_release(store, again)
