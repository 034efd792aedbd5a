from guides import a_fleet, follow


def test_time_gpu_kernels(lab):
    seen = follow(lab, "docs/how-to/time-gpu-kernels.md", before=a_fleet("h100"))
    assert "regrouped takes " in seen
