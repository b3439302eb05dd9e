"""Web pages for reading runs, and the one-file report. An environment may add to them with a `Panel`."""

from outrider.viewer.panel import Annotation, Panel, Tab

__all__ = ["Annotation", "Panel", "Tab"]
