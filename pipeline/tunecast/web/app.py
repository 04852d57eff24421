"""The page: a job to choose, and five screens on it."""

from typing import Any

import gradio as gr

from tunecast.web import jobs
from tunecast.web.results import Results
from tunecast.web.rows import Rows
from tunecast.web.run import Run
from tunecast.web.screen import Frame, views
from tunecast.web.start import Start
from tunecast.web.use import Use

SCREENS = {each.name: each for each in (Start, Rows, Run, Results, Use)}
_REMEMBER = """(job, screen) => {
    history.replaceState(null, "", "?" + new URLSearchParams({__theme: "light", job: job || "", screen}));
}"""
"""The address names the job and the screen, so that a reload comes back to them."""


def build() -> Any:
    with gr.Blocks(title="Tunecast", analytics_enabled=False) as page:
        with gr.Row(equal_height=True):
            gr.HTML(str(views.heading()), apply_default_css=False)
            job = gr.Dropdown([], label="Job", interactive=True, filterable=False)
        frame = Frame(job, gr.Textbox(Start.name, visible="hidden"), gr.Tabs(), gr.State(()))
        screens = []
        with frame.tabs:
            for name, kind in SCREENS.items():
                with gr.Tab(name, id=name, render_children=True) as tab:
                    screens.append(kind(frame))
                tab.select(None, None, frame.screen, js=f"() => '{name}'")
        for screen in screens:
            screen.connect()

        def opened(request: gr.Request) -> dict[Any, Any]:
            listed, asked = jobs.listed(), request.query_params
            chosen = asked.get("job") if asked.get("job") in listed else next(iter(listed), None)
            # With no screen named, a tab that the user has clicked meanwhile stays.
            moves = frame.go(asked["screen"]) if asked.get("screen") in SCREENS else {}
            return moves | {job: gr.update(choices=listed, value=chosen)}

        quietly: Any = {"show_progress": "hidden", "api_name": False}
        loaded = page.load(opened, None, [job, frame.screen, frame.tabs], **quietly)
        moved = [job.change, frame.screen.change]
        visit = lambda *both: both, [job, frame.screen], frame.visits
        loaded.then(*visit, **quietly)
        gr.on(moved, *visit, trigger_mode="always_last", **quietly)
        gr.on(moved, None, [job, frame.screen], js=_REMEMBER)
        # A command may have written a config since.
        frame.screen.change(lambda: gr.update(choices=jobs.listed()), None, job, **quietly)
    return page
