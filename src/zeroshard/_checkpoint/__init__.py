"""Checkpoints, and export to ordinary weights. docs/checkpoints.md describes the format.

region    What one rank owns of a weight, or of its optimizer state: a range of the flattened tensor, or of its box.
piece     A region that a rank saved.
stage     Here a pipeline's: the ranks that hold the same modules. Its first rank, the leader, writes what is not cut.
reader    One open checkpoint, ours or a peer's. It finds tensors, and hands them out unread.
manifest  The file that lists all others. A checkpoint exists from the moment at which it is renamed into place.
token     The random number in the names of one save's files.
"""

from zeroshard._checkpoint.description import Description, describe
from zeroshard._checkpoint.exporting import export
from zeroshard._checkpoint.loading import load
from zeroshard._checkpoint.saving import latest, save, save_without_base
from zeroshard._checkpoint.sharded_state import sharded_state_dict

__all__ = ["Description", "describe", "export", "latest", "load", "save", "save_without_base", "sharded_state_dict"]
