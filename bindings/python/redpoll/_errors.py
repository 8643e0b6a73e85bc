"""The exceptions. The native module raises them by name."""


class Error(Exception):
    """The base of every exception that Redpoll raises."""


class FileError(Error, OSError):
    """A file cannot be opened or written."""


class BadFileError(Error):
    """A file is damaged, or is not what it should be."""


class UnsupportedError(Error):
    """A file is sound, but needs something that Redpoll does not implement."""


class InvalidArgumentError(Error, ValueError):
    """An argument is unknown or out of range, or does not fit the model."""


class ContextFullError(InvalidArgumentError):
    """A sequence would outgrow the model's context."""


class DeviceError(Error):
    """A device is missing, has too little memory, or has failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A model or a request does not fit in the memory budget."""


class DownloadError(Error, OSError):
    """A model cannot be fetched from the hub."""
