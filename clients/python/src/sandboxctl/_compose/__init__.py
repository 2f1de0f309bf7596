"""Runs a Compose project as sandboxes. The providers for Inspect and Harbor share it.

`document` reads, interpolates and merges the files. `services` turns the result into `Service` values, and refuses by name
each key that sandboxes cannot honour. `Stack.start` then builds the images, creates a sandbox for each service, and
starts their commands in the order of their dependencies.
"""

from .document import Document, load
from .images import ImageCache
from .running import RunningService
from .services import Project, Service, parse_project
from .settings import Settings
from .stack import Stack
from .variables import project_variables

__all__ = [
    "Document",
    "ImageCache",
    "Project",
    "RunningService",
    "Service",
    "Settings",
    "Stack",
    "load",
    "parse_project",
    "project_variables",
]
