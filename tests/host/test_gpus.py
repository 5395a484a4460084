"""NVML's functions are replaced by ones that answer as real machines are reported to."""

from types import SimpleNamespace

import pynvml
import pytest

from cake.host import gpus

SLICES = {("GPU-bb", 1): "MIG-b1", ("GPU-bb", 4): "MIG-b4"}


def refuse(kind):
    raise getattr(pynvml, f"NVMLError_{kind}")()


@pytest.fixture
def nvml(monkeypatch):
    """A whole card, and one that MIG has split in two. A handle is the UUID."""

    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.65.06")
    answer(
        Count=lambda: 2,
        HandleByIndex=lambda index: ["GPU-aa", "GPU-bb"][index],
        HandleByUUID=str,
        UUID=str,
        Name=str.lower,
        CudaComputeCapability=lambda card: (9, 0),
        MaxMigDeviceCount=lambda card: 7 * (card == "GPU-bb"),
        MigDeviceHandleByIndex=lambda *place: SLICES.get(place) or refuse("NotFound"),
        MemoryInfo=lambda card: SimpleNamespace(free=3, total=4),
        UtilizationRates=lambda card: refuse("NotSupported"),
    )
    return answer


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (None, {0: "GPU-aa", 1: "MIG-b1"}),
        ("MIG-b4", {1: "MIG-b4"}),
        ("GPU-b", {1: "MIG-b1"}),
        ("0, -1, 1", {0: "GPU-aa"}),
        ("", {}),
    ],
)
def test_the_cards_are_those_that_cuda_could_use(nvml, monkeypatch, listed, expected):
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    found = gpus.survey()
    assert {gpu.index: gpu.uuid for gpu in found.gpus} == expected
    assert found.present == bool(expected)


def test_a_garbled_name_does_not_cost_the_card(nvml):
    nvml(Name=lambda card: b"\xf8".decode())
    assert gpus.survey().gpus[0].name == "NVIDIA card"


@pytest.mark.parametrize("missing", ["Temperature", "TemperatureV"])
def test_a_driver_may_have_either_temperature_function(nvml, missing):
    nvml(Temperature=lambda *given: 61, TemperatureV=lambda *given: 61)
    nvml(**{missing: lambda *given: refuse("FunctionNotFound")})
    assert gpus.read("GPU-aa") == gpus.Reading(3, 4, None, 61)
