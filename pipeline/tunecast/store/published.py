"""The release in a config's output folder, for the commands that use it."""

from pathlib import Path

from tunecast.config.schema import Config
from tunecast.errors import InputError
from tunecast.outcome import Outcome
from tunecast.store import files, output, records
from tunecast.store.artifacts import Store


def project(config: Config, store: Store) -> str:
    """A project goes by its output folder, and keeps its releases when that is moved."""
    own = [each for each in records.releases(store, config.name) if each.output == str(config.output)]
    return known.project if (known := own[-1] if own else current(config, store)) else str(config.output)


def history(config: Config, store: Store) -> list[records.Release]:
    """Oldest first. With none of its own, a config gets those of the last project that has its name."""
    named, ours = records.releases(store, config.name), project(config, store)
    return [each for each in named if each.project == ours] or [
        each for each in named if each.project == named[-1].project
    ]


def current(config: Config, store: Store) -> records.Release | None:
    """The release that the output folder holds."""
    seal = output.ledger(config.output).get("release")
    named = sorted(records.releases(store, config.name), key=lambda each: each.output == str(config.output))
    bundles = ((each, store.find(each.bundle)) for each in reversed(named))
    return next((release for release, bundle in bundles if bundle and bundle.manifest.seal == seal), None)


def published(config: Config) -> Outcome:
    """The report of what the output folder holds: its own copy or, if the user has removed that, the store's."""
    if not output.ledger(config.output).get("release"):
        raise InputError(f"Nothing has been published to {config.output}. Use `tunecast run` first.")
    report = config.output / "report.json"
    if not output.is_as_written(config.output, report.name) and (release := current(config, store := Store())):
        report = store.payload(release.bundle, scratch=False) / report.name
    else:
        require_as_written(config, report.name)
    result = Outcome(**files.read_json(report))
    for file in result.files:
        file.path = config.output / file.path.name
    return result


def require_as_written(config: Config, name: str) -> None:
    if not output.is_as_written(config.output, name):
        raise InputError(
            f"{config.output / name} is missing or is not the file that was checked. `tunecast export` puts it back."
        )


def published_file(config: Config, result: Outcome, quant: str | None) -> Path:
    """The file of that type, or the smallest, once it is known to be the one that passed."""
    whole = [file for file in result.whole_files if not quant or file.quant == quant.upper()]
    if not whole:
        there = ", ".join(file.quant for file in result.files)
        raise InputError(f"No {quant} file has been published. There are: {there}.")
    path = whole[0].path
    require_as_written(config, path.name)
    return path
