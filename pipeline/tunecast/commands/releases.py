"""`tunecast releases`: what a config has published."""

from typing import Any

from tunecast.config.schema import Config
from tunecast.store import files, published
from tunecast.store.artifacts import Store


def history(config: Config) -> list[dict[str, Any]]:
    store, listed = Store(), []
    live = published.current(config, store)
    for number, release in enumerate(published.history(config, store), 1):
        bundle = store.find(release.bundle)
        report = files.read_json(bundle.path / "report.json") if bundle and not store.damage(bundle) else None
        figures = [
            {key: file.get(key) for key in ("quant", "sha256", "kl", "exact_match", "metrics", "fidelity")}
            for file in (report or {}).get("files", ())
        ]
        adapter = next((each for each in release.artifacts if each.startswith(("train/", "adapter/"))), None)
        described = {"number": number, "created": release.created, "output": release.output, "files": figures}
        listed.append(
            described
            | {
                "tuning": (report or {}).get("tuning", "unmeasured"),
                "adapter": adapter,
                "kept": bool(report),
                "current": release == live,
            }
        )
    return listed
