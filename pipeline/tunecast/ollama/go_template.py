"""Writes a learned layout as the Go template that Ollama runs. All fixed text goes in as string literals."""

import re
from importlib import resources

from tunecast.ollama.layout import SYSTEM, TOOLS, Gap, Layout

_CONDITIONS = {"system": "$hasSystem", "tools": "$.Tools", "last_user": "$isLastUser", "last": "$isLast"}


def literal(text: str) -> str:
    """A Go string with no quote in it, since three of them would end the Modelfile's TEMPLATE."""
    named = {"\n": "\\n", "\t": "\\t", "\\": "\\\\", '"': "\\x22"}
    return (
        '"' + "".join(named.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}") for each in text) + '"'
    )


def _do(*actions: str) -> str:
    return "".join(f"\n{{{{- {action} }}}}" for action in actions)


def _ordered(members: str, required: str) -> str:
    """Sets $members to a map as JSON. Ollama forgets the order of keys, and required ones mostly come first."""
    add = '$members = print $members "," (json $key) ":" (json $value)'
    return _do(
        '$members := ""', f"range $wanted := {required}", f"range $key, $value := {members}", "if eq $key $wanted", add,
        "end", "end", "end", f"range $key, $value := {members}", "$known := false", f"range {required}",
        "if eq . $key", "$known = true", "end", "end", "if not $known", add, "end", "end",
        "if $members", "$members = slice $members 1", "end", '$members = print "{" $members "}"',
    )  # fmt: skip


