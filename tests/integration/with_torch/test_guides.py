from guides import a_fleet, follow


def test_time_gpu_kernels(lab):
    seen = follow(lab, "docs/how-to/time-gpu-kernels.md", before=a_fleet("h100"))
    assert "regrouped takes " in seen


def test_pytorch_from_a_notebook(lab):
    seen = follow(lab, "docs/how-to/pytorch-from-a-notebook.md", before=a_fleet("h100"))
    assert "1 + 2 + 3 is about 6.0" in seen
