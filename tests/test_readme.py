import re

from helpers import ROOT


def test_the_example_runs_and_both_passes_fire(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    exec(compile(example, "model.py", "exec"), {})
    printed = capsys.readouterr().out
    assert "model.py:9: reroll applied: 1000 steps" in printed
    assert "model.py:9: kernel applied: 1000 steps" in printed
