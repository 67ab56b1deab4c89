"""Where metrics go. `trackers=` takes these classes' names in lower case, or instances."""

from distops.trackers.protocol import Tracker
from distops.trackers.tensorboard import TensorBoard
from distops.trackers.wandb import Wandb

__all__ = ["TensorBoard", "Tracker", "Wandb"]
