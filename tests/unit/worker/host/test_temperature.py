import os

import pytest

from fleetrpc.worker.host.temperature import read_temperature


def add_sensor(root, folder, name, reading):
    (root / folder).mkdir(parents=True)
    name_file, reading_file = ("type", "temp") if "thermal" in folder else ("name", "temp1_input")
    (root / folder / name_file).write_text(f"{name}\n")
    (root / folder / reading_file).write_text(f"{reading}\n")
    return root / folder / reading_file


def test_a_thermal_zone_counts_beside_a_drives_sensor(tmp_path):
    add_sensor(tmp_path, "hwmon/hwmon0", "nvme", 35000)
    add_sensor(tmp_path, "thermal/thermal_zone0", "cpu-thermal", 95000)
    assert read_temperature(None, tmp_path) == 95


def test_a_jetsons_constant_sensor_is_passed_over(tmp_path):
    add_sensor(tmp_path, "thermal/thermal_zone0", "CPU-therm", 41500)
    add_sensor(tmp_path, "thermal/thermal_zone4", "PMIC-Die", 100000)
    assert read_temperature(None, tmp_path) == 41.5


def test_a_sensor_that_answers_eagain_costs_no_other(tmp_path):
    add_sensor(tmp_path, "thermal/thermal_zone0", "cpu-thermal", 50000)
    (off := add_sensor(tmp_path, "thermal/thermal_zone1", "cv0-thermal", 0)).unlink()
    os.mkfifo(off)
    with open(off, "r+b", buffering=0):  # an empty pipe that has a writer answers so too
        assert read_temperature(None, tmp_path) == 50
        assert read_temperature(off) is None


@pytest.mark.parametrize(("text", "degrees"), [("55", 55), ("55000", 55), ("0", 0), ("nan", None), ("-256000", None)])
def test_a_named_file(tmp_path, text, degrees):
    (tmp_path / "sensor").write_text(text)
    assert read_temperature(tmp_path / "sensor") == degrees
