"""Fixtures of the CuPy tests."""

import pytest


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy", reason="CuPy is not installed")
    if not module.cuda.is_available():
        pytest.skip("CuPy sees no CUDA device")
    return module


@pytest.fixture
def to_device(cupy):
    """A function `(device_id, x)` that copies `x` to a device. Device 0 must stay the current device."""
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("CuPy sees only one CUDA device")

    def copy_to_device(device_id, x):
        with cupy.cuda.Device(device_id):
            return cupy.asarray(x)

    with cupy.cuda.Device(0):
        yield copy_to_device
        assert cupy.cuda.Device().id == 0
