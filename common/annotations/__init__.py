"""Boxes and points as annotation tools save them. Each format is mapped into `Annotated`."""

from .layouts import read_annotations
from .record import Annotated, Hints, Mark, Splits

__all__ = ["Annotated", "Hints", "Mark", "Splits", "read_annotations"]
