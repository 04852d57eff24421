"""The Run screen: starts the command line as a process of its own, and shows what that records."""

import contextlib
import shlex
from pathlib import Path

import gradio as gr

from tunecast import activity
from tunecast.config.load import load_config
from tunecast.errors import InputError
from tunecast.web import use
from tunecast.web.screen import Changes, Screen, command, shown, view, views


class Run(Screen):
    name = "Run"

    def lay_out(self) -> None:
        self.about = view()
        self.settings = gr.Textbox(
            label="Other settings for this run", placeholder="train.epochs=4 export.quants=[Q8_0]", max_lines=1
        )
        self.to_start = view()
        with gr.Row():
            self.begin = gr.Button("Start the run", variant="primary")
            self.resume, self.halt = gr.Button("Resume", variant="primary"), gr.Button("Stop", variant="stop")
            self.onward = gr.Button("See the results", variant="primary")
        self.refusal, self.status, self.last_status = view(), view(), gr.State("")
        self.on(self.settings.change, self.typed, [self.settings], outputs=[self.to_start], trigger_mode="always_last")
        self.on(self.begin.click, self.start, [self.settings], self.refusal)
        self.on(self.resume.click, self.again, [self.settings], self.refusal)
        self.on(self.halt.click, self.stop, notice=self.refusal)
        self.on(self.onward.click, lambda _: self.frame.go("Results"))
        timer, screen = gr.Timer(2, active=False), self.frame.screen
        screen.change(None, screen, timer, js=f"name => ({{__type__: 'update', active: name === '{self.name}'}})")
        changing = [self.status, self.last_status, self.settings, self.begin, self.resume, self.halt, self.onward]
        self.on(timer.tick, self.tick, [self.last_status], self.status, outputs=changing)

    def show(self, job: str) -> Changes:
        last = activity.latest(Path(job))
        settings = shlex.join(last.overrides) if last and not last.is_redacted else ""
        told = {self.settings: settings, self.refusal: ""} | self.typed(job, settings)
        return self._status(job) | told | {self.about: views.about(job, Path(job).is_file() and _remarks(job))}

    def typed(self, job: str, settings: str) -> Changes:
        with contextlib.suppress(ValueError):
            return {self.to_start: views.to_start(command("run", job, *shlex.split(settings)))}
        return {}

    def tick(self, job: str | None, last_status: str) -> Changes:
        changes = self._status(job) if job else {}
        return {} if changes.get(self.last_status) == last_status else changes

    def _status(self, job: str) -> Changes:
        last = activity.latest(Path(job))
        state, is_live = last and last.state, bool(last and last.is_live)
        status = str(views.activity(last, state, last and command(*last.arguments)))
        can_resume = bool(last and state in ("stopped", "killed", "failed") and not last.is_redacted)
        has_results = bool(last and last.release)
        return {
            self.status: status,
            self.last_status: status,
            self.settings: gr.update(interactive=not is_live),
            self.begin: shown(not is_live, variant="secondary" if can_resume or has_results else "primary"),
            self.resume: shown(can_resume),
            self.halt: shown(is_live, interactive=state == "running"),
            self.onward: shown(has_results),
        }

    def start(self, job: str, settings: str) -> Changes:
        try:
            overrides = shlex.split(settings)
        except ValueError as error:
            raise InputError(f"The settings cannot be read: {error}. Write them as on a command line.") from error
        load_config(job, overrides)
        return self._launch(job, ["run", job, *overrides], Path.cwd())

    def again(self, job: str, settings: str) -> Changes:
        """Settings that were changed hold, and the run then goes on from what they leave valid."""
        assert (last := activity.latest(Path(job)))
        if settings.split() != shlex.join(last.overrides).split():
            return self.start(job, settings)
        return self._launch(job, last.arguments, last.folder)

    def _launch(self, job: str, arguments: list[str], folder: Path) -> Changes:
        # A chat's servers hold memory that the training may need.
        use.chats.close()
        activity.start(Path(job), arguments, folder)
        return self._status(job) | {self.refusal: ""}

    def stop(self, job: str) -> Changes:
        if last := activity.latest(Path(job)):
            last.stop()
        return self._status(job)


def _remarks(job: str) -> list[str]:
    """What `correct` says at the top of its config."""
    lines = Path(job).read_text(encoding="utf-8-sig", errors="replace").splitlines()[1:4]
    return [line.removeprefix("# ") for line in lines if line.startswith("# Corrected ")]
