"""The errors that distops raises."""


class DistopsError(Exception):
    """Something that the user can mend. The message gives the cause and the remedy."""