class _Writer:
    def __init__(self, layout: Layout, thought_tags: tuple[str, str] | None) -> None:
        self.layout, self.thought_tags = layout, thought_tags

    def value(self, kind: str, expression: str) -> str:
        form = self.layout.forms.get(kind, "raw")
        if form == "json":
            return _do(f'template "python" (print "b" (json {expression}))')
        return _do(expression if form == "raw" else f'template "{form}" {expression}')

    def text(self, text: str) -> str:
        written = ""
        for part in filter(None, re.split(f"({SYSTEM}|{TOOLS})", text)):
            marks = {
                SYSTEM: lambda: self.value("system", "$.System"),
                TOOLS: lambda: _do('template "tools" $.Tools'),
            }
            written += marks[part]() if part in marks else _do(literal(part))
        return written

    def tools(self) -> str:
        shape = '{"type":"function","function":{"name":%s,"description":%s,"parameters":{"type":%s,"properties":%s%s}}}'
        values = "(json .Name) (json .Description) (json .Parameters.Type) $members $required"
        key = literal(',"required":')
        return (
            _do('define "tools"', "range $number, $tool := .", "if $number")
            + self.text(self.layout.between_tools)
            + _do("end", "with .Function")
            + _ordered("$tool.Function.Parameters.Properties", "$tool.Function.Parameters.Required")
            + _do('$required := ""', "with .Parameters.Required", f"$required = print {key} (json .)", "end")
            + _do(f'template "python" (printf {literal(self.layout.forms["tools"][0] + shape)} {values})')
            + _do("end", "end", "end")
        )

    def choice(self, gaps: dict[Gap, str], flags: tuple[str, ...] = tuple(_CONDITIONS)) -> str:
        """Tests only the flags that make a difference."""
        if len(set(gaps.values())) == 1:
            return self.text(next(iter(gaps.values())))
        yes, no = (
            {gap: text for gap, text in gaps.items() if getattr(gap, flags[0]) == side} for side in (True, False)
        )
        branches = [self.choice(side, flags[1:]) for side in (yes, no) if side]
        if len(set(branches)) == 1:
            return branches[0]
        return _do(f"if {_CONDITIONS[flags[0]]}") + branches[0] + _do("else") + branches[1] + _do("end")

    def gap(self, after: str) -> str:
        """Ollama also renders a conversation's tail, to count tokens, so an unknown gap gets a known one's text."""
        befores = dict.fromkeys(gap.before for gap in self.layout.gaps if gap.after == after)
        choices = {
            before: self.choice({g: t for g, t in self.layout.gaps.items() if g[:2] == (before, after)})
            for before in befores
        }
        *special, (_, otherwise) = choices.items()
        special = [(before, written) for before, written in special if written != otherwise]
        tests = "".join(
            _do(f'{"else " if at else ""}if eq $before "{before}"') + written
            for at, (before, written) in enumerate(special)
        )
        return tests + _do("else") + otherwise + _do("end") if special else otherwise

    def item(self, kind: str) -> str:
        fields = {
            "content": self.value(kind, "$message.Thinking" if kind == "thought" else "$message.Content"),
            "id": _do("$message.ToolCallID"),
            "name": _do("$message.ToolName"),
        }
        if kind == "call":
            required = _do("$order := false", "range $.Tools", "if eq .Function.Name $call.Function.Name")
            required += _do("$order = .Function.Parameters.Required", "end", "end")
            arguments = required + _ordered("$call.Function.Arguments", "or $order 0")
            arguments += _do(f'template "python" (print "{self.layout.forms["arguments"][0]}" $members)')
            fields = {"id": _do("$call.ID"), "name": _do("$call.Function.Name"), "arguments": arguments}
        body = "".join(self.text(part) if at % 2 else fields[part] for at, part in enumerate(self.layout.items[kind]))
        return self.gap(kind) + body + _do(f'$before = "{kind}"')

    def call_tag(self) -> str:
        """Ollama finds calls in an answer by the text that follows `if .ToolCalls`. This branch only shows it that."""
        opening, call = (self.layout.gaps[Gap("user", kind, False, True, False, False)] for kind in ("end", "call"))
        tag = call.removeprefix(opening) if call.startswith(opening) else call.rpartition("\n\n")[2]
        tag = re.sub(r'["\\]|\{.*', "", tag, flags=re.DOTALL).strip()
        return _do("if and false .ToolCalls") + (tag or "{ ") + "{{ end }}"

    def thought(self) -> str:
        """Ollama finds thoughts in an answer by the texts around `.Thinking`. The first branch only shows it those."""
        shown = (
            _do("if and false .Thinking") + "{{ .Thinking }}".join(self.thought_tags) + "{{ end }}"
            if self.thought_tags
            else ""
        )
        if "thought" not in self.layout.items:
            return shown
        kept = "true" if self.layout.keeps_thoughts.get(False) else "(gt $place $lastUser)"
        return shown + _do(f"if and $message.Thinking {kept}") + self.item("thought") + _do("end")

    def write(self) -> str:
        tools = "call" in self.layout.items
        written = _do('$before := "start"', "$hasSystem := $.System", "$lastUser := 0", "$final := 0")
        written += _do(
            "range $place, $message := .Messages",
            "$final = $place",
            'if eq .Role "user"',
            "$lastUser = $place",
            "end",
            "end",
        )
        written += _do(
            "range $place, $message := .Messages",
            "$isLastUser := eq $place $lastUser",
            "$isLast := eq $place $final",
        )
        written += _do('if eq .Role "user"') + self.item("user") + _do('else if eq .Role "assistant"')
        written += self.thought()
        if tools:
            beside = (
                "or .Content (not $message.ToolCalls)" if self.layout.text_beside_calls else "not $message.ToolCalls"
            )
            written += self.call_tag() + _do(f"if {beside}") + self.item("assistant") + _do("end")
            written += (
                _do("range $call := .ToolCalls")
                + self.item("call")
                + _do("end", 'else if eq .Role "tool"')
                + self.item("tool")
            )
        else:
            written += self.item("assistant")
        written += _do("end", "end", 'if not (eq $before "assistant" "call")') + self.gap("end") + _do("end")
        written += self.tools() if tools else ""
        if "{{- template" in written:
            written += "\n" + _routines()
        return written.strip()


def _routines() -> str:
    """Go's templates have no functions that return a value, so two tests of the byte at `$at` are written out here.

    White space is what Jinja's `trim` takes it for, which includes no-break and ideographic spaces.
    """
    spaces = " ".join(f'"\\u{code:04x}"' for code in range(0x3001) if chr(code).isspace())
    solid = f'(or (and (gt (index $ $at) 32) (lt (index $ $at) 128)) (not (eq (printf "%.1s" (slice $ $at)) {spaces})))'
    text = resources.files(__package__).joinpath("routines.gotmpl").read_text(encoding="utf-8")
    return text.replace("BEGINS_CHARACTER", "(or (lt (index $ $at) 128) (gt (index $ $at) 191))").replace(
        "IS_SOLID", solid
    )


def write(layout: Layout, thought_tags: tuple[str, str] | None) -> str:
    return _Writer(layout, thought_tags).write()
