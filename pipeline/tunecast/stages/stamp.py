"""Gives a quantized file its final header. The tensors are copied as they are."""

from dataclasses import dataclass
from pathlib import Path

from tunecast.engine.stage import Facts, Stage
from tunecast.errors import InputError
from tunecast.llamacpp import header as headers
from tunecast.llamacpp import vocabulary as fields
from tunecast.llamacpp.header import Header
from tunecast.stages.convert import MODEL
from tunecast.store.content import Content
from tunecast.store.hashing import sha256
from tunecast.tokenizer import spm, template_edits


@dataclass(frozen=True)
class Serving:
    """What the header says beyond the model itself."""

    name: str
    system: str | None = None
    template: str | None = None
    stops: tuple[int, ...] = ()
    """The tokens that end answers in the training rows."""
    extra_stops: tuple[str, ...] = ()
    metadata: tuple[tuple[str, str], ...] = ()

    def apply(self, header: Header, vocabulary: Header) -> Header:
        template = self.template or header.get(fields.TEMPLATE)
        name = fields.model_name(self.name, fields.name_strips(vocabulary.get("general.name")))
        changes = {"general.name": name, **dict(self.metadata)}
        if template and self.system:
            template = template_edits.with_default_system(template, self.system)
        return header.changed({**changes, fields.TEMPLATE: template, **self._stop_fields(header)})

    def _stop_fields(self, header: Header) -> dict[str, object]:
        tokens, types = header.get(fields.TOKENS), list(header.get(fields.TYPES))
        if unknown := [text for text in self.extra_stops if text not in tokens]:
            raise InputError(
                f"export.stop names {unknown[0]!r}, which is not one token. A GGUF can stop only at tokens."
            )
        wanted = [*map(tokens.index, self.extra_stops), *self.stops]
        more = [
            token for token in dict.fromkeys(wanted) if token not in (header.get(fields.EOS), header.get(fields.EOT))
        ]
        free = [fields.EOM] + [fields.EOT] * (header.get(fields.EOT) in (None, header.get(fields.EOS)))
        if len(self.extra_stops) > len(free) and len(more) > len(free):
            raise InputError(f"A GGUF has room for {len(free)} more stop token(s) here, and export.stop names more.")
        if plain := [tokens[token] for token in more if types[token] == spm.NORMAL]:
            raise InputError(f"export.stop names {plain[0]!r}, an ordinary word. Only a special token can be a stop.")
        return dict(zip(free, more, strict=False))


@dataclass(frozen=True)
class Stamp(Stage):
    kind = "stamp"

    model: Content
    quant: str
    vocabulary: Content
    serving: Serving

    def run(self, out: Path, log: Path) -> Facts:
        headers.write(
            self.serving.apply(headers.read(self.model.path), headers.read(self.vocabulary.path)), out / MODEL
        )
        return {"sha256": sha256(out / MODEL)}
