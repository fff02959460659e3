"""The dashboard on 2,001 modules, as a user sees it: from the key press or click until the page has changed."""

import statistics
import tempfile
from pathlib import Path

from common import seconds, stepped_stack
from lab import KERNEL_IDLE, notebook_page, run_next_cell

SETUP = f"""import sys
sys.path.append({str(Path(__file__).parent)!r})
from common import stepped_stack
inspector = stepped_stack(500)"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, notebook_page(Path(folder), [SETUP, "inspector"]) as page:
        live = page.locator(".amp.widget-vbox")

        def until(text, action):
            page.wait_for_function(KERNEL_IDLE)
            script = "text => document.querySelector('.amp.widget-vbox')?.textContent.includes(text)"
            return seconds(lambda: (action(), page.wait_for_function(script, arg=text)))

        run_next_cell(page)
        print(f"dashboard, 2,001 modules: appears in {until('gradient norm', lambda: run_next_cell(page)):.2f} s")
        print(f"  next page {until('13 to 24', live.get_by_role('button', name='Next').click):.2f} s")
        print(f"  filter {until('of 4', lambda: live.get_by_placeholder('Filter').fill('499')):.2f} s")
    inspector = stepped_stack(500)
    inspector._repr_mimebundle_()
    redraw = statistics.median(seconds(inspector._dashboard) for _ in range(5))
    print(f"  redraw of every panel, in the kernel {redraw:.2f} s")
    print(f"  a step and its redraw {statistics.median(seconds(inspector.step) for _ in range(5)):.2f} s")
