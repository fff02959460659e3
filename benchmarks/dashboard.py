"""The dashboard on 2,001 modules, as a user sees it: from the key press or click until the page has changed."""

import functools
import statistics
import tempfile
from pathlib import Path

from common import seconds, stepped_stack
from lab import KERNEL_IDLE, notebook_page, run_next_cell

SETUP = f"""import sys
sys.path.append({str(Path(__file__).parent)!r})
from common import stepped_stack
first, second = stepped_stack(500), stepped_stack(500)"""
CELLS = [SETUP, "first", "second"]
SHOWS = "([index, text]) => document.querySelectorAll('.amp.widget-vbox')[index]?.textContent.includes(text)"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, notebook_page(Path(folder), CELLS) as page:
        live = page.locator(".amp.widget-vbox").last

        def until(text, action, index=1):
            page.wait_for_function(KERNEL_IDLE)
            page.wait_for_timeout(2000)  # let the page settle
            return seconds(lambda: (action(), page.wait_for_function(SHOWS, arg=[index, text])))

        run_next_cell(page)
        for index, which in enumerate(("a kernel's first dashboard", "its second")):
            shown = until("1 to 12", lambda: run_next_cell(page), index)
            plots = seconds(functools.partial(page.wait_for_function, SHOWS, arg=[index, "gradient norm"]))
            print(f"2,001 modules, {which}: appears in {shown:.2f} s, and its plots {plots:.2f} s later")
        turn = live.get_by_role("button", name="Next").element_handle()
        print(f"  next page {until('13 to 24', lambda: turn.dispatch_event('click')):.2f} s")
        print(f"  filter {until('of 4', lambda: live.get_by_placeholder('Filter').fill('499')):.2f} s")
    inspector = stepped_stack(500)
    inspector._repr_mimebundle_()
    redraw = statistics.median(seconds(inspector._dashboard) for _ in range(5))
    print(f"  redraw of every panel, in the kernel {redraw:.2f} s")
    print(f"  a step and its redraw {statistics.median(seconds(inspector.step) for _ in range(5)):.2f} s")
