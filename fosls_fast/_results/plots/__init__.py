"""Pictures. matplotlib is imported when the first is drawn."""

from .curves import draw_losses
from .fields import draw_field
from .layouts import draw_layout

__all__ = ["draw_field", "draw_layout", "draw_losses"]
