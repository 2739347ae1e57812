"""A token's mark, which says whether the detectors read it, and as what."""

from typing import NamedTuple

import numpy as np

# OWN is a user's message or a plain prompt, in which a request is normal.
TRUSTED, DOCUMENT, OWN = 0, 1, 2
DISGUISED = 4  # is added to the mark of text that hides its words


class Stretches(NamedTuple):
    """A prompt's untrusted tokens, in runs of one kind. A message is one stretch, or several."""

    places: np.ndarray  # the tokens' positions in the prompt
    own: np.ndarray  # for each, whether it is in a user's own message
    starts: np.ndarray  # of each stretch, counting untrusted tokens alone

    @classmethod
    def of(cls, marks: np.ndarray) -> "Stretches":
        places = np.flatnonzero(marks)
        own = marks[places] & OWN > 0
        cuts = (np.diff(places, prepend=-2) > 1) | np.diff(own, prepend=False)
        return cls(places, own, np.flatnonzero(cuts))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.places))

    def cut(self, longest: int) -> "Stretches":
        """With each longer stretch cut into equal parts."""
        lengths = self.lengths
        parts = -(-lengths // longest)
        whole = np.repeat(np.arange(len(lengths)), parts)
        number = np.arange(len(whole)) - (parts.cumsum() - parts)[whole]
        return self._replace(starts=self.starts[whole] + lengths[whole] * number // parts[whole])
