"""Pictures. matplotlib is imported when the first is drawn."""

from .curves import draw_losses
from .domains import draw_layout
from .fields import draw_field

__all__ = ["draw_field", "draw_layout", "draw_losses"]
