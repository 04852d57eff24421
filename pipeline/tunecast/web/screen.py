"""What the screens share: the chosen job, and how an action's failure is shown."""

import inspect
import shlex
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from tunecast import progress
from tunecast.errors import TunecastError
from tunecast.report import page
from tunecast.web import jobs

views = page.macros("web/screens.html.jinja")
Changes = dict[Any, Any]
"""New values, by component."""


def command(*words: object) -> str:
    return shlex.join(["tunecast", *map(str, words)])


def view() -> Any:
    """Holds what `views` give, in which all of the user's text is escaped."""
    return gr.HTML(apply_default_css=False, padding=False)


@dataclass
class Frame:
    job: Any
    screen: Any
    tabs: Any
    visits: Any
    """The job and the screen together, which change once where both do."""

    def go(self, screen: str, job: str | None = None) -> Changes:
        chosen = {self.job: gr.update(choices=jobs.listed(), value=job)} if job else {}
        return chosen | {self.screen: screen, self.tabs: gr.Tabs(selected=screen)}


class Screen:
    name: str

    def __init__(self, frame: Frame) -> None:
        self.frame, self.notice = frame, view()
        self._wanted: list[tuple[Any, ...]] = []
        with gr.Column(visible=False) as self.body:
            self.lay_out()

    def lay_out(self) -> None:
        raise NotImplementedError

    def show(self, job: str) -> Any:
        """The changes that show the job, or an iterator of them."""
        raise NotImplementedError

    def without_a_job(self) -> Changes:
        return self.empty("There is no job yet. Drop a file on the Start screen.")

    def empty(self, what_to_do: str) -> Changes:
        return {self.notice: views.next_step(what_to_do), self.body: gr.update(visible=False)}

    def on(
        self, triggers: Any, action: Callable[..., Any], inputs: Sequence[Any] = (), notice: Any = None, **options: Any
    ) -> None:
        """`action` takes the job and the inputs, and returns or yields changes. `notice` shows its error."""
        self._wanted.append((triggers, action, [self.frame.job, *inputs], notice or self.notice, options))

    def connect(self) -> None:
        """Once every screen is laid out."""
        own = [each for value in vars(self).values() for each in (value if isinstance(value, list) else [value])]
        outputs = [each for each in own if isinstance(each, gr.blocks.Block)]
        outputs += [self.frame.job, self.frame.screen, self.frame.tabs]
        self.on(self.frame.visits.change, self._visit, [self.frame.screen], trigger_mode="always_last")
        for triggers, action, inputs, notice, options in self._wanted:
            usual = {"outputs": outputs, "show_progress": "hidden", "api_name": False}
            gr.on(triggers, _told(action, notice), inputs, **usual | options)

    def _visit(self, job: str | None, screen: str) -> Iterator[Changes]:
        if screen != self.name:
            return
        if not job:
            yield self.without_a_job()
            return
        # What is there may be another job's.
        yield {self.notice: views.waiting(f"Reading {job}…"), self.body: gr.update(visible=False)}
        for changes in _each(self.show(job)):
            yield {self.notice: "", self.body: gr.update(visible=True)} | changes


def _each(made: Any) -> Iterator[Changes]:
    return made if inspect.isgenerator(made) else iter([made])


def _told(action: Callable[..., Any], notice: Any) -> Callable[..., Iterator[Any]]:
    def act(*values: Any) -> Iterator[Any]:
        try:
            made = _each(action(*values))
            yield next(made, None) or gr.skip()
            yield from made
        except TunecastError as error:
            yield {notice: views.error(str(error))}
        except OSError as error:
            yield {notice: views.error(f"{error.filename or 'A file'}: {error.strerror or error}")}
        except Exception as error:  # noqa: BLE001 (the page must say so, and go on)
            progress.say(traceback.format_exc())
            yield {notice: views.error(f"This is a fault in Tunecast: {type(error).__name__}: {error}.")}

    return act
