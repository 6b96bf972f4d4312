"""The pruning methods. Pass a name or a settings object as `method`."""

from prunus.methods.auto import Auto
from prunus.methods.exact_l0.method import ExactL0
from prunus.methods.filter_rank import FilterRank
from prunus.methods.hotspot.method import Hotspot
from prunus.methods.magnitude import Magnitude
from prunus.methods.registry import METHODS
from prunus.methods.rewind.method import Rewind
from prunus.methods.saliency import Saliency

__all__ = ["METHODS", "Auto", "ExactL0", "FilterRank", "Hotspot", "Magnitude", "Rewind", "Saliency"]
