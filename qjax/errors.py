"""The errors that qjax raises for models, recipes and files."""


class UnsupportedOpError(ValueError):
    """The model computes something that has no integer form."""


class NotCalibratedError(RuntimeError):
    """The model's activation ranges are not known yet."""

    def __init__(self, missing: str = "activation ranges") -> None:
        super().__init__(missing)

    def __str__(self) -> str:
        return f"The model has no {self.args[0]} yet. Call qjax.calibrate, or restore a checkpoint."


class RecipeError(ValueError):
    """A recipe is malformed, or does not fit the model."""


class FileFormatError(ValueError):
    """A file is damaged, or is not what its name says."""
