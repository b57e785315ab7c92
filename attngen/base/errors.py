"""The errors that attngen raises."""


class Error(Exception):
    """Base of every error that attngen raises."""


class InputError(Error, ValueError):
    """An argument is wrong in itself, or contradicts another."""


class UnsupportedError(Error):
    """The request makes sense, but no kernel can serve it on this target or device."""


class DeviceError(Error, RuntimeError):
    """There is no usable device, or its driver or compiler failed."""


class NeedsTorch(UnsupportedError):
    """torch must see the call, to record its gradients or to draw its seed."""
