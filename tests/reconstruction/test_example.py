import runpy
from pathlib import Path


def test_head_direction_is_decoded(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "head_direction.py"), run_name="__main__")
    lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
    printed = {label: float(value.split()[0].rstrip("%")) for label, value in lines}
    assert printed["error of the ring's angle"] < 6
    assert printed["correlation with the heading"] > 0.99
    assert printed["error of a linear decoder"] < 6
    assert printed["error by chance"] > 60
