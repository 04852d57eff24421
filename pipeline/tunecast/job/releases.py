"""Lists a config's earlier releases, and puts one back in the output folder."""

from typing import Any

from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.store import files, output, records
from tunecast.store.artifacts import Store


def history(config: Config) -> list[dict[str, Any]]:
    store, current, listed = Store(), output.ledger(config.output).get("release"), []
    for number, release in enumerate(records.releases(store, config.name), 1):
        bundle = store.find(release.bundle)
        report = files.read_json(bundle.path / "report.json") if bundle and not store.damage(bundle) else None
        figures = [
            {key: file[key] for key in ("quant", "sha256", "kl", "exact_match")}
            for file in (report or {}).get("files", ())
        ]
        live = bool(bundle and bundle.manifest.seal == current)
        listed.append(
            {"number": number, "created": release.created, "kept": bool(report), "current": live, "files": figures}
        )
    return listed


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
        output.deliver(store, bundle, config.output)
        again = records.Release(
            name=config.name, output=str(config.output), bundle=release.bundle, artifacts=release.artifacts
        )
        records.save_release(store, again)
