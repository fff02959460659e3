"""Drive the dashboard on flan-t5-small in JupyterLab at 1366 x 768, and photograph it. Run it as `make screenshot`.

It writes the README's picture, and every state and the report in both themes under ampinspect-out/screenshots.
"""

import shutil
import tempfile
from pathlib import Path

from lab import KERNEL_IDLE, notebook_page, open_tab, press, run_next_cell

ROOT = Path(__file__).parent.parent
OUT = ROOT / "ampinspect-out/screenshots"
CELL = f"""import sys, torch, ampinspect
sys.path.append({str(ROOT / "tests")!r})
from real.flan_t5_small import build
torch.manual_seed(0)
inspector = ampinspect.Inspector(**build())
inspector"""
CELLS = [CELL, "inspector.report('report.html'); inspector.plot('graph')"]


def photograph(theme: str) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        notebook_page(Path(folder), CELLS, theme, width=1366, height=768) as page,
    ):
        dashboard = page.locator(".amp.widget-vbox")

        def shoot(state: str, wait_for: str) -> None:
            dashboard.get_by_text(wait_for).first.wait_for()
            page.wait_for_function(KERNEL_IDLE)
            dashboard.screenshot(path=OUT / f"{theme.lower()}-{state}.png")

        run_next_cell(page)
        shoot("new", "No step has run yet")
        press(page, "Run")
        shoot("failed", "First NaN or inf")
        open_tab(dashboard, "Modules")
        dashboard.get_by_role("checkbox", name="encoder.block.2.layer.1.DenseReluDense.wo").click()
        shoot("moved", "The origin moved")
        press(page, "Find fix")
        shoot("fix", "Verified on")
        page.locator(".jp-InputArea-editor").nth(1).click()
        run_next_cell(page)
        graph = page.locator(".jp-OutputArea").nth(1).locator("img")
        graph.screenshot(path=OUT / f"{theme.lower()}-graph.png")
        press(page, "Keep these in fp32")
        shoot("replayed", "healthy in the replay")
        dashboard.locator("input[type=number]").fill("12")
        press(page, "Run")
        dashboard.get_by_text("Healthy through step").wait_for()
        open_tab(dashboard, "History")
        shoot("history", "gradient norm, unscaled")
        open_tab(dashboard, "Modules")
        dashboard.get_by_role("button", name="plot").nth(3).click()
        shoot("healthy", "The histogram is of")

        page.emulate_media(color_scheme=theme.lower())
        page.set_content(Path(folder, "report.html").read_text(encoding="utf-8"))
        page.locator("body").screenshot(path=OUT / f"{theme.lower()}-report.png")


if __name__ == "__main__":
    for theme in ("Light", "Dark"):
        photograph(theme)
    shutil.copy(OUT / "light-moved.png", ROOT / "docs/dashboard.png")
