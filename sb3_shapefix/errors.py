"""Everything that this package raises or warns with."""


class ShapefixError(Exception):
    """Base of the errors below. Each is also a ValueError or a TypeError."""


class EnvContractError(ShapefixError, ValueError):
    """An env returned something that its spaces or the Gymnasium API rule out."""


class InputError(ShapefixError, ValueError):
    """An argument, such as the observation or state given to ``predict``, does not fit the model."""


class UnsupportedSpaceError(ShapefixError, ValueError, TypeError):
    """A space or an env is of a kind that cannot be trained on, at all or with this algorithm."""


class SpaceMismatchError(ShapefixError, ValueError):
    """An env has other spaces than the model was made for."""


class DivergenceError(ShapefixError, ValueError):
    """Training produced NaN or infinity. The update that would have spread it was not applied."""


class HindsightError(ShapefixError, ValueError):
    """Hindsight replay cannot store or relabel this env's episodes correctly as it is set up."""


class CheckpointError(ShapefixError, ValueError):
    """A saved model or replay buffer is damaged, or cannot be used here."""


class ExportError(ShapefixError, ValueError):
    """A policy could not be turned into a file that acts as it does. Nothing was written."""


class ShapefixWarning(UserWarning):
    """The call goes on, but is unlikely to do what was meant."""
