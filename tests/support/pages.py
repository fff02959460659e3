"""A dashboard as its user sees it, without a browser."""

from html.parser import HTMLParser
from unittest import mock

import ipywidgets as widgets
import pytest
from IPython.core.events import EventManager, available_events


class Page:
    """What a user can see and press."""

    def __init__(self, inspector):
        self.bundle = inspector._repr_mimebundle_()
        self.root = inspector._dashboard.box

    def all(self, kind, widget=None):
        widget = widget or self.root
        if widget.layout.display == "none" or widget.layout.visibility == "hidden":
            return []
        return [widget] * isinstance(widget, kind) + [
            w for c in getattr(widget, "children", ()) for w in self.all(kind, c)
        ]

    def control(self, description):
        return next(w for w in self.all((widgets.Button, widgets.Checkbox)) if w.description == description)

    def press(self, label):
        self.control(label).click()

    @property
    def html(self):
        return "".join(widget.value for widget in self.all(widgets.HTML))


def highlighted(page):
    return [button.description for button in page.all(widgets.Button) if button.button_style]


def tick(page, module, value=True):
    page.all(widgets.Text)[1].value = module
    page.control(module).value = value


def run(page, steps):
    page.all(widgets.BoundedIntText)[0].value = steps
    page.press("Run")


def tags_in(html):
    parser, found = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


@pytest.fixture
def saved_outputs():
    """A stand-in for a kernel. Calling the result ends the cell, and gives the HTML that a notebook would save."""
    shell, outputs = mock.Mock(events=EventManager(None, available_events)), {}

    def publish(data, transient, **_):
        outputs[transient["display_id"]] = data

    def end_cell():
        shell.events.trigger("post_execute")
        return [data["text/html"] for data in outputs.values() if "text/html" in data]

    with (
        mock.patch("IPython.get_ipython", return_value=shell),
        mock.patch("IPython.core.interactiveshell.InteractiveShell.initialized", return_value=True),
        mock.patch("IPython.core.display_functions.publish_display_data", publish),
    ):
        yield end_cell
        end_cell()
