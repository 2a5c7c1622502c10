"""Several devices."""

from processes import outputs, start


def test_four_devices():
    process = start(4, "-m", "pytest", "-q", "tests/on_devices.py")
    report = outputs(process)[0]
    assert process.returncode == 0, report
