"""`tunecast runs`: the trainings in the store, with the settings in which they differ, and their scores."""

from typing import Any

from tunecast.checks import paired, scores
from tunecast.config.schema import Config
from tunecast.stages import recorded
from tunecast.stages.judge import Judge
from tunecast.stages.phase import TrainPhase
from tunecast.stages.reference import Summary
from tunecast.stages.train import Train
from tunecast.store import records
from tunecast.store.artifacts import Artifact, Store

KINDS = (Train.kind, TrainPhase.kind)


def runs(config: Config | None) -> list[dict[str, Any]]:
    """Oldest first. With a config, those under its name or on its dataset."""
    store = Store()
    known = {record.artifacts["adapter"]: record for record in reversed(records.runs(store))}
    trainings = {each.manifest.id: each for kind in KINDS for each in store.all(kind)}
    trainings |= {name: found for name in known if name.partition("/")[0] in KINDS and (found := store.find(name))}
    if config:
        place = recorded.dataset_place(recorded.stored_config(config))
        ours = {
            record.artifacts["adapter"]
            for record in records.runs(store)
            if record.name == config.name or recorded.dataset_place(record.config) == place
        }
        trainings = {name: each for name, each in trainings.items() if name in ours}
    listed = [_described(store, each, known.get(name)) for name, each in trainings.items()]
    names = {name for each in listed for name in each["settings"]}
    differing = sorted(name for name in names if len({repr(each["settings"].get(name)) for each in listed}) > 1)
    for each in listed:
        each["differs"] = {name: each["settings"].get(name) for name in differing}
    return sorted(listed, key=lambda each: each["created"])


def _described(store: Store, training: Artifact, record: records.RunRecord | None) -> dict[str, Any]:
    manifest, roles = training.manifest, record.artifacts if record else {}
    settings = {
        name.replace("settings.", "train."): value
        for name, value in manifest.inputs.items()
        if name.startswith("settings.")
    }
    settings |= {
        name.replace("objective.", "phase."): value
        for name, value in manifest.inputs.items()
        if name.startswith("objective.")
    }
    if record:
        settings |= {"phases": len(record.config["phases"])} if manifest.kind == TrainPhase.kind else {}
        data = {
            f"data.{key}": value for key, value in record.config.get("data", {}).items() if key not in ("train", "eval")
        }
        version = "".join(each[:6] for each in record.dataset[:1])
        settings |= {
            "model": record.config.get("model"),
            "data.train": f"{recorded.dataset_place(record.config)} #{version}",
            **data,
        }
        settings |= {f"tokenizer.{key}": value for key, value in record.config.get("tokenizer", {}).items()}
        settings |= {
            f"train.{key}": value
            for key, value in record.config.get("train", {}).items()
            if key in ("max_length", "train_on_prompt")
        }
    found: dict[str, Any] = {
        "id": manifest.id,
        "name": record and record.name,
        "created": manifest.created,
        "seconds": manifest.seconds,
    }
    found |= {"settings": settings, "tuning": "unmeasured", "loss": None, "exact_match": None, "metrics": {}, "rows": 0}
    if "reference" in roles and (reference := store.find(roles["reference"])) and not store.damage(reference):
        found |= scores.figures(Summary.of(reference).trained).model_dump(include={"loss", "exact_match", "rows"})
    if "tuning" in roles and (judged := store.find(roles["tuning"])):
        facts = Judge.read(judged).facts
        found |= {
            "metrics": facts.means["trained"],
            "tuning": paired.tuning(facts.comparisons, list(facts.means["trained"])),
        }
        found |= next(
            ({"loss": each.after, "rows": each.rows} for each in facts.comparisons if each.metric == paired.LOSS), {}
        )
    return found
