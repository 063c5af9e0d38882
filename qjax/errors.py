"""The errors that qjax raises for models, recipes and files."""


class UnsupportedOpError(ValueError):
    """The model computes something that has no integer form."""


class NotCalibratedError(RuntimeError):
    """The model's activation ranges are not known yet."""


class RecipeError(ValueError):
    """A recipe is malformed, or does not fit the model."""


class FileFormatError(ValueError):
    """A file is damaged, or is not what its name says."""
