"""The dashboard on 2,001 modules, as a user sees it: from the key press or click until the page has changed."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import seconds, stepped_stack
from lab import KERNEL_IDLE, notebook_page, open_tab, run_next_cell

from ampinspect.measure.hooks import MAX_HEADROOM_STEPS, MAX_RECORDS

PAGES, REDRAWS = 3, 5
SHOWS = "text => document.querySelector('.amp.widget-vbox')?.textContent.includes(text)"
REPLACED = "element => !element.isConnected"


def fresh():
    return stepped_stack(500)


def long_run():
    """The fullest history that an inspector keeps, made up of noise. Every module is tight enough to get a forecast."""
    inspector, random = fresh(), np.random.default_rng(0)
    history = inspector._session.run.history
    history.records = [
        replace(history.records[0], step=step, loss=random.random(), grad_norm=random.random(), skipped=not step % 50)
        for step in range(MAX_RECORDS)
    ]
    steps = range(0, MAX_RECORDS, MAX_RECORDS // MAX_HEADROOM_STEPS + 1)
    history.headroom = [(step, 5 + random.random(len(history.modules), np.float32)) for step in steps]
    inspector._session.run.monitor.resume(history)
    return inspector


def redraw(inspector):
    """Everything that follows a step, without the step's own time."""
    session = inspector._session
    step, bits = session.run.history.headroom[-1]
    session.run.history.headroom.append((step + 1, bits))
    session.run.monitor.drift.add(step + 1, bits)
    session.run.latest_survey = session.run.monitor._forecast = None
    session.notify()


def timings(job):
    """Each is on a new page with a new kernel, which have yet to load ipywidgets and matplotlib."""
    setup = f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nfrom dashboard import *\ninspector = {job}()"
    cells = [setup, "inspector", *["redraw(inspector)"] * REDRAWS]
    with tempfile.TemporaryDirectory() as folder, notebook_page(Path(folder), cells) as page:

        def until(condition, argument, action):
            page.wait_for_function(KERNEL_IDLE)
            page.wait_for_timeout(1500)  # let the page settle
            return seconds(lambda: (action(), page.wait_for_function(condition, arg=argument)))

        def start_cell():  # awaiting the command would wait for the cell's end, and not for its output
            page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell-and-select-next') }")

        run_next_cell(page)
        found = {"appears": until(SHOWS, "1 to 12", start_cell)}
        found["with its plots"] = found["appears"] + seconds(lambda: page.wait_for_function(SHOWS, arg="gradient norm"))
        live = page.locator(".amp.widget-vbox")
        open_tab(live, "History")
        drawn_last = live.locator("[role=img]").last
        redraws = (until(REPLACED, drawn_last.element_handle(), start_cell) for _ in range(REDRAWS))
        found["redraw"] = statistics.median(redraws)
        open_tab(live, "Modules")
        turn = live.get_by_role("button", name="Next").element_handle()
        found["next page"] = until(SHOWS, "13 to 24", lambda: turn.dispatch_event("click"))
        found["filter"] = until(SHOWS, "of 4", lambda: live.get_by_placeholder("Filter").fill("499"))
    return found


if __name__ == "__main__":
    for job in (fresh, long_run):
        runs = [timings(job.__name__) for _ in range(PAGES)]
        print(f"2,001 modules, {job.__name__}: median (slowest) of {PAGES} pages")
        for name in runs[0]:
            times = [run[name] for run in runs]
            print(f"  {name}: {statistics.median(times):.2f} s ({max(times):.2f})")
